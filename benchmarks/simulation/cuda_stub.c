// A CUDA runtime that reports one H100 and counts launches without running them.
//
// It is preloaded, so torch's allocator, streams, graphs and argument checks are the real ones.
// `cuda_stub.py` appends a definition that returns success for every other imported function.
// Device addresses are never dereferenced, and a copy to the host yields zeros.
#include <dlfcn.h>
#include <driver_types.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define TOTAL_BYTES (81559ULL << 20)
#define CONTEXT_BYTES (700ULL << 20)
#define SHARED_BYTES_PER_BLOCK 232448
#define SM_COUNT 132
// An address holds its allocation's index above this many bits.
#define ADDRESS_BITS 37
#define FIRST_ADDRESS (1ULL << 56)
#define MAX_ALLOCATIONS (1 << 18)

long launch_count, synchronization_count;
static size_t used_bytes = CONTEXT_BYTES, allocation_count, allocation_sizes[MAX_ALLOCATIONS];
static uintptr_t handle_count = 16;
static cudaStream_t capturing_stream;
static unsigned long long capture_id;

static int create_handle(void *handle) { *(uintptr_t *)handle = ++handle_count; return 0; }
static int count_launch() { launch_count++; return 0; }
static int return_success() { return 0; }
static int synchronize() {
    synchronization_count++;
    return capturing_stream ? cudaErrorStreamCaptureUnsupported : 0;
}

// The device.
int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = 1; return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
const char *cudaGetErrorName(int error) { return "simulated error"; }
const char *cudaGetErrorString(int error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "not permitted during a capture";
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "simulated H100", .major = 9, .totalGlobalMem = TOTAL_BYTES,
        .multiProcessorCount = SM_COUNT, .warpSize = 32, .l2CacheSize = 50 << 20,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32, .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535}, .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = SHARED_BYTES_PER_BLOCK, .sharedMemPerMultiprocessor = 233472,
        .memoryBusWidth = 5120,
    };
    return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = SM_COUNT; break;
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = 1024; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    default: *value = SHARED_BYTES_PER_BLOCK;
    }
    return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, void *function) {
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90,
    };
    return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *count) { *count = 2; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { *count = 2; return 0; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: return_success;
    if (status) *status = 0;
    return 0;
}

// Memory.
int cudaMalloc(uintptr_t *address, size_t size) {
    if (used_bytes + size > TOTAL_BYTES || allocation_count == MAX_ALLOCATIONS)
        return cudaErrorMemoryAllocation;
    used_bytes += allocation_sizes[allocation_count] = size;
    *address = FIRST_ADDRESS + (allocation_count++ << ADDRESS_BITS);
    return 0;
}

int cudaFree(uintptr_t address) {
    if (address) used_bytes -= allocation_sizes[(address - FIRST_ADDRESS) >> ADDRESS_BITS];
    return 0;
}

// The allocator's expandable segments.
int cuMemAddressReserve(uintptr_t *address) { return cudaMalloc(address, 0); }
int cuMemCreate(uintptr_t *handle, size_t size) { return cudaMalloc(handle, size); }
int cuMemRelease(uintptr_t handle) { return cudaFree(handle); }

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = TOTAL_BYTES - used_bytes;
    *total_bytes = TOTAL_BYTES;
    return 0;
}

int cudaHostAlloc(void **address, size_t size) { return posix_memalign(address, 4096, size); }
int cudaFreeHost(void *address) { free(address); return 0; }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, uintptr_t address) {
    attributes->type = address >= FIRST_ADDRESS ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
    return 0;
}

int cudaMemcpyAsync(void *target, void *source, size_t size) {
    // Small results are values that the host reads. Large ones are offloaded tensors.
    if ((uintptr_t)target < FIRST_ADDRESS && size < 1 << 24) memset(target, 0, size);
    return count_launch();
}

// Launches.
int __cudaLaunchKernel() { return count_launch(); }
int cudaLaunchKernel() { return count_launch(); }
int cudaLaunchKernelExC() { return count_launch(); }
int cudaMemsetAsync() { return count_launch(); }
int cublasGemmEx() { return count_launch(); }
int cublasGemmStridedBatchedEx() { return count_launch(); }
int cublasSgemm_v2() { return count_launch(); }
int cublasSgemmEx() { return count_launch(); }
int cublasSgemv_v2() { return count_launch(); }
int cublasLtMatmul() { return count_launch(); }
int cublasCreate_v2(void *handle) { return create_handle(handle); }
size_t cublasLtGetVersion() { return 130100; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int requested, void *results, int *count) {
    *count = 1;
    return 0;
}

// Streams and graphs.
int cudaStreamCreateWithPriority(void *stream) { return create_handle(stream); }
int cudaEventCreateWithFlags(void *event) { return create_handle(event); }
int cudaGraphInstantiate(void *executable) { return create_handle(executable); }
int cudaGraphInstantiateWithFlags(void *executable) { return create_handle(executable); }
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return 0; }
int cudaDeviceSynchronize() { return synchronize(); }
int cudaStreamSynchronize() { return synchronize(); }
int cudaEventSynchronize() { return synchronize(); }
// Inductor divides by the durations that it measures.
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 1; return 0; }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return 0;
}

int cudaStreamBeginCapture(cudaStream_t stream) {
    capturing_stream = stream;
    capture_id++;
    return 0;
}

int cudaStreamEndCapture(cudaStream_t stream, void *graph) {
    capturing_stream = NULL;
    return create_handle(graph);
}

int cudaStreamIsCapturing(cudaStream_t stream, int *status) {
    *status = stream && stream == capturing_stream;
    return 0;
}

int cudaStreamGetCaptureInfo(cudaStream_t stream, int *status, unsigned long long *id) {
    if (id) *id = capture_id;
    return cudaStreamIsCapturing(stream, status);
}

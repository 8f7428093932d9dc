"""Records Triton's launches on the simulated GPU, and optionally compiles the kernels for it."""

import math
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from torch import Tensor
from torch._inductor import config as inductor_config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.nvidia import driver as nvidia_driver

from benchmarks.simulation.operators import (
    count_bytes,
    estimate_pair_seconds,
    format_shapes,
    list_cuda_tensors,
)
from benchmarks.simulation.pricing import Kernel


class KernelResources(NamedTuple):
    """What one configuration of a kernel uses on sm_90. Spilled registers use the stack."""

    name: str
    register_count: int
    stack_bytes: int
    shared_bytes: int


def _read_resources(compiled_kernel: Any) -> KernelResources:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled_kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    register_count, stack_bytes = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    metadata = compiled_kernel.metadata
    return KernelResources(metadata.name, register_count, stack_bytes, metadata.shared)


def _describe_inductor_kernel(autotuner: Any, values: tuple[Any, ...]) -> Kernel:
    name, source = autotuner.fn.__name__, autotuner.fn.src
    arguments = dict(zip(autotuner.fn.arg_names, values, strict=False))
    tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
    sizes = [value for key, value in arguments.items() if re.fullmatch(r"([xyz]|r\d_)numel", key)]
    byte_count = 0
    for key, tensor in tensors.items():
        for function in ("load", "(?:store|atomic_add)") if sizes else ():
            # A kernel may touch only a slice of a tensor, with at most one element per access.
            # An access at a constant index is negligible.
            pattern = rf"tl\.{function}\({key}\b(?! \+ \(?\d+\))"
            access_count = len(re.findall(pattern, source))
            accessed_bytes = access_count * math.prod(sizes) * tensor.itemsize
            byte_count += min(accessed_bytes, count_bytes(tensor))
    if not sizes:
        byte_count = sum(map(count_bytes, tensors.values()))
    shapes = format_shapes(list(tensors.values()))
    if (query := tensors.get("arg_Q")) is None:
        return Kernel(name, shapes, "elementwise", byte_count)
    seconds = estimate_pair_seconds("flex", query.shape[1] * query.shape[-1], "arg_DO" in tensors)
    return Kernel(name, shapes, "attention", byte_count, matmul_seconds=seconds)


def replace_triton_launches(
    add_kernel: Callable[[Kernel], None], should_compile: bool
) -> list[KernelResources]:
    """Send each launch to `add_kernel`, for the rest of the process. Nothing is autotuned.

    With `should_compile`, each kernel is compiled at its first launch, and the returned list
    receives its resource usage.
    """
    resources: list[KernelResources] = []
    original_run = triton.JITFunction.run

    def run_inductor_kernel(autotuner: Any, *arguments: Any, **_: Any) -> None:
        if should_compile and not autotuner.compile_results:
            autotuner._precompile_worker()
            resources.extend(_read_resources(result.kernel) for result in autotuner.compile_results)
        add_kernel(_describe_inductor_kernel(autotuner, arguments))

    def run_jit_function(function: Any, *arguments: Any, **keywords: Any) -> None:
        if should_compile:
            compiled_kernel = original_run(function, *arguments, **keywords | {"warmup": True})
            if not hasattr(compiled_kernel, "resources"):
                compiled_kernel.resources = _read_resources(compiled_kernel)
                resources.append(compiled_kernel.resources)
        tensors = list_cuda_tensors((arguments, keywords))
        byte_count = sum(map(count_bytes, tensors))
        add_kernel(Kernel(function.__name__, format_shapes(tensors), "elementwise", byte_count))

    # Its constructor would load an extension that needs the real driver.
    nvidia_driver.CudaUtils.__init__ = lambda self: None
    nvidia_driver.CudaDriver.is_active = staticmethod(lambda: True)
    inductor_config.use_static_cuda_launcher = False
    autotuner_class: Any = CachingAutotuner
    autotuner_class.precompile = lambda *arguments, **keywords: None
    autotuner_class.run = run_inductor_kernel
    triton.JITFunction.run = run_jit_function
    return resources

"""Builds `cuda_stub.c`, and the environment in which a process sees the simulated GPU."""

import hashlib
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

from finetune.core.cache import get_cache_root

_SOURCE_PATH = Path(__file__).with_suffix(".c")
_TORCH_LIBRARIES = ("libc10_cuda.so", "libtorch_cuda.so", "libtorch_python.so")
_STUBBED_SYMBOL = r" ((?:cuda|cublas|__cuda(?:Get|Launch|Pop|Push))\w+)"


def _find_package_directory(name: str) -> Path:
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        raise SystemExit(f"The simulated GPU needs a CUDA build of torch, and {name} is missing.")
    return Path(spec.origin).parent


def _build_library(path: Path, source: str, torch_directory: Path) -> None:
    libraries = [torch_directory / "lib" / name for name in _TORCH_LIBRARIES]
    imports = subprocess.check_output(["nm", "--dynamic", "-u", *libraries], text=True)
    missing = set(re.findall(_STUBBED_SYMBOL, imports)) - set(re.findall(r"(\w+)\(", source))
    source += "".join(f"int {name}() {{ return 0; }}\n" for name in sorted(missing))
    # The first directory matches torch's CUDA version. Only the second has `crt/`.
    includes = [
        *torch_directory.parent.glob("nvidia/cu[0-9]*/include"),
        _find_package_directory("triton") / "backends/nvidia/include",
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["gcc", "-shared", "-fPIC", "-std=gnu17", f"-Wl,-soname,{path.name}", "-o", str(path)]
    command += [f"-I{directory}" for directory in includes]
    subprocess.run([*command, "-xc", "-"], input=source, text=True, check=True)


def build_environment() -> dict[str, str]:
    """Return the environment variables for a process that runs on the simulated GPU."""
    torch_directory = _find_package_directory("torch").resolve()
    source = _SOURCE_PATH.read_text()
    version = (torch_directory / "version.py").read_text()
    directory = get_cache_root() / "simulation"
    digest = hashlib.sha256((source + version).encode()).hexdigest()[:16]
    # The name makes `dlopen` of the driver return this library.
    library_path = directory / digest / "libcuda.so.1"
    if not library_path.exists():
        _build_library(library_path, source, torch_directory)
    return {
        "LD_PRELOAD": str(library_path),
        "CUDA_VISIBLE_DEVICES": "0",
        # Kernels that were chosen without timings must not reach the cache of real runs.
        "TORCHINDUCTOR_CACHE_DIR": str(directory / "kernels"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }

"""The `gguf-lora` export format, for llama.cpp and Ollama."""

from shlex import quote

import numpy as np

from finetune.conversion.export.request import ExportRequest, get_adapter_and_base
from finetune.conversion.export.verification import VerificationError
from finetune.core.errors import require_package
from model.formats import gguf


def export_adapter(request: ExportRequest) -> str:
    """Write the adapter as GGUF, always in float32, and return the loading instructions."""
    require_package("gguf", "--format gguf-lora")
    adapter, base = get_adapter_and_base(request.source)
    config = request.source.config
    staging_path = request.staging_directory / gguf.ADAPTER_FILE
    gguf.write_adapter(staging_path, adapter, config)
    reloaded = gguf.read_arrays(staging_path)
    for name, expected in gguf.convert_adapter(adapter, config).items():
        if name not in reloaded or not np.array_equal(reloaded[name], expected):
            raise VerificationError(request.staging_directory, name)
    adapter_path = quote(str(request.output_directory / gguf.ADAPTER_FILE))
    return (
        f"llama-cli -m BASE.gguf --lora {adapter_path}  # BASE.gguf is {base.name}, converted\n"
        f"ADAPTER {adapter_path}  # in an Ollama Modelfile"
    )

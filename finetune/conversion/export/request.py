"""The input of an export function, with the steps that several formats share."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from finetune.core.dependencies import link_dependencies
from finetune.core.errors import UserError
from finetune.core.manifest import CONSOLIDATED_DIRECTORY, Manifest
from finetune.core.run_directory import DEPENDENCIES_DIRECTORY
from finetune.core.tokenizer_files import list_tokenizer_files
from finetune.engine.model_source import ModelSource
from finetune.engine.source_lookup import BASE_RECORD_FILE
from model.formats.adapter import Adapter
from model.formats.json_file import write_json
from model.records import to_record


@dataclass(frozen=True)
class ExportRequest:
    """What to export, and where."""

    source: ModelSource
    dtype: torch.dtype
    # Files are written here. The directory is renamed to `output_directory` on success.
    staging_directory: Path
    # The path to use in loading instructions and in stored references.
    output_directory: Path

    def copy_tokenizer_files(self) -> None:
        """Copy the source's tokenizer files into the export, without converting them."""
        for path in list_tokenizer_files(self.source.tokenizer_directory):
            shutil.copyfile(path, self.staging_directory / path.name)

    def write_base_record(self, base: ModelSource) -> None:
        """Record an adapter's `base`, and link the checkpoints that it needs into the export."""
        link_dependencies(base.checkpoints, self.staging_directory)
        record = to_record(base.to_base_record())
        record["export_directory"] = str(self.output_directory.resolve())
        write_json(self.staging_directory / BASE_RECORD_FILE, record)

    def get_base_location(self, base: ModelSource) -> str:
        """Return the Hub id or path from which another program can load `base`.

        For a checkpoint, this is the export's linked copy, because its run may delete the original.
        """
        if base.checkpoints and not base.adapter:
            name = Manifest.read(base.checkpoints[0]).dependency_name
            dependencies_directory = self.output_directory.resolve() / DEPENDENCIES_DIRECTORY
            return str(dependencies_directory / name / CONSOLIDATED_DIRECTORY)
        return base.pretrained_name_or_path


def get_adapter_and_base(source: ModelSource) -> tuple[Adapter, ModelSource]:
    """Return the outermost adapter of `source` and its base. Raises `UserError` if it has none."""
    if not source.adapter or not source.base_source:
        raise UserError(
            f"{source.name} is a full model and has no adapter. Export with --format hf or mistral."
        )
    return source.adapter, source.base_source

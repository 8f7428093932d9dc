"""The fields of the row that each sample comes from."""

import hashlib
import json
from pathlib import Path
from typing import Any

from finetune.core.config.sections import DataArgs
from finetune.data.dataset import Dataset
from finetune.data.file_readers import NonDataLine, read_records
from finetune.data.row_fields import drop_nulls
from finetune.data.row_parser import RowParser
from finetune.data.samples import Sample
from model.formats.json_file import Json


class SampleFields:
    """Holds the training files' rows in memory, unparsed.

    Attributes:
        fingerprint: A hash of the training samples' fields. Checkpoints store it.
    """

    def __init__(self, dataset: Dataset, data_args: DataArgs) -> None:
        self._rows: dict[Path, list[Any]] = {}
        for source in dataset.sources[: len(dataset.source_sampling)]:
            parser = RowParser.from_args(data_args, is_chat_source="instruct" in source.key)
            for file in source.files:
                values = (record.value for record in read_records(file.path, parser.is_header))
                self._rows[file.path] = [
                    value if isinstance(value, str | dict) else {}
                    for value in values
                    if not isinstance(value, NonDataLine)
                ]
        content_hash = hashlib.sha256()
        for file_index, row in dataset.train.index[["file", "row"]].tolist():
            fields = self._parse_row(dataset.train.files[file_index].path, row)
            content_hash.update(json.dumps(fields, sort_keys=True, default=str).encode())
        self.fingerprint = content_hash.hexdigest()

    def get_fields(self, sample: Sample) -> Json:
        """Return a copy of the non-null fields of the row of `sample`. A text file has none."""
        return self._parse_row(sample.file, sample.row)

    def _parse_row(self, path: Path, row: int) -> Json:
        value = self._rows[path][row - 1]
        return drop_nulls(json.loads(value) if isinstance(value, str) else value)

"""Reads the probes that a run recorded."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune.core.errors import UserError
from finetune.core.run_directory import RunDirectory
from model.formats.json_file import Json

if TYPE_CHECKING:
    from torch import Tensor


class ProbeReader:
    """The probes of a run, as `finetune.probes` returns them. `steps` lists the probed steps.

    `steps`, `tensors`, `samples` and `table` are public API.
    """

    def __init__(self, run_dir: Path) -> None:
        self._directories = RunDirectory(run_dir).list_probes()
        self.steps = list(self._directories)

    def tensors(self, step: int, kind: str) -> dict[str, "Tensor"]:
        """Return float32 tensors by layer name.

        `kind` is `weights`, `{train,val}_gradients` or `{train,val}_activations`. Weights and
        gradients have shape (out_features, in_features), and activations (samples, out_features).
        """
        from safetensors.torch import load_file

        return load_file(self._require_file(step, f"{kind}.safetensors"))

    def samples(self, step: int, split: str = "val") -> list[Json]:
        """Return one dict per row of the activations, with `input_ids`, `mask` and `text`."""
        lines = self._require_file(step, f"{split}_data.jsonl").read_bytes().splitlines()
        return [json.loads(line) for line in lines]

    def table(self) -> Any:
        """Return a pyarrow table with the columns step, layer, tensor, metric and value.

        Its `to_pandas()` method converts it to a DataFrame.
        """
        import pyarrow

        return pyarrow.Table.from_pylist(list(self.iterate_metrics()))

    def iterate_metrics(self, steps: list[int] | None = None) -> Iterator[Json]:
        """Yield the rows of `table` as dicts, for `steps` or by default for all steps."""
        for step in self.steps if steps is None else steps:
            content = json.loads(self._require_file(step, "metrics.json").read_bytes())
            for layer, metrics_by_kind in content["layers"].items():
                for kind, metrics in metrics_by_kind.items():
                    for metric, value in metrics.items():
                        yield {
                            "step": step,
                            "layer": layer,
                            "tensor": kind,
                            "metric": metric,
                            "value": value,
                        }

    def _require_file(self, step: int, file_name: str) -> Path:
        if step not in self._directories:
            raise UserError(f"Step {step} was not probed. Available steps: {self.steps}.")
        path = self._directories[step] / file_name
        if not path.is_file():
            available = ", ".join(sorted(file.stem for file in path.parent.iterdir()))
            raise UserError(f"{path} was not stored. Available files: {available}.")
        return path

"""Selects and validates the layers and samples to probe, before any weights are loaded."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from finetune.core.config.sections import ProbeArgs
from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import UserError
from finetune.core.run_directory import RunDirectory
from finetune.data.dataset import Dataset
from finetune.data.samples import Sample
from finetune.data.tokenization import Tokenizer
from finetune.monitoring.probe.pico_names import normalize_layer_name
from model.config import ModelConfig, Shapes

_DEFAULT_SUFFIXES = ("attention.wv", "attention.wo", "feed_forward.w2")
_FLOAT32_BYTES = 4
# Recording writes the weights and both splits' gradients even if `save` omits them, and it keeps
# a second copy of a gradient file while it replaces that file.
_TEMPORARY_WEIGHT_COPIES = 4


@dataclass(frozen=True)
class ProbePlan:
    """The layers and the validation samples that every probe of a run records."""

    args: ProbeArgs
    # The weight shape (out_features, in_features) of each probed layer, by name.
    layers: Shapes
    # The samples of the `val` split, which are the same at every step.
    val_samples: list[Sample]

    def estimate_size(self, samples_per_step: int) -> int:
        """Return the number of bytes that one probe stores on disk."""
        split_count = 2 if self.val_samples else 1
        sample_count = samples_per_step + len(self.val_samples)
        element_counts = {
            "weights": self._count_weight_elements(),
            "gradients": split_count * self._count_weight_elements(),
            "activations": sample_count * sum(shape[0] for shape in self.layers.values()),
        }
        return _FLOAT32_BYTES * sum(element_counts[kind] for kind in set(self.args.save))

    @property
    def temporary_size(self) -> int:
        """The additional bytes of disk space that a probe uses while it is being recorded."""
        return _TEMPORARY_WEIGHT_COPIES * _FLOAT32_BYTES * self._count_weight_elements()

    def _count_weight_elements(self) -> int:
        return sum(math.prod(shape) for shape in self.layers.values())


def plan_probe(
    args: TrainArgs, config: ModelConfig, tokenizer: Tokenizer, dataset: Dataset, resumed: bool
) -> ProbePlan | None:
    """Return the plan, or None if the probe is disabled. Raises `UserError` for invalid keys."""
    probe_args = args.learning_dynamics
    if not probe_args.enable:
        return None
    layers = _select_layers(probe_args, config)
    stored_samples_path = RunDirectory(Path(args.run_dir)).get_probe_path(0) / "val_data.jsonl"
    if resumed and stored_samples_path.is_file():
        # A resumed run keeps the samples of step 0, even if their source file has changed.
        rows = map(json.loads, stored_samples_path.read_bytes().splitlines())
        val_samples = [Sample(np.array(row["input_ids"]), np.array(row["mask"])) for row in rows]
    elif probe_args.eval_data:
        val_samples = _read_val_samples(
            probe_args.eval_data, args, config, tokenizer, dataset.seq_len
        )
    else:
        candidates = dataset.eval if len(dataset.eval) else dataset.train
        val_samples = list(candidates.select_at_most(probe_args.eval_samples, args.seed))
    shortest_train_sample = dataset.train[int(dataset.train.lengths.argmin())]
    _validate_sequence_index(probe_args.sequence_idx, [shortest_train_sample, *val_samples])
    return ProbePlan(probe_args, layers, val_samples)


def _validate_sequence_index(sequence_index: int, samples: list[Sample]) -> None:
    shortest_sample = min(samples, key=lambda sample: len(sample.tokens))
    length = len(shortest_sample.tokens)
    if not -length <= sequence_index < length:
        raise UserError(
            f"learning_dynamics.sequence_idx={sequence_index} is out of range: "
            f"{shortest_sample.origin} gives a sample of {length} tokens. Choose a position that "
            "every sample has, such as -1."
        )


def _select_layers(args: ProbeArgs, config: ModelConfig) -> Shapes:
    """Return the shapes of the linear layers that match `args.layers` and `args.layer_suffixes`."""
    block_count = config.n_layers
    for index in args.layers:
        if not -block_count <= index < block_count:
            raise UserError(
                f"learning_dynamics.layers contains {index}, but the model has {block_count} "
                f"blocks. Use indices from {-block_count} to {block_count - 1}."
            )
    block_indices = {index % block_count for index in args.layers} or range(block_count)
    # An expert processes only the tokens that are routed to it, so it may have no activation at
    # `sequence_idx`.
    candidates = {
        name: shape
        for name, shape in config.get_linear_shapes().items()
        if int(name.split(".")[1]) in block_indices and ".experts." not in name
    }
    suffixes = []
    for requested_suffix in args.layer_suffixes:
        # The leading dot restricts matches to complete components of a name.
        suffix = f".{normalize_layer_name(requested_suffix)}"
        if not any(f".{name}".endswith(suffix) for name in candidates):
            valid_suffixes = ", ".join(dict.fromkeys(name.split(".", 2)[2] for name in candidates))
            raise UserError(
                f"learning_dynamics.layer_suffixes: {requested_suffix} matches none of "
                f"{valid_suffixes}. Use a suffix of one of these names."
            )
        suffixes.append(suffix)
    return {
        name: shape
        for name, shape in candidates.items()
        if f".{name}".endswith(tuple(suffixes) or _DEFAULT_SUFFIXES)
    }


def _read_val_samples(
    path: str, args: TrainArgs, config: ModelConfig, tokenizer: Tokenizer, seq_len: int
) -> list[Sample]:
    """Read `learning_dynamics.eval_data`, which may contain either chats or plain text.

    Both formats are tried, starting with chats if the run trains on chats. If both fail, the error
    of the first attempt is reported.
    """
    data_keys = ("instruct_data", "data") if args.data.instruct_data else ("data", "instruct_data")
    errors = []
    for data_key in data_keys:
        paths: dict[str, Any] = {"instruct_data": (), "data": (), data_key: (path,)}
        data_args = replace(args.data, eval_fraction=0, **paths)
        val_seq_len = seq_len if data_key == "data" else args.seq_len
        try:
            val_args = replace(args, data=data_args, no_eval=True, seq_len=val_seq_len)
            dataset = Dataset(val_args, tokenizer, config, 1)
            dataset.raise_on_errors()
            return list(dataset.train)
        except UserError as error:
            errors.append(error)
    raise UserError(f"learning_dynamics.eval_data: {errors[0]}")

"""Prunes a model one block at a time, while its output directory is being written."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from finetune.conversion.pruning import methods
from finetune.conversion.pruning.calibration import InputCollector
from finetune.conversion.pruning.methods import SparsityTarget
from finetune.core import atomic, hardware
from finetune.core.config.train_args import TrainArgs
from finetune.core.distributed import DistributedContext
from finetune.core.errors import UserError
from finetune.data.dataset import Dataset
from finetune.data.microbatches import Microbatch, split_microbatches
from finetune.data.prompt_config import inherit_prompt_config
from finetune.data.samples import SampleCollection
from finetune.engine.merging import choose_merge_dtype, merge_weights
from finetune.engine.model_builder import build_meta_model, load_module_weights
from finetune.engine.model_source import ModelSource
from finetune.engine.parallel import ParallelConfig
from finetune.engine.source_resolution import load_source_tokenizer
from model.formats.lazy_tensors import LazyTensor, Tensors
from model.layers.expert_linear import ExpertLinear
from model.layers.linear import Linear
from model.ops.cross_entropy import score_labels
from model.packed_batch import PackedBatch, to_device
from model.stacking import list_stored_names

_MAX_MICROBATCH_TOKENS = 2048
# The number of samples for the loss if eval_max_samples is unset.
_DEFAULT_EVAL_SAMPLES = 128


def sparsify_model(
    args: TrainArgs,
    source: ModelSource,
    output_directory: Path,
    method: str,
    target: SparsityTarget,
    calibration_sample_count: int,
    log_info: Callable[[str], None],
) -> tuple[float, float]:
    """Write a pruned copy of `source`, and return the loss before and after pruning.

    The loss is measured on the eval data of `args`, or on its training data if there is none.
    """
    if method not in methods.METHODS:
        raise UserError(f"--method must be one of {', '.join(methods.METHODS)}, got {method}.")
    atomic.require_new_or_empty(output_directory)
    args = replace(args, data=inherit_prompt_config(args.data, source.tokenizer_directory))
    source, tokenizer = load_source_tokenizer(source, args)
    for name, (_, in_features) in source.config.get_linear_shapes().items():
        if target.group_size and in_features % target.group_size:
            raise UserError(
                f"--pattern has groups of {target.group_size}, but {name} has {in_features} input "
                "features. Choose a group size that divides them, or use --sparsity."
            )

    dataset = Dataset(args, tokenizer, source.config, rows_per_step=1)
    dataset.raise_on_errors()
    if method == "magnitude":
        calibration_sample_count = 0
    calibration_samples = dataset.train.select_at_most(calibration_sample_count, args.seed)
    has_eval = len(dataset.eval) > 0
    eval_samples = (dataset.eval if has_eval else dataset.train).select_at_most(
        args.eval_max_samples or _DEFAULT_EVAL_SAMPLES, args.seed + 1
    )
    log_info(
        f"Calibrating on {len(calibration_samples)} samples; the loss is measured on "
        f"{len(eval_samples)} {'eval' if has_eval else 'training'} samples."
    )

    with torch.no_grad(), atomic.create_directory(output_directory) as staging_path:
        pruner = _Pruner(args, source, method, target, calibration_samples, eval_samples, log_info)
        source.directory.write(staging_path, pruner.create_lazy_weights())
        tokenizer.save(staging_path)
        return pruner.compute_losses()


@dataclass
class _Activations:
    """The hidden states of one microbatch between two blocks. They are stored on the host."""

    packed: PackedBatch
    hidden: Tensor


def _split_samples(
    samples: SampleCollection, longrope_threshold: int | None = None
) -> list[Microbatch]:
    """Split `samples` into microbatches for rank 0 of 1."""
    return split_microbatches(list(samples), _MAX_MICROBATCH_TOKENS, 0, 1, longrope_threshold)


class _Pruner:
    """Holds one block in memory at a time, and passes all activations through it."""

    def __init__(
        self,
        args: TrainArgs,
        source: ModelSource,
        method: str,
        target: SparsityTarget,
        calibration_samples: SampleCollection,
        eval_samples: SampleCollection,
        log_info: Callable[[str], None],
    ) -> None:
        self._method = method
        self._target = target
        self._log_info = log_info
        self._device = torch.device(hardware.choose_device(args.device))
        dtype = hardware.DTYPES[hardware.choose_dtype(args.dtype, self._device, source.config)]
        self._parallel_model = build_meta_model(
            source.config, DistributedContext(self._device), ParallelConfig(dtype)
        ).eval()
        self._model = self._parallel_model.model
        self._dense_weights = merge_weights(source, choose_merge_dtype(source))
        self._pruned_weights: Tensors = {}
        self._pruned_block_count = 0

        self._eval_microbatches = _split_samples(eval_samples, source.config.longrope_threshold)
        eval_batches = [microbatch.packed for microbatch in self._eval_microbatches]
        calibration_batches = []
        if len(calibration_samples):
            # Prefixes are not shared, because a token must count once for each of its samples.
            calibration_batches = [
                PackedBatch.from_sequences([sample.tokens for sample in microbatch.samples])
                for microbatch in _split_samples(calibration_samples)
                if microbatch.samples
            ]
        load_module_weights(self._parallel_model, "tok_embeddings", self._dense_weights)
        self._calibration_activations = self._embed_batches(calibration_batches)
        self._dense_activations = self._embed_batches(eval_batches)
        self._pruned_activations = self._embed_batches(eval_batches)
        hardware.retain_freed_memory()

    def _embed_batches(self, batches: list[PackedBatch]) -> list[_Activations]:
        return [_Activations(packed, self._model.embed_tokens(packed).cpu()) for packed in batches]

    def create_lazy_weights(self) -> Tensors:
        """Return the output weights. Reading a projection prunes its block, so read in order."""
        weights = dict(self._dense_weights)
        for linear_name in self._model.config.get_linear_shapes():
            name = f"{linear_name}.weight"
            dense = weights[name]
            weights[name] = LazyTensor(dense.shape, dense.dtype, partial(self._read_weight, name))
        return weights

    def _read_weight(self, name: str) -> Tensor:
        block_index = int(name.split(".")[1])
        while self._pruned_block_count <= block_index:
            self._prune_block(self._pruned_block_count)
            self._pruned_block_count += 1
        return self._pruned_weights.pop(name).read()

    def _prune_block(self, block_index: int) -> None:
        block = self._model.blocks[block_index]
        prefix = f"layers.{block_index}"
        load_module_weights(self._parallel_model, prefix, self._dense_weights)
        self._advance_activations(block_index, self._dense_activations)
        collector = InputCollector(self._method)
        for activations in self._calibration_activations:
            self._run_block(block_index, activations, collector)
        linears = {
            name: module
            for name, module in block.named_modules(prefix=prefix)
            if isinstance(module, Linear | ExpertLinear)
        }
        summaries = []
        for module_name, linear in linears.items():
            stored_names = list_stored_names(self._model, f"{module_name}.weight")
            matrices = linear.weight.chunk(len(stored_names))
            zero_count = 0
            for index, (name, matrix) in enumerate(zip(stored_names, matrices, strict=True)):
                dense = self._dense_weights[name]
                pruned = methods.prune_weight(
                    self._method,
                    dense.read().to(self._device),
                    collector.statistics.get((linear, index)),
                    self._target,
                ).to(dense.dtype)
                matrix.copy_(pruned)
                self._pruned_weights[name] = LazyTensor.from_tensor(pruned.cpu())
                zero_count += int((pruned == 0).sum())
            sparsity = zero_count / linear.weight.numel()
            summaries.append(f"{module_name.split('.', 3)[3]} {sparsity:.1%}")
        self._log_info(f"{prefix}: {', '.join(summaries)}")
        self._advance_activations(block_index, self._pruned_activations)
        self._advance_activations(block_index, self._calibration_activations)
        block.to("meta")

    def _run_block(
        self, block_index: int, activations: _Activations, collector: InputCollector | None = None
    ) -> Tensor:
        model = self._model
        metadata = (collector or model.select_backend()).build_metadata(
            model.config, activations.packed, self._device, model.dtype
        )
        cos, sin = metadata.rotations[block_index]
        return model.blocks[block_index](activations.hidden.to(self._device), cos, sin, metadata)

    def _advance_activations(self, block_index: int, all_activations: list[_Activations]) -> None:
        for activations in all_activations:
            activations.hidden = self._run_block(block_index, activations).cpu()

    def compute_losses(self) -> tuple[float, float]:
        """Return the dense and the pruned model's loss. All blocks must have been pruned."""
        load_module_weights(self._parallel_model, "norm", self._dense_weights)
        if self._model.output is not None:
            load_module_weights(self._parallel_model, "output", self._dense_weights)
        dense_loss = self._compute_loss(self._dense_activations)
        pruned_loss = self._compute_loss(self._pruned_activations)
        return dense_loss, pruned_loss

    def _compute_loss(self, all_activations: list[_Activations]) -> float:
        model = self._model
        total = 0.0
        for microbatch, activations in zip(self._eval_microbatches, all_activations, strict=True):
            hidden = activations.hidden[microbatch.logit_indices].to(self._device)
            hidden = model.norm(hidden, model.select_backend())
            labels = to_device(microbatch.labels, self._device)
            logprobs, _ = score_labels(hidden, model.output_weight, labels)
            total -= logprobs.sum().item()
        return total / sum(len(microbatch.labels) for microbatch in self._eval_microbatches)

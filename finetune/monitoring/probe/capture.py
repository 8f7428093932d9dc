"""Records activations, weights and gradients of the model in training, without side effects."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from finetune.core import atomic
from finetune.core.run_directory import RunDirectory
from finetune.data.microbatches import Microbatch
from finetune.data.samples import Sample
from finetune.data.tokenization import Tokenizer
from finetune.engine.forward import run_forward
from finetune.engine.scoring import Scorer
from finetune.monitoring.probe.layer_metrics import compute_layer_metrics
from finetune.monitoring.probe.metrics import compute_lora_metrics
from finetune.monitoring.probe.plan import ProbePlan
from model.formats.json_file import Json
from model.formats.lazy_tensors import LazyTensor, Tensors, open_tensors, write_tensors
from model.layers.linear import Linear, merge_lora_weight

# The fields of `ModelConfig` that are stored under "model" in metrics.json.
_MODEL_SIZE_FIELDS = ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim")
# By layer name: the input X (tokens, in_features) and the output gradient D (tokens, out_features),
# both on the CPU. The weight gradient is `D.T @ X`.
_GradientFactors = dict[str, tuple[Tensor, Tensor]]


class Probe:
    """Records the layers of `plan` in `run_dir/learning_dynamics`, one directory per step."""

    def __init__(
        self, plan: ProbePlan, scorer: Scorer, tokenizer: Tokenizer, run_dir: RunDirectory
    ) -> None:
        self._plan = plan
        self._scorer = scorer
        self._tokenizer = tokenizer
        self._run_dir = run_dir
        self._parallel_model = scorer.parallel_model
        self._distributed = scorer.parallel_model.distributed
        model = scorer.parallel_model.model
        self._linears = {name: cast(Linear, model.get_submodule(name)) for name in plan.layers}
        self._linear_names = {linear: name for name, linear in self._linears.items()}

    def record(self, step: int, train_samples: list[Sample]) -> None:
        """Write the probe directory of `step` atomically. Collective operation.

        All ranks must pass the same `train_samples`.
        """
        distributed = self._distributed
        directory = self._run_dir.get_probe_path(step)
        staging_path = atomic.get_staging_path(directory)
        distributed.run_on_rank_zero(lambda: atomic.create_staging_directory(directory))
        try:
            with self._scorer.eval_mode(gradients=True):
                for split, samples in (("train", train_samples), ("val", self._plan.val_samples)):
                    if samples:
                        self._record_split(staging_path, split, samples)
            lora_metrics: Json = {}
            self._write_layer_tensors(
                staging_path / "weights.safetensors",
                partial(self._compute_effective_weight, lora_metrics),
            )
            # This barrier ensures that rank 0 has written its files before other ranks read them.
            distributed.run_on_all_ranks(lambda: None)
            metrics = self._compute_metrics(staging_path, step) if self._plan.args.metrics else {}
            for name, values in lora_metrics.items():
                metrics.setdefault(name, {})["lora"] = values
            distributed.run_on_rank_zero(lambda: self._commit_directory(directory, step, metrics))
        finally:
            if distributed.is_rank_zero:
                atomic.discard_staged(directory)

    def _record_split(self, staging_path: Path, split: str, samples: list[Sample]) -> None:
        """Write the gradients, activations and samples of one split. Collective operation."""
        distributed = self._distributed
        gradients_path = staging_path / f"{split}_gradients.safetensors"
        target_count = sum(int(sample.mask.sum()) for sample in samples)
        global_batch_size = self._plan.args.batch_size * distributed.world_size
        local_indices: list[int] = []
        local_activations: list[Tensor] = []
        for start in range(0, len(samples), global_batch_size):
            for microbatch in self._parallel_model.split_microbatches(
                samples[start : start + global_batch_size], self._scorer.max_microbatch_tokens
            ):
                activations, factors = self._run_forward_backward(microbatch)
                local_indices += [start + index for index in microbatch.sample_ids]
                local_activations.append(activations)
                # The file holds the running sum, so only one layer's gradient is in memory.
                has_previous_sums = distributed.is_rank_zero and gradients_path.exists()
                previous_sums = open_tensors(gradients_path) if has_previous_sums else {}
                self._write_layer_tensors(
                    gradients_path,
                    partial(self._accumulate_gradient, factors, previous_sums, target_count),
                )
        indices = torch.cat(distributed.all_gather(torch.tensor(local_indices, dtype=torch.int64)))
        activations = torch.cat(distributed.all_gather(torch.cat(local_activations))).cpu()
        activations = activations[indices.argsort()]
        if distributed.is_rank_zero:
            self._write_activations(staging_path / f"{split}_activations.safetensors", activations)
            self._write_samples(staging_path / f"{split}_data.jsonl", samples)

    def _run_forward_backward(self, microbatch: Microbatch) -> tuple[Tensor, _GradientFactors]:
        """Return the activations at `sequence_idx` and the gradient factors. Collective operation.

        The activations of all layers are concatenated to shape (samples, sum of out_features).
        """
        sequence_index = self._plan.args.sequence_idx
        token_indices = [int(indices[sequence_index]) for indices in microbatch.token_indices]
        activations: dict[str, Tensor] = {}
        factors: _GradientFactors = {}

        def capture_layer(linear: Linear, inputs: Tensor, outputs: Tensor, columns: slice) -> None:
            name = self._linear_names.get(linear)
            if name is None:
                return
            activations[name] = outputs.detach()[token_indices, columns].float()
            inputs = inputs.detach()

            def store_factors(output_gradient: Tensor) -> None:
                factors[name] = (inputs.cpu(), output_gradient[:, columns].to("cpu", copy=True))

            # Without `requires_grad_`, a frozen layer that precedes all adapters gets no gradient.
            outputs.requires_grad_().register_hook(store_factors)

        self._scorer.before_microbatch()
        self._parallel_model.set_gradient_accumulation(False)
        output = run_forward(self._parallel_model, microbatch, hook=capture_layer)
        loss, _ = output.compute_cross_entropy()
        loss.backward()
        self._parallel_model.zero_grad()
        return torch.cat([activations[name] for name in self._plan.layers], dim=1), factors

    def _accumulate_gradient(
        self, factors: _GradientFactors, previous_sums: Tensors, target_count: int, name: str
    ) -> Tensor:
        """Return layer `name`'s gradient of the mean loss plus its previous sum, on the CPU.

        The layer's entry is removed from `factors`. Collective operation.
        """
        device = self._distributed.device
        inputs, output_gradient = (factor.to(device) for factor in factors.pop(name))
        if inputs.dtype == torch.float16:
            # The sum over tokens can overflow float16.
            local_gradient = output_gradient.float().T @ inputs.float()
        else:
            local_gradient = output_gradient.T @ inputs
        gradient = self._distributed.all_reduce_sum(local_gradient.float()).div_(target_count).cpu()
        if previous_sums:
            gradient.add_(previous_sums[name].read())
        return gradient

    def _compute_effective_weight(self, lora_metrics: Json, name: str) -> Tensor:
        """Return layer `name`'s unsharded weight with its adapter merged. Collective operation.

        Rank 0 also stores the adapter's metrics in `lora_metrics[name]`, if metrics are enabled.
        """
        linear = self._linears[name]
        all_gather = self._parallel_model.all_gather_parameter
        base_weight = linear.quantizer.dequantize(all_gather(linear.weight), torch.float32)
        if not linear.lora:
            return base_weight
        lora_a = all_gather(linear.lora_A.weight)
        lora_b = all_gather(linear.lora_B.weight)
        weight = merge_lora_weight(base_weight, lora_a, lora_b, linear.lora.scaling, linear.masked)
        if self._distributed.is_rank_zero and self._plan.args.metrics:
            lora_metrics[name] = compute_lora_metrics(base_weight, weight, lora_a, lora_b)
        return weight

    def _write_layer_tensors(self, path: Path, compute_tensor: Callable[[str], Tensor]) -> None:
        """Write `compute_tensor(name)` for each layer, one at a time. Collective operation.

        Only rank 0 writes, but all ranks call `compute_tensor` because it runs a collective.
        """
        tensors = {
            name: LazyTensor(shape, torch.float32, partial(compute_tensor, name))
            for name, shape in self._plan.layers.items()
        }
        if self._distributed.is_rank_zero:
            # `compute_tensor` may read the existing file at `path`.
            temporary_path = path.with_suffix(".new")
            write_tensors(temporary_path, tensors)
            temporary_path.replace(path)
        else:
            for tensor in tensors.values():
                tensor.read()

    def _write_activations(self, path: Path, activations: Tensor) -> None:
        layers = self._plan.layers
        layer_activations = activations.split([shape[0] for shape in layers.values()], dim=1)
        tensors = {
            name: LazyTensor.from_tensor(tensor)
            for name, tensor in zip(layers, layer_activations, strict=True)
        }
        write_tensors(path, tensors)

    def _write_samples(self, path: Path, samples: list[Sample]) -> None:
        with path.open("w", encoding="utf-8") as file:
            for sample in samples:
                token_ids = sample.tokens.tolist()
                record = {
                    "input_ids": token_ids,
                    "mask": sample.mask.tolist(),
                    "text": self._tokenizer.decode(token_ids, keep_control_tokens=True),
                }
                file.write(json.dumps(record) + "\n")

    def _compute_metrics(self, staging_path: Path, step: int) -> Json:
        """Return the metrics of all layers, which the ranks divide. Collective operation."""
        distributed = self._distributed
        config = self._parallel_model.model.config
        initial_directory = staging_path if step == 0 else self._run_dir.get_probe_path(0)
        local_metrics = distributed.run_on_all_ranks(
            lambda: compute_layer_metrics(staging_path, initial_directory, config, distributed)
        )
        metrics: Json = {}
        for rank_metrics in distributed.all_gather_json(local_metrics):
            metrics |= rank_metrics
        return metrics

    def _commit_directory(self, directory: Path, step: int, metrics: Json) -> None:
        """Write metrics.json, delete the tensors that `save` omits, and commit the staged files."""
        staging_path = atomic.get_staging_path(directory)
        config = self._parallel_model.model.config
        model_sizes = {field: getattr(config, field) for field in _MODEL_SIZE_FIELDS}
        content = {"step": step, "model": model_sizes, "layers": metrics}
        (staging_path / "metrics.json").write_text(json.dumps(content))
        for file in staging_path.glob("*.safetensors"):
            if not file.stem.endswith(self._plan.args.save):
                file.unlink()
        atomic.commit_staged(directory)

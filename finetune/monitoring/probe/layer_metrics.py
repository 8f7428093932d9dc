"""Computes the metrics of each layer and attention head from the tensor files of a probe."""

from pathlib import Path

import torch
from torch import Tensor

from finetune.core.distributed import DistributedContext
from finetune.monitoring.probe.metrics import (
    compute_matrix_metrics,
    compute_product_singular_values,
    compute_similarity_metrics,
)
from model.config import ModelConfig
from model.formats.json_file import Json
from model.formats.lazy_tensors import Tensors, open_tensors

_TENSOR_KINDS = (
    "weights",
    "train_gradients",
    "val_gradients",
    "train_activations",
    "val_activations",
)
# The lazy tensors of one probe, by tensor kind and then by layer name.
_ProbeTensors = dict[str, Tensors]


def compute_layer_metrics(
    directory: Path, initial_directory: Path, config: ModelConfig, distributed: DistributedContext
) -> Json:
    """Return the metrics of the probe in `directory`, by layer name and then by tensor kind.

    Each rank computes every `world_size`-th layer, without communication. Activations are compared
    with those in `initial_directory`, the probe of step 0, if they were stored.
    """
    current = _open_probe_tensors(directory)
    initial = _open_probe_tensors(initial_directory)
    device = distributed.device
    metrics: Json = {}
    for name in list(current["weights"])[distributed.rank :: distributed.world_size]:
        tensors = {kind: layers[name].read().to(device) for kind, layers in current.items()}
        metrics[name] = {kind: compute_matrix_metrics(tensor) for kind, tensor in tensors.items()}
        if "val_activations" in current and name in initial.get("val_activations", {}):
            initial_activations = initial["val_activations"][name].read().to(device)
            metrics[name]["val_activations"] |= compute_similarity_metrics(
                initial_activations, tensors["val_activations"]
            )
        # The rank that has `wo` also computes the OV circuits, if `wv` is probed too.
        attention_name = name.removesuffix(".wo")
        if f"{attention_name}.wv" in current["weights"]:
            metrics |= _compute_ov_circuit_metrics(attention_name, current, initial, config, device)
    return metrics


def _open_probe_tensors(directory: Path) -> _ProbeTensors:
    paths = {kind: directory / f"{kind}.safetensors" for kind in _TENSOR_KINDS}
    return {kind: open_tensors(path) for kind, path in paths.items() if path.is_file()}


def _compute_ov_circuit_metrics(
    attention_name: str,
    current: _ProbeTensors,
    initial: _ProbeTensors,
    config: ModelConfig,
    device: torch.device,
) -> Json:
    """Return the metrics of each head's OV circuit, under `<attention_name>.ov.<head index>`.

    The circuit is the head's columns of `wo` times its rows of `wv`. It has shape (dim, dim), and
    maps the residual stream to itself.
    """

    def read_heads(probe: _ProbeTensors, kind: str, projection: str, dim: int) -> list[Tensor]:
        """Return one slice along `dim` per query head, or `[]` if the tensor was not stored."""
        lazy_tensor = probe.get(kind, {}).get(f"{attention_name}.{projection}")
        if lazy_tensor is None:
            return []
        heads = lazy_tensor.read().to(device).split(config.head_dim, dim)
        # With grouped-query attention, consecutive query heads share one value head.
        group_size = config.n_heads // len(heads)
        return [head for head in heads for _ in range(group_size)]

    def compute_head_outputs(probe: _ProbeTensors) -> list[Tensor]:
        """Return each circuit's output on the `val` samples, with shape (samples, dim)."""
        values = read_heads(probe, "val_activations", "wv", dim=1)
        wo_heads = read_heads(probe, "weights", "wo", dim=1)
        return [value @ wo.T for value, wo in zip(values, wo_heads, strict=False)]

    wo_heads = read_heads(current, "weights", "wo", dim=1)
    wv_heads = read_heads(current, "weights", "wv", dim=0)
    head_metrics = [
        {"weights": compute_matrix_metrics(wo @ wv, compute_product_singular_values(wo, wv))}
        for wo, wv in zip(wo_heads, wv_heads, strict=True)
    ]
    # A list of outputs is empty if its probe lacks the weights or the `val` activations.
    for metrics, initial_output, current_output in zip(
        head_metrics, compute_head_outputs(initial), compute_head_outputs(current), strict=False
    ):
        metrics["val_activations"] = compute_similarity_metrics(initial_output, current_output)
    return {f"{attention_name}.ov.{index}": metrics for index, metrics in enumerate(head_metrics)}

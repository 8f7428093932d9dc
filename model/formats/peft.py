"""PEFT's adapter directory, which transformers and vLLM read."""

import math
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from model.config import EMBEDDINGS, FUSED_PROJECTIONS, ModelConfig, get_projection_name
from model.errors import ModelError
from model.formats import hf
from model.formats.adapter import Adapter
from model.formats.json_file import Json, read_json, write_json
from model.formats.lazy_tensors import LazyTensor, Tensors, open_tensors, write_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_NAME_PREFIX = "base_model.model."
# With any of these options, the update is not `scaling * B @ A` added to the stored base weights.
_UNSUPPORTED_OPTIONS = ("use_dora", "layer_replication", "alora_invocation_tokens")
_SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva")

# (A, B) by layer name. A is (rank, in_features), and B is (out_features, rank).
LoraPairs = dict[str, tuple[Tensor, Tensor]]


def pop_lora_pairs(tensors: Tensors) -> LoraPairs:
    """Remove the LoRA matrices from `tensors` and read them. They fit in memory together."""
    layers = [name.removesuffix(".lora_A.weight") for name in tensors if ".lora_A." in name]
    return {
        layer: (
            tensors.pop(f"{layer}.lora_A.weight").read(),
            tensors.pop(f"{layer}.lora_B.weight").read(),
        )
        for layer in layers
    }


def _flatten_lora_pairs(pairs: LoraPairs) -> Tensors:
    tensors: Tensors = {}
    for layer, (lora_a, lora_b) in pairs.items():
        tensors[f"{layer}.lora_A.weight"] = LazyTensor.from_tensor(lora_a)
        tensors[f"{layer}.lora_B.weight"] = LazyTensor.from_tensor(lora_b)
    return tensors


def fuse_lora_pairs(pairs: LoraPairs, config: ModelConfig) -> LoraPairs:
    """Combine the pairs of layers that the family stores fused, in place, and return `pairs`.

    The A matrices are concatenated and B is block-diagonal, so the ranks add up.
    """
    for fused_layer, row_counts in hf.iterate_fused_layers(config):
        members = {layer: pairs.pop(layer) for layer in row_counts if layer in pairs}
        if not members:
            continue
        _, first_b = next(iter(members.values()))
        # A layer without an adapter contributes zero rows to B, and no columns.
        b_blocks = [
            members[layer][1] if layer in members else first_b.new_zeros(row_count, 0)
            for layer, row_count in row_counts.items()
        ]
        fused_a = torch.cat([lora_a for lora_a, _ in members.values()])
        pairs[fused_layer] = (fused_a, torch.block_diag(*b_blocks))
    return pairs


def write_adapter(
    directory: Path, adapter: Adapter, config: ModelConfig, base_name: str, commit: str | None
) -> None:
    """Write `adapter` to `directory`. `base_name` and `commit` identify its base model to PEFT."""
    lora_config = adapter.config
    # After the pairs are removed, only trained embeddings remain.
    embeddings = dict(adapter.tensors)
    pairs = fuse_lora_pairs(pop_lora_pairs(embeddings), config)
    _add_missing_expert_pairs(pairs, config, lora_config.rank)
    if embeddings:
        # PEFT unties the modules that it saves, so it needs both tensors.
        embeddings = {name: embeddings.get(name, embeddings[EMBEDDINGS[0]]) for name in EMBEDDINGS}
    stored = hf.rename_to_stored(_flatten_lora_pairs(pairs) | embeddings, config)
    write_tensors(
        directory / WEIGHTS_FILE, {_NAME_PREFIX + name: tensor for name, tensor in stored.items()}
    )

    ranks_by_module = {
        name.split(".")[-3]: tensor.shape[0]
        for name, tensor in stored.items()
        if ".lora_A." in name
    }
    # Fused layers have a multiple of the adapter's rank.
    rank_pattern = {
        module: rank for module, rank in ranks_by_module.items() if rank != lora_config.rank
    }
    alpha_pattern = {
        module: _compute_alpha(lora_config.scaling, rank) for module, rank in rank_pattern.items()
    }
    peft_config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_name,
        "revision": commit,
        "r": lora_config.rank,
        "lora_alpha": _compute_alpha(lora_config.scaling, lora_config.rank),
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "lora_dropout": lora_config.dropout,
        "target_modules": sorted(ranks_by_module),
        "modules_to_save": ["embed_tokens", "lm_head"] if embeddings else None,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(directory / CONFIG_FILE, peft_config)


def _add_missing_expert_pairs(pairs: LoraPairs, config: ModelConfig, rank: int) -> None:
    """Add a zero pair for each projection of an adapted expert that has no pair.

    transformers stacks the experts of a block, and PEFT loads their adapters correctly only if all
    three projections are adapted.
    """
    shapes = config.get_linear_shapes()
    for layer, (lora_a, _) in list(pairs.items()):
        if ".experts." not in layer:
            continue
        expert = layer.rpartition(".")[0]
        for name in (f"{expert}.w1", f"{expert}.w2", f"{expert}.w3"):
            if name not in pairs:
                out_features, in_features = shapes[name]
                pairs[name] = (
                    lora_a.new_zeros(rank, in_features),
                    lora_a.new_zeros(out_features, rank),
                )


def _compute_alpha(scaling: float, rank: int) -> float:
    alpha = float(scaling * rank)
    return int(alpha) if alpha.is_integer() else alpha


def read_adapter(
    directory: Path, config: ModelConfig, load_base_weights: Callable[[], Tensors]
) -> Adapter:
    """Read a PEFT adapter, and convert it to native layers with one rank and one scaling.

    `load_base_weights` is called only if the adapter stores either the embeddings or the output
    layer, and the other one must be copied from the base.
    """
    peft_config = _read_peft_config(directory / CONFIG_FILE)
    stored = {
        name.removeprefix(_NAME_PREFIX): tensor
        for name, tensor in open_tensors(directory / WEIGHTS_FILE).items()
    }
    scaling = _compute_scaling(peft_config, None, peft_config["r"])
    pairs: LoraPairs = {}
    for name, (stored_a, stored_b) in pop_lora_pairs(stored).items():
        target = _get_target_name(name, stored_b, config)
        layer_pairs = _split_expert_pair(name, target, stored_a, stored_b, config)
        for layer, (lora_a, lora_b) in layer_pairs.items():
            layer_scaling = _compute_scaling(peft_config, target, len(lora_a))
            pairs[layer] = (lora_a, lora_b * (layer_scaling / scaling))
    pairs = pop_lora_pairs(hf.rename_from_stored(_flatten_lora_pairs(pairs), config))
    _split_fused_pairs(pairs, config)
    _validate_pair_shapes(pairs, config, directory)
    _pad_to_uniform_rank(pairs, config)
    tensors = _flatten_lora_pairs(pairs) | hf.rename_from_stored(stored, config)

    # `modules_to_save` trains a copy of a module, which unties it unless `ensure_weight_tying`.
    is_untied = not config.tie_embeddings or (
        peft_config.get("modules_to_save") and not peft_config.get("ensure_weight_tying")
    )
    missing_names = [name for name in EMBEDDINGS if name not in tensors]
    if len(missing_names) == 1 and is_untied:
        (missing_name,) = missing_names
        base_weights = load_base_weights()
        tensors[missing_name] = base_weights.get(missing_name, base_weights[EMBEDDINGS[0]])
    return Adapter.from_tensors(tensors, scaling, config, directory / WEIGHTS_FILE)


def _read_peft_config(path: Path) -> Json:
    peft_config = read_json(path)
    peft_type = peft_config.get("peft_type")
    if peft_type != "LORA":
        raise ModelError(f"{path}: peft_type={peft_type!r} is not supported. Expected 'LORA'.")
    for key in _UNSUPPORTED_OPTIONS:
        if peft_config.get(key):
            raise ModelError(f"{path}: {key}={peft_config[key]!r} is not supported.")
    initialization = peft_config.get("init_lora_weights", True)
    if initialization not in _SUPPORTED_INITIALIZATIONS:
        raise ModelError(
            f"{path}: init_lora_weights={initialization!r} is not supported. "
            f"Expected one of {_SUPPORTED_INITIALIZATIONS}."
        )
    return peft_config


def _compute_scaling(peft_config: Json, target: str | None, rank: int) -> float:
    """Return PEFT's scaling for the module or parameter `target`, or the default for None."""
    alpha = peft_config["lora_alpha"]
    for pattern, pattern_alpha in (peft_config.get("alpha_pattern") or {}).items():
        if target and re.fullmatch(rf"(.*\.)?({pattern})", target):
            alpha = pattern_alpha
            break
    return alpha / (math.sqrt(rank) if peft_config.get("use_rslora") else rank)


def _get_target_name(stored_name: str, lora_b: Tensor, config: ModelConfig) -> str:
    """Return the name by which PEFT's config refers to the layer stored as `stored_name`.

    PEFT stores an adapter of stacked experts under the module's name, not the parameter's.
    """
    match = re.fullmatch(r"(.*\.experts)(\.base_layer)?", stored_name)
    if not match:
        return stored_name
    module, base_layer_suffix = match.groups()
    if base_layer_suffix or len(lora_b) != config.dim:
        return f"{module}.gate_up_proj"
    return f"{module}.down_proj"


def _split_expert_pair(
    stored_name: str, target: str, lora_a: Tensor, lora_b: Tensor, config: ModelConfig
) -> LoraPairs:
    """Split an adapter of stacked experts by expert and projection. Any other is unchanged."""
    experts = next((layer.experts for layer in config.layers if layer.experts), None)
    module, _, parameter = target.rpartition(".")
    if not experts or not module.endswith(".experts"):
        return {stored_name: (lora_a, lora_b)}
    stacked_a = lora_a.unflatten(0, (experts.count, -1))  # (experts, rank, in_features)
    stacked_b = lora_b.unflatten(1, (-1, experts.count))  # (out_features, rank, experts)
    projections = ("w2",) if parameter == "down_proj" else FUSED_PROJECTIONS["gate_up_proj"]
    pairs: LoraPairs = {}
    for expert_index in range(experts.count):
        b_chunks = stacked_b[..., expert_index].chunk(len(projections))
        for projection, b_chunk in zip(projections, b_chunks, strict=True):
            pairs[f"{module}.{expert_index}.{projection}"] = (stacked_a[expert_index], b_chunk)
    return pairs


def _split_fused_pairs(pairs: LoraPairs, config: ModelConfig) -> None:
    """Replace the pair of each fused layer with one pair per native layer."""
    for fused_layer, row_counts in hf.iterate_fused_layers(config):
        if fused_layer not in pairs or len(pairs[fused_layer][1]) != sum(row_counts.values()):
            continue
        fused_a, fused_b = pairs.pop(fused_layer)
        b_chunks = fused_b.split(list(row_counts.values()))
        for layer, b_chunk in zip(row_counts, b_chunks, strict=True):
            # If B is block-diagonal, each layer needs only its nonzero columns.
            columns = b_chunk.any(0) if fused_b.any() else slice(None)
            pairs[layer] = (fused_a[columns], b_chunk[:, columns])


def _validate_pair_shapes(pairs: LoraPairs, config: ModelConfig, directory: Path) -> None:
    shapes = config.get_linear_shapes()
    for layer, (lora_a, lora_b) in pairs.items():
        if layer not in shapes:
            raise ModelError(f"{directory} adapts {layer}, which is not a projection of the model.")
        update_shape = (len(lora_b), lora_a.shape[1])
        if update_shape != shapes[layer]:
            raise ModelError(
                f"{directory} was trained on a different base model: its update of {layer} has "
                f"shape {update_shape}, but the model expects {shapes[layer]}."
            )


def _pad_to_uniform_rank(pairs: LoraPairs, config: ModelConfig) -> None:
    """Zero-pad `pairs` to one rank, and to every block for each adapted projection type."""
    rank = max((len(lora_a) for lora_a, _ in pairs.values()), default=0)
    adapted_projections = {get_projection_name(name) for name in pairs}
    for name, (out_features, in_features) in config.get_linear_shapes().items():
        if get_projection_name(name) in adapted_projections:
            empty_pair = (torch.zeros(0, in_features), torch.zeros(out_features, 0))
            lora_a, lora_b = pairs.get(name, empty_pair)
            padding = rank - len(lora_a)
            pairs[name] = (
                functional.pad(lora_a, (0, 0, 0, padding)),
                functional.pad(lora_b, (0, padding)),
            )

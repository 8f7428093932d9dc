"""Maps a model's parameters to the tensors that files store.

Files and `ModelConfig`'s shapes have one tensor per expert and projection, such as
`layers.0.feed_forward.experts.7.w3.lora_A.weight`. In the model that tensor is a range of rows of
`layers.0.feed_forward.experts.gate_up.lora_A.weight`. Any other parameter is stored as itself.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from torch import Tensor, nn

from model.layers.expert_linear import ExpertLinear

_EXPERTS = ".experts."


class StoredShard(NamedTuple):
    """The `rows` of the stored tensor `name`. `tensor` is a view of them, and may be empty."""

    name: str
    rows: range
    tensor: Tensor


def list_stored_names(model: nn.Module, parameter_name: str) -> list[str]:
    """Return the names of the equal-sized tensors whose rows, in order, form a parameter."""
    owner, separator, remainder = parameter_name.partition(_EXPERTS)
    if not separator:
        return [parameter_name]
    group, _, suffix = remainder.partition(".")
    linear = cast(ExpertLinear, model.get_submodule(f"{owner}{_EXPERTS}{group}"))
    projections = linear.projections if suffix == "weight" else linear.adapted_projections
    return [
        f"{owner}{_EXPERTS}{expert_index}.{projection}.{suffix}"
        for expert_index in range(linear.expert_count)
        for projection in projections
    ]


def split_shard(
    shard: Tensor, first_row: int, row_count: int, stored_names: Sequence[str]
) -> Iterator[StoredShard]:
    """Yield the part of each stored tensor that `shard` holds.

    `shard` starts at `first_row` of a parameter that has `row_count` rows.
    """
    stored_rows = range(row_count // len(stored_names))
    for index, name in enumerate(stored_names):
        offset = index * len(stored_rows) - first_row
        rows = stored_rows[max(-offset, 0) : max(len(shard) - offset, 0)]
        start = max(offset, 0)
        yield StoredShard(name, rows, shard[start : start + len(rows)])

"""Tiled attention as one operator, so that a block compiles on a CPU whatever its tiles are."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model.ops.attention import tiled
from model.packed_batch import PackedBatch


@dataclass(frozen=True)
class OpaquePlan:
    """An `AttentionPlan` for a CPU. The operator plans the tiles when it runs."""

    # (tokens, 2): each token's `positions` and `visible_until`.
    tree: Tensor
    window: int | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """See `AttentionPlan.attend`."""
        return _attend(query, key, value, self.tree, self.window)


def build_plan(packed: PackedBatch, window: int | None) -> OpaquePlan:
    """Describe the prefix tree of `packed` as a tensor."""
    tree = np.stack([packed.positions, packed.visible_until], 1, dtype=np.int64)
    return OpaquePlan(torch.from_numpy(tree), window)


# All blocks of a microbatch, in both passes, need the same plan for each window.
@lru_cache(maxsize=2)
def _get_tiled_plan(tree: bytes, window: int | None, dtype: torch.dtype) -> tiled.TiledPlan:
    positions, visible_until = np.frombuffer(tree, np.int64).reshape(-1, 2).T
    unused = np.zeros_like(positions)
    packed = PackedBatch(unused, positions, visible_until, unused)
    return tiled.build_plan(packed, window, torch.device("cpu"), dtype)


@torch.library.custom_op("finetune::attend", mutates_args=())
def _attend(query: Tensor, key: Tensor, value: Tensor, tree: Tensor, window: int | None) -> Tensor:
    plan = _get_tiled_plan(tree.numpy().tobytes(), window, query.dtype)
    operands = tiled.arrange_operands(query, key, value, plan)
    return tiled.compute_output(operands, query.shape, plan).contiguous()


@torch.library.custom_op("finetune::attend_backward", mutates_args=())
def _attend_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, tree: Tensor, window: int | None
) -> list[Tensor]:
    plan = _get_tiled_plan(tree.numpy().tobytes(), window, query.dtype)
    gradients = tiled.compute_gradients(grad, tiled.arrange_operands(query, key, value, plan), plan)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:-1])
    ctx.window = inputs[-1]


def _compute_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(grad, *ctx.saved_tensors, ctx.window), None, None


_attend.register_autograd(_compute_gradients, setup_context=_save_inputs)
_attend.register_fake(lambda query, *_: query.new_empty(query.shape))
_attend_backward.register_fake(lambda _, *inputs: [x.new_empty(x.shape) for x in inputs[:3]])

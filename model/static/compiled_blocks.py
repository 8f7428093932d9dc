"""Runs blocks through compiled code that all layers share, or eagerly if that code fails."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from model.layers.block import Block
from model.ops import compilation, private_torch
from model.ops.fast import FastBackend
from model.ops.metadata import AttentionPlan, ForwardMetadata
from model.static import verification
from model.static.tensors import list_tensors

_compiled_block = compilation.TrackedFunction(Block.compute_output)


class BlockCompiler:
    """Compiles each kind of block on first use, and checks that code against the eager block.

    The check and the fallback are local to a block. So a rank whose compiler fails runs the same
    collective operations as the others.

    Attributes:
        has_failed: Whether compiled code failed or gave a wrong result. Blocks then run eagerly.
    """

    def __init__(self) -> None:
        self.has_failed = False
        self._verified_graphs: set[object] = set()

    def run_block(
        self,
        get_eager_plans: Callable[[], Mapping[int | None, AttentionPlan]],
        block: Block,
        hidden: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        metadata: ForwardMetadata,
    ) -> Tensor:
        """With `get_eager_plans` bound, this is a `BlockExecutor`. Gradients must be enabled."""

        def run_compiled(hidden: Tensor) -> Tensor:
            private_torch.mark_dynamic(hidden)
            return _compiled_block(block, hidden, cos, sin, metadata, None)

        def run_eagerly(hidden: Tensor) -> Tensor:
            eager = replace(metadata, backend=FastBackend(), attention_plans=get_eager_plans())
            return block.compute_output(hidden, cos, sin, eager, None)

        if not self.has_failed:
            try:
                output = block.run_with_recomputation(run_compiled, hidden)
                graph = _compiled_block.last_graph
                if graph in self._verified_graphs:
                    return output
                self._verified_graphs.add(graph)
                # The check holds the activations of a second pass, which may not fit.
                with suppress(torch.OutOfMemoryError):
                    verification.verify_block(block, hidden, run_compiled, run_eagerly)
                return output
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.has_failed = True
                verification.warn_about_fallback(
                    "a compiled block failed", error, "training continues uncompiled"
                )
        return block.run_with_recomputation(run_eagerly, hidden)


def mark_token_dimensions(metadata: ForwardMetadata) -> None:
    """Make every size that depends on the token count dynamic, so that one compilation serves."""
    for tensor in list_tensors((metadata.rotations, metadata.attention_plans)):
        # FlexAttention's block lists are (1, 1, blocks) or (1, 1, blocks, blocks).
        is_block_list = tensor.ndim > 2 and tensor.shape[:2] == (1, 1)
        private_torch.mark_dynamic(tensor, range(2, tensor.ndim) if is_block_list else (0,))

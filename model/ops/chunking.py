"""Gradient checkpointing for long samples, with the feed-forward layer in chunks of rows.

The backward pass recomputes the mixer once, and then each chunk once. `torch.utils.checkpoint`
around both the block and its chunks would compute the feed-forward layer a third time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model.ops.offloading import TensorOffloader


class Sublayers(NamedTuple):
    """The two halves of a block, each with its residual connection. Both are deterministic."""

    # Returns a new tensor that no operator has saved, because it is overwritten.
    apply_mixer: Callable[[Tensor], Tensor]
    # Receives consecutive rows of the mixer's result, and the index of the first one.
    apply_feed_forward: Callable[[Tensor, int], Tensor]


@dataclass(frozen=True)
class BlockChunker:
    """Runs one block, and saves only its input for the backward pass.

    Attributes:
        chunk_tokens: The most rows that the feed-forward layer processes at once.
        offloader: Is shared by all blocks, because each prefetches its predecessor's input.
        offloads_input: Whether this block's input is saved in host memory.
    """

    chunk_tokens: int
    offloader: TensorOffloader
    offloads_input: bool

    def run_block(
        self, sublayers: Sublayers, hidden: Tensor, parameters: Iterable[Tensor]
    ) -> Tensor:
        """Return the block's output. `parameters` are all that `sublayers` read."""
        if not torch.is_grad_enabled():
            return self.compute_output(sublayers, hidden)
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        return _ChunkedBlock.apply(self, sublayers, hidden, *trainable)

    def compute_output(self, sublayers: Sublayers, hidden: Tensor) -> Tensor:
        """Return the block's output. Gradients must be disabled."""
        output = sublayers.apply_mixer(hidden)
        for rows in self._iterate_chunks(len(output)):
            output[rows] = sublayers.apply_feed_forward(output[rows], rows.start)
        return output

    @torch.enable_grad()
    def compute_gradients(
        self, sublayers: Sublayers, hidden: Tensor, parameters: Sequence[Tensor], grad: Tensor
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Return the gradient of `hidden`, if it requires one, and those of `parameters`."""
        # Every parameter gets a gradient even without rows, or FSDP's reductions would differ.
        sums = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]

        def backpropagate(output: Tensor, grad_output: Tensor, x: Tensor) -> Tensor | None:
            """Add the parameters' gradients to `sums`, and return that of `x`."""
            if not output.requires_grad:
                return None
            inputs = [*parameters, x] if x.requires_grad else parameters
            grads = torch.autograd.grad(output, inputs, grad_output, allow_unused=True)
            for total, parameter_grad in zip(sums, grads, strict=False):
                if parameter_grad is not None:
                    total.add_(parameter_grad)
            return grads[-1] if x.requires_grad else None

        mixed = sublayers.apply_mixer(hidden)
        # Each chunk of `mixed` is replaced by its gradient, which saves a (tokens, dim) tensor.
        grad_mixed = mixed.detach()
        for rows in self._iterate_chunks(len(mixed)):
            chunk = grad_mixed[rows].detach().requires_grad_()
            grad_chunk = backpropagate(
                sublayers.apply_feed_forward(chunk, rows.start), grad[rows], chunk
            )
            assert grad_chunk is not None
            grad_mixed[rows] = grad_chunk
        return backpropagate(mixed, grad_mixed, hidden), sums

    def _iterate_chunks(self, row_count: int) -> Iterator[slice]:
        for start in range(0, row_count, self.chunk_tokens):
            yield slice(start, start + self.chunk_tokens)


class _ChunkedBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, chunker: BlockChunker, sublayers: Sublayers, hidden: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.chunker = chunker
        ctx.sublayers = sublayers
        ctx.parameters = parameters
        ctx.previous_input = chunker.offloader.pop_latest()
        with ExitStack() as stack:
            if chunker.offloads_input:
                ctx.offloaded_input = stack.enter_context(chunker.offloader.offload(hidden))
            else:
                ctx.save_for_backward(hidden)
            return chunker.compute_output(sublayers, hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        chunker = ctx.chunker
        if chunker.offloads_input:
            hidden = chunker.offloader.restore(ctx.offloaded_input)
        else:
            (hidden,) = ctx.saved_tensors
        hidden = hidden.detach().requires_grad_(ctx.needs_input_grad[2])
        with chunker.offloader.prefetch(ctx.previous_input):
            grad_hidden, grads = chunker.compute_gradients(
                ctx.sublayers, hidden, ctx.parameters, grad
            )
        # The engine casts each gradient to the dtype of its parameter.
        return None, None, grad_hidden, *grads

"""The blocks' forward and backward pass as two CUDA graphs for each shape of microbatch.

The embeddings, the final norm and the loss stay outside, so they may have any shape and formula.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from model.ops import graphs, private_torch
from model.ops.metadata import ForwardMetadata
from model.static import verification
from model.static.compiled_blocks import mark_token_dimensions
from model.static.tensors import list_tensors, map_tensors, substitute_parameters

# Runs all blocks on the hidden states.
RunBlocks = Callable[[Tensor, ForwardMetadata], Tensor]
# A replay launches the kernels of an uncaptured pass, so only atomic additions could differ.
_REPLAY_TOLERANCE = 0.01


@dataclass(frozen=True)
class _Capture:
    # The hidden states, followed by the tensors of the metadata.
    inputs: list[Tensor]
    replay_forward: Callable[[], None]
    output: Tensor
    output_gradient: Tensor
    replay_backward: Callable[[], None]
    input_gradient: Tensor


class BlockGraphs:
    """Captures each shape on first use, and checks its replay against an uncaptured pass.

    The frozen weights of `blocks` must keep their addresses. With `copies_parameters`, the
    trainable ones may move, as FSDP's do: the graphs then read copies.

    Attributes:
        has_failed: Whether a capture failed or gave a wrong result. Nothing is captured afterwards.
    """

    def __init__(self, blocks: nn.Module, copies_parameters: bool) -> None:
        self.has_failed = False
        self._blocks = blocks
        self._copies_parameters = copies_parameters
        self._names = [name for name, weight in blocks.named_parameters() if weight.requires_grad]
        owners_and_attributes = (name.rpartition(".") for name in self._names)
        self._owners = [(blocks.get_submodule(path), key) for path, _, key in owners_and_attributes]
        self._get_pending_pass: Callable[[], object] = lambda: None
        self.release()

    def release(self) -> None:
        """Free the graphs and their memory. Later passes capture them again."""
        self._captures: dict[object, _Capture] = {}
        self._pool: graphs.GraphPool | None = None
        self._max_token_count = 0
        # What the graphs read as the trainable parameters, and where they write the gradients.
        self._parameters: list[Tensor] = []
        self._flat_gradient = torch.empty(0)

    def run(self, hidden: Tensor, metadata: ForwardMetadata, run_blocks: RunBlocks) -> Tensor:
        """Return `run_blocks(hidden, metadata)`, through the graphs if they are available."""
        # A second replay would overwrite the activations that a pending backward pass needs.
        if self.has_failed or self._get_pending_pass() is not None:
            return run_blocks(hidden, metadata)
        inputs = [hidden, *list_tensors(metadata)]
        key = (metadata.adapted, *(tensor.shape for tensor in inputs))
        parameters = self._list_parameters()
        if key not in self._captures:
            try:
                capture = self._capture(hidden, metadata, run_blocks, parameters)
            except Exception as error:
                self.has_failed = True
                verification.warn_about_fallback(
                    "capturing a CUDA graph failed", error, "training continues without graphs"
                )
            else:
                self._captures[key] = capture
            if self.has_failed:  # Outside the handler, whose traceback holds the activations.
                self.release()
                return run_blocks(hidden, metadata)
        return _Replay.apply(self, self._captures[key], inputs[1:], hidden, *parameters)

    def replay_forward(
        self, capture: _Capture, inputs: list[Tensor], parameters: Sequence[Tensor], owner: object
    ) -> Tensor:
        """Return the output for `inputs`. The graphs are in use while `owner` exists."""
        private_torch.copy_tensors(capture.inputs, inputs)
        if self._copies_parameters:
            private_torch.copy_tensors(self._parameters, list(parameters))
        capture.replay_forward()
        self._get_pending_pass = weakref.ref(owner)
        return capture.output.clone()

    def replay_backward(self, capture: _Capture, output_gradient: Tensor) -> list[Tensor]:
        """Return the gradients of the hidden states and of the trainable parameters."""
        capture.output_gradient.copy_(output_gradient)
        capture.replay_backward()
        self._get_pending_pass = lambda: None
        gradients = private_torch.unflatten_tensors(self._flat_gradient.clone(), self._parameters)
        return [capture.input_gradient.clone(), *gradients]

    def _list_parameters(self) -> list[Tensor]:
        return [getattr(owner, attribute) for owner, attribute in self._owners]

    def _capture(
        self,
        hidden: Tensor,
        metadata: ForwardMetadata,
        run_blocks: RunBlocks,
        parameters: list[Tensor],
    ) -> _Capture:
        if len(hidden) > self._max_token_count:
            # A smaller shape reuses the memory of a larger one, but not the other way around.
            self.release()
            self._max_token_count = len(hidden)
            self._pool = graphs.create_pool(hidden.device)
            self._parameters = [
                weight.detach().clone() if self._copies_parameters else weight.detach()
                for weight in parameters
            ]
            self._flat_gradient = parameters[0].new_empty(sum(map(Tensor.numel, parameters)))
        pool = self._pool
        assert pool is not None
        static_hidden = hidden.detach().clone().requires_grad_()
        static_metadata = map_tensors(metadata, Tensor.clone)
        mark_token_dimensions(static_metadata)
        output_gradient = verification.create_random_like(hidden, 2**-6)

        def run_forward() -> Tensor:
            return run_blocks(static_hidden, static_metadata)

        def run_backward(output: Tensor) -> Tensor:
            leaves = [static_hidden, *self._list_parameters()]
            input_gradient, *gradients = torch.autograd.grad(
                output, leaves, output_gradient, materialize_grads=True
            )
            torch.cat([gradient.reshape(-1) for gradient in gradients], out=self._flat_gradient)
            return input_gradient

        def run_uncaptured() -> list[Tensor]:
            output = run_forward()
            return [output.detach(), run_backward(output), self._flat_gradient.clone()]

        # New leaves have no autograd nodes that are bound to the default stream.
        values = dict(zip(self._names, self._parameters, strict=True))
        with substitute_parameters(self._blocks, values):
            expected = pool.warm_up(run_uncaptured)
            replay_forward, output = pool.capture(run_forward)
            replay_backward, input_gradient = pool.capture(lambda: run_backward(output))
        self._flat_gradient.zero_()
        replay_forward()
        actual_output = output.detach().clone()
        replay_backward()
        actual = [actual_output, input_gradient, self._flat_gradient]
        for first, second in zip(actual, expected, strict=True):
            verification.assert_close([first], [second], _REPLAY_TOLERANCE, "the replay")
        inputs = [static_hidden.detach(), *list_tensors(static_metadata)]
        return _Capture(
            inputs,
            replay_forward,
            output.detach(),
            output_gradient,
            replay_backward,
            input_gradient,
        )


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        block_graphs: BlockGraphs,
        capture: _Capture,
        metadata_tensors: list[Tensor],
        hidden: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        ctx.replay = (block_graphs, capture)
        return block_graphs.replay_forward(capture, [hidden, *metadata_tensors], parameters, ctx)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.replay is None:
            raise RuntimeError("captured blocks allow one backward pass for each forward pass")
        block_graphs, capture = ctx.replay
        ctx.replay = None
        return None, None, None, *block_graphs.replay_backward(capture, grad)

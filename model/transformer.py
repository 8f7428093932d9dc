"""The decoder-only transformer that implements every model family."""

from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from model.config import LoraConfig, ModelConfig
from model.layers.block import Block, BlockExecutor
from model.layers.linear import WeightModule
from model.layers.mixer import select_rows
from model.layers.norm import RMSNorm
from model.ops.fast import FastBackend
from model.ops.metadata import ForwardMetadata
from model.ops.reference import ActivationHook, ReferenceBackend
from model.packed_batch import PackedBatch, to_device
from model.static.runner import StaticConfig, StaticRunner


class Transformer(nn.Module):
    """A language model with Mistral's parameter names.

    Attributes:
        dtype: The compute dtype, which is independent of the dtypes of the parameters.
        static_runner: Runs the forward passes with gradients, after `enable_compilation`.
        before_block: Is called with each block's index and input.
        use_reference_backend: Whether to use the reference implementation, as tests do.
    """

    def __init__(
        self, config: ModelConfig, dtype: torch.dtype, lora: LoraConfig | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype
        self.lora = lora
        self.static_runner: StaticRunner | None = None
        self.before_block: Callable[[int, Tensor], None] | None = None
        self.use_reference_backend = False
        # Gemma was trained with its scale rounded to the compute dtype.
        self._embedding_scale = torch.tensor(config.embedding_scale, device="cpu").to(dtype).item()
        self.tok_embeddings = WeightModule(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Block(index, config, lora) for index in range(config.n_layers))
        self.norm = RMSNorm(config.dim, config)
        # A tied model has no second parameter, so moving it between devices cannot untie it.
        self.output = None if config.tie_embeddings else WeightModule(config.vocab_size, config.dim)

    @property
    def blocks(self) -> list[Block]:
        """The blocks, in order."""
        return cast(list[Block], list(self.layers))

    @property
    def output_weight(self) -> Tensor:
        """The weight of the output layer, (vocab_size, dim)."""
        return (self.output or self.tok_embeddings).weight

    @property
    def has_dropout(self) -> bool:
        """Whether the adapters' inputs get dropout in the current mode."""
        return self.training and self.lora is not None and self.lora.dropout > 0

    @property
    def is_compiled(self) -> bool:
        """Whether a forward pass in the current grad mode is compiled.

        Passes without gradients are too rare to amortize compiling their own kernels.
        """
        if self.static_runner is None or self.static_runner.compiler.has_failed:
            return False
        return torch.is_grad_enabled() and not self.use_reference_backend

    def enable_compilation(self, config: StaticConfig) -> None:
        """Compile the blocks from the next forward pass on. The weights must be loaded."""
        self.static_runner = StaticRunner(self, config)

    def select_backend(self) -> ReferenceBackend:
        """Return the backend for an eager forward pass."""
        if self.use_reference_backend:
            return ReferenceBackend()
        return FastBackend()

    def embed_tokens(self, packed: PackedBatch) -> Tensor:
        """Return the input of the first block, (tokens, dim)."""
        return self.embed_token_ids(to_device(packed.tokens, self.tok_embeddings.weight.device))

    def embed_token_ids(self, token_ids: Tensor) -> Tensor:
        """Compute `embed_tokens` for IDs that are on the device."""
        hidden = functional.embedding(token_ids, self.tok_embeddings.weight).to(self.dtype)
        return hidden if self._embedding_scale == 1 else hidden * self._embedding_scale

    def forward(
        self,
        packed: PackedBatch,
        logit_indices: np.ndarray | None = None,
        *,
        block_outputs: list[Tensor] | None = None,
        adapted: bool = True,
        hook: ActivationHook | None = None,
    ) -> Tensor:
        """Return the hidden states after the final norm, (len(logit_indices), dim).

        Args:
            packed: The input tokens.
            logit_indices: The tokens whose hidden states are returned. None selects all.
            block_outputs: A list to which each block's output for all tokens is appended. The
                last entry includes the final norm.
            adapted: Whether LoRA adapters are applied.
            hook: Is called for every projection.
        """
        backend = self.select_backend()
        device = self.tok_embeddings.weight.device
        output_indices = None if logit_indices is None else to_device(logit_indices, device)
        if self.static_runner and self.is_compiled and hook is None:
            hidden = self.static_runner.run(packed, adapted, block_outputs)
        else:
            metadata = backend.build_metadata(
                self.config,
                packed,
                device,
                self.dtype,
                adapted=adapted,
                has_dropout=self.has_dropout and adapted,
                hook=hook,
            )
            hidden = self.embed_tokens(packed)
            if self.static_runner and torch.is_grad_enabled():
                # After a fallback, the backward pass must run the collectives of the other ranks.
                hidden.requires_grad_()
            if block_outputs is None and hook is None and metadata.dropout_seed is None:
                # Nothing reads the other tokens after the last mixer, so the last block drops them.
                # That would give the remaining rows other dropout masks than a compiled pass has.
                return self.norm(self.run_blocks(hidden, metadata, None, output_indices), backend)
            hidden = self.run_blocks(hidden, metadata, block_outputs)
        if block_outputs is None:
            return self.norm(select_rows(hidden, output_indices), backend)
        block_outputs[-1] = self.norm(hidden, backend)
        return select_rows(block_outputs[-1], output_indices)

    def run_blocks(
        self,
        hidden: Tensor,
        metadata: ForwardMetadata,
        block_outputs: list[Tensor] | None,
        output_indices: Tensor | None = None,
        executor: BlockExecutor | None = None,
    ) -> Tensor:
        """Run all blocks, and return the last one's rows at `output_indices`, or all rows."""
        last_index = len(self.layers) - 1
        for index, (block, (cos, sin)) in enumerate(
            zip(self.layers, metadata.rotations, strict=True)
        ):
            if self.before_block is not None:
                self.before_block(index, hidden)
            indices = output_indices if index == last_index else None
            hidden = block(hidden, cos, sin, metadata.select_block(index), indices, executor)
            if block_outputs is not None:
                block_outputs.append(hidden)
        return hidden

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits (tokens, vocab_size) for `hidden` (tokens, dim)."""
        return functional.linear(hidden, self.output_weight.to(hidden.dtype)).float()

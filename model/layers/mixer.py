"""The interface between a block and its sequence mixer."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from model.layers.linear import LinearGroup
from model.ops.metadata import ForwardMetadata


class SequenceMixer(nn.Module, ABC):
    """The sublayer that combines tokens. Its parameters are those that its `MixerConfig` lists."""

    @abstractmethod
    def forward(
        self,
        hidden: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        metadata: ForwardMetadata,
        output_indices: Tensor | None,
    ) -> Tensor:
        """Mix `hidden` (tokens, dim), and return the rows at `output_indices`, or all rows.

        In generation, a mixer other than attention also updates its state in `metadata.cache`.
        """

    @abstractmethod
    def list_dense_groups(self) -> list[LinearGroup]:
        """Return the projections, grouped by their input."""

    @abstractmethod
    def fuse_weights(self) -> None:
        """Fuse the weights of the projections that share an input."""


def select_rows(hidden: Tensor, indices: Tensor | None) -> Tensor:
    """Return the rows of `hidden` at `indices`, or all rows if `indices` is None."""
    return hidden if indices is None else hidden.index_select(0, indices)

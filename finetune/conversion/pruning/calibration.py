"""Collects the statistics of each projection's input that a pruning method needs."""

from collections.abc import Sequence

from torch import Tensor, nn

from finetune.conversion.pruning import methods
from model.layers.expert_linear import ExpertLinear
from model.layers.linear import LinearGroup
from model.ops.fast import FastBackend
from model.ops.grouped_matmul import split_rows
from model.ops.metadata import ForwardMetadata
from model.ops.routing import Routing

# A linear module, and the index of a matrix in its weight. Only experts have several.
type _MatrixKey = tuple[nn.Module, int]


class InputCollector(FastBackend):
    """A backend that sums `statistics` over all forward passes that it runs."""

    def __init__(self, method: str) -> None:
        self.statistics: dict[_MatrixKey, Tensor] = {}
        self._method = method

    def project(self, x: Tensor, group: LinearGroup, metadata: ForwardMetadata) -> Tensor:
        self._accumulate(x, [(linear, 0) for linear in group.linears])
        return super().project(x, group, metadata)

    def apply_experts(
        self,
        x: Tensor,
        routing: Routing,
        routing_weights: Tensor,
        gate_up: ExpertLinear,
        down: ExpertLinear,
        gelu: bool,
        metadata: ForwardMetadata,
    ) -> Tensor:
        """Record the experts' inputs, without routing weights. The result is not needed."""
        rows = routing.gather_tokens(x)
        gated = self.apply_gate(gate_up(rows, routing.end_offsets), gelu)
        for linear, inputs in ((gate_up, rows), (down, gated)):
            count = len(linear.projections)
            for index, expert_rows in enumerate(split_rows(inputs, routing.end_offsets)):
                self._accumulate(expert_rows, [(linear, index * count + n) for n in range(count)])
        return x

    def _accumulate(self, x: Tensor, keys: Sequence[_MatrixKey]) -> None:
        """The matrices of `keys` share the input `x`, and so they share one tensor of sums."""
        statistics = methods.compute_input_statistics(self._method, x)
        if keys[0] in self.statistics:
            self.statistics[keys[0]].add_(statistics)
        else:
            self.statistics |= dict.fromkeys(keys, statistics)

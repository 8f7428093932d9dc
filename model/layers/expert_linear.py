"""The linear layers of all experts of a block, as one module with stacked parameters."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from model.config import LoraConfig
from model.layers.linear import WeightModule
from model.layers.quantization import WeightQuantizer


class ExpertLinear(WeightModule):
    """For each expert, the `Linear` layers that share an input. They have no bias.

    Each parameter concatenates its matrices by rows, ordered by expert and then by projection. It
    stays two-dimensional, so quantizers treat it as any weight and FSDP shards it evenly.
    `model.stacking` maps it to the names under which the matrices are stored.

    Attributes:
        projections: The names of an expert's layers, in output order.
        adapted_projections: Those of `projections` that have an adapter.
        out_features: The output width of one projection.
        quantizer: The storage format of `weight`.
        mask_flags: For each matrix of `weight`, whether its adapter preserves its zeros, as with
            `Linear.masked`. It is None if no adapter does.
        dropout_salt: As in `Linear`. An expert's adapters share a dropout mask.
    """

    def __init__(
        self,
        expert_count: int,
        projections: Sequence[str],
        out_features: int,
        in_features: int,
        lora: LoraConfig | None = None,
        dropout_salt: int = 0,
    ) -> None:
        super().__init__(expert_count * len(projections) * out_features, in_features)
        self.expert_count = expert_count
        self.projections = tuple(projections)
        targets = lora.targets if lora else ()
        self.adapted_projections = tuple(name for name in projections if name in targets)
        self.out_features = out_features
        self.lora = lora if self.adapted_projections else None
        self.quantizer = WeightQuantizer(in_features)
        self.mask_flags: Tensor | None = None
        self.dropout_salt = dropout_salt
        if self.lora:
            adapter_count = expert_count * len(self.adapted_projections)
            self.lora_A = WeightModule(adapter_count * self.lora.rank, in_features)
            self.lora_B = WeightModule(adapter_count * out_features, self.lora.rank)

    @property
    def dropout(self) -> float:
        """The dropout probability of the adapters' input, which is 0 in eval mode."""
        return self.lora.dropout if self.lora and self.training else 0.0

    def forward(
        self, x: Tensor, end_offsets: Tensor, adapted: bool = True, dropped_x: Tensor | None = None
    ) -> Tensor:
        """Apply the reference implementation, and concatenate the projections by columns.

        The rows of `x` are sorted by expert, and `end_offsets` (experts,) holds the end of each
        expert's range. `dropped_x` is `x` after dropout, if there is any.
        """
        weights = self.quantizer.dequantize(self.weight, x.dtype).split(self.out_features)
        boundaries = end_offsets[:-1].tolist()
        outputs = []
        adapter_index = 0
        if lora := self.lora if adapted else None:
            a_weights = self.lora_A.weight.to(x.dtype).split(lora.rank)
            b_weights = self.lora_B.weight.to(x.dtype).split(self.out_features)
            adapter_inputs = (x if dropped_x is None else dropped_x).tensor_split(boundaries)
        for expert_index, rows in enumerate(x.tensor_split(boundaries)):
            columns = []
            for index, name in enumerate(self.projections, expert_index * len(self.projections)):
                output = functional.linear(rows, weights[index])
                if lora and name in self.adapted_projections:
                    update = (b_weights[adapter_index] * lora.scaling) @ a_weights[adapter_index]
                    if self.mask_flags is not None and self.mask_flags[index]:
                        update = update * (weights[index] != 0)
                    output = output + functional.linear(adapter_inputs[expert_index], update)
                    adapter_index += 1
                columns.append(output)
            outputs.append(torch.cat(columns, dim=1))
        return torch.cat(outputs)

"""The assignment of tokens to experts, and the permutations between tokens and experts' rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from model.ops.dropout import compute_row_keys

# Exceeds every layer's `dropout_salt`, so that each of a token's experts has its own mask.
_SALT_STRIDE = 2**16


class Routing(NamedTuple):
    """Each token has `top_k` rows, which are sorted by expert. No shape depends on the data.

    Attributes:
        token_indices: The token of each row, (tokens × top_k,).
        row_indices: The rows of each token, (tokens, top_k).
        end_offsets: The end of each expert's rows, (experts,), in int32.
    """

    token_indices: Tensor
    row_indices: Tensor
    end_offsets: Tensor

    @classmethod
    def build(cls, selected_experts: Tensor, expert_count: int) -> "Routing":
        """Sort `selected_experts`, which is (tokens, top_k)."""
        device = selected_experts.device
        # A GPU's radix sort is faster on narrow keys.
        sorted_experts, order = selected_experts.flatten().int().sort(stable=True)
        expert_indices = torch.arange(expert_count, dtype=torch.int32, device=device)
        end_offsets = torch.searchsorted(sorted_experts, expert_indices, right=True, out_int32=True)
        positions = torch.arange(order.shape[0], device=device)
        row_indices = torch.empty_like(order).scatter_(0, order, positions)
        top_k = selected_experts.shape[1]
        return cls(order // top_k, row_indices.view(selected_experts.shape), end_offsets)

    def sort_values(self, values: Tensor) -> Tensor:
        """Convert `values` (tokens, top_k) to one per row, as (rows,)."""
        flat = values.flatten()
        return torch.zeros_like(flat).scatter(0, self.row_indices.flatten(), flat)

    def compute_dropout_keys(self, seed: Tensor, salt: int) -> Tensor:
        """Return each row's key for `compute_keep_mask`, which no other token's routing affects."""
        token_count, top_k = self.row_indices.shape
        tokens = torch.arange(token_count, dtype=torch.int32, device=seed.device)
        salts = torch.arange(top_k, dtype=torch.int32, device=seed.device) * _SALT_STRIDE + salt
        return self.sort_values(compute_row_keys(tokens[:, None].expand(-1, top_k), seed, salts))

    def gather_tokens(self, x: Tensor) -> Tensor:
        """Convert (tokens, width) to (rows, width). Its gradient is `sum_rows`."""
        return x.index_select(0, self.token_indices)

    def sum_rows(self, rows: Tensor) -> Tensor:
        """Add up the rows of each token. Unlike a scatter-add, this is deterministic on a GPU."""
        permuted = rows.index_select(0, self.row_indices.flatten())
        return permuted.unflatten(0, self.row_indices.shape).sum(1)

"""Pruning methods for the weight of one linear layer."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from finetune.core.errors import UserError

METHODS = ("magnitude", "wanda", "sparsegpt")
# SparseGPT processes this many columns before it updates the remaining ones with one matmul.
_COLUMN_BLOCK_SIZE = 128
# This fraction of the Hessian's mean diagonal is added to its diagonal.
_DAMPING = 0.01


@dataclass(frozen=True)
class SparsityTarget:
    """How many weights to prune, and in which pattern."""

    # The fraction of weights to set to zero.
    sparsity: float
    # For an N:M pattern this is M, and `sparsity` applies to every M adjacent weights of a row.
    group_size: int | None = None

    @classmethod
    def parse(cls, sparsity: float | None, pattern: str | None) -> "SparsityTarget":
        """Validate the `--sparsity` and `--pattern` flags, of which exactly one must be set."""
        if (sparsity is None) == (pattern is None):
            raise UserError(
                "Set exactly one of --sparsity (such as 0.5) and --pattern (such as 2:4)."
            )
        if sparsity is not None:
            if not 0 < sparsity < 1:
                raise UserError(f"--sparsity must be in (0, 1), got {sparsity}.")
            return cls(sparsity)
        match = re.fullmatch(r"(\d+):(\d+)", str(pattern))
        if not match or not 0 < int(match[1]) < int(match[2]):
            raise UserError(
                f"--pattern must be N:M with 0 < N < M (keep N of every M weights), got {pattern}."
            )
        kept_count, group_size = map(int, match.groups())
        return cls(1 - kept_count / group_size, group_size)

    def compute_prune_mask(self, scores: Tensor) -> Tensor:
        """Return a mask like the matrix `scores`: True at the lowest of each row or group."""
        groups = scores.reshape(-1, self.group_size or scores.shape[1])
        pruned_count = round(groups.shape[1] * self.sparsity)
        lowest = groups.topk(pruned_count, largest=False, sorted=False)
        mask = torch.zeros_like(groups, dtype=torch.bool).scatter_(1, lowest.indices, True)
        return mask.view(scores.shape)


def compute_input_statistics(method: str, inputs: Tensor) -> Tensor:
    """Return what `method` needs of a layer's `inputs`, which are (tokens, in_features).

    That is the Hessian (in_features, in_features) for SparseGPT, and otherwise the squared norm of
    each feature (in_features,). The caller sums the results over the calibration data.
    """
    inputs = inputs.float()
    return inputs.T @ inputs if method == "sparsegpt" else inputs.square().sum(0)


def prune_weight(
    method: str, weight: Tensor, input_statistics: Tensor | None, target: SparsityTarget
) -> Tensor:
    """Return a pruned float32 copy of `weight`, which is (out_features, in_features).

    If `input_statistics` is None or all zeros, magnitude pruning is used regardless of `method`.
    That includes an expert to which no calibration token was routed.
    """
    weight = weight.to(torch.float32, copy=True)
    if input_statistics is None or not input_statistics.any():
        return weight.masked_fill_(target.compute_prune_mask(weight.abs()), 0)
    if method == "wanda":
        scores = weight.abs() * input_statistics.sqrt()
        return weight.masked_fill_(target.compute_prune_mask(scores), 0)
    return _prune_with_sparsegpt(weight, input_statistics, target)


def _compute_inverse_cholesky_factor(hessian: Tensor) -> Tensor:
    """Return the upper Cholesky factor of the inverse of the damped `hessian`."""
    damped = hessian.clone()
    damped.diagonal().add_(_DAMPING * hessian.diagonal().mean())
    # Factorizing the flipped matrix needs one factorization instead of two.
    upper = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
    identity = torch.eye(len(damped), device=damped.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True)


def _prune_with_sparsegpt(weight: Tensor, hessian: Tensor, target: SparsityTarget) -> Tensor:
    """Prune each column, and update the later ones to compensate (Frantar and Alistarh, 2023)."""
    factor = _compute_inverse_cholesky_factor(hessian)
    pivots = factor.diagonal()[:, None].clone()
    factor /= pivots
    columns = weight.T.contiguous()
    # The mask is chosen for `mask_width` columns at a time. A block contains only complete groups.
    mask_width = target.group_size or _COLUMN_BLOCK_SIZE
    block_size = max(_COLUMN_BLOCK_SIZE // mask_width, 1) * mask_width
    for start in range(0, len(columns), block_size):
        span = slice(start, start + block_size)
        block = columns[span]
        block_factor = factor[span, span]
        block_pivots = pivots[span]
        prune_mask = torch.empty_like(block, dtype=torch.bool)
        pruned_values = torch.empty_like(block)
        for index in range(len(block)):
            if index % mask_width == 0:
                window = slice(index, index + mask_width)
                scores = (block[window] / block_pivots[window]).abs()
                if target.group_size:
                    window_mask = target.compute_prune_mask(scores.T).T
                else:
                    # Unstructured sparsity ranks all weights of the block together.
                    window_mask = target.compute_prune_mask(scores.view(1, -1))
                prune_mask[window] = window_mask.reshape(scores.shape)
            torch.mul(block[index], prune_mask[index], out=pruned_values[index])
            later = slice(index + 1, None)
            block[later].addr_(block_factor[index, later], pruned_values[index], alpha=-1)
        block.masked_fill_(prune_mask, 0)
        columns[span.stop :].addmm_(factor[span, span.stop :].T, pruned_values, alpha=-1)
    return columns.T

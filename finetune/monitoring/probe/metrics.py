"""Scalar metrics of weight, gradient and activation matrices. docs/probe.md defines each one."""

import math

import numpy as np
import torch
from torch import Tensor

from model.formats.json_file import Json


def compute_singular_values(matrix: Tensor) -> Tensor:
    """Return the `min(matrix.shape)` singular values in descending order, in float64.

    They come from the eigenvalues of the smaller Gram matrix. In float64, this is accurate to the
    precision of float32 inputs, and much faster than an SVD.
    """
    wide_matrix = (matrix if len(matrix) <= matrix.shape[1] else matrix.T).double()
    return torch.linalg.eigvalsh(wide_matrix @ wide_matrix.T).clamp(min=0).sqrt().flip(0)


def compute_product_singular_values(left: Tensor, right: Tensor) -> Tensor:
    """Return the leading `k` singular values of `left @ right`, for shapes (m, k) and (k, n).

    The QR decompositions of the factors reduce this to the SVD of a small (k, k) matrix.
    """
    left_triangle = torch.linalg.qr(left.double(), mode="r").R
    right_triangle = torch.linalg.qr(right.T.double(), mode="r").R
    return torch.linalg.svdvals(left_triangle @ right_triangle.T)


def compute_matrix_metrics(matrix: Tensor, singular_values: Tensor | None = None) -> Json:
    """Return the norm, sparsity and rank metrics of `matrix`, or `{}` if it is not finite.

    `singular_values` must be in descending order. By default they are computed from `matrix`.
    """
    if not matrix.sum().isfinite():
        return {}
    if singular_values is None:
        singular_values = compute_singular_values(matrix)
    magnitudes = _sort_ascending(matrix.abs().flatten()).double()
    count = len(magnitudes)
    l1_norm = magnitudes.sum()
    l2_norm = magnitudes.norm()
    gini_weights = torch.arange(1 - count, count, 2, dtype=torch.float64, device=magnitudes.device)
    return _replace_non_finite(
        {
            "norm": l2_norm.item(),
            "spectral_norm": singular_values[0].item(),
            "nuclear_norm": singular_values.sum().item(),
            "gini": (gini_weights.dot(magnitudes) / (count * l1_norm)).item(),
            "hoyer": ((count**0.5 - l1_norm / l2_norm) / (count**0.5 - 1)).item(),
            "condition_number": (singular_values[0] / singular_values[-1]).item(),
            "effective_rank": _compute_effective_rank(singular_values),
        }
    )


def compute_lora_metrics(
    base_weight: Tensor, merged_weight: Tensor, lora_a: Tensor, lora_b: Tensor
) -> Json:
    """Return the update's norm relative to `base_weight`, and the effective rank of `B @ A`.

    `lora_a` has shape (rank, in_features), and `lora_b` has shape (out_features, rank).
    """
    update_ratio = (merged_weight - base_weight).double().norm() / base_weight.double().norm()
    rank_used = _compute_effective_rank(compute_product_singular_values(lora_b, lora_a))
    return _replace_non_finite({"update_ratio": update_ratio.item(), "rank_used": rank_used})


def compute_similarity_metrics(initial: Tensor, current: Tensor) -> Json:
    """Return CKA and PWCCA of two activation matrices of shape (samples, features).

    The result is `{}` if the shapes differ or a value is not finite.
    """
    if initial.shape != current.shape or not (initial.sum() + current.sum()).isfinite():
        return {}
    return _replace_non_finite(
        {"cka": compute_cka(initial, current), "pwcca": compute_pwcca(initial, current)}
    )


def compute_cka(x: Tensor, y: Tensor) -> float:
    """Return the linear CKA of two (samples, features) matrices, or NaN for fewer than 4 samples.

    This uses the unbiased HSIC estimator (Song et al., 2012). With few samples, the biased
    estimator is close to 1 even for independent noise.
    """
    n = len(x)
    if n < 4:
        return math.nan

    def compute_hsic(a: Tensor, b: Tensor) -> Tensor:
        cross_term = a.sum(0).dot(b.sum(0))
        return (a * b).sum() + a.sum() * b.sum() / ((n - 1) * (n - 2)) - 2 * cross_term / (n - 2)

    x = _center_columns(x)
    y = _center_columns(y)
    gram_x = (x @ x.T).fill_diagonal_(0)
    gram_y = (y @ y.T).fill_diagonal_(0)
    normalizer = (compute_hsic(gram_x, gram_x) * compute_hsic(gram_y, gram_y)).sqrt()
    return (compute_hsic(gram_x, gram_y) / normalizer).item()


def compute_pwcca(x: Tensor, y: Tensor) -> float:
    """Return the projection-weighted CCA (Morcos et al., 2018) of two (samples, features) matrices.

    The weights come from `x`. Only the leading `samples // 4` principal directions are compared:
    with as many directions as samples, any two matrices would correlate perfectly.
    """
    x = _center_columns(x)
    y = _center_columns(y)
    direction_count = max(len(x) // 4, 1)
    basis_x = _compute_principal_basis(x, direction_count)
    basis_y = _compute_principal_basis(y, direction_count)
    rotation, correlations, _ = torch.linalg.svd(basis_x.T @ basis_y, full_matrices=False)
    weights = ((basis_x @ rotation).T @ x).abs().sum(1)
    return (weights.dot(correlations) / weights.sum()).item()


def _center_columns(matrix: Tensor) -> Tensor:
    matrix = matrix.double()
    return matrix - matrix.mean(0)


def _compute_principal_basis(centered: Tensor, max_count: int) -> Tensor:
    """Return up to `max_count` leading left singular vectors as columns, without the null space."""
    eigenvalues, eigenvectors = torch.linalg.eigh(centered @ centered.T)
    is_significant = eigenvalues > 1e-10 * eigenvalues[-1]
    return eigenvectors[:, is_significant][:, -max_count:]


def _compute_effective_rank(singular_values: Tensor) -> float:
    """Return exp(entropy) of the normalized singular values, as a fraction of their count."""
    entropy = torch.special.entr(singular_values / singular_values.sum()).sum()
    return (entropy.exp() / len(singular_values)).item()


def _sort_ascending(values: Tensor) -> Tensor:
    if values.is_cpu:
        # On a CPU, NumPy sorts many times faster than torch.
        return torch.from_numpy(np.sort(values.numpy()))
    return values.sort().values


def _replace_non_finite(metrics: dict[str, float]) -> Json:
    """Replace NaN and infinity, which JSON cannot represent, with None.

    For example, the effective rank of a zero matrix is undefined.
    """
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}

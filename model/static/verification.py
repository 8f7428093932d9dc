"""Compares the results of an optimized path with those of the path that it replaces."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from model.layers.block import Block
from model.layers.feed_forward import MixtureOfExperts
from model.layers.linear import Linear
from model.static.tensors import substitute_parameters

# A miscompiled kernel gives an error of the order of 1. These are well above what rounding gives.
_FLOAT32_TOLERANCE = 0.01
_16_BIT_TOLERANCE = 0.1
# Rounding can change an 8-bit code, or which experts a token is routed to.
_DISCRETE_TOLERANCE = 0.4
# A gradient whose norm is below this fraction of the mean is mostly rounding error.
_MIN_RELATIVE_NORM = 0.1


class MismatchError(Exception):
    """An optimized path gave a different result."""


def warn_about_fallback(failure: str, error: Exception, consequence: str) -> None:
    """Tell the user that `failure` happened because of `error`, and what is done instead."""
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    warnings.warn(f"{failure}, so {consequence}: {reason}", stacklevel=1)


def choose_tolerance(block: Block, dtype: torch.dtype) -> float:
    """Return the relative difference that rounding in `dtype` can cause in `block`."""
    is_discrete = any(
        isinstance(module, MixtureOfExperts)
        or (isinstance(module, Linear) and module.quantizer.is_quantized)
        for module in block.modules()
    )
    if dtype == torch.float32:
        return _FLOAT32_TOLERANCE * (4 if is_discrete else 1)
    return _DISCRETE_TOLERANCE if is_discrete else _16_BIT_TOLERANCE


def assert_close(
    actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float, description: str
) -> None:
    """Raise MismatchError if the relative error of any tensor exceeds `tolerance`.

    A tensor is not judged if its expected value is not finite, as after a float16 overflow.
    """
    norms = torch.stack([torch.linalg.vector_norm(x, dtype=torch.float32) for x in expected])
    differences = torch.stack(
        [
            torch.linalg.vector_norm(first - second, dtype=torch.float32)
            for first, second in zip(actual, expected, strict=True)
        ]
    )
    is_finite = norms.isfinite()
    scales = norms.clamp(min=1e-30).maximum(_MIN_RELATIVE_NORM * (norms * is_finite).nanmean())
    error = torch.where(is_finite, differences / scales, 0).max().item()
    if not error <= tolerance:
        raise MismatchError(f"{description} differs by {error:.0%}")


def create_random_like(tensor: Tensor, scale: float) -> Tensor:
    """Return normal values, which are the same in every call and use no global generator."""
    generator = torch.Generator(tensor.device).manual_seed(0)
    return torch.empty_like(tensor).normal_(std=scale, generator=generator)


def verify_block(
    block: Block,
    hidden: Tensor,
    run_compiled: Callable[[Tensor], Tensor],
    run_eagerly: Callable[[Tensor], Tensor],
) -> None:
    """Raise MismatchError unless both functions give the same output and gradients for `hidden`.

    It changes no parameter and no accumulated gradient, and runs no collective operation.
    """
    # A new adapter's B is zero, which would hide every error in the adapter's terms.
    adapters = {
        name: create_random_like(parameter, 0.02)
        for name, parameter in block.named_parameters()
        if "lora_B" in name and parameter.requires_grad
    }
    hidden = hidden.detach().requires_grad_()
    output_gradient = create_random_like(hidden, 2**-6)
    with substitute_parameters(block, adapters):
        inputs = [hidden, *(weight for weight in block.parameters() if weight.requires_grad)]

        def compute_results(run: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
            output = run(hidden)
            gradients = torch.autograd.grad(output, inputs, output_gradient, materialize_grads=True)
            return output.detach(), *gradients

        actual = compute_results(run_compiled)
        expected = compute_results(run_eagerly)
    tolerance = choose_tolerance(block, hidden.dtype)
    assert_close(actual[:1], expected[:1], tolerance, "the output")
    assert_close(actual[1:2], expected[1:2], tolerance, "the input's gradient")
    if len(inputs) > 1:
        assert_close(actual[2:], expected[2:], tolerance, "a weight's gradient")

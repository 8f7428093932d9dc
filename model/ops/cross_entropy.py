"""Losses through the output layer that never hold the (tokens, vocabulary) logits at once.

Each function takes `hidden` (targets, dim), the output `weight` (vocabulary, dim) and `labels`
(targets,). The fused losses compute their gradient in the forward pass, while a chunk's logits
exist, which saves the matmul that `compute_logprobs` repeats in its backward pass.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from model.ops.compilation import Compiler, run_eagerly
from model.ops.matmul import linear

# Logits held at once. A CPU is fastest when they fit its cache, and a GPU with large matmuls.
CHUNK_ELEMENTS = {"cpu": 2**24, "cuda": 2**28}
_SOFTMAX_ELEMENTS = {"cpu": 2**19, "cuda": 2**27}
# Overwrites the logits of these rows with the loss's gradient. Returns (rows, terms) in float32.
_ChunkLoss = Callable[[Tensor, slice], Tensor]


@dataclass(frozen=True)
class TeacherTargets:
    """A teacher's hidden states and output weight for the same targets, and the loss weights."""

    hidden: Tensor
    weight: Tensor
    temperature: float
    cross_entropy_weight: float
    divergence_weight: float


def compute_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    scale: float = 1.0,
    compiler: Compiler = run_eagerly,
    loss_weight: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return `scale × loss_weight × Σ cross-entropy`, and each target's detached cross-entropy."""

    def compute_chunk_loss(logits: Tensor, rows: slice) -> Tensor:
        is_compiled = compiler is not run_eagerly
        kernel = compiler(_fusable_cross_entropy_) if is_compiled else _eager_cross_entropy_
        losses = [kernel(*parts) for parts in _split_rows(compiler, logits, labels[rows, None])]
        if loss_weight != 1:
            logits.mul_(loss_weight)
        return torch.cat(losses)

    loss, terms = _FusedLoss.apply(hidden, weight, compute_chunk_loss, (loss_weight,), scale)
    return loss, terms[:, 0]


def compute_distillation_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    teacher: TeacherTargets,
    scale: float = 1.0,
    compiler: Compiler = run_eagerly,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `scale` times the weighted sum of cross-entropy and `T² × KL(teacher ‖ student)`.

    Also returns each target's detached cross-entropy and divergence, before their weights.
    """
    term_weights = (teacher.cross_entropy_weight, teacher.divergence_weight)

    def compute_chunk_loss(logits: Tensor, rows: slice) -> Tensor:
        teacher_logits = linear(teacher.hidden[rows], teacher.weight)
        results = []
        for parts in _split_rows(compiler, logits, teacher_logits, labels[rows, None]):
            terms, gradient = compiler(_distill)(*parts, *term_weights, teacher.temperature)
            parts[0].copy_(gradient)
            results.append(terms)
        return torch.cat(results)

    loss, terms = _FusedLoss.apply(hidden, weight, compute_chunk_loss, term_weights, scale)
    return loss, terms[:, 0], terms[:, 1]


def compute_logprobs(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Return each label's log-probability, (targets,) in float32. It is differentiable."""
    return _LogProbs.apply(hidden, weight, labels)


@torch.no_grad()
def score_labels(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each label's log-probability, and the highest log-probability of its row."""
    weight = weight.to(hidden.dtype)
    scores = hidden.new_empty(len(hidden), 2, dtype=torch.float32)
    for rows in _iterate_chunks(hidden, weight):
        tensors = (linear(hidden[rows], weight), labels[rows, None], scores[rows])
        for logits, part_labels, part_scores in _split_rows(run_eagerly, *tensors):
            logprobs = logits.log_softmax(1, dtype=torch.float32)
            part_scores[:, :1] = logprobs.gather(1, part_labels)
            part_scores[:, 1] = logprobs.amax(1)
    return scores[:, 0], scores[:, 1]


def _iterate_chunks(hidden: Tensor, weight: Tensor) -> Iterator[slice]:
    row_count = max(CHUNK_ELEMENTS[hidden.device.type] // len(weight) // 64, 4) * 64
    for start in range(0, len(hidden), row_count):
        yield slice(start, start + row_count)


def _split_rows(compiler: Compiler, logits: Tensor, *others: Tensor) -> "zip[tuple[Tensor, ...]]":
    """Split the tensors alike, to bound the float32 temporaries of an uncompiled softmax."""
    row_count = len(logits)
    if compiler is run_eagerly:
        row_count = max(_SOFTMAX_ELEMENTS[logits.device.type] // logits.shape[1], 2)
    return zip(*(tensor.split(row_count) for tensor in (logits, *others)), strict=True)


def _eager_cross_entropy_(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's loss, and overwrite `logits` with its gradient."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    label_logprobs = logprobs.gather(1, labels)
    logits.copy_(logprobs.exp_().scatter_(1, labels, label_logprobs.expm1()))
    return -label_logprobs


def _fusable_cross_entropy_(logits: Tensor, labels: Tensor) -> Tensor:
    """Like `_eager_cross_entropy_`, in a form that compiles to one kernel."""
    losses, gradient = _compute_loss_and_gradient(logits, labels)
    logits.copy_(gradient)
    return losses


def _compute_loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logprobs = logits.float().log_softmax(1)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels
    return -logprobs.gather(1, labels), logprobs.exp() - is_label.float()


def _distill(
    logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor,
    cross_entropy_weight: float,
    divergence_weight: float,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Return each row's cross-entropy and divergence, and their weighted sum's gradient."""
    losses, gradient = _compute_loss_and_gradient(logits, labels)
    # Beyond the smaller vocabulary there are only padding tokens.
    vocab_size = min(logits.shape[1], teacher_logits.shape[1])
    student = (logits[:, :vocab_size].float() / temperature).log_softmax(1)
    teacher = (teacher_logits[:, :vocab_size].float() / temperature).log_softmax(1)
    probabilities = teacher.exp()
    divergence = temperature**2 * (probabilities * (teacher - student)).sum(1, keepdim=True)
    difference = functional.pad(student.exp() - probabilities, (0, logits.shape[1] - vocab_size))
    gradient = cross_entropy_weight * gradient + divergence_weight * temperature * difference
    return torch.cat([losses, divergence], 1), gradient.to(logits.dtype)


def _backpropagate_chunks(
    hidden: Tensor,
    weight: Tensor,
    needs_grad: tuple[bool, ...],
    write_gradient: Callable[[Tensor, slice], object],
) -> tuple[Tensor | None, Tensor | None]:
    """Return the gradients of `hidden` and `weight`, each only if `needs_grad` says so.

    `write_gradient` overwrites each chunk's logits with their gradient.
    """
    grad_hidden = torch.empty_like(hidden) if needs_grad[0] else None
    grad_weight = torch.zeros_like(weight, dtype=torch.float32) if needs_grad[1] else None
    weight = weight.to(hidden.dtype)
    for rows in _iterate_chunks(hidden, weight):
        logits = linear(hidden[rows], weight)
        write_gradient(logits, rows)
        if grad_hidden is not None:
            grad_hidden[rows] = linear(logits, weight.T)
        if grad_weight is not None and logits.dtype == grad_weight.dtype:
            grad_weight.addmm_(logits.T, hidden[rows])
        elif grad_weight is not None:
            grad_weight += logits.T @ hidden[rows]
    return grad_hidden, grad_weight


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        compute_chunk_loss: _ChunkLoss,
        term_weights: tuple[float, ...],
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        terms = hidden.new_empty(len(hidden), len(term_weights), dtype=torch.float32)

        def write_gradient(logits: Tensor, rows: slice) -> None:
            terms[rows] = compute_chunk_loss(logits, rows)

        ctx.gradients = _backpropagate_chunks(hidden, weight, ctx.needs_input_grad, write_gradient)
        ctx.scale = scale
        ctx.mark_non_differentiable(terms)
        weighted = zip(terms.sum(0), term_weights, strict=True)
        return torch.stack([total * factor for total, factor in weighted]).sum() * scale, terms

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        factor = grad * ctx.scale
        for gradient in gradients:
            if gradient is not None:
                # Multiplying a 16-bit tensor directly would round `factor` to its dtype on a GPU.
                gradient.copy_(gradient.float().mul_(factor))
        return *gradients, None, None, None


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        return score_labels(hidden, weight, labels)[0].contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors

        def write_gradient(logits: Tensor, rows: slice) -> None:
            for parts in _split_rows(run_eagerly, logits, labels[rows, None]):
                _eager_cross_entropy_(*parts)
            logits.mul_(-grad[rows, None])

        return *_backpropagate_chunks(hidden, weight, ctx.needs_input_grad, write_gradient), None

"""AdamW on each rank's own shards, and the learning rate schedule."""

import math
from collections.abc import Callable, Container, Iterator, Mapping

import torch
from torch import Tensor

from finetune.core.config.sections import OptimArgs
from finetune.engine.parallel import ParallelModel, get_local_shard
from model.ops import private_torch
from model.stacking import StoredShard, list_stored_names, split_shard


def compute_learning_rate(args: OptimArgs, step: int, total_steps: int) -> float:
    """Return the rate of `step`, counted from 1. Neither the first nor the last rate is zero."""
    warmup_steps = min(round(args.pct_start * total_steps), total_steps - 1)
    if step <= warmup_steps:
        return args.lr * step / (warmup_steps + 1)
    progress = (step - warmup_steps - 1) / (total_steps - warmup_steps)
    factors = {
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - progress,
        "constant": 1.0,
    }
    return args.lr * factors[args.schedule]


class Optimizer:
    """AdamW with gradient clipping and sparsity masks. No method is a collective operation."""

    def __init__(
        self,
        parallel_model: ParallelModel,
        args: OptimArgs,
        max_norm: float,
        masked_layers: Container[str] = (),
        decay_vectors: bool = False,
    ) -> None:
        """The trained weights of `masked_layers` keep their zeros.

        Weight decay applies to matrices, and with `decay_vectors` to norm weights and biases too.
        """
        self.update_count = 0
        self.parameters = {
            name: parameter
            for name, parameter in parallel_model.model.named_parameters()
            if parameter.requires_grad
        }
        self._args = args
        self._max_norm = max_norm
        self._decay_vectors = decay_vectors
        # Under hybrid sharding each node holds the same gradients.
        self._replica_count = parallel_model.distributed.world_size // parallel_model.shard_count
        weights = self._get_local_weights()
        self._exp_avg = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        self._exp_avg_sq = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        self._parallel_model = parallel_model
        self._masked_layers = masked_layers
        self._masks = {
            name: weight != 0
            for name, weight in weights.items()
            if any(map(self._is_masked, list_stored_names(parallel_model.model, name)))
        }
        for name, mask in self._masks.items():
            for shard in self._split_shard(name, mask):
                if not self._is_masked(shard.name):
                    shard.tensor.fill_(True)

    def get_state(self) -> dict[str, Tensor]:
        """Return this rank's live shards of all that resuming needs, keyed as `kind/name`."""
        kinds = {
            "weights": self._get_local_weights(),
            "masks": self._masks,
            "exp_avg": self._exp_avg,
            "exp_avg_sq": self._exp_avg_sq,
        }
        return {
            f"{kind}/{name}": tensor
            for kind, tensors in kinds.items()
            for name, tensor in tensors.items()
        }

    def split_state(self, state: Mapping[str, Tensor]) -> Iterator[StoredShard]:
        """Yield `get_state()`, a copy or a subset of it as views named `kind/stored name`.

        This reads nothing that a step changes, so another thread may call it.
        """
        for key, tensor in state.items():
            kind, _, name = key.partition("/")
            for shard in self._split_shard(name, tensor):
                if kind != "masks" or self._is_masked(shard.name):
                    yield shard._replace(name=f"{kind}/{shard.name}")

    def load_state(self, read_rows: Callable[[str, range], Tensor], update_count: int) -> None:
        """Restore all but the weights, which load with the model, by `split_state`'s names."""
        state = {
            key: tensor
            for key, tensor in self.get_state().items()
            if not key.startswith("weights/")
        }
        for name, rows, tensor in self.split_state(state):
            if rows:
                tensor.copy_(read_rows(name, rows))
        self.update_count = update_count

    def mask_gradients(self) -> None:
        """Zero the gradients of pruned weights, so that they affect neither clipping nor Adam."""
        for name, mask in self._masks.items():
            if (gradient := self.parameters[name].grad) is not None:
                get_local_shard(gradient).mul_(mask.view(torch.uint8))

    def compute_squared_gradient_norm(self) -> Tensor | float:
        """Return this rank's term of the squared norm. The terms of all ranks add up to it."""
        gradients = list(self._get_local_gradients().values())
        if not gradients:
            return 0.0
        if gradients[0].is_cuda:
            norms = torch.nn.utils.get_total_norm(gradients)
        else:
            # On a CPU, a float32 norm over millions of values is wrong in its fourth digit.
            norms = torch.cat([gradient.norm(dim=-1).view(-1) for gradient in gradients])
        return norms.double().square().sum() / self._replica_count

    def step(self, lr: float, gradient_norm: Tensor, loss_scale: float) -> None:
        """Unscale and clip the gradients, update the weights, and clear the gradients.

        `gradient_norm` is a scalar over all ranks, after division by `loss_scale`. If it is not
        finite, nothing is updated. This does not wait for the device, so the caller increments
        `update_count` once it knows that the norm was finite.
        """
        gradients = self._get_local_gradients()
        divisor = torch.full_like(gradient_norm, loss_scale)
        if self._max_norm:
            divisor *= ((gradient_norm + 1e-6) / self._max_norm).clamp(min=1)
        is_skipped = ~gradient_norm.isfinite()
        groups: dict[float, list[str]] = {}
        for name, gradient in gradients.items():
            is_decayed = gradient.ndim > 1 or self._decay_vectors
            groups.setdefault(self._args.weight_decay if is_decayed else 0.0, []).append(name)
        for weight_decay, names in groups.items():
            private_torch.run_fused_adamw(
                [get_local_shard(self.parameters[name]) for name in names],
                [gradients[name] for name in names],
                [self._exp_avg[name] for name in names],
                [self._exp_avg_sq[name] for name in names],
                step=self.update_count + 1,
                lr=lr,
                betas=self._args.betas,
                weight_decay=weight_decay,
                gradient_divisor=divisor,
                is_skipped=is_skipped,
            )
        self.zero_grad()

    def zero_grad(self) -> None:
        """Free the gradients."""
        for parameter in self.parameters.values():
            parameter.grad = None

    def _is_masked(self, stored_name: str) -> bool:
        return stored_name.removesuffix(".weight") in self._masked_layers

    def _split_shard(self, name: str, shard: Tensor) -> Iterator[StoredShard]:
        """Split a tensor that has the shape of this rank's shard of the parameter `name`."""
        row_count = len(self.parameters[name])
        first_row = self._parallel_model.get_local_rows(row_count).start
        stored_names = list_stored_names(self._parallel_model.model, name)
        return split_shard(shard, first_row, row_count, stored_names)

    def _get_local_weights(self) -> dict[str, Tensor]:
        return {name: get_local_shard(parameter) for name, parameter in self.parameters.items()}

    def _get_local_gradients(self) -> dict[str, Tensor]:
        gradients = {
            name: get_local_shard(parameter.grad)
            for name, parameter in self.parameters.items()
            if parameter.grad is not None
        }
        return {name: gradient for name, gradient in gradients.items() if gradient.numel()}

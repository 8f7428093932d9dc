"""Checks before the first step that the disk can hold a run's checkpoints and probes."""

import shutil

from finetune.core.console import format_size
from finetune.core.errors import UserError
from finetune.core.run_directory import RunDirectory
from finetune.engine.memory_estimator import count_trainable_parameters
from finetune.training.preflight import RunInputs


def estimate_probe_size(inputs: RunInputs, step: int) -> int:
    """Return the bytes of all the probes after `step`."""
    if not inputs.probe:
        return 0
    sample_count = len(inputs.schedule.sampler.get_samples(1))
    return inputs.probe.estimate_size(sample_count) * inputs.schedule.count_probes_after(step)


def _estimate_checkpoints_size(
    inputs: RunInputs, step: int, existing_count: int, weights_size: int
) -> int:
    """Return the most bytes that saving after `step` adds to the existing checkpoints."""
    args = inputs.args
    if args.no_ckpt:
        return 0
    # float32 weights and, unless no state is kept, Adam's two moments.
    bytes_per_parameter = 4 if args.num_state_keep == 0 else 12
    state_size = bytes_per_parameter * count_trainable_parameters(inputs.base.config, inputs.lora)
    peak_count = existing_count + inputs.schedule.count_saves_after(step)
    if args.num_ckpt_keep:
        # A new checkpoint is complete before an old one is deleted. The best one and the one that
        # is being uploaded are kept too.
        protected_count = int(args.keep_best and inputs.schedule.has_eval) + bool(args.hub.repo_id)
        peak_count = min(peak_count, args.num_ckpt_keep + 1 + protected_count)
    peak_state_count = peak_count
    if args.num_state_keep is not None:
        peak_state_count = min(peak_count, args.num_state_keep + 1)
    return (
        max(peak_count - existing_count, 1) * weights_size
        + max(peak_state_count - existing_count, 1) * state_size
    )


def validate_disk_space(
    inputs: RunInputs, step: int, run_dir: RunDirectory, weights_size: int
) -> None:
    """Raise if the disk is too small. `weights_size` is a checkpoint's bytes without its state."""
    existing_count = len(run_dir.list_checkpoint_steps())
    checkpoints_size = _estimate_checkpoints_size(inputs, step, existing_count, weights_size)
    probes_size = 0
    if inputs.probe:
        probes_size = estimate_probe_size(inputs, step) + inputs.probe.temporary_size
    free_bytes = shutil.disk_usage(run_dir.path).free
    if checkpoints_size + probes_size <= free_bytes:
        return
    required = f"the checkpoints need {format_size(checkpoints_size)}"
    remedies = "Free some space, choose another run_dir, or lower num_ckpt_keep or num_state_keep"
    if probes_size:
        required += f" and the probe {format_size(probes_size)}"
        remedies += ", or record less with learning_dynamics.freq, .layers or .save"
    raise UserError(
        f"{required}, and the disk of {run_dir.path} has {format_size(free_bytes)} free. "
        f"{remedies}."
    )

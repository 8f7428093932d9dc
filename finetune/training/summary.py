"""The tables that a run prints before it starts and after it ends."""

import reprlib

from finetune.checkpointing.resume import list_changed_keys
from finetune.core import hardware
from finetune.core.config.credentials import redact_credentials
from finetune.core.config.train_args import TrainArgs
from finetune.core.console import format_count, format_generate_command, format_size
from finetune.core.escaping import escape_control_characters
from finetune.core.run_directory import RunDirectory
from finetune.data.dataset import Dataset
from finetune.data.findings import DataFindings
from finetune.data.prompt_config import get_prompt_settings
from finetune.engine.memory_estimator import count_elements, count_trainable_parameters
from finetune.monitoring.report import format_outcome
from finetune.training.disk_space import estimate_probe_size
from finetune.training.memory_plan import MemoryPlan
from finetune.training.preflight import PreflightResult, RunInputs
from finetune.training.result import TrainingResult
from finetune.training.schedule import Schedule

# Each row is a label and a text.
Rows = list[tuple[str, str]]
_VALUE_REPR = reprlib.Repr(maxstring=200, maxdict=20, maxtuple=20)


def format_table(rows: Rows) -> str:
    """Return the rows as lines, with the texts aligned."""
    return escape_control_characters("\n".join(f"{label:<10}{text}" for label, text in rows))


def describe_plan(inputs: RunInputs, memory_plan: MemoryPlan, step: int = 0) -> Rows:
    """Return what will be trained after `step`, on which data and with how much memory."""
    rows = _describe_model(inputs)
    for key, value in get_prompt_settings(inputs.args.data).items():
        rows.append(("prompt", f"data.{key}: {_VALUE_REPR.repr(value)}"))
    rows += _describe_data(inputs.dataset, inputs.schedule)
    for task in inputs.evaluator.tasks:
        rows.append(("task", f"{task.name}: {format_count(len(task.questions), 'row')}"))
    if description := inputs.evaluator.describe_metrics():
        rows.append(("metrics", description))
    if inputs.pruned_layers:
        rows.append(("sparsity", _describe_sparsity(inputs)))
    if inputs.probe:
        layers = format_count(len(inputs.probe.layers), "layer")
        times = format_count(inputs.schedule.count_probes_after(step), "time")
        size = format_size(estimate_probe_size(inputs, step))
        rows.append(("probe", f"{layers}, {times}: {size} on disk"))
    rows.append(("using", _describe_hardware(memory_plan)))
    rows.append(("memory", str(memory_plan.estimate)))
    return rows


def format_start_summary(
    preflight: PreflightResult, resolved: TrainArgs, memory_plan: MemoryPlan
) -> str:
    """Return the plan and, for a resumed run, what has changed. `resolved` has no `auto`."""
    rows = describe_plan(preflight, memory_plan, preflight.state.step)
    if resolved.compile:
        text = "on: the first step takes up to a minute, until its kernels are cached"
        rows.append(("compile", text))
    if resolved.dtype == "float16" and resolved.device == "cpu":
        text = "float16 is for old GPUs: on a CPU, dtype=auto is many times faster"
        rows.append(("warning", text))
    rows.append(("run_dir", resolved.run_dir))
    if stored := preflight.stored_state:
        current = preflight.state
        rows.append(("resuming", f"from step {stored.step}: {preflight.checkpoint}"))
        for key in list_changed_keys(stored.config, current.config):
            previous = redact_credentials(stored.config[key])
            rows.append(("changed", f"{key}: {previous} -> {current.config[key]}"))
        if stored.world_size != current.world_size:
            change = f"{stored.world_size} -> {current.world_size}"
            rows.append(("changed", f"ranks: {change}, with the same rows per step"))
    return format_table(rows)


def format_end_summary(
    run_dir: RunDirectory, result: TrainingResult, has_chats: bool, report: str
) -> str:
    """Return the outcome, and the command that tries the model. `report` is printed as it is."""
    lines = [format_outcome(run_dir), f"Report: {report}"]
    if result.checkpoint:
        lines.append(f"Try it:\n  {format_generate_command(run_dir.path, has_chats)}")
    return "\n".join(lines)


def _describe_model(inputs: RunInputs) -> Rows:
    base, lora = inputs.base, inputs.lora
    weight_count = count_elements(base.config.get_weight_shapes())
    trainable_count = count_trainable_parameters(base.config, lora)
    model = f"{base.name}, {weight_count:,} weights"
    rows = [("model", f"{model}, random" if inputs.args.random_init else model)]
    if base.note:
        rows.append(("", base.note))
    method = f"LoRA of rank {lora.rank} on {' '.join(lora.targets)}" if lora else "every weight"
    if lora and lora.train_embeddings:
        method += ", and the embeddings"
    fraction = trainable_count / weight_count
    rows.append(("trainable", f"{trainable_count:,} weights ({fraction:.1%}): {method}"))
    rows += _describe_stop_tokens(inputs)
    if inputs.teacher:
        rows.append(("teacher", inputs.teacher.name))
    return rows


def _describe_stop_tokens(inputs: RunInputs) -> Rows:
    if not inputs.untrained_stop_ids:
        return []
    tokens = inputs.tokenizer.decode(inputs.untrained_stop_ids, keep_control_tokens=True)
    finding = f"this model seems never to have been trained on {tokens}, which ends each answer"
    is_frozen = inputs.lora is not None and not inputs.lora.train_embeddings
    if inputs.fits_stop_rows:
        consequence = ", and the adapter includes the embeddings" if is_frozen else ""
        return [("stop", f"{finding}. Its output row is fitted before step 1{consequence}.")]
    if is_frozen:
        remedy = "A new run with fit_stop_token=true does."
        return [("warning", f"{finding}, so this run may not learn to stop. {remedy}")]
    return []


def _describe_data(dataset: Dataset, schedule: Schedule) -> Rows:
    samples_per_epoch = schedule.sampler.samples_per_epoch
    rows = []
    for source, name in enumerate(dataset.source_names):
        for label, samples in (("data", dataset.train), ("eval", dataset.eval)):
            entries = samples.index[samples.index["source"] == source]
            if not len(entries):
                continue
            parts = [
                format_count(len(entries), "sample"),
                f"{entries['length'].sum():,} tokens",
                f"{entries['targets'].sum():,} targets",
            ]
            if label == "data":
                drawn_count = samples_per_epoch[source]
                parts.append(f"{schedule.epochs * drawn_count / len(entries):.3g} passes")
                if len(samples_per_epoch) > 1:
                    parts.append(f"{drawn_count / samples_per_epoch.sum():.0%} of the mix")
            rows.append((label, f"{name}: {', '.join(parts)}"))
    rows += DataFindings(dataset).describe()
    size = f"{format_count(dataset.rows_per_step, 'row')} of {dataset.seq_len:,} tokens"
    rows.append(("steps", f"{schedule.total_steps:,} of {size} ({schedule.epochs:.3g} epochs)"))
    return rows


def _describe_sparsity(inputs: RunInputs) -> str:
    shapes, pruned = inputs.base.config.get_linear_shapes(), inputs.pruned_layers
    sizes = {name: shapes[name][0] * shapes[name][1] for name in pruned}
    fraction = sum(sizes[name] * pruned[name] for name in pruned) / sum(sizes.values())
    return f"{fraction:.1%} in {len(pruned)} of {len(shapes)} layers; their zeros stay"


def _describe_hardware(memory_plan: MemoryPlan) -> str:
    workload, config = memory_plan.workload, memory_plan.parallel_config
    dtype = str(config.dtype).removeprefix("torch.")
    if hardware.get_compute_dtype(config.dtype, workload.device) != config.dtype:
        dtype += " computed in float32"
    parts = [f"{format_count(workload.world_size, 'rank')} on {workload.device}", dtype]
    if workload.world_size > 1:
        parts.append(f"sharding: {config.sharding}")
    if config.quantize != "none":
        parts.append(f"frozen weights in {config.quantize}")
    parts += memory_plan.describe_settings()
    return ", ".join(parts)

"""Implements `finetune checkpoints`."""

import json
from contextlib import suppress
from pathlib import Path

from finetune.core.console import format_size
from finetune.core.errors import UserError
from finetune.core.manifest import CorruptCheckpointError, Manifest, has_optimizer_state
from finetune.core.metrics_files import read_metrics
from finetune.core.run_directory import RunDirectory
from model.formats.json_file import Json


def print_checkpoints(path: Path, as_json: bool) -> None:
    """Verify and print the checkpoints of a run, then raise `UserError` if any is corrupt."""
    run_dir = RunDirectory(path)
    if not run_dir.checkpoints_directory.is_dir() and not run_dir.args_path.is_file():
        raise UserError(
            f"{path} is not a run directory: it has neither checkpoints/ nor args.yaml. "
            "Pass the run_dir of a training run."
        )
    eval_metrics = read_metrics(run_dir.get_metrics_path("eval"))
    eval_losses = {record["step"]: record["eval_loss"] for record in eval_metrics}
    entries = []
    for step in run_dir.list_checkpoint_steps():
        # A running job may delete a checkpoint while it is being read.
        with suppress(FileNotFoundError):
            entry = _inspect_checkpoint(run_dir, step, eval_losses.get(step))
            if step in run_dir.list_checkpoint_steps():
                entries.append(entry)
    if as_json:
        print(json.dumps(entries, indent=1))
    else:
        print(f"{'step':>8}{'size':>13}{'eval loss':>11}  checksums")
        for entry in entries:
            print(_format_entry(entry))
    if errors := [entry["problem"] for entry in entries if entry["problem"]]:
        raise UserError("\n".join(errors))


def _inspect_checkpoint(run_dir: RunDirectory, step: int, eval_loss: float | None) -> Json:
    """Return one entry of the `--json` output. The manifest's eval loss overrides `eval_loss`."""
    directory = run_dir.get_checkpoint_path(step)
    error_message = None
    try:
        manifest = Manifest.read(directory)
        if manifest.eval_loss is not None:
            eval_loss = manifest.eval_loss
        manifest.verify(directory)
    except CorruptCheckpointError as error:
        error_message = str(error)
    return {
        "step": step,
        "path": str(directory),
        "size": sum(file.stat().st_size for file in directory.rglob("*") if file.is_file()),
        "eval_loss": eval_loss,
        "ok": error_message is None,
        "problem": error_message,
        "resumable": error_message is None and has_optimizer_state(directory),
        "latest": step == run_dir.list_checkpoint_steps()[-1],
        "best": step == run_dir.read_best_step(),
    }


def _format_entry(entry: Json) -> str:
    eval_loss = "" if entry["eval_loss"] is None else f"{entry['eval_loss']:.4f}"
    labels = ["ok" if entry["ok"] else "DAMAGED"]
    labels += [label for label in ("latest", "best") if entry[label]]
    if entry["ok"] and not entry["resumable"]:
        labels.append("weights only")
    return f"{entry['step']:>8}{format_size(entry['size']):>13}{eval_loss:>11}  {', '.join(labels)}"

"""Exports a run's probes in the directory layout that pico-analyze reads."""

from pathlib import Path
from shlex import quote

import torch
import yaml

from finetune.core import atomic
from finetune.core.errors import UserError
from finetune.core.run_directory import RunDirectory
from finetune.monitoring.probe.pico_names import to_pico_name
from finetune.monitoring.probe.reader import ProbeReader
from model.formats.json_file import Json, read_json


def export_pico(run_dir: Path, output_directory: Path) -> str:
    """Write `output_directory` atomically, and return the pico-analyze command that reads it."""
    atomic.require_new_or_empty(output_directory)
    probes = ProbeReader(run_dir)
    probe_directories = RunDirectory(run_dir).list_probes()
    if not probe_directories:
        raise UserError(
            f"{run_dir} is not a run directory with probes. Train with "
            "learning_dynamics.enable=true."
        )
    with atomic.create_directory(output_directory) as staging_path:
        for step, probe_directory in probe_directories.items():
            step_directory = staging_path / f"checkpoints/step_{step}/learning_dynamics"
            step_directory.mkdir(parents=True)
            for file in probe_directory.glob("*.safetensors"):
                _write_pico_tensors(probes.tensors(step, file.stem), file.stem, step_directory)
        last_probe_directory = list(probe_directories.values())[-1]
        model_sizes = read_json(last_probe_directory / "metrics.json")["model"]
        config = _build_pico_config(run_dir.resolve().name, model_sizes)
        (staging_path / "training_config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    run_path = quote(str(output_directory))
    return f"python scripts/analyze.py --config_path ANALYSIS.yaml --run_path {run_path}"


def _write_pico_tensors(tensors: dict[str, torch.Tensor], kind: str, directory: Path) -> None:
    blocks = {name.split(".")[1] for name in tensors}
    if "0" not in blocks or len(blocks) < 2:
        raise UserError(
            "pico-analyze requires block 0 and at least one other block, but "
            f"learning_dynamics.layers selected only {', '.join(sorted(blocks))}. "
            "Train with learning_dynamics.layers=[0,-1] or more blocks."
        )
    renamed = {to_pico_name(name): tensor for name, tensor in tensors.items()}
    # pico stores the weights once for each split.
    file_stems = ["train_weights", "val_weights"] if kind == "weights" else [kind]
    for file_stem in file_stems:
        torch.save(renamed, directory / f"{file_stem}.pt")


def _build_pico_config(run_name: str, model_sizes: Json) -> Json:
    return {
        "checkpointing": {"run_name": run_name},
        "model": {
            "d_model": model_sizes["dim"],
            "n_layers": model_sizes["n_layers"],
            "attention_n_heads": model_sizes["n_heads"],
            "attention_n_kv_heads": model_sizes["n_kv_heads"],
        },
    }

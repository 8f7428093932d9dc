"""Compares configs to decide whether two runs are the same experiment."""

from pathlib import Path

from finetune.core.config.loader import flatten_config
from finetune.core.config.train_args import TrainArgs
from finetune.core.relocation import Relocation
from model.formats.json_file import Json

# A resumed run may change these settings, but they distinguish two experiments.
_EXPERIMENT_PREFIXES = ("optim.", "max_norm", "lora.", "seed", "knowledge_distillation.")
_LENGTH_KEYS = ("max_steps", "epochs")
_PATH_KEYS = ("init_from", "resume_from", "knowledge_distillation.teacher_name_or_path")


def find_experiment_difference(
    args: TrainArgs, stored_config: Json, ignore_length: bool
) -> str | None:
    """Describe a setting that makes a Hub branch's config another experiment, if there is one.

    With `ignore_length`, `max_steps` and `epochs` may differ.
    """
    prefixes: tuple[str, ...] = _EXPERIMENT_PREFIXES + _PATH_KEYS
    if not ignore_length:
        prefixes += _LENGTH_KEYS
    run_path = Path(args.run_dir).expanduser().resolve()
    relocation = Relocation(Path(stored_config["run_dir"]), run_path)
    for key, value in flatten_config(args).items():
        stored_value = stored_config.get(key, value)
        if value == stored_value or not key.startswith(prefixes):
            continue
        is_path = key in _PATH_KEYS and value and stored_value
        if not (is_path and _is_same_model(stored_value, value, relocation)):
            return f"`{key}` is {stored_value} on the branch and {value} in this config"
    return None


def _is_same_model(stored_name: str, name: str, relocation: Relocation) -> bool:
    """Return whether two different strings refer to one model, whose project may have moved."""
    stored_path = Path(stored_name)
    if not stored_path.is_absolute():  # It is a Hub id.
        return False
    path = Path(name).expanduser()
    if path.resolve() in (stored_path.resolve(), Path(relocation.apply(stored_name)).resolve()):
        return True
    return path.name == stored_path.name and not stored_path.exists()

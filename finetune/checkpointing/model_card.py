"""The model card of an uploaded checkpoint, and the code that loads it from the Hub."""

from pathlib import Path

import yaml

from finetune.checkpointing.hub_branch import HubBranch
from finetune.checkpointing.state import TrainerState
from finetune.checkpointing.weights_writer import PEFT_DIRECTORY
from finetune.core.manifest import CONSOLIDATED_DIRECTORY, Manifest


def format_load_code(checkpoint: Path, branch: HubBranch) -> str:
    """Return a Python expression that loads the upload of `checkpoint` from `branch`.

    For a model in Mistral's layout, the expression downloads it.
    """
    location = f"{branch.repo_id!r}, revision={branch.name!r}"
    if (checkpoint / PEFT_DIRECTORY).is_dir():
        subfolder = f"checkpoints/{checkpoint.name}/{PEFT_DIRECTORY}"
        base = Manifest.read(checkpoint).base
        revision_argument = f", revision={base.commit!r}" if base.commit else ""
        base_code = f"AutoModelForCausalLM.from_pretrained({base.name!r}{revision_argument})"
        return f"PeftModel.from_pretrained({base_code}, {location}, subfolder={subfolder!r})"
    subfolder = f"checkpoints/{checkpoint.name}/{CONSOLIDATED_DIRECTORY}"
    if (checkpoint / CONSOLIDATED_DIRECTORY / "config.json").is_file():
        return f"AutoModelForCausalLM.from_pretrained({location}, subfolder={subfolder!r})"
    pattern = f"{subfolder}/*"
    return f"snapshot_download({location}, allow_patterns={pattern!r})"


def render_model_card(checkpoint: Path, branch: HubBranch) -> str:
    """Return the `README.md` of a branch whose newest checkpoint is `checkpoint`."""
    manifest = Manifest.read(checkpoint)
    state = TrainerState.read(checkpoint)
    front_matter = {"tags": ["fsdp-finetune"], "pipeline_tag": "text-generation"}
    if manifest.base.commit:
        front_matter["base_model"] = manifest.base.name
    method = "all weights"
    if state.config["lora.enable"]:
        method = f"LoRA of rank {state.config['lora.rank']}"
    summary = (
        f"`{manifest.base.name}`, trained with fsdp-finetune ({method}) for {state.step:,} of "
        f"{state.total_steps:,} steps and {state.token_count:,} tokens."
    )
    if manifest.eval_loss is not None:
        summary += f" Its eval loss is {manifest.eval_loss:.4f}."
    return (
        f"---\n{yaml.safe_dump(front_matter)}---\n\n"
        f"# {branch.name}\n\n"
        f"{summary}\n\n"
        f"```python\n{format_load_code(checkpoint, branch)}\n```\n\n"
        "`args.yaml` has the config, and `metrics.train.jsonl` has the metrics of every step.\n"
    )

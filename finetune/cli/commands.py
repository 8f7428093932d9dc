"""The commands. Each function's parameters are its flags, and its docstring is its `--help` text.

A command imports its implementation when it runs, so that `--help` and invalid arguments return
without importing torch.
"""

import sys
from collections.abc import Callable
from json import dumps
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any

from finetune.core.config.loader import load_config, parse_overrides
from finetune.core.config.train_args import TrainArgs
from finetune.core.console import format_eval_result, print_escaped
from finetune.core.errors import UserError
from finetune.core.launcher import is_under_torchrun, launch_ranks
from finetune.core.run_directory import RunDirectory

if TYPE_CHECKING:
    from finetune.engine.model_source import ModelSource


def init(
    config: str = "config.yaml", *, data: str = "data.jsonl", model: str | None = None
) -> None:
    """Write a starter config, with the column mapping that the data needs.

    Args:
        config: The file to write.
        data: The chats, table or text to train on.
        model: A Hub ID or a model directory. By default, a small model that suits the data.
    """
    from finetune.cli.init import write_starter_config

    write_starter_config(Path(config), data, model)


def check(
    config: str,
    *overrides: str,
    json: bool = False,
    dump: str | None = None,
    show: int = 3,
    ranks: int = 1,
) -> None:
    """Show what would be trained, without loading weights. Fails if training would fail.

    Args:
        config: A YAML config file.
        overrides: Any config key, as key.sub=value.
        json: Print one JSON object.
        dump: Write each training sample's tokens and mask to this file.
        show: The number of samples to print.
        ranks: The number of ranks to plan for.
    """
    args = _load_args(config, overrides)
    from finetune.cli.check import ConfigCheck

    result = ConfigCheck(args, world_size=max(ranks, 1))
    if dump:
        result.write_dump(Path(dump))
    if json:
        result.print_json()
    else:
        result.print_text(sample_count=show)
    result.raise_on_errors()


def train(config: str, *overrides: str, nproc_per_node: int = 1) -> None:
    """Train a model, or resume the run in `run_dir`.

    Args:
        config: A YAML config file.
        overrides: Any config key, as key.sub=value.
        nproc_per_node: The number of ranks to start on this machine.
    """
    args = _load_args(config, overrides)
    _relaunch_if_distributed(nproc_per_node, ["train", config, *overrides])
    from finetune.training.job import run_training

    run_training(args)


def sweep(config: str, *overrides: str, stop_early: bool = True, nproc_per_node: int = 1) -> None:
    """Train a run for each combination of the config's `sweep`, and name the best.

    Without `sweep`, it tries five learning rates. The same command resumes a sweep.

    Args:
        config: A YAML config file.
        overrides: Any config key, as key.sub=value.
        stop_early: Stop a trial once it is clearly losing. Disable it with --stop_early=false.
        nproc_per_node: The number of ranks to start on this machine.
    """
    from finetune.training.sweep.trials import plan_trials

    trials = plan_trials(config, parse_overrides(overrides))
    arguments = ["sweep", config, *overrides, f"--stop_early={stop_early}"]
    _relaunch_if_distributed(nproc_per_node, arguments)
    from finetune.training.python_inputs import PythonInputs
    from finetune.training.sweep.runner import run_sweep

    run_sweep(trials, PythonInputs(), stop_early)


def generate(
    source: str,
    *,
    prompt: str | None = None,
    messages: str | None = None,
    prompts: str | None = None,
    tools: str | None = None,
    system: str | None = None,
    lora_path: str | None = None,
    compare: bool = False,
    max_tokens: int = 256,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    raw: bool = False,
    device: str = "auto",
    dtype: str = "auto",
) -> None:
    """Print a model's response.

    Args:
        source: A Hub ID, a model directory, a run directory, a checkpoint or an adapter.
        prompt: The prompt text. It is inserted into the run's prompt template, if any.
        messages: Instead of --prompt, a JSON file with a conversation to respond to.
        prompts: Instead of --prompt, a text file with a prompt on each line, or data in any form
            that training reads. Prints a JSON line for each row, with its answer as `expected`.
        tools: A JSON file with a list of tools.
        system: A system prompt, instead of the run's `data.system` or a row's own. "" removes it.
        lora_path: An adapter to apply to the source.
        compare: Also print the response of the base model without the adapter.
        max_tokens: The maximum number of tokens in a response.
        temperature: The sampling temperature. 0 always selects the most probable token.
        top_p: Sample only from the most probable tokens whose probabilities sum to this value.
        seed: The random seed, which makes sampling reproducible.
        raw: Continue the prompt as plain text, without the chat template.
        device: cpu or cuda.
        dtype: bfloat16, float16 or float32. Defaults to float32 if the weights are float32.
    """
    input_count = sum(value is not None for value in (prompt, messages, prompts))
    if input_count != 1:
        raise UserError(
            "Pass exactly one of --prompt TEXT, --messages FILE and --prompts FILE, "
            f"got {input_count}."
        )
    from finetune.cli.generate import (
        print_json_completions,
        print_stream,
        read_conversation,
        read_prompts,
        read_tools,
        warn_of_unapplied_template,
    )
    from finetune.inference.model import Model
    from finetune.inference.prompts import PromptBuilder

    options: dict[str, Any] = {
        "tools": read_tools(tools) if tools else None,
        "raw": raw,
        "system": system,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
    }
    model_source = _open_source(source, lora_path)
    builder = PromptBuilder(model_source)
    if prompt is not None and not raw:
        warn_of_unapplied_template(builder)
    single_prompt = read_conversation(messages, builder) if messages else prompt or ""
    prompt_list = read_prompts(prompts, builder, options) if prompts else None
    model = Model(model_source, device, dtype, builder)
    if prompt_list is not None:
        models = {"base": model.base(), "answer": model} if compare else {"answer": model}
        print_json_completions(models, prompt_list, options)
    elif compare:
        for label, compared_model in (("base:  ", model.base()), ("tuned: ", model)):
            print(label, end="")
            print_stream(compared_model.stream(single_prompt, **options))
    else:
        print_stream(model.stream(single_prompt, **options))


def chat(
    source: str,
    *,
    system: str | None = None,
    lora_path: str | None = None,
    max_tokens: int = 1024,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int | None = None,
    device: str = "auto",
    dtype: str = "auto",
) -> None:
    """Chat with a model in the terminal. The options are those of `generate`."""
    from finetune.cli.chat import run_chat
    from finetune.inference.model import Model

    options = {
        "system": system,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "seed": seed,
    }
    run_chat(Model(_open_source(source, lora_path), device, dtype), options)


def evaluate(
    config: str,
    *overrides: str,
    source: str | None = None,
    json: bool = False,
    nproc_per_node: int = 1,
) -> None:
    """Compute the config's eval loss and `icl_tasks`, without training.

    Args:
        config: A YAML config file.
        overrides: Any config key, as key.sub=value.
        source: The model to evaluate instead of the config's model.
        json: Print one JSON object.
        nproc_per_node: The number of ranks to start on this machine.
    """
    args = _load_args(config, overrides)
    arguments = ["evaluate", config, *overrides, f"--json={json}"]
    if source:
        arguments.append(f"--source={source}")
    _relaunch_if_distributed(nproc_per_node, arguments)
    from finetune.evaluation.standalone import evaluate_source

    if rank_zero_output := evaluate_source(args, source):
        result, model_source = rank_zero_output
        if model_source.note:
            print_escaped(model_source.note, file=sys.stderr)
        print_escaped(dumps(result) if json else format_eval_result(result))


def report(run_dir: str, *others: str, text: bool = False) -> None:
    """Write RUN_DIR/report.html, or RUN_DIR/comparison-ID.html for several runs.

    Args:
        run_dir: The run directory. Training may still be in progress.
        others: More run directories to compare with it.
        text: Print each run's outcome instead of writing a page.
    """
    from finetune.monitoring.report import format_outcome, write_report

    run_dirs = [RunDirectory(Path(path)) for path in (run_dir, *others)]
    print_escaped(format_outcome(*run_dirs) if text else str(write_report(run_dirs)))


def export(
    source: str, out: str, *, format: str, lora_path: str | None = None, dtype: str = "auto"
) -> None:
    """Write a directory in another program's format, and print how to load it.

    Args:
        source: A Hub ID, a model directory, a run directory, a checkpoint or an adapter.
        out: The output directory.
        format: peft, hf, mistral, mistral-lora, gguf-lora or pico.
        lora_path: An adapter to apply to the source.
        dtype: bfloat16, float16 or float32. Defaults to the dtype of the run or of the stored
            weights, or to float32 for a merge whose update would be lost to 16-bit rounding.
    """
    from finetune.conversion.export import EXPORT_FORMATS, export_model
    from finetune.monitoring.probe.pico_export import export_pico

    if format == "pico":
        load_instructions = export_pico(Path(source), Path(out))
    elif format in EXPORT_FORMATS:
        model_source = _open_source(source, lora_path)
        load_instructions = export_model(model_source, Path(out), format, dtype)
    else:
        raise UserError(
            f"--format must be one of {', '.join(EXPORT_FORMATS)}, pico, got {format!r}."
        )
    print_escaped(f"Wrote {out}. To load it:\n{indent(load_instructions, '  ')}")


def sparsify(
    config: str,
    out: str,
    *overrides: str,
    method: str = "sparsegpt",
    sparsity: float | None = None,
    pattern: str | None = None,
    source: str | None = None,
    samples: int = 128,
) -> None:
    """Write a pruned model directory, calibrated on the config's data.

    Args:
        config: A YAML config file.
        out: The output directory.
        overrides: Any config key, as key.sub=value.
        method: magnitude, wanda or sparsegpt.
        sparsity: The fraction of each layer's weights to remove, such as 0.5.
        pattern: Instead of --sparsity, N:M keeps N of every M consecutive weights, such as 2:4.
        source: The model to prune instead of the config's model.
        samples: The number of training samples to calibrate on.
    """
    args = _load_args(config, overrides)
    from finetune.conversion.pruning.methods import SparsityTarget
    from finetune.conversion.pruning.sparsify import sparsify_model
    from finetune.engine.source_resolution import open_requested_source

    target = SparsityTarget.parse(sparsity, pattern)
    model_source = open_requested_source(args, source)
    if model_source.note:
        print_escaped(model_source.note)
    loss_before, loss_after = sparsify_model(
        args, model_source, Path(out), method, target, max(samples, 1), print_escaped
    )
    print_escaped(
        f"Loss before: {loss_before:.4f}, after: {loss_after:.4f}. "
        f"To train the pruned model, set model_id_or_path={out}"
    )


def checkpoints(run_dir: str, *, json: bool = False) -> None:
    """List a run's checkpoints and verify their checksums.

    Args:
        run_dir: The run directory.
        json: Print a JSON list.
    """
    from finetune.cli.checkpoints import print_checkpoints

    print_checkpoints(Path(run_dir), as_json=json)


def save(run_dir: str) -> None:
    """Request a checkpoint from a running job, which saves it after its current step.

    Args:
        run_dir: The run directory.
    """
    directory = RunDirectory(Path(run_dir))
    if not directory.args_path.is_file() or not directory.is_locked():
        raise UserError(f"Cannot request a checkpoint: no job is running in {run_dir}.")
    directory.save_request_path.touch()
    print_escaped(
        f"Requested a checkpoint. `finetune checkpoints {run_dir}` lists it once it is saved."
    )


def keys() -> None:
    """Print every config key with its default and its description."""
    from finetune.cli.config_reference import render_config_reference

    print(render_config_reference(), end="")


def _load_args(config_path: str, overrides: tuple[str, ...]) -> TrainArgs:
    return load_config(config_path, parse_overrides(overrides))


def _relaunch_if_distributed(nproc_per_node: int, arguments: list[str]) -> None:
    """For more than one rank, run `arguments` under torchrun and exit with its status."""
    if nproc_per_node < 1:
        raise UserError(f"--nproc_per_node must be at least 1, got {nproc_per_node}.")
    if nproc_per_node > 1 and not is_under_torchrun():
        sys.exit(launch_ranks(nproc_per_node, arguments))


def _open_source(name: str, lora_path: str | None) -> "ModelSource":
    from finetune.inference.model import open_adapted_source

    source = open_adapted_source(name, lora_path)
    if source.note:
        print_escaped(source.note, file=sys.stderr)
    return source


# The keys are the released command names.
COMMANDS: dict[str, Callable[..., None]] = {
    "init": init,
    "check": check,
    "train": train,
    "sweep": sweep,
    "generate": generate,
    "chat": chat,
    "evaluate": evaluate,
    "report": report,
    "export": export,
    "sparsify": sparsify,
    "checkpoints": checkpoints,
    "save": save,
    "keys": keys,
}

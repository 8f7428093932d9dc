"""What a run starts from: its base model, its teacher, and any checkpoint that it resumes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from finetune.checkpointing.output_rows import OutputRows, read_output_rows
from finetune.checkpointing.resume import reject_ignored_start
from finetune.checkpointing.state import TrainerState
from finetune.core import hub
from finetune.core.config.train_args import TrainArgs
from finetune.core.errors import UserError
from finetune.core.manifest import CONSOLIDATED_DIRECTORY, BaseModelRecord, Manifest
from finetune.core.relocation import Relocation
from finetune.data.prompt_config import has_mapping, inherit_prompt_config
from finetune.data.tokenization import Tokenizer
from finetune.engine.model_source import ModelSource
from finetune.engine.source_lookup import LookupContext, open_base, open_source
from finetune.engine.source_resolution import (
    get_lora_config,
    load_source_tokenizer,
    open_configured_base,
)
from model.config import EMBEDDINGS
from model.formats.lazy_tensors import Tensors
from model.records import from_record

_TEACHER_KEY = "knowledge_distillation.teacher_name_or_path"


@dataclass(frozen=True)
class StartingPoint:
    """The opened models and checkpoint. No weights have been loaded."""

    # With absolute paths, and the prompt settings that it inherits from another run.
    args: TrainArgs
    # False if the column mapping and the templates in `args` are inherited, or unset.
    has_own_mapping: bool
    base: ModelSource
    tokenizer: Tokenizer
    teacher: ModelSource | None
    # What `init_from` gives the adapter to start with.
    initial_adapter: Tensors
    # The frozen output rows that the resumed checkpoint, or the adapter of `init_from`, replaces.
    output_rows: OutputRows
    # What the run resumes from, if anything.
    checkpoint: Path | None
    stored_state: TrainerState | None

    @property
    def resumes_in_place(self) -> bool:
        """Whether it resumes in its own run directory, and not from `resume_from`."""
        return self.checkpoint is not None and self.checkpoint.is_relative_to(self.args.run_dir)


def open_starting_point(args: TrainArgs, checkpoint: Path | None, pin: bool) -> StartingPoint:
    """With `pin`, other runs' checkpoints are linked into `run_dir`. Nothing else is written."""
    args = _with_absolute_paths(args)
    context = LookupContext(pin_directory=Path(args.run_dir) if pin else None)
    teacher_name = args.knowledge_distillation.teacher_name_or_path
    stored = TrainerState.read(checkpoint) if checkpoint else None
    base: ModelSource | None = None
    teacher: ModelSource | None = None
    start: ModelSource | None = None
    adapter: Tensors = {}
    if checkpoint and stored:
        run_directory = checkpoint.parent.parent
        if checkpoint.is_relative_to(args.run_dir):
            run_directory = Path(args.run_dir)
            reject_ignored_start(args, stored, checkpoint)
        context = context.with_dependencies_of(checkpoint, run_directory)
        relocation = Relocation(Path(stored.config["run_dir"]), run_directory)

        def is_unchanged(key: str, name: str | None) -> bool:
            return relocation.is_same_path(stored.config[key], name)

        # The Hub branch or the run that a name refers to may have newer weights by now.
        has_same_start = args.init_from is None or is_unchanged("init_from", args.init_from)
        if has_same_start and is_unchanged("model_id_or_path", args.model_id_or_path):
            base = open_base(Manifest.read(checkpoint).base, relocation, context)
        if stored.teacher and is_unchanged(_TEACHER_KEY, teacher_name):
            teacher = open_base(from_record(BaseModelRecord, stored.teacher), relocation, context)
    if base is None:
        base, adapter, start = _open_named_base(args, context)
        if checkpoint:
            base = replace(base, exact_merge=Manifest.read(checkpoint).base.exact_merge)
    if teacher is None and teacher_name:
        teacher = open_source(teacher_name, context=context)
    prompt_directory = (start or base).tokenizer_directory
    if checkpoint and stored and stored.config["init_from"]:
        # The run that `init_from` names may no longer exist.
        prompt_directory = checkpoint / CONSOLIDATED_DIRECTORY
    has_own_mapping = has_mapping(args.data)
    args = replace(args, data=inherit_prompt_config(args.data, prompt_directory))
    base, tokenizer = load_source_tokenizer(base, args)
    rows = read_output_rows(checkpoint) if checkpoint else {}
    if start and adapter and not checkpoint and not args.lora.train_embeddings:
        rows = _read_adapter_rows(start)
    return StartingPoint(
        args, has_own_mapping, base, tokenizer, teacher, adapter, rows, checkpoint, stored
    )


def _with_absolute_paths(args: TrainArgs) -> TrainArgs:
    """Make every local path absolute, so that args.yaml runs from any directory."""

    def make_absolute(section: Any, *keys: str) -> Any:
        paths = {key: getattr(section, key) for key in keys}
        local = {key: path for key, path in paths.items() if path and not hub.is_hub_id(path)}
        absolute = {key: str(Path(path).expanduser().absolute()) for key, path in local.items()}
        return replace(section, **absolute)

    return replace(
        make_absolute(args, "model_id_or_path", "init_from", "resume_from"),
        run_dir=str(Path(args.run_dir).expanduser().resolve()),
        data=make_absolute(args.data, "chat_template"),
        learning_dynamics=make_absolute(args.learning_dynamics, "eval_data"),
        knowledge_distillation=make_absolute(args.knowledge_distillation, "teacher_name_or_path"),
        icl_tasks=tuple(make_absolute(task, "dataset_uri") for task in args.icl_tasks),
    )


def _open_named_base(
    args: TrainArgs, context: LookupContext
) -> tuple[ModelSource, Tensors, ModelSource | None]:
    """Return the base, the initial adapter tensors, and the source that `init_from` names."""
    base, lora = open_configured_base(args, context), get_lora_config(args)
    if not args.init_from:
        return base, {}, None
    start = open_source(args.init_from, base_source=base, context=context)
    if start.config.get_linear_shapes() != base.config.get_linear_shapes():
        raise UserError(f"init_from: {args.init_from} has other sizes than model_id_or_path")
    if not (lora and start.adapter):
        return start, {}, start
    stored = start.adapter.config
    drops_embeddings = stored.train_embeddings and not lora.train_embeddings
    drops_embeddings = drops_embeddings and not _read_adapter_rows(start)
    if stored.rank != lora.rank or stored.targets != lora.targets or drops_embeddings:
        raise UserError(
            f"init_from: its adapter has lora.rank {stored.rank}, lora.targets "
            f"{list(stored.targets)} and lora.train_embeddings {stored.train_embeddings}. Use "
            "those, or give it as model_id_or_path to merge it and train a new adapter on top."
        )
    if start.config.tie_embeddings != base.config.tie_embeddings:
        raise UserError(
            f"init_from: the adapter {args.init_from} unties the output layer from the embeddings. "
            "Give it as model_id_or_path to merge it and train a new adapter on top."
        )
    if start.config.vocab_size > load_source_tokenizer(base, args)[0].config.vocab_size:
        raise UserError("init_from: its adapter was trained with new_tokens. Set the same ones.")
    tensors = start.adapter.with_scaling(lora.scaling).tensors
    if not lora.train_embeddings:
        tensors = {name: tensor for name, tensor in tensors.items() if name not in EMBEDDINGS}
    return base, tensors, start


def _read_adapter_rows(source: ModelSource) -> OutputRows:
    """Return the output rows of an adapter that is a checkpoint, which only then has a dtype."""
    return read_output_rows(source.checkpoints[0]) if source.dtype else {}

"""Opens a `ModelSource` from a Hub id, a model directory, a run, a checkpoint or an adapter."""

from dataclasses import dataclass, replace
from pathlib import Path
from shlex import quote

from finetune.core import atomic, hub
from finetune.core.dependencies import pin_checkpoint
from finetune.core.errors import UserError
from finetune.core.manifest import CONSOLIDATED_DIRECTORY, BaseModelRecord, Manifest
from finetune.core.relocation import Relocation
from finetune.core.run_directory import DEPENDENCIES_DIRECTORY, MANIFEST_FILE, RunDirectory
from finetune.core.tokenizer_files import list_tokenizer_files
from finetune.engine.model_source import ModelSource
from model.errors import ModelError
from model.formats import hf, peft
from model.formats.adapter import LORA_FILE, Adapter
from model.formats.json_file import read_json
from model.formats.model_directory import ModelDirectory
from model.records import from_record

# Identifies the base model of an exported adapter, as the manifest does for a checkpoint.
BASE_RECORD_FILE = "base_model.json"


class BaseMismatchError(UserError):
    """An adapter was trained on different weights than the base that was given or found."""


@dataclass(frozen=True)
class LookupContext:
    """State that is passed recursively from an adapter to the lookup of its base."""

    # Linked checkpoints that are candidates for the base, or for the base's own base.
    dependencies: tuple[Path, ...] = ()
    # The directory of the run in training. Each checkpoint is linked into it and read from there.
    pin_directory: Path | None = None

    def with_dependencies_of(self, *directories: Path) -> "LookupContext":
        """Return a copy that also has the checkpoints linked into each of `directories`."""
        dependencies = list(self.dependencies)
        for directory in directories:
            dependencies += RunDirectory(directory).list_dependencies()
        return replace(self, dependencies=tuple(dependencies))


_DEFAULT_CONTEXT = LookupContext()


def open_source(
    name: str,
    commit: str | None = None,
    random_seed: int | None = None,
    base_source: ModelSource | None = None,
    context: LookupContext = _DEFAULT_CONTEXT,
) -> ModelSource:
    """Open the model or adapter `name`. An adapter's base model is opened and verified too.

    Args:
        name: A Hub id, or the path of a model directory, a run, a checkpoint or an adapter.
        commit: The revision of a Hub repository.
        random_seed: If set, only the config and the tokenizer are used, with random weights.
        base_source: The base model for an adapter. The default is the one that the adapter records.
        context: Where to look for linked checkpoints, and where to link those that are opened.
    """
    if hub.is_hub_id(name):
        snapshot = hub.fetch_model_metadata(name, commit)
        source = replace(
            _open_path(snapshot, base_source, context), name=name, commit=snapshot.name
        )
    else:
        path = Path(name).expanduser()
        if not path.exists():
            raise UserError(
                f"{name} does not exist (working directory: {Path.cwd()}) and is not a Hub id."
            )
        source = _open_path(_resolve_path(path), base_source, context)
    return _apply_random_seed(source, random_seed)


def _apply_random_seed(source: ModelSource, seed: int | None) -> ModelSource:
    if seed is None:
        return source
    return replace(source, random_seed=seed, adapter=None, base_source=None)


def attach_adapter(source: ModelSource, lora_path: str) -> ModelSource:
    """Apply the adapter at `lora_path` to `source`, ignoring the base location that it records.

    If `source` has an adapter, the new one replaces it, unless it was trained on top of it.
    """
    try:
        adapted = open_source(lora_path, base_source=source.base_source or source)
    except BaseMismatchError:
        if not source.base_source:
            raise
        adapted = open_source(lora_path, base_source=source)
    if not adapted.adapter:
        raise UserError(f"--lora_path={lora_path} does not contain an adapter.")
    return adapted


def open_base(
    record: BaseModelRecord, relocation: Relocation, context: LookupContext
) -> ModelSource:
    """Open the model that `record` describes.

    The candidates for a local model are its linked dependencies, its relocated path and its
    recorded path. Returns the first one with the recorded fingerprint, or else the last one that
    opens, so the caller must compare the fingerprint.
    """
    if record.commit:
        source = open_source(record.name, record.commit, record.random_seed, context=context)
        return _apply_merge_mode(source, record)
    recorded_path = Path(record.name)
    relocated_path = Path(relocation.apply(record.name))
    original_path = relocated_path if relocated_path.parent.is_dir() else recorded_path
    # Release 0.1.0 recorded no dependency names, but they begin with the checkpoint's name.
    prefix = record.dependencies[0] if record.dependencies else f"{original_path.name}-"
    linked_paths = [path for path in context.dependencies if path.name.startswith(prefix)]
    candidate: ModelSource | None = None
    last_error: Exception = UserError(f"{record.name} does not exist.")
    for path in dict.fromkeys([*linked_paths, relocated_path, recorded_path]):
        if atomic.is_removed(path) and not path.is_file():
            continue
        try:
            if path in linked_paths:
                source = _open_checkpoint(path, None, context, original_path)
            else:
                source = _open_path(_resolve_path(path), None, context)
            candidate = _apply_merge_mode(_apply_random_seed(source, record.random_seed), record)
            if candidate.fingerprint == record.fingerprint:
                break
        except (UserError, ModelError) as error:
            last_error = error
    if candidate is None:
        raise last_error
    return candidate


def _apply_merge_mode(source: ModelSource, record: BaseModelRecord) -> ModelSource:
    if source.exact_merge == record.exact_merge:
        return source  # `replace` would discard the cached fingerprint.
    return replace(source, exact_merge=record.exact_merge)


def _resolve_path(path: Path) -> Path:
    # A file in the Hub cache is a symlink to a blob. Resolving it would lose the file name and the
    # directory that contains the related files.
    return path.parent.resolve() / path.name if path.is_file() else path.resolve()


def _open_path(path: Path, base: ModelSource | None, context: LookupContext) -> ModelSource:
    """Detect what `path` contains and open it. `base` overrides an adapter's recorded base."""
    run_dir = RunDirectory(path.parent if path.name == "checkpoints" else path)
    if run_dir.list_checkpoint_steps():
        return _open_newest_checkpoint(run_dir, base, context)
    if (path / MANIFEST_FILE).is_file():
        return _open_checkpoint(path, base, context, path)
    if (path / CONSOLIDATED_DIRECTORY).is_dir():
        # The checkpoints of mistral-finetune have no manifest.
        return _open_path(path / CONSOLIDATED_DIRECTORY, base, context)

    directory = path.parent if path.is_file() else path
    parent = directory.parent
    if directory.name in (CONSOLIDATED_DIRECTORY, "peft") and (parent / MANIFEST_FILE).is_file():
        return _open_checkpoint(parent, base, context, parent)

    has_base_record = (directory / BASE_RECORD_FILE).is_file()
    if has_base_record:
        fields = read_json(directory / BASE_RECORD_FILE)
        relocation = Relocation(Path(fields.pop("export_directory", directory)), directory)
        context = context.with_dependencies_of(directory)
        record = from_record(BaseModelRecord, fields)
        base = _open_verified_base(record, base, path, relocation, context)
    if (directory / peft.CONFIG_FILE).is_file():
        if base is None or not has_base_record:
            base = _open_peft_base(directory, base, context)
        adapter = peft.read_adapter(directory, base.config, base.load_weights)
        return _create_adapter_source(base, adapter, directory)

    lora_path = path if path.is_file() else path / LORA_FILE
    if lora_path.is_file():
        if base is None:
            raise UserError(
                f"{lora_path} is not in a checkpoint that records its base model. If it is an "
                f"adapter, pass the base model as the source and add --lora_path {lora_path}\n"
                "If it contains a model's weights, pass its directory."
            )
        return _create_adapter_source(base, Adapter.read(lora_path, base.config), lora_path)
    if run_dir.args_path.is_file():
        raise UserError(f"{path} has no checkpoint yet.")
    return ModelSource(str(path), ModelDirectory(path), path)


def _create_adapter_source(base: ModelSource, adapter: Adapter, path: Path) -> ModelSource:
    directory = path.parent if path.is_file() else path
    has_tokenizer = any("config" not in file.name for file in list_tokenizer_files(directory))
    embeddings = adapter.tensors.get("tok_embeddings.weight")
    return ModelSource(
        name=str(path),
        directory=base.directory,
        tokenizer_directory=directory if has_tokenizer else base.tokenizer_directory,
        adapter=adapter,
        base_source=base,
        vocab_size=base.vocab_size if embeddings is None else embeddings.shape[0],
        checkpoints=base.checkpoints,
    )


def _open_peft_base(
    directory: Path, base: ModelSource | None, context: LookupContext
) -> ModelSource:
    """Return `base`, or open the base model that the PEFT adapter in `directory` records.

    PEFT records only a name. `base` is checked against it if the name is a local model directory,
    or if both are on the Hub.
    """
    peft_config = read_json(directory / peft.CONFIG_FILE)
    recorded_name = str(peft_config.get("base_model_name_or_path"))
    if base is None:
        return open_source(recorded_name, peft_config.get("revision"), context=context)
    if (Path(recorded_name) / hf.CONFIG_FILE).is_file():
        is_mismatch = open_source(recorded_name).fingerprint != base.fingerprint
    elif base.commit and hub.is_hub_id(recorded_name):
        is_mismatch = Path(recorded_name).name.lower() != Path(base.name).name.lower()
    else:
        is_mismatch = False
    if is_mismatch:
        raise BaseMismatchError(
            f"{directory} was trained on {recorded_name}, and would produce incorrect outputs on "
            f"{base.name}. If they are the same model, correct base_model_name_or_path in its "
            f"{peft.CONFIG_FILE}."
        )
    return base


def _open_newest_checkpoint(
    run_dir: RunDirectory, base: ModelSource | None, context: LookupContext
) -> ModelSource:
    step = run_dir.list_checkpoint_steps()[-1]
    note = f"{run_dir.path.name}: using the newest checkpoint, step {step}."
    best_step = run_dir.read_best_step()
    if best_step not in (None, step):
        note += f" The best is step {best_step}: {run_dir.checkpoints_directory / 'best'}"
    return replace(_open_path(run_dir.get_checkpoint_path(step), base, context), note=note)


def _open_checkpoint(
    path: Path, base: ModelSource | None, context: LookupContext, original_path: Path
) -> ModelSource:
    """Open a checkpoint that has a manifest.

    `original_path` is the checkpoint's path in the run that saved it. `path` is either the same
    directory, or a linked copy in a `dependencies` directory.
    """
    if path.parent.name != DEPENDENCIES_DIRECTORY:
        context = context.with_dependencies_of(path, path.parent.parent)
    manifest = Manifest.read(path)
    manifest.verify(path, prefix=CONSOLIDATED_DIRECTORY)
    if context.pin_directory:
        path = pin_checkpoint(path, context.pin_directory)
    directory = path / CONSOLIDATED_DIRECTORY
    name = str(original_path)
    if not (directory / LORA_FILE).is_file():
        return ModelSource(
            name, ModelDirectory(directory), directory, dtype=manifest.dtype, checkpoints=(path,)
        )
    # Exclude this checkpoint from the candidates for its own base.
    own_name = manifest.dependency_name
    candidates = tuple(other for other in context.dependencies if other.name != own_name)
    context = replace(context, dependencies=candidates)
    relocation = Relocation.from_checkpoint(path, original_path.parent.parent)
    base = _open_verified_base(manifest.base, base, original_path, relocation, context)
    adapter = Adapter.read(directory / LORA_FILE, base.config)
    adapted = _create_adapter_source(base, adapter, directory)
    return replace(adapted, name=name, dtype=manifest.dtype, checkpoints=(path, *base.checkpoints))


def _open_verified_base(
    record: BaseModelRecord,
    base: ModelSource | None,
    adapter_path: Path,
    relocation: Relocation,
    context: LookupContext,
) -> ModelSource:
    """Return `base`, or open the recorded model if it is None, after checking its fingerprint."""
    try:
        if base is None:
            base = open_base(record, relocation, context)
        else:
            base = _apply_merge_mode(base, record)
        fingerprint = base.fingerprint
    except UserError as error:
        message = (
            f"{adapter_path} needs its base model: {error}\n"
            "With that model in the directory BASE, run: "
            f"finetune generate BASE --lora_path {quote(str(adapter_path))} --prompt Hello"
        )
        if record.commit:
            message += (
                f"\nTo download it: hf download {record.name} --revision {record.commit} "
                "--local-dir BASE"
            )
        raise UserError(message) from None
    if fingerprint != record.fingerprint:
        raise BaseMismatchError(
            f"{adapter_path} was trained on other base weights than those now at {base.name}, and "
            f"would produce incorrect outputs on them. Its base was {record.name}."
        )
    return base

"""The nested sections of the config. A field's docstring is its entry in docs/config.md.

Declare each field on one line, because simple-parsing finds no docstring after a wrapped one.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PlainValidator

from finetune.core.config.functions import CallableReference, get_function_name, normalize_reference
from model.config import FUSED_PROJECTIONS, PROJECTIONS
from model.formats.names import to_native_name

Auto = Literal["auto"]
PositiveInt = Annotated[int, Field(gt=0)]
NonNegativeInt = Annotated[int, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]


def split_commas(value: Any) -> Any:
    """Split a comma-separated string into a list. Return any other value unchanged."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _normalize_lora_targets(names: tuple[str, ...]) -> tuple[str, ...]:
    """Convert native, Hugging Face and fused projection names to a subsequence of PROJECTIONS."""
    targets: set[str] = set()
    for name in names:
        if name in FUSED_PROJECTIONS:
            targets.update(FUSED_PROJECTIONS[name])
        else:
            targets.add(to_native_name(name).split(".")[-1])
    if targets == {"all-linear"}:
        return PROJECTIONS
    if not targets or not targets.issubset(PROJECTIONS):
        raise ValueError(
            f"choose from {' '.join(PROJECTIONS)}, or Hugging Face names such as q_proj"
        )
    return tuple(name for name in PROJECTIONS if name in targets)


def _parse_template_variable(value: Any) -> Any:
    """Parse a string as JSON if possible, because a template variable has no declared type."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def _validate_columns(columns: dict[str, str]) -> dict[str, str]:
    if "messages" in columns and ("prompt" in columns or "response" in columns):
        raise ValueError("map either `prompt` and `response`, or `messages`")
    return columns


def split_template(template: str) -> tuple[str, ...]:
    """Split a row template into literal text, at even indices, and field names, at odd indices.

    `{{` and `}}` are single braces. A brace that encloses no name, as in JSON, is literal, and so
    is `}}` in a template without `{{`.
    """
    escapes = r"|\{\{|\}\}" if "{{" in template else ""
    pieces = [""]
    offset = 0
    for match in re.finditer(r'\{\s*([^\s{}"][^{}"\n]*)\}' + escapes, template):
        pieces[-1] += template[offset : match.start()]
        offset = match.end()
        if match[1]:
            pieces += [match[1], ""]
        else:
            pieces[-1] += match[0][0]
    pieces[-1] += template[offset:]
    return tuple(pieces)


def _restore_template(value: Any) -> Any:
    """Undo YAML's parsing of an unquoted `{label}` as a mapping."""
    if isinstance(value, dict) and list(value.values()) == [""]:
        return f"{{{next(iter(value))}}}"
    return value


def _validate_template(template: str | None) -> str | None:
    if template is not None and len(split_template(template)) == 1:
        raise ValueError("it needs a field in single braces, such as {text}")
    return template


BUILTIN_METRICS = (
    "exact_match",
    "f1",
    "macro_f1",
    "valid_json",
    "json_match",
    "numeric_match",
    "tool_call_match",
)
# A metric's name is a key of the predictions file and a value of `best_metric`.
_RESERVED_METRIC_NAMES = (
    *("row", "file", "turn", "prompt", "expected", "predicted", "reasoning", "truncated"),
    *("expected_label", "predicted_label", "eval_loss", "auto"),
)


def _parse_metrics(value: Any) -> tuple[str, ...] | str:
    entries = [value] if isinstance(value, CallableReference) else split_commas(value)
    if not isinstance(entries, list | tuple):
        raise ValueError("it should be auto or a list")
    references = [normalize_reference(entry, ("auto", *BUILTIN_METRICS)) for entry in entries]
    names = [get_function_name(reference) for reference in references if reference != "auto"]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two metrics are named `{name}`. Remove or rename one")
        if name in _RESERVED_METRIC_NAMES:
            raise ValueError(f"the name `{name}` is reserved. Rename the function")
    return "auto" if references == ["auto"] else tuple(references)


def _flatten_sweep(value: Any, prefix: str = "") -> Any:
    """Convert nested sections to dotted keys, and comma-separated values to lists."""
    if not isinstance(value, dict):
        return value
    flattened: dict[str, Any] = {}
    for name, item in value.items():
        if isinstance(item, dict):
            flattened |= _flatten_sweep(item, f"{prefix}{name}.")
        elif values := split_commas(item):
            flattened[f"{prefix}{name}"] = values
        else:
            raise ValueError(f"`{prefix}{name}` has no values")
    return flattened


MetricList = Annotated[tuple[str, ...] | Auto, PlainValidator(_parse_metrics)]
SweepGrid = Annotated[dict[str, tuple[Any, ...]], BeforeValidator(_flatten_sweep)]
ProbeKind = Literal["activations", "weights", "gradients"]
TemplateVariables = dict[str, Annotated[Any, BeforeValidator(_parse_template_variable)]]
ColumnRole = Literal[
    "prompt",
    "response",
    "text",
    "messages",
    "system",
    "tools",
    "context",
    "history",
    "reasoning",
    "weight",
]
ColumnMapping = Annotated[dict[ColumnRole, str], AfterValidator(_validate_columns)]
StringList = Annotated[tuple[str, ...], BeforeValidator(split_commas)]
RowTemplate = Annotated[
    str | None, BeforeValidator(_restore_template), AfterValidator(_validate_template)
]


class ConfigSection:
    """The base class of config sections. It makes pydantic reject infinity and NaN."""

    __pydantic_config__ = ConfigDict(allow_inf_nan=False)


@dataclass(frozen=True)
class InstructArgs(ConfigSection):
    """The `data.instruct` section: options that apply only to chat data."""

    shuffle: bool = True
    """Shuffle the chat samples."""
    dynamic_chunk_fn_call: bool = True
    """Compute the loss on every assistant turn of a tool-calling conversation. `false` uses only
    the last turn."""


@dataclass(frozen=True)
class DataArgs(ConfigSection):
    """The `data` section: the training and evaluation datasets, and how they are parsed."""

    instruct_data: StringList = ()
    """Chat data for supervised fine-tuning (SFT): `path`, a weighted mix `path:weight,path:weight`,
    or a list. A path is a file, a directory, a glob, or a Hub dataset as `owner/name:split`."""
    data: StringList = ()
    """Plain text for continued pretraining, in the same syntax as `data.instruct_data`. A document
    longer than `seq_len` is split into chunks, never truncated."""
    eval_instruct_data: StringList = ()
    """Chat data for evaluation (the validation set)."""
    eval_data: StringList = ()
    """Plain text for evaluation."""
    eval_fraction: Fraction = 0.0
    """The fraction of training rows to hold out as a validation split. Rows are selected by a hash
    of their content, so duplicates cannot leak between the splits."""
    columns: ColumnMapping = field(default_factory=dict)
    """The column mapping for a dataset with nonstandard names: `{prompt: question, response:
    answer}`, `{text: body}` or `{messages: chat}`, optionally with `system`, `tools`, `context`,
    `history`, `reasoning` or `weight`. `a.0.b` selects a nested field."""
    system: str | None = None
    """The system prompt of chats that have none. Checkpoints include it, and `generate` and `chat`
    apply it."""
    prompt_template: RowTemplate = None
    """Build each row's prompt from its fields, as in `Classify: {text}`."""
    response_template: RowTemplate = None
    """Build each row's answer from its fields, as in `{label}, because {reason}`."""
    ignore_fields: StringList = ()
    """Fields to treat as absent: a name, which applies to rows, messages, content parts and tool
    calls, or a path as `check` lists it, such as `messages.score`."""
    control_tokens: Literal["text", "parse"] | Auto = "auto"
    """Whether a control token's spelling in the data is encoded as `text`, or `parse`d as the
    token. `auto` is `text`, except for an answer's trailing stop token and `new_tokens` in answers,
    and rejects a file that consists mostly of rendered chats."""
    inherit_prompt_format: bool = True
    """If the run starts from another run, take `data.system`, the column mapping, the templates and
    the template variables from that run, unless this config sets them."""
    chat_template: str | None = None
    """The chat template: a Jinja file, or a model whose template to use. Unset: the model's own."""
    chat_template_kwargs: TemplateVariables = field(default_factory=dict)
    """Variables passed to the chat template, such as `{enable_thinking: false}`."""
    shuffle: bool = True
    """Shuffle the plain-text samples."""
    instruct: InstructArgs = field(default_factory=InstructArgs)
    too_long: Literal["error", "skip", "truncate"] = "error"
    """How to handle a chat that is longer than `seq_len`: `error`, `skip` or `truncate`."""
    bad_rows: Literal["error", "skip"] = "error"
    """How to handle an invalid row: `error` or `skip`."""

    def __post_init__(self) -> None:
        for role in self.templates:
            for column_role in (role, "messages"):
                if column_role in self.columns:
                    raise ValueError(
                        f"data.{role}_template and data.columns.{column_role} both select the "
                        f"{role}. Remove one of them."
                    )

    @property
    def templates(self) -> dict[str, str]:
        """The row templates that are set, by the role that each builds."""
        templates = {"prompt": self.prompt_template, "response": self.response_template}
        return {role: template for role, template in templates.items() if template}


@dataclass(frozen=True)
class OptimArgs(ConfigSection):
    """The `optim` section: the AdamW optimizer and its learning rate schedule."""

    lr: NonNegativeFloat = 1e-4
    """The peak learning rate of the AdamW optimizer."""
    weight_decay: NonNegativeFloat = 0.1
    """The weight decay of every trainable matrix. Norm weights and biases are not decayed."""
    pct_start: Annotated[float, Field(ge=0, le=1)] = 0.05
    """The fraction of steps used for linear learning rate warmup (the warmup ratio)."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """The learning rate schedule after the warmup: `cosine`, `linear` or `constant`."""
    betas: Annotated[tuple[Fraction, Fraction], BeforeValidator(split_commas)] = (0.9, 0.95)
    """AdamW's beta1 and beta2: the decay rates of the first and second moments."""


@dataclass(frozen=True)
class LoraArgs(ConfigSection):
    """The `lora` section: low-rank adaptation."""

    enable: bool = True
    """Train LoRA adapters on a frozen base model. `false` selects full fine-tuning."""
    rank: PositiveInt = 16
    """The LoRA rank (PEFT's `r`): the inner dimension of the matrices A and B."""
    scaling: Annotated[float, Field(gt=0)] = 2.0
    """LoRA alpha divided by the rank, so PEFT's `lora_alpha` is `scaling × rank`. The weight update
    is `scaling × B A`."""
    dropout: Fraction = 0.0
    """The LoRA dropout probability, applied to each adapter's input."""
    targets: Annotated[StringList, AfterValidator(_normalize_lora_targets)] = PROJECTIONS
    """The target modules: the linear layers that get an adapter. Hugging Face names such as
    `q_proj` are accepted."""
    train_embeddings: bool = False
    """Also train the full embedding and output (LM head) matrices. `new_tokens` enables this."""


@dataclass(frozen=True)
class HubArgs(ConfigSection):
    """The `hub` section: checkpoint uploads to the Hugging Face Hub."""

    repo_id: str | None = None
    """Upload each checkpoint to this Hub model repository, and resume from it on a new machine."""
    revision: str | None = None
    """The branch to upload to. Unset: the name of `run_dir`."""
    private: bool = True
    """With `true`, a new repository is created as private, and a public one is rejected."""
    collection_slug: str | None = None
    """A Hub collection to add the repository to."""


@dataclass(frozen=True)
class WandbArgs(ConfigSection):
    """The `wandb` section: logging to Weights & Biases."""

    project: str | None = None
    """Log to this Weights & Biases project. The API key is read from `WANDB_API_KEY`."""
    run_name: str | None = None
    """The name of the W&B run. Unset: the name of `run_dir`."""
    offline: bool = False
    """Write the W&B log to `run_dir`, for a later upload with `wandb sync`."""


@dataclass(frozen=True)
class MlflowArgs(ConfigSection):
    """The `mlflow` section: logging to MLflow."""

    tracking_uri: str | None = None
    """Log to this MLflow tracking server or database."""
    experiment_name: str | None = None
    """The name of the MLflow experiment. Unset: `fsdp-finetune`."""


@dataclass(frozen=True)
class ProbeArgs(ConfigSection):
    """The `learning_dynamics` section: the probe that records tensors during training."""

    enable: bool = False
    """Record activations, weights and gradients in `learning_dynamics/`."""
    freq: PositiveInt | None = None
    """Probe every N steps, and at step 0 and the last step. Unset: `ckpt_freq`, or else one tenth
    of the total steps."""
    layer_suffixes: StringList = ()
    """The name suffixes of the linear layers to probe. pico and Hugging Face names are accepted.
    Unset: `attention.wv`, `attention.wo` and `feed_forward.w2`."""
    layers: Annotated[tuple[int, ...], BeforeValidator(split_commas)] = ()
    """The indices of the transformer blocks to probe; -1 is the last. Unset: all."""
    sequence_idx: int = -1
    """The token position in each sample at which activations are recorded."""
    batch_size: PositiveInt = 8
    """The number of samples in each forward pass of the probe."""
    eval_data: str | None = None
    """A file of fixed samples to probe on. Unset: a seeded random subset of the evaluation data,
    or of the training data if there is none."""
    eval_samples: NonNegativeInt = 64
    """The number of samples in that random subset."""
    save: Annotated[tuple[ProbeKind, ...], BeforeValidator(split_commas)] = get_args(ProbeKind)
    """The kinds of tensors to save."""
    metrics: bool = True
    """Compute the probe's metrics, and write them to `metrics.json`."""


@dataclass(frozen=True)
class SparsityArgs(ConfigSection):
    """The `sparsity` section: sparse fine-tuning of a pruned model."""

    keep: bool = True
    """Preserve the sparsity mask of a pruned model, so that pruned weights remain zero."""
    min_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    """A linear layer is treated as pruned if at least this fraction of its weights is zero, unless
    all of them are zero or quantization explains the zeros."""


@dataclass(frozen=True)
class DistillationArgs(ConfigSection):
    """The `knowledge_distillation` section: the teacher, and the weights of the loss terms."""

    teacher_name_or_path: str | None = None
    """The teacher model: a Hub id, a model directory, a run directory or a checkpoint."""
    temperature: Annotated[float, Field(gt=0)] = 1.0
    """The softmax temperature T of the KL divergence loss."""
    hardness_ce: NonNegativeFloat = 1.0
    """The weight of the cross-entropy loss."""
    hardness_kldiv: NonNegativeFloat = 0.0
    """The weight of the KL divergence loss, `T² × KL(teacher ‖ student)`."""
    hardness_squarehead: NonNegativeFloat = 1.0
    """The weight of the SquareHead loss: the normalized squared error between the teacher's and the
    student's block outputs."""

    def __post_init__(self) -> None:
        if self.teacher_name_or_path:
            if self.hardness_kldiv == 0 and self.hardness_squarehead == 0:
                raise ValueError(
                    "knowledge_distillation.teacher_name_or_path is set, but hardness_kldiv and "
                    "hardness_squarehead are both 0. Increase one of them, or remove the teacher."
                )
        elif self.hardness_kldiv != 0 or self.hardness_ce != 1:
            raise ValueError(
                f"knowledge_distillation has hardness_ce={self.hardness_ce:g} and "
                f"hardness_kldiv={self.hardness_kldiv:g}, but no teacher_name_or_path. "
                "Set a teacher, or remove the loss weights."
            )


@dataclass(frozen=True)
class TaskArgs:
    """One entry of `icl_tasks`: an in-context learning task, with the keys of LLM Foundry."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    label: str
    dataset_uri: str
    icl_task_type: Literal[
        "language_modeling",
        "multiple_choice",
        "schema",
        "question_answering",
        "generation_task_with_answers",
    ]
    num_fewshot: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(split_commas)] = (0,)
    prompt_string: str = ""
    example_delimiter: str = "\n"
    continuation_delimiter: str = " "
    question_prelimiter: str = ""
    cot_delimiter: str = ""
    early_stopping_criteria: tuple[str, ...] = ()
    do_normalization: bool = True
    use_chat_template: bool | Auto = "auto"
    # The following LLM Foundry keys are accepted and have no effect.
    batch_size: Any = None
    metric_names: Any = None
    has_categories: Any = None
    max_seq_len: Any = None

"""The top level of the config. A field's docstring is its entry in docs/config.md."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from finetune.core.config.credentials import may_hold_credentials
from finetune.core.config.functions import get_function_name
from finetune.core.config.sections import (
    Auto,
    ConfigSection,
    DataArgs,
    DistillationArgs,
    HubArgs,
    LoraArgs,
    MetricList,
    MlflowArgs,
    NonNegativeFloat,
    NonNegativeInt,
    OptimArgs,
    PositiveInt,
    ProbeArgs,
    SparsityArgs,
    SweepGrid,
    TaskArgs,
    WandbArgs,
    split_commas,
)


@dataclass(frozen=True)
class TrainArgs(ConfigSection):
    """The complete training config. `loader.load_config` builds and validates it."""

    model_id_or_path: str
    """The base model: a Hub id, a directory in Hugging Face or Mistral layout, a run directory or
    a checkpoint."""
    run_dir: str
    """The output directory. Files that the trainer did not write are never modified."""
    data: DataArgs = field(default_factory=DataArgs)
    seq_len: Annotated[int, Field(ge=2)] | Auto = "auto"
    """The maximum sequence length, in tokens; sequence packing fills each row up to it. `auto` is
    2048, or as low as 256 so that a small dataset has 50 steps per epoch; a longer chat then gets
    its own row, up to the model's context length."""
    batch_size: PositiveInt = 1
    """The per-device batch size, in packed rows. On a CPU a rank holds at most this many rows in
    memory at once. On a GPU the memory plan runs as many of a step's rows together as fit."""
    num_microbatches: PositiveInt = 1
    """The number of gradient accumulation steps. The global batch size is
    `batch_size × num_microbatches × ranks` rows."""
    max_steps: PositiveInt | None = None
    """The number of optimizer steps. The data is repeated as needed. If `epochs` is also set,
    training ends at whichever limit is reached first."""
    epochs: Annotated[float, Field(gt=0, le=1e12)] | None = None
    """The number of epochs, which may be fractional. Unset: 1, unless `max_steps` is set."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """The random seed for the data order, weight initialization and dropout."""
    max_norm: NonNegativeFloat = 1.0
    """The maximum global gradient norm for gradient clipping. 0 disables clipping."""
    optim: OptimArgs = field(default_factory=OptimArgs)
    lora: LoraArgs = field(default_factory=LoraArgs)
    device: Literal["cpu", "cuda"] | Auto = "auto"
    """The device type: `cpu` or `cuda`. `auto` is `cuda` if a GPU is available."""
    dtype: Literal["bfloat16", "float32", "float16"] | Auto = "auto"
    """`bfloat16` (bf16) or `float16` (fp16, with loss scaling) for mixed precision training, or
    `float32`. Trainable weights and optimizer state are always float32. `auto` is `bfloat16` on
    hardware with bfloat16 matmuls; otherwise it is `float16` on a GPU unless the model overflows in
    it, and `float32` on a CPU unless `quantize` is set. With `bfloat16`, a device without bfloat16
    matmuls stores frozen weights in bfloat16 and computes in float32."""
    sharding: Literal["full", "adapters", "hybrid"] | Auto = "auto"
    """The FSDP sharding strategy. `full` shards all parameters across all ranks (ZeRO-3), and
    `hybrid` shards them within each node (HSDP). `adapters` replicates the frozen base model on
    each rank; `auto` selects it if it fits in memory."""
    checkpoint: bool | Auto = "auto"
    """Enable gradient checkpointing (activation checkpointing), which recomputes activations in the
    backward pass. `auto` enables it in only as many blocks as needed to fit in memory."""
    compile: bool | Auto = "auto"
    """Compile the blocks, and on a GPU run small microbatches as CUDA graphs. `auto` does so if a
    compiler is available and the estimated saving exceeds the time to compile."""
    quantize: Annotated[Literal["none", "int8", "nf4", "fp8"], BeforeValidator(str.lower)] = "none"
    """Weight quantization of the frozen base model and the teacher: `nf4` (4-bit, as in QLoRA),
    `int8` or `fp8`."""
    cpu_offload: bool = False
    """Enable CPU offloading: keep weights and optimizer state in host memory, and copy each block
    to the device when it is needed."""
    memory_gib: Annotated[float, Field(gt=0)] | None = None
    """The memory limit per rank, in GiB. Unset: the free memory of the rank's device."""
    new_tokens: tuple[str, ...] = ()
    """A list of special tokens to add to the tokenizer, for another model's chat template."""
    fit_stop_token: bool = True
    """If the model was never trained on the token that ends an answer, fit that token's row of the
    output layer to the data before the first step. A LoRA adapter then includes the embeddings."""
    random_init: bool = False
    """Train from scratch: use the model's architecture with randomly initialized weights."""
    init_from: str | None = None
    """Initialize a new run with the weights of a run, a checkpoint, a model or a PEFT adapter."""
    resume_from: str | None = None
    """Resume from this checkpoint's full training state, in a new `run_dir`."""
    skip_steps: Annotated[tuple[PositiveInt, ...], BeforeValidator(split_commas)] = ()
    """The steps whose batches are skipped, without a weight update."""
    auto_resume: bool = True
    """Resume from the latest checkpoint in `run_dir`. With `false`, a `run_dir` that has
    checkpoints is rejected."""
    log_freq: PositiveInt = 1
    """Log every Nth step. The metrics file always contains all steps."""
    eval_max_samples: PositiveInt | None = None
    """Evaluate on a seeded random subset of at most this many samples. Unset: all samples."""
    eval_freq: NonNegativeInt | Auto = "auto"
    """Evaluate every N steps, in addition to step 0, each scheduled checkpoint and the last step.
    0 adds no evaluations. `auto` evaluates 5 to 10 times, depending on the cost."""
    eval_metrics: MetricList = "auto"
    """Scores of generated answers on the eval chats: `exact_match`, `f1`, `macro_f1`, `valid_json`,
    `json_match`, `numeric_match`, `tool_call_match` or `file.py:function`. `auto` selects those
    that suit the answers, on as many rows as fit in a tenth of the run's time. `[]` disables
    them."""
    eval_max_tokens: PositiveInt | None = None
    """The maximum length of a generated answer, with its reasoning. Unset: derived from the lengths
    of the expected answers."""
    best_metric: str = "eval_loss"
    """The metric that decides `best`, early stopping and a sweep's winner: `eval_loss`, a name from
    `eval_metrics`, or a task such as `piqa/5-shot`. Except for `eval_loss`, higher is better."""
    early_stopping_evals: PositiveInt | None = None
    """Stop training after this many consecutive evaluations that do not improve `best_metric`."""
    no_eval: bool = False
    """Disable evaluation."""
    ckpt_freq: NonNegativeInt | None = None
    """Save a checkpoint every N steps and at the last step. Unset: after each epoch, every
    `ckpt_minutes` and at the last step. 0: only at the last step."""
    ckpt_minutes: Annotated[float, Field(gt=0)] | None = None
    """Also save a checkpoint this many minutes after the previous one. Unset: 15 if `ckpt_freq` is
    unset, and otherwise never."""
    num_ckpt_keep: PositiveInt | None = 3
    """After each save, keep only the newest N checkpoints. `null` keeps all."""
    keep_best: bool = True
    """Never delete the checkpoint with the best value of `best_metric`."""
    num_state_keep: NonNegativeInt | None = None
    """Keep the optimizer state, which resuming requires, only in the newest N checkpoints. 0 saves
    only weights."""
    save_adapters: bool = True
    """Save only the LoRA adapter. `false` saves the merged model."""
    no_ckpt: bool = False
    """Disable saving checkpoints."""
    dist_timeout: Annotated[float, Field(gt=0)] = 600
    """The timeout of collective operations, in seconds. The job fails if a rank is unresponsive
    for longer."""
    hub: HubArgs = field(default_factory=HubArgs)
    tensorboard: bool | Auto = "auto"
    """Write TensorBoard logs to `tb/`. `auto` enables this if TensorBoard is installed."""
    profile_steps: Annotated[tuple[PositiveInt, ...], BeforeValidator(split_commas)] = ()
    """Write a PyTorch profiler trace of each of these steps to `logs/`."""
    wandb: WandbArgs = field(default_factory=WandbArgs)
    mlflow: MlflowArgs = field(default_factory=MlflowArgs)
    learning_dynamics: ProbeArgs = field(default_factory=ProbeArgs)
    sparsity: SparsityArgs = field(default_factory=SparsityArgs)
    knowledge_distillation: DistillationArgs = field(default_factory=DistillationArgs)
    icl_tasks: tuple[TaskArgs, ...] = ()
    """In-context learning (few-shot) evaluation tasks in LLM Foundry's format, or the path of a
    YAML file that lists them."""
    sweep: SweepGrid = field(default_factory=dict)
    """The keys that `finetune sweep` varies, each with its values: `{optim.lr: [1e-4, 1e-3],
    lora.rank: [4, 16]}`."""

    def __post_init__(self) -> None:
        if self.sharding == "adapters" and (self.cpu_offload or not self.lora.enable):
            # No frozen weights remain on the device, so there is nothing to replicate.
            object.__setattr__(self, "sharding", "full")
        if ".py:" in self.best_metric:
            object.__setattr__(self, "best_metric", get_function_name(self.best_metric))
        if self.new_tokens:
            object.__setattr__(self, "lora", replace(self.lora, train_embeddings=True))
        has_frozen_weights = self.lora.enable or self.knowledge_distillation.teacher_name_or_path
        if self.quantize != "none" and not has_frozen_weights:
            raise ValueError(
                f"quantize={self.quantize} applies to frozen weights, but with lora.enable=false "
                "there are none. Remove one of the two settings."
            )
        if may_hold_credentials(self.mlflow.tracking_uri or ""):
            raise ValueError(
                "mlflow.tracking_uri may contain credentials, but configs are saved and uploaded. "
                "Use the environment variables MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME "
                "and MLFLOW_TRACKING_PASSWORD; or put the entire URI in MLFLOW_TRACKING_URI and "
                "set mlflow.experiment_name."
            )
        if self.hub.repo_id and self.no_ckpt:
            raise ValueError(
                "hub.repo_id is set to upload checkpoints, but no_ckpt=true saves none. "
                "Remove one of the two settings."
            )

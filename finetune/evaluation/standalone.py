"""Implements `finetune evaluate`: runs a config's evaluation on any model, without training."""

from dataclasses import replace
from pathlib import Path

from finetune.core import hardware
from finetune.core.config.functions import CALLABLE_LOCATION
from finetune.core.config.train_args import TrainArgs
from finetune.core.distributed import initialize_distributed
from finetune.core.errors import UserError
from finetune.core.run_directory import parse_checkpoint_step
from finetune.data.dataset import Dataset
from finetune.data.prompt_config import inherit_prompt_config
from finetune.engine.memory_search import choose_evaluation_config
from finetune.engine.model_builder import build_model
from finetune.engine.model_source import ModelSource
from finetune.engine.parallel import ParallelConfig
from finetune.engine.source_resolution import load_source_tokenizer, open_requested_source
from finetune.evaluation.evaluator import Evaluator
from finetune.evaluation.icl_tasks import load_tasks
from finetune.evaluation.metric_plan import RunSize, plan_task_metrics
from finetune.evaluation.time_estimate import TimeEstimator
from model.formats.json_file import Json

_MIN_MICROBATCH_TOKENS = 2048


def evaluate_source(args: TrainArgs, source_name: str | None) -> tuple[Json, ModelSource] | None:
    """Evaluate `source_name`, or the config's model if it is None. Collective operation.

    Returns the metrics and the resolved source on rank 0, and None on the other ranks.
    """
    args = replace(args, no_eval=False)
    if args.eval_metrics != "auto":
        # A run's args.yaml has only the names of the functions that Python passed to it.
        references = [item for item in args.eval_metrics if not item.startswith(CALLABLE_LOCATION)]
        args = replace(args, eval_metrics=tuple(references))
    device = hardware.choose_device(args.device)
    with initialize_distributed(device, args.dist_timeout, args.cpu_offload) as distributed:
        hardware.set_thread_count(distributed.local_world_size)
        source, evaluator = distributed.run_on_all_ranks(
            lambda: _load_inputs(args, source_name, distributed.world_size)
        )
        config = source.config
        dtype_name = hardware.choose_dtype(args.dtype, distributed.device, config, args.quantize)
        dtype = hardware.DTYPES[dtype_name]
        parallel_config, max_microbatch_tokens = choose_evaluation_config(
            config,
            ParallelConfig(dtype, args.sharding, args.quantize, args.cpu_offload),
            distributed,
            evaluator.max_sample_length,
            max(args.batch_size * evaluator.dataset.seq_len, _MIN_MICROBATCH_TOKENS),
            args.memory_gib,
        )
        weights, lora = distributed.run_on_all_ranks(lambda: source.load_unmerged_weights(dtype))
        parallel_model = build_model(config, weights, distributed, parallel_config, lora)
        hardware.retain_freed_memory()
        step = parse_checkpoint_step(Path(source.name)) or 0
        record, _ = replace(evaluator, last_step=step).evaluate_with_answers(
            parallel_model, max_microbatch_tokens, lambda: None, step
        )
        return (record, source) if distributed.is_rank_zero else None


def _load_inputs(
    args: TrainArgs, source_name: str | None, world_size: int
) -> tuple[ModelSource, Evaluator]:
    source = open_requested_source(args, source_name)
    args = replace(args, data=inherit_prompt_config(args.data, source.tokenizer_directory))
    source, tokenizer = load_source_tokenizer(source, args)
    tasks = load_tasks(args, tokenizer, source.config.max_positions)
    # The training data is read only if eval rows are held out of it, or if it determines the
    # seq_len at which eval text is split.
    needs_train_data = args.data.eval_fraction or (args.data.eval_data and args.seq_len == "auto")
    if not needs_train_data:
        args = replace(args, data=replace(args.data, instruct_data=(), data=()))
    rows_per_step = args.batch_size * args.num_microbatches * world_size
    dataset = Dataset(args, tokenizer, source.config, rows_per_step)
    dataset.raise_on_errors(training=False)
    estimator = TimeEstimator(args, source.config, world_size)
    run_size = RunSize(sample_count=0, evaluation_count=1)
    evaluator = Evaluator(
        dataset, tasks, *plan_task_metrics(args, dataset, tokenizer, estimator, run_size)
    )
    if not evaluator:
        raise UserError(
            "The config has nothing to evaluate. Set data.eval_instruct_data, data.eval_data, "
            "data.eval_fraction or icl_tasks."
        )
    return source, evaluator

"""Config parsing, validation and error messages."""

import pytest

from finetune import UserError
from finetune.cli.config_reference import render_config_reference
from finetune.core.config.loader import format_config_yaml, load_config, parse_overrides

MINIMAL_CONFIG = "model_id_or_path: base\nrun_dir: out\ndata:\n  instruct_data: a.jsonl\n"


@pytest.fixture
def load_yaml(tmp_path):
    """A function that loads a config from YAML text and `key=value` overrides."""

    def write_and_load(text, *overrides, encoding="utf-8"):
        path = tmp_path / "config.yaml"
        path.write_bytes(text.encode(encoding))
        return load_config(path, parse_overrides(overrides))

    return write_and_load


def test_values_are_parsed_by_declared_type(load_yaml):
    args = load_yaml(
        MINIMAL_CONFIG
        + "optim: {lr: 6e-5}\nnum_ckpt_keep: null\nseed: 010\nlora:\n  targets: v_proj, wq",
        "run_dir=2024",
        "optim.betas=[0.8,0.9]",
        "checkpoint=true",
        "data.chat_template_kwargs.enable_thinking=false",
    )
    assert (args.optim.lr, args.optim.betas, args.seed) == (6e-5, (0.8, 0.9), 10)
    assert (args.run_dir, args.num_ckpt_keep, args.checkpoint) == ("2024", None, True)
    assert args.lora.targets == ("wq", "wv")
    assert args.data.chat_template_kwargs == {"enable_thinking": False}
    assert load_yaml(format_config_yaml(args)) == args


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_accepted(encoding, load_yaml):
    assert load_yaml(MINIMAL_CONFIG.replace("\n", "\r\n"), encoding=encoding) == load_yaml(
        MINIMAL_CONFIG
    )


def test_mistral_finetune_unset_values_and_ignored_keys_are_accepted(load_yaml):
    unset_keys = "  data: ''\nworld_size: 8\nwandb:\n  key: None\n  project: \"\"\nmlflow:\n"
    assert load_yaml(MINIMAL_CONFIG + unset_keys) == load_yaml(MINIMAL_CONFIG)


@pytest.mark.parametrize(
    ("extra_yaml", "message"),
    [
        ("max_step: 3", "Did you mean `max_steps`"),
        ("lr: 3", "Did you mean `optim.lr`"),
        ("lora: {rnak: 3}", "Did you mean `lora.rank`"),
        ("seed: 1\nseed: 2", "duplicate key `seed`, on lines 5 and 6"),
        ("lora: {rank: 2}\nlora.rank: 3", "duplicate key `lora.rank`"),
        ("lora: {rank: true}", "`lora.rank` cannot be 'true'"),
        ("batch_size: 2.7", "`batch_size` cannot be '2.7'"),
        ("optim: {lr: nan}", "`optim.lr`"),
        ("seq_len: long", "integer, or it should be 'auto'"),
        ("lora: 8", "`lora` is a section"),
        ("lora: {targets: [wx]}", "choose from wq"),
        ("seed: [", "line 5"),
        ("seed: !!python/object/apply:os.getpid []", "constructor"),
    ],
)
def test_error_identifies_invalid_key_or_value(extra_yaml, message, load_yaml):
    with pytest.raises(UserError, match=message):
        load_yaml(MINIMAL_CONFIG + extra_yaml)


def test_missing_required_key_is_rejected(load_yaml):
    with pytest.raises(UserError, match="`run_dir` is required"):
        load_yaml(MINIMAL_CONFIG, "run_dir=")
    with pytest.raises(UserError, match="`model_id_or_path` is required"):
        load_yaml("run_dir: out")


@pytest.mark.parametrize(
    "line",
    [
        "wandb: {key: hunter2}",
        "mlflow: {tracking_uri: 'https://me:hunter2@host'}",
        "mlflow: {tracking_uri: 'https://me:hunter2/x@host'}",
        "mlflow: {tracking_uri: 'https://hunter2@host'}",
        "mlflow: {tracking_uri: 'https://host/?access_token=hunter2'}",
        "mlflow: {tracking_uri: 'host:5000#hunter2'}",
        "mlflow: {tracking_uri: 'postgresql://host/db?sslmode=require&PWD=hunter2'}",
        "mlflow: {tracking_uri: 'sqlite:///a.db?key=hunter2'}",
        "init_from: 'https://host/model?sig=hunter2'",
    ],
)
def test_secret_is_rejected_and_omitted_from_error(line, load_yaml):
    with pytest.raises(UserError, match="environment variable") as raised:
        load_yaml(MINIMAL_CONFIG + line)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    "uri", ["http://host:5000", "sqlite:////home/me@lab/a.db", "postgresql://h/db?sslmode=require"]
)
def test_tracking_uri_without_credentials_is_accepted(uri, load_yaml):
    assert (
        load_yaml(f"{MINIMAL_CONFIG}mlflow: {{tracking_uri: '{uri}'}}").mlflow.tracking_uri == uri
    )


def build_alias_bomb(level_format):
    """Return flow-style YAML whose 30 levels each refer to the previous level twice."""
    levels = [f"&a{level + 1} " + level_format.replace("@", f"*a{level}") for level in range(30)]
    return "[&a0 {x: y}, " + ", ".join(levels) + "]"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (build_alias_bomb("[@, @]"), "line \\d+ expands to more than 100,000 values"),
        (build_alias_bomb("{<<: [@, @]}"), "expands to more than"),
        (build_alias_bomb("{? [@, @] : x}"), "expands to more than"),
        (f"[&a {'x' * 20_000}{', *a' * 600}]", "expands to more than"),
        (build_alias_bomb("[[[@]]]"), "more than 64 levels"),
        ("[" * 600 + "]" * 600, "more than 64 levels"),
        ("[&a [*a]]", "contains itself"),
        ("[&a {<<: *a}]", "contains itself"),
        ("[!!bool maybe]", "not a valid .*bool"),
    ],
    ids=["list", "merge", "key", "text", "chain", "depth", "cycle", "merge_cycle", "tag"],
)
def test_unbounded_yaml_is_rejected_from_every_source(value, message, load_yaml, tmp_path):
    with pytest.raises(UserError, match=f"config.yaml: .*{message}"):
        load_yaml(MINIMAL_CONFIG + f"skip_steps: {value}")
    with pytest.raises(UserError, match=f"skip_steps: .*{message}"):
        load_yaml(MINIMAL_CONFIG, f"skip_steps={value}")
    tasks_path = tmp_path / "tasks.yaml"
    tasks_path.write_text(value)
    with pytest.raises(UserError, match=f"tasks.yaml: .*{message}"):
        load_yaml(MINIMAL_CONFIG, f"icl_tasks={tasks_path}")


def test_cyclic_and_exponential_python_values_are_rejected():
    cyclic = {}
    cyclic["self"] = cyclic
    exponential = ["x"]
    for _ in range(40):
        exponential = [exponential, exponential]
    for value, message in ((cyclic, "contains itself"), (exponential, "expands to more than")):
        with pytest.raises(UserError, match=f"`skip_steps`.*{message}"):
            load_config({"skip_steps": value}, {})
        with pytest.raises(UserError, match=f"`data`.*{message}"):
            load_config({}, {"data": {"chat_template_kwargs": {"x": value}}})


def test_anchors_and_merge_keys_are_expanded(load_yaml):
    args = load_yaml(
        MINIMAL_CONFIG
        + """
max_steps: &steps 7
ckpt_freq: *steps
icl_tasks:
  - &first {label: a, dataset_uri: a.jsonl, icl_task_type: schema}
  - {<<: &second {<<: *first, label: b}, label: c}
  - *second
"""
    )
    assert args.ckpt_freq == 7
    assert [task.label for task in args.icl_tasks] == ["a", "c", "b"]
    assert {task.dataset_uri for task in args.icl_tasks} == {"a.jsonl"}


@pytest.mark.parametrize(
    ("term", "key"),
    [
        ("gradient checkpointing", "checkpoint"),
        ("gradient accumulation", "num_microbatches"),
        ("QLoRA", "quantize"),
        ("sequence packing", "seq_len"),
        ("LoRA alpha", "lora.scaling"),
        ("learning rate warmup", "optim.pct_start"),
        ("gradient clipping", "max_norm"),
        ("mixed precision", "dtype"),
    ],
)
def test_config_reference_contains_standard_term(term, key):
    rows = render_config_reference().splitlines()
    [row] = [row for row in rows if row.startswith(f"| `{key}` |")]
    assert term in row


def test_every_key_has_description_in_config_reference():
    assert [row for row in render_config_reference().splitlines() if row.endswith("|  |")] == []

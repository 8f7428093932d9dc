"""Compares the selection of a split's files with that of the `datasets` library."""

from pathlib import Path

import datasets
import pytest
import yaml

from finetune import UserError
from finetune.core import hub_data_files

SHARD = "00000-of-00001"
# Maps a case's name to the repo's file names, separated by whitespace.
LAYOUTS = {
    "no_keywords": "a.jsonl nested/b.jsonl constraint.jsonl latest.jsonl",
    "file_keywords": "train.jsonl my_valid-1.jsonl dev0.jsonl test.jsonl pretrain.jsonl x.jsonl",
    "keyword_aliases": "training.jsonl val.jsonl eval.jsonl testing_2.jsonl evaluation.jsonl",
    "several_files": "data/train_a.jsonl data/train_b.jsonl data/2024train.jsonl Train.jsonl",
    "directory_keywords": "train/a.jsonl train/b/c.jsonl my-test/train.jsonl val_1/d.jsonl",
    "directories_before_files": "test/a.jsonl train.jsonl",
    "two_keywords": "train_test.jsonl dev.jsonl",
    "shards": "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet train.parquet",
    "hashed_shards": (
        "data/train-00000-of-00002-a09b74b3ef9c3b56.parquet "
        f"data/train-00001-of-00002-ffe1d2c7.parquet data/test-{SHARD}-0b1c.parquet"
    ),
    "custom_shards": f"data/train_sft-{SHARD}.parquet data/train_gen-{SHARD}.parquet",
    "shards_outside_data": f"en/train-{SHARD}.parquet en/validation-{SHARD}.parquet",
    "ignored_files": "a.json config.json dataset_infos.json .b.json .git/c.json __MACOSX/d.json",
    "compressed": "train.jsonl.gz train_2.json test.jsonl.gz",
    "equally_frequent_formats": "train.jsonl train.parquet train.csv",
    "most_frequent_format": "a.csv b.csv c.parquet notes.txt",
}
CARD_REPO = (
    "a.jsonl b.jsonl en/train.jsonl en/test.jsonl en/old/train.jsonl fr/train-1.jsonl "
    "fr/train-2.jsonl fr/dev.jsonl fr/.train.jsonl fr/config.json __raw/c.jsonl"
)
SPLIT_ENTRIES = [
    {"split": "train", "path": "fr/train-*"},
    {"split": "eval_path", "path": ["en/test.jsonl", "fr/d?v.*"]},
]
# Maps a case's name to the card's configs, by config name.
CARDS = {
    "string": {"default": {"data_files": "a.jsonl"}},
    "list_of_strings": {"only": {"data_files": ["b.jsonl", "fr/*", "missing/*"]}},
    "split_entries": {"default": {"data_files": SPLIT_ENTRIES}},
    "star": {"default": {"data_files": "*.jsonl"}, "en": {"data_files": "en/*"}},
    "star_directory": {"default": {"data_files": "*/train*.jsonl"}},
    "double_star": {"default": {"data_files": "**/train.jsonl"}, "en": {"data_files": "en/**"}},
    "character_class": {"default": {"data_files": "fr/train-[!1].jsonl"}},
    "dot_prefix": {"default": {"data_files": "./a.jsonl"}},
    "requested_special_files": {"default": {"data_files": ["__raw/*", "fr/config.json"]}},
    "data_dir": {"english": {"data_dir": "en"}, "french": {"data_dir": "fr", "default": True}},
    "data_dir_and_files": {
        "all": {"data_files": "*.jsonl"},
        "default": {"data_dir": "en", "data_files": "*.jsonl"},
    },
    "no_files": {"default": {}},
}


def write_repo(directory, names, configs=None):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("{}")
    if configs:
        entries = [{"config_name": name} | config for name, config in configs.items()]
        (directory / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': entries})}---\n# A")


def select_files(directory, names, subset=None, split="train"):
    card_paths = [directory / name for name in hub_data_files.CARD_FILES]
    configs = hub_data_files.read_card_configs("me/data", list(filter(Path.exists, card_paths)))
    return hub_data_files.select_split_files("me/data", names, configs, subset, split)


def assert_same_as_datasets(directory, names, subset, **options):
    builder = datasets.load_dataset_builder(
        str(directory), cache_dir=str(directory.with_name("cache")), **options
    )
    expected_files = {str(split): files for split, files in builder.config.data_files.items()}
    assert expected_files
    for split, files in expected_files.items():
        expected = sorted({Path(file).relative_to(directory).as_posix() for file in files})
        assert select_files(directory, names, subset, split) == expected
    for split in {"train", "validation", "test"} - expected_files.keys():
        with pytest.raises(UserError, match=f"no readable data files for the split `{split}`"):
            select_files(directory, names, subset, split)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return tmp_path / "repo"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inferred_splits_match_datasets(layout, repo):
    names = LAYOUTS[layout].split()
    write_repo(repo, names)
    assert_same_as_datasets(repo, names, None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_subset_directory_matches_data_dir_of_datasets(layout, repo):
    names = [f"dev-set/{name}" for name in LAYOUTS[layout].split()] + ["other/train.jsonl"]
    write_repo(repo, names)
    assert_same_as_datasets(repo, names, "dev-set", data_dir="dev-set")


@pytest.mark.parametrize("card", CARDS)
def test_card_configs_match_datasets(card, repo):
    names = CARD_REPO.split()
    write_repo(repo, names, CARDS[card])
    for subset in (None, *CARDS[card]):
        assert_same_as_datasets(repo, names, subset, name=subset)


def test_standalone_yaml_overrides_card(repo):
    names = CARD_REPO.split()
    write_repo(repo, names, CARDS["string"])
    (repo / ".huggingface.yaml").write_text("configs: [{config_name: b, data_files: b.jsonl}]")
    assert_same_as_datasets(repo, names, None)


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ({"en": {"data_dir": "en"}, "fr": {"data_dir": "fr"}}, "subsets: en, fr. Name a subset"),
        ({"default": {}, "fr": {"default": True}}, "no single default"),
        ({"default": {"data_files": ["a.jsonl", "missing.jsonl"]}}, "lists missing.jsonl"),
        ({"default": {"data_files": {"train": "a.jsonl"}}}, "`data_files` must be"),
        ({"default": {"data_files": [{"split": "train"}]}}, "`data_files` must be"),
        ({"default": {"data_files": [SPLIT_ENTRIES[0], SPLIT_ENTRIES[0]]}}, "repeats a split"),
    ],
)
def test_card_that_datasets_rejects_is_rejected(configs, message, repo):
    names = CARD_REPO.split()
    write_repo(repo, names, configs)
    with pytest.raises((ValueError, FileNotFoundError)):
        datasets.load_dataset_builder(str(repo), cache_dir=str(repo.with_name("cache")))
    with pytest.raises(UserError, match=message):
        select_files(repo, names)


def test_unknown_subset_error_lists_subsets(repo):
    write_repo(repo, CARD_REPO.split(), CARDS["data_dir"])
    with pytest.raises(UserError, match=r"no subset or directory `de`.*english, french"):
        select_files(repo, CARD_REPO.split(), "de")


def test_nonstandard_split_name_is_a_keyword(repo):
    names = ["train.jsonl", "hard.jsonl", "hardly.jsonl"]
    assert select_files(repo, names, split="hard") == ["hard.jsonl"]


def test_split_in_several_directories_requires_subset(repo):
    names = ["data/en/train.jsonl", "data/fr/train.jsonl"]
    with pytest.raises(UserError, match="Name a subset"):
        select_files(repo, names)
    assert select_files(repo, names, "fr") == ["data/fr/train.jsonl"]
    numbered_names = ["part1/train.jsonl", "part2/train.jsonl"]
    assert select_files(repo, numbered_names) == numbered_names

"""Which files and rows are read, and what `check` and `train` report about them."""

import json
import shutil
from decimal import Decimal
from pathlib import Path

import datasets
import pyarrow
import pytest
from pyarrow import parquet

import finetune
from tests.support import tiny


def write_files(*names):
    """Write one row to each of the JSONL files `names`. Its answer is the file's name."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(Path(name), [{"prompt": "rope", "completion": name}])


# Each case is the files that are trained, and those that are not.
DIRECTORIES = {
    "splits": (["d/train.jsonl"], ["d/test.jsonl", "d/valid.jsonl", "d/all.jsonl"]),
    "subdirectories": (["d/train/a.jsonl", "d/train/test.jsonl"], ["d/test/a.jsonl"]),
    "shards": (["d/data/train-00000-of-00001.jsonl"], ["d/data/test-00000-of-00001.jsonl"]),
    "titles": (["d/Blood_Test_Train.jsonl"], ["d/Blood_Test_Dev.jsonl", "d/bloodTestSet.jsonl"]),
    "no train split": (["d/contest.jsonl", "d/latest.jsonl"], ["d/holdout.jsonl"]),
    "no held-out split": (["d/extra.jsonl", "d/train.jsonl"], ["d/a.xlsx", "d/notes.txt"]),
    "metadata": (["d/a.jsonl"], ["d/dataset_infos.json", "d/._a.jsonl"]),
}


@pytest.mark.parametrize("case", DIRECTORIES)
def test_directory_trains_only_its_train_split_and_lists_other_files(
    case, list_answers, check_data
):
    trained, skipped = DIRECTORIES[case]
    write_files(*trained, *skipped)
    assert list_answers(instruct_data="d") == trained
    output = check_data("--show=0", instruct_data="d")
    assert all(Path(name).name in output for name in trained + skipped)


def test_entry_selects_a_split_by_key_suffix_or_pattern(list_answers, check_data):
    write_files("d/test.jsonl", "d/train.jsonl", "d/valid.jsonl", "e/test.jsonl")
    assert list_answers(instruct_data="d/*.jsonl") == ["d/train.jsonl"]
    assert list_answers(instruct_data="d/te*") == ["d/test.jsonl"]
    assert list_answers(instruct_data="d:validation:2") == ["d/valid.jsonl"]
    assert len(list_answers(instruct_data="d:all")) == 3
    report = json.loads(check_data("--json", instruct_data="d", eval_instruct_data="d"))
    assert [entry["file"] for entry in report["files"]] == ["d/train.jsonl", "d/valid.jsonl"]
    with pytest.raises(finetune.UserError, match=r"no data files.*test.jsonl \(test split\)"):
        check_data(instruct_data="e")


def test_document_title_does_not_name_a_split(check_data):
    Path("d").mkdir()
    for name in ("how-to-test.md", "training-dogs.md", "wiki.test.txt"):
        Path("d", name).write_text(name)
    report = json.loads(check_data("--json", data="d"))
    assert report["samples"] == 2
    assert [entry["file"] for entry in report["skipped_files"]] == ["d/wiki.test.txt"]


def test_save_to_disk_directory_trains_only_the_listed_train_shards(list_answers):
    splits = {
        name: datasets.Dataset.from_list([{"prompt": "rope", "completion": name}])
        for name in ("train", "test", "unsupervised")
    }
    datasets.DatasetDict(splits).save_to_disk("d")
    datasets.load_from_disk("d").map(lambda row: {"completion": "mapped"})
    assert list(Path("d/train").glob("cache-*.arrow"))
    assert list_answers(instruct_data="d") == ["train"]
    assert list_answers(instruct_data="d/train") == ["train"]


def test_dump_and_run_directory_beside_the_data_are_not_trained(list_answers, config):
    write_files("a.jsonl")
    finetune.train(config, max_steps=1)
    for entry in ("a.jsonl", ".", "*.jsonl"):
        assert list_answers(instruct_data=entry) == ["a.jsonl"]


@pytest.mark.parametrize("entry", ["d", "d/*.jsonl"])
def test_eval_file_and_its_copy_are_kept_out_of_training(entry, list_answers, check_data):
    write_files("d/a.jsonl", "d/b.jsonl")
    shutil.copy("d/b.jsonl", "d/c.jsonl")
    data = {"instruct_data": entry, "eval_instruct_data": "d/b.jsonl"}
    assert list_answers(**data) == ["d/a.jsonl"]
    assert list_answers("no_eval=true", **data) == ["d/a.jsonl"]
    assert "eval rows among the training files: 1" in check_data(**data)


def test_file_name_may_contain_commas(list_answers):
    write_files("a,b.jsonl", "c, d,e/f.jsonl", "g.jsonl")
    actual = list_answers(instruct_data="a,b.jsonl:2, c, d,e/*.jsonl,g.jsonl")
    assert actual == ["a,b.jsonl", "c, d,e/f.jsonl", "g.jsonl"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('a\t"Once\nb\ttwo\nc\t5 ft 11"\nd\tok\n', ['"Once', "two", '5 ft 11"', "ok"]),
        ('a\t"To be" is a quote\n', ['"To be" is a quote']),
        ('a\t"Hello"\nb\tsay "hi"\n', ['"Hello"', 'say "hi"']),
        ('a\t"say ""hi"""\nb\t"x"\n', ['say "hi"', "x"]),
        ('a\t"def f():\n\treturn 1"\n', ["def f():\n\treturn 1"]),
    ],
)
def test_tsv_quotation_marks_are_text_unless_they_are_valid_quoting(text, expected, list_answers):
    Path("a.tsv").write_text("prompt\tresponse\n" + text)
    assert list_answers(instruct_data="a.tsv") == expected


def test_tsv_rows_that_a_stray_mark_joins_are_an_error(check_data):
    Path("a.tsv").write_text('prompt\tresponse\na\t"one\ntwo"\nb\t"Once\nc\t11"\n')
    with pytest.raises(finetune.UserError, match=r"a.tsv line 4: a quotation mark joins"):
        check_data(instruct_data="a.tsv")


@pytest.mark.parametrize(
    ("value", "arrow_type", "expected"),
    [
        (0.1, pyarrow.float32(), "0.1"),
        (0.00001, pyarrow.float64(), "0.00001"),
        (Decimal("12.50"), pyarrow.decimal128(6, 2), "12.50"),
    ],
)
def test_parquet_number_keeps_its_spelling(value, arrow_type, expected, list_answers):
    table = pyarrow.table({"question": ["rope"], "answer": pyarrow.array([value], arrow_type)})
    parquet.write_table(table, "a.parquet")
    assert list_answers(instruct_data="a.parquet") == [expected]


def test_skipping_is_recommended_only_for_a_minority_of_rows(config, tmp_path):
    for valid_count, is_recommended in ((5, True), (1, False)):
        path = tiny.write_rows(
            tmp_path / "a.jsonl", [tiny.make_chat("a")] * 2 + tiny.make_chats(valid_count)
        )
        with pytest.raises(finetune.UserError) as error:
            finetune.train(config, data={"instruct_data": path})
        assert ("bad_rows=skip" in str(error.value)) == is_recommended


def test_train_reports_the_findings_of_check_and_escapes_names(check_data, run_command):
    Path("d").mkdir()
    rows = [tiny.make_chat("say <|im_end|>", "knot") | {"i\x1b[2Jd": "a"}, *tiny.make_chats(3) * 2]
    tiny.write_rows(Path("d/a\x1b[31m.jsonl"), rows)
    Path("d/b\x9b\u202e.xlsx").touch()
    tiny.write_rows(Path("e.jsonl"), rows[-1:])
    check_output = check_data(instruct_data="d", eval_instruct_data="e.jsonl")
    train_output = run_command("train", "check.yaml", "max_steps=1").out
    log = Path("run/logs/train.log").read_text()
    for output in (check_output, train_output, log):
        assert not set(output) & set("\x1b\x9b\u202e")
        assert r"skipped b\x9b\u202e.xlsx (unsupported file type)" in output
        assert r"`i\x1b[2jd` (1 row)" in output
        assert "encoded as text: `<|im_end|>` (1 row)" in output
        assert r"3 rows the same as an earlier one, such as d/a\x1b[31m.jsonl line 5" in output
        assert "1 row in both the eval and the training data" in output
    assert "say «text:<|im_end|>»<|im_end|>" in check_output


def test_error_escapes_field_and_file_names(check_data):
    tiny.write_rows(Path("a\x1b[2J.jsonl"), [{"\x1b]0;x\x07": "a"}])
    with pytest.raises(finetune.UserError) as error:
        check_data(instruct_data="a\x1b[2J.jsonl")
    assert r"a\x1b[2J.jsonl" in str(error.value)
    assert r"\x1b]0;x\x07" in str(error.value)

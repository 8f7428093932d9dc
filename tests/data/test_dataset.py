"""Length limits, `seq_len: auto` and the evaluation split."""

import pytest

from finetune import UserError
from tests.support import runs, tiny


def test_long_document_is_split_so_that_every_token_is_a_target_once(config, tmp_path):
    text = " ".join(tiny.WORDS * 30)
    config["data"] = {"data": tiny.write_rows(tmp_path / "text.jsonl", [{"text": text}])}
    preflight = runs.run_preflight_for(config)
    segments = list(preflight.dataset.train)
    assert len(segments) > 3
    assert max(len(segment.tokens) for segment in segments) == 80
    targets = [token for segment in segments for token in segment.tokens[segment.mask]]
    tokens = [segments[0].tokens[0], *targets]
    assert preflight.tokenizer.decode(tokens, keep_control_tokens=True) == text + "<|im_end|>"


def test_long_chat_is_rejected_skipped_or_truncated_but_never_split(config, tmp_path):
    long_text = "rope " * 300
    long_chats = [tiny.make_chat(long_text, "knot"), tiny.make_chat("knot", long_text)]
    file = tiny.write_rows(tmp_path / "long.jsonl", [*tiny.make_chats(2), *long_chats])
    config["data"] = {"instruct_data": file}
    with pytest.raises(UserError, match=r"long.jsonl line 3 .* longer than seq_len=80.*line 4"):
        runs.run_preflight_for(config)

    def get_long_chat_lengths(dataset):
        return {sample.row: len(sample.tokens) for sample in dataset.train if sample.row > 2}

    skipped = runs.run_preflight_for(config, data={"too_long": "skip"}).dataset
    assert get_long_chat_lengths(skipped) == {}
    assert len(skipped.issues) == 1
    truncated = runs.run_preflight_for(config, data={"too_long": "truncate"}).dataset
    assert get_long_chat_lengths(truncated) == {4: 80}
    assert len(truncated.issues) == 2
    complete = runs.run_preflight_for(config, seq_len="auto").dataset
    assert min(get_long_chat_lengths(complete).values()) > 300


@pytest.mark.parametrize(
    ("word_count", "expected_seq_len"), [(100, 256), (30_000, 512), (120_000, 1024)]
)
def test_auto_seq_len_is_shorter_for_small_datasets(word_count, expected_seq_len, config, tmp_path):
    file = tmp_path / "text.txt"
    file.write_text("knot " * word_count)
    config |= {"data": {"data": file}, "seq_len": "auto", "num_microbatches": 1}
    assert runs.run_preflight_for(config).dataset.seq_len == expected_seq_len


def test_eval_fraction_keeps_duplicates_in_one_split_and_splits_a_corpus(config, tmp_path):
    chats_file = tiny.write_rows(tmp_path / "chats.jsonl", tiny.make_chats(150) * 2)
    corpus_file = tmp_path / "corpus.txt"
    corpus_file.write_text("rope knot " * 30_000)
    config["data"] = {"instruct_data": chats_file, "data": corpus_file, "eval_fraction": 0.2}
    dataset = runs.run_preflight_for(config).dataset

    train_chats = [tuple(sample.tokens) for sample in dataset.train if sample.source == 0]
    eval_chats = [tuple(sample.tokens) for sample in dataset.eval if sample.source == 0]
    assert set(train_chats).isdisjoint(eval_chats)
    assert len(train_chats) + len(eval_chats) == 300
    assert 30 < len(eval_chats) < 90

    train_targets = sum(sample.mask.sum() for sample in dataset.train if sample.source == 1)
    eval_targets = sum(sample.mask.sum() for sample in dataset.eval if sample.source == 1)
    assert eval_targets / (train_targets + eval_targets) == pytest.approx(0.2, abs=0.001)

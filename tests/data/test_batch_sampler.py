"""The order of samples across steps, epochs and weighted sources."""

from collections import Counter

from finetune.data import batch_sampler
from tests.support import runs, tiny


def create_sampler(config, world_size=1, **overrides):
    return runs.run_preflight_for(config, world_size, **overrides).schedule.sampler


def list_sample_origins(sampler, steps):
    return [
        (sample.file.name, sample.row) for step in steps for sample in sampler.get_samples(step)
    ]


def test_each_epoch_uses_every_sample_once_in_a_different_order(config):
    sampler = create_sampler(config)
    first_end = sampler.count_steps(1)
    second_end = sampler.count_steps(2)
    first_epoch = list_sample_origins(sampler, range(1, first_end + 1))
    second_epoch = list_sample_origins(sampler, range(first_end + 1, second_end + 1))
    expected = [("chats.jsonl", row) for row in range(1, 25)]
    assert sorted(first_epoch) == expected
    assert sorted(second_epoch) == expected
    assert first_epoch != second_epoch
    assert first_end < sampler.count_steps(1.5) < second_end
    assert sampler.count_steps(2, max_steps=3) == 3


def test_order_depends_on_seed_but_not_on_world_size_max_steps_or_cache(config, monkeypatch):
    sampler = create_sampler(config)
    first_steps = list_sample_origins(sampler, [1, 2])
    third_step = list_sample_origins(sampler, [3])
    monkeypatch.setattr(batch_sampler, "_MIN_SAMPLES_TO_CACHE", 1)
    for world_size, overrides in [(2, {"num_microbatches": 1}), (1, {"max_steps": 99}), (1, {})]:
        cached_sampler = create_sampler(config, world_size, **overrides)
        assert list_sample_origins(cached_sampler, [3]) == third_step
    assert list_sample_origins(create_sampler(config, seed=1), [1, 2]) != first_steps


def test_weights_set_sample_proportions_and_an_epoch_covers_every_source(config, chats, tmp_path):
    text_rows = [{"text": f"rope {index}"} for index in range(5)]
    text_file = tiny.write_rows(tmp_path / "text.jsonl", text_rows)
    config["data"] = {"instruct_data": f"{chats}:1", "data": f"{text_file}:3."}
    sampler = create_sampler(config)
    draw_counts = Counter(list_sample_origins(sampler, range(1, sampler.count_steps(1) + 1)))
    chat_counts = [count for (name, _), count in draw_counts.items() if name == "chats.jsonl"]
    text_counts = [count for (name, _), count in draw_counts.items() if name == "text.jsonl"]
    assert set(chat_counts) == {1}
    assert sorted(text_counts) == [14, 14, 14, 15, 15]

"""The split of a step's samples across ranks and microbatches."""

import numpy as np
import pytest

from finetune.data.microbatches import split_microbatches
from finetune.data.samples import Sample
from tests.model.test_kernels import make_random_tree


def make_sample(*token_arrays):
    tokens = np.concatenate(token_arrays)
    return Sample(tokens, np.arange(len(tokens)) > 0)


@pytest.mark.parametrize("seed", range(20))
def test_microbatches_contain_every_sample_once_and_fit_the_token_limit(seed):
    rng = np.random.RandomState(seed)
    samples = [sample for _ in range(rng.randint(1, 6)) for sample in make_random_tree(rng)]
    world_size = rng.randint(1, 5)
    max_tokens = rng.choice([100, 500, 9999])
    microbatches_by_rank = [
        split_microbatches(samples, max_tokens, rank, world_size) for rank in range(world_size)
    ]
    assert len(set(map(len, microbatches_by_rank))) == 1
    microbatches = [microbatch for local in microbatches_by_rank for microbatch in local]
    sample_ids = [sample_id for microbatch in microbatches for sample_id in microbatch.sample_ids]
    assert sorted(sample_ids) == list(range(len(samples)))
    token_limit = max(1.1 * max_tokens, *(len(sample.tokens) for sample in samples))
    assert max(len(microbatch.packed) for microbatch in microbatches) <= token_limit


def test_ranks_are_balanced_and_samples_with_a_shared_prompt_stay_together():
    rng = np.random.RandomState(0)
    unrelated_samples = [
        make_sample(rng.randint(999, size=rng.randint(100, 300))) for _ in range(10)
    ]
    token_counts = [
        len(split_microbatches(unrelated_samples, 2048, rank, 2)[0].packed) for rank in (0, 1)
    ]
    assert max(token_counts) < 1.05 * min(token_counts)

    prompts = rng.randint(999, size=(2, 500))
    samples = [make_sample(prompts[index % 2], [1000 + index] * 10) for index in range(16)]
    for rank in (0, 1):
        microbatches = split_microbatches(samples, 1024, rank, 2)
        assert [len(microbatch.packed) for microbatch in microbatches] == [580]


def test_repeated_prefixes_can_count_toward_the_token_limit():
    samples = [make_sample(np.arange(500), [1000 + index] * 10) for index in range(4)]
    microbatches = split_microbatches(samples, 1024, 0, 1, counts_repeated_prefixes=True)
    assert [len(microbatch.packed) for microbatch in microbatches] == [520, 520]

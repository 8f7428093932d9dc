"""Properties of sample packing, on seeded random lengths."""

from itertools import pairwise

import numpy as np
import pytest

from finetune.data.packing import pack_samples


@pytest.mark.parametrize("keep_order", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_rows_contain_every_sample_once_and_fit_seq_len(seed, keep_order):
    seq_len = 100
    rng = np.random.RandomState(seed)
    lengths = rng.randint(2, rng.choice([20, 100, 140]), size=rng.choice([1, 7, 900]))
    order, row_starts = pack_samples(lengths, seq_len, keep_order)
    assert sorted(order) == list(range(len(lengths)))
    if keep_order:
        assert order.tolist() == sorted(order)
    for start, end in pairwise(row_starts):
        token_count = lengths[order[start:end]].sum()
        assert end > start
        if end - start > 1:
            assert token_count <= seq_len
        if end < len(order):
            assert token_count + lengths[order[end]] > seq_len


def test_packing_efficiency_exceeds_98_percent():
    lengths = np.random.RandomState(0).gamma(9, 24, 5000).astype(int) + 2
    _, row_starts = pack_samples(lengths, 2048, keep_order=False)
    row_count = len(row_starts) - 1
    assert lengths.sum() / row_count > 0.98 * 2048

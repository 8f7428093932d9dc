"""Packing of unsplit samples into rows of `seq_len` tokens.

Released checkpoints resume on the order that this module produces, so it must not change.
"""

from bisect import bisect_left, bisect_right, insort

import numpy as np

_LOOKAHEAD_SAMPLES = 256


def pack_samples(
    lengths: np.ndarray, seq_len: int, keep_order: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Assign samples to rows of at most `seq_len` tokens. A longer sample gets its own row.

    A row takes samples in input order. Unless `keep_order` is set, its remaining space is then
    filled with the best-fitting of the next `_LOOKAHEAD_SAMPLES` samples.

    Returns:
        `order`, a permutation of `range(len(lengths))`, and `row_starts`, of shape
        (row_count + 1,). Row `i` contains the samples `order[row_starts[i] : row_starts[i + 1]]`.
    """
    if keep_order:
        return np.arange(len(lengths)), _find_sequential_row_starts(lengths, seq_len)
    return _pack_best_fit(lengths, seq_len)


def _pack_best_fit(lengths: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    sample_lengths = lengths.tolist()
    sample_count = len(lengths)
    # One integer per sample, which sorts by ascending length and then by descending index.
    sort_keys = (lengths * sample_count + np.arange(sample_count)[::-1]).tolist()
    window = sorted(sort_keys[:_LOOKAHEAD_SAMPLES])
    next_to_enter_window = len(window)
    is_packed = bytearray(sample_count + 1)
    first_unpacked = 0
    order: list[int] = []
    row_starts = [0]
    free_tokens = seq_len
    while window:
        median_length = window[len(window) // 2] // sample_count
        if free_tokens == seq_len or free_tokens - sample_lengths[first_unpacked] >= median_length:
            window_index = bisect_left(window, sort_keys[first_unpacked])
        else:
            # Select the longest sample that fits, or start a new row if none does.
            window_index = bisect_right(window, (free_tokens + 1) * sample_count - 1) - 1
            if window_index < 0:
                row_starts.append(len(order))
                free_tokens = seq_len
                continue
        sample_index = sample_count - 1 - window.pop(window_index) % sample_count
        order.append(sample_index)
        free_tokens -= sample_lengths[sample_index]
        is_packed[sample_index] = True
        while is_packed[first_unpacked]:
            first_unpacked += 1
        if next_to_enter_window < sample_count:
            insort(window, sort_keys[next_to_enter_window])
            next_to_enter_window += 1
    return np.array(order), np.array([*row_starts, sample_count])


def _find_sequential_row_starts(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    token_offsets = [0, *np.cumsum(lengths).tolist()]
    row_starts = [0]
    start = 0
    while start < len(lengths):
        end = bisect_right(token_offsets, token_offsets[start] + seq_len, start) - 1
        start = max(end, start + 1)
        row_starts.append(start)
    return np.array(row_starts)

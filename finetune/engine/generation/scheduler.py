"""Decides which sequences run, and where the cache holds their tokens. It uses no device."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from finetune.engine.generation.requests import Completion
from finetune.engine.generation.sampling import COUNTERS_PER_TOKEN
from finetune.engine.generation.segments import Segment, SegmentAllocator, count_segment_tokens
from model.generation_cache import CacheLayout

# The columns of a decode step's inputs. They are followed by the first slot and the length of each
# range of cached tokens, in the order of positions. The last range is in the sequence's own row.
POSITION, WRITE_SLOT, COUNTER, FIRST_RANGE = range(4)
# A prefill pass delays all running sequences, so it waits until this fraction of the rows is free.
_MIN_FREE_ROW_FRACTION = 0.25
# A prefill pass attends to cached tokens with a dense mask, (new tokens, all tokens).
MAX_MASK_ELEMENTS = 2**26
# A GPU's prefill kernel copies a new prefix for each prompt. This many copies count as one token.
_COPIES_PER_TOKEN = 32


@dataclass(eq=False)
class ScheduledSequence:
    """The part of a request that runs on one cache layout.

    Attributes:
        prompt: The request's prompt, and the tokens that were generated on earlier layouts.
        token_limit: The maximum number of tokens to generate on this layout.
        counter: The first counter value of the first token's noise.
        reused_length: The length of the prefix that its row holds from an earlier call.
        row: Its row of the cache and of the batch, while it is running.
        launched_count: The number of tokens whose passes have been launched.
    """

    completion: Completion
    prompt: np.ndarray
    token_limit: int
    counter: int
    segments: list[Segment] = field(default_factory=list)
    reused_length: int = 0
    row: int | None = None
    launched_count: int = 0

    @property
    def row_length(self) -> int:
        """The number of slots that its row needs. The last token is never an input."""
        return len(self.prompt) - count_segment_tokens(self.segments) + self.token_limit - 1

    @property
    def cached_length(self) -> int:
        """The length of the prefix of `prompt` whose keys and values are already in the cache."""
        stored = [segment for segment in self.segments if segment.is_stored]
        return count_segment_tokens(stored) or self.reused_length

    def list_ranges(self, layout: CacheLayout) -> list[range]:
        """Return the slots of `prompt`: a range for each segment, and one in its row."""
        assert self.row is not None
        ranges = []
        for segment in self.segments:
            assert segment.first_slot is not None
            ranges.append(range(segment.first_slot, segment.first_slot + len(segment)))
        suffix_length = len(self.prompt) - count_segment_tokens(self.segments)
        return [*ranges, layout.get_row_slots(self.row)[:suffix_length]]


class _PrefillSize:
    """An upper bound of the size of a prefill pass, to which sequences are added."""

    def __init__(self) -> None:
        self._segments: set[Segment] = set()
        self._token_count = 0
        self._new_count = 0
        self._copy_count = 0

    def add_sequence(self, sequence: ScheduledSequence) -> None:
        repeated = [segment for segment in sequence.segments if segment in self._segments]
        repeated_length = count_segment_tokens(repeated)
        self._token_count += len(sequence.prompt) - repeated_length
        self._new_count += len(sequence.prompt) - max(repeated_length, sequence.cached_length)
        self._copy_count += max(repeated_length - sequence.cached_length, 0)
        self._segments.update(sequence.segments)

    def exceeds(self, max_tokens: int) -> bool:
        return (
            self._new_count + self._copy_count // _COPIES_PER_TOKEN > max_tokens
            or self._new_count * self._token_count > MAX_MASK_ELEMENTS
        )


class Scheduler:
    """Moves sequences from a queue into the rows of a cache, and frees the rows when they end.

    Attributes:
        running: The running sequences, by row.
    """

    def __init__(self, sequences: Sequence[ScheduledSequence], layout: CacheLayout) -> None:
        self.running: dict[int, ScheduledSequence] = {}
        self._layout = layout
        self._waiting = deque(_group_by_segments(sequences))
        self._allocator = SegmentAllocator(layout.segment_slots)
        self._is_filling = True
        range_count = 1 + max(len(sequence.segments) for sequence in sequences)
        # A free row that pads the batch attends to one stale token, and writes to a scratch slot.
        self._padding = np.zeros((layout.row_count, FIRST_RANGE + 2 * range_count), np.int64)
        self._padding[:, WRITE_SLOT] = layout.scratch_slot
        self._padding[:, -2] = np.arange(layout.row_count) * layout.row_capacity
        self._padding[:, -1] = 1
        self._inputs = self._padding.copy()
        self._increments = np.zeros_like(self._padding[0])
        self._increments[[POSITION, WRITE_SLOT, COUNTER, -1]] = 1, 1, COUNTERS_PER_TOKEN, 1

    @property
    def has_work(self) -> bool:
        """Whether any sequence is waiting or running."""
        return bool(self._waiting or self.running)

    def admit_sequences(self, max_prefill_tokens: int) -> list[ScheduledSequence]:
        """Assign rows to the sequences of the next prefill pass. An empty list means no pass."""
        row_count = self._layout.row_count
        required_count = min(len(self._waiting), _MIN_FREE_ROW_FRACTION * row_count)
        if not self._waiting or not (
            self._is_filling or row_count - len(self.running) >= required_count
        ):
            return []
        free_rows = deque(row for row in range(row_count) if row not in self.running)
        admitted: list[ScheduledSequence] = []
        size = _PrefillSize()
        while self._waiting and free_rows:
            sequence = self._waiting[0]
            size.add_sequence(sequence)
            if admitted and size.exceeds(max_prefill_tokens):
                self._is_filling = True
                return admitted
            if not self._allocate_segments(sequence):
                break
            self._start_sequence(self._waiting.popleft(), free_rows.popleft())
            admitted.append(sequence)
        self._is_filling = False
        return admitted

    def _allocate_segments(self, sequence: ScheduledSequence) -> bool:
        if self._allocator.allocate(sequence.segments):
            return True
        if self.running:
            return False
        # The free slots are fragmented. The layout always has room for one sequence's segments.
        self._allocator.evict_all()
        return self._allocator.allocate(sequence.segments)

    def _start_sequence(self, sequence: ScheduledSequence, row: int) -> None:
        sequence.row = row
        self.running[row] = sequence
        *segment_ranges, row_range = sequence.list_ranges(self._layout)
        # These describe the prompt's last token, and `record_pass` advances them to the next one.
        values = [len(sequence.prompt) - 1, row_range[-1], sequence.counter]
        for slots in segment_ranges:
            values += [slots.start, len(slots)]
        self._inputs[row, : len(values)] = values
        self._inputs[row, -2:] = row_range.start, len(row_range)

    def compact_rows(self, batch_size: int) -> list[tuple[int, int, int]]:
        """Move all running sequences to rows below `batch_size`.

        Returns the (source row, target row, token count) of each copy that the cache must make.
        """
        free_rows = (row for row in range(batch_size) if row not in self.running)
        moves = []
        for source in [row for row in self.running if row >= batch_size]:
            target = next(free_rows)
            self.running[target] = self.running.pop(source)
            self.running[target].row = target
            self._inputs[target] = self._inputs[source]
            self._inputs[target, [WRITE_SLOT, -2]] += (target - source) * self._layout.row_capacity
            self._inputs[source] = self._padding[source]
            moves.append((source, target, int(self._inputs[target, -1]) - 1))
        return moves

    def get_decode_inputs(self, batch_size: int) -> np.ndarray:
        """Return the inputs of the next decode step, (batch_size, columns)."""
        return self._inputs[:batch_size].copy()

    def count_remaining_steps(self) -> int:
        """Return the number of decode steps for which a running sequence may still continue."""
        return max(item.token_limit - item.launched_count for item in self.running.values())

    def record_pass(self, sequences: Sequence[ScheduledSequence]) -> None:
        """Account for a launched pass that generates a token for each of `sequences`."""
        self._inputs[np.array([sequence.row for sequence in sequences])] += self._increments
        for sequence in sequences:
            if not sequence.launched_count:
                for segment in sequence.segments:
                    segment.is_stored = True
            sequence.launched_count += 1
            if sequence.launched_count == sequence.token_limit:
                self.release_sequence(sequence)

    def release_sequence(self, sequence: ScheduledSequence) -> None:
        """Free the row and the segments of `sequence`, unless that has already happened."""
        if sequence.row is not None:
            del self.running[sequence.row]
            self._inputs[sequence.row] = self._padding[sequence.row]
            self._allocator.release(sequence.segments)
            sequence.row = None


def _group_by_segments(sequences: Sequence[ScheduledSequence]) -> list[ScheduledSequence]:
    """Keep the order, except that the users of a segment follow its first one."""
    first_indices: dict[Segment, int] = {}
    sort_keys = {
        sequence: [*(first_indices.setdefault(item, index) for item in sequence.segments), index]
        for index, sequence in enumerate(sequences)
    }
    return sorted(sequences, key=sort_keys.__getitem__)

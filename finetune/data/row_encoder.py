"""Parsing and tokenization of a data file's rows, in one worker process per core."""

import hashlib
import multiprocessing
import os
import signal
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from finetune.core.errors import UserError
from finetune.core.launcher import exit_with_parent
from finetune.core.threads import count_usable_cores
from finetune.data.file_readers import NonDataLine, Record, read_records
from finetune.data.messages import Chat
from finetune.data.row_fields import InvalidRowError
from finetune.data.row_parser import ParsedRow, RowParser, TokenizedRow
from finetune.data.tokenization import Tokenizer
from finetune.data.tokenization.text_chunks import TextChunk

# A token is stored as its uint32 id, with this bit set if it is a target.
TARGET_BIT = np.uint32(2**31)
INDEX_DTYPE = np.dtype(
    [
        ("start", np.int64),  # The offset of the first token in the file's tokens.
        ("length", np.int64),  # The number of tokens.
        ("targets", np.int64),  # The number of target tokens.
        ("row", np.int64),  # The row number, from 1.
        ("line", np.int64),  # The line number, from 1, or 0 if the format has no lines.
        ("row_hash", np.uint64),  # A hash of the tokens of the row's last sample.
        ("document", np.bool_),  # Whether the sample is plain text, which may be split.
    ]
)
_BATCH_CHARACTERS = 2**18
_PENDING_BATCHES_PER_WORKER = 3

# Records, each with its row number.
_RecordBatch = list[tuple[int, Record]]
# Tokens, and the slices or index arrays that select the targets.
_Sample = tuple[Sequence[int], Sequence[slice | np.ndarray]]
# Set only in worker processes.
_worker_state: tuple[RowParser, Tokenizer]


class RowIssue(NamedTuple):
    """The location of an invalid row, with the attributes of its InvalidRowError."""

    row: int
    line: int
    cause: str
    detail: str
    is_skippable: bool = True


@dataclass(frozen=True)
class EncodedBatch:
    """The result of encoding consecutive rows.

    Attributes:
        tokens: The tokens of all samples as uint32, with `TARGET_BIT` set on targets.
        entries: An `INDEX_DTYPE` array without offsets. `start` is 0 for a new sample, and -1 for
            a chunk of a long text file that continues the previous entry.
        row_issues: The invalid rows, which have no tokens and no entries.
        counts: The batch's part of `TokenFile.counts`.
    """

    tokens: np.ndarray
    entries: np.ndarray
    row_issues: list[RowIssue]
    counts: Counter[str]


def encode_file(
    path: Path, parser: RowParser, tokenizer: Tokenizer, counts: Counter[str]
) -> Iterator[EncodedBatch]:
    """Yield the encoded rows of `path` in file order.

    `counts` must start empty. It accumulates the counts that `TokenFile.counts` describes.
    """
    for batch in _encode_batches(_read_batches(path, parser, counts), parser, tokenizer):
        counts.update(batch.counts)
        yield batch
    if 2 * counts["rendered_chats"] > counts["rows"]:
        raise UserError(
            f"{path}: {counts['rendered_chats']:,} of {counts['rows']:,} rows are chats that are "
            "already rendered with the model's control tokens, and data.control_tokens=auto would "
            "train their spellings as text. Set data.control_tokens=parse to encode them as "
            "tokens, or data.control_tokens=text if the spellings are meant."
        )


def _read_batches(path: Path, parser: RowParser, counts: Counter[str]) -> Iterator[_RecordBatch]:
    batch: _RecordBatch = []
    batch_size = 0
    for record in read_records(path, parser.is_header):
        if isinstance(record.value, NonDataLine):
            counts["title_lines"] += 1
            continue
        is_text = isinstance(record.value, TextChunk)
        if is_text and parser.is_chat_source:
            raise UserError(
                f"{path} is plain text, which belongs under data.data (or data.eval_data)"
            )
        if not (is_text and record.value.context):
            counts["rows"] += 1
        batch.append((counts["rows"], record))
        batch_size += record.size
        if batch_size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            batch_size = 0
    if batch:
        yield batch


def _encode_batches(
    batches: Iterator[_RecordBatch], parser: RowParser, tokenizer: Tokenizer
) -> Iterator[EncodedBatch]:
    # Read ahead, so that a small file starts no more workers than it has batches.
    core_count = count_usable_cores()
    first_batches = list(islice(batches, max(core_count, 2)))
    worker_count = min(len(first_batches), core_count)
    all_batches = chain(first_batches, batches)
    if worker_count < 2:
        for batch in all_batches:
            yield _encode_batch(batch, parser, tokenizer)
        return
    # Forked workers inherit the tokenizer, and do not run the user's script again.
    with ProcessPoolExecutor(
        worker_count,
        mp_context=multiprocessing.get_context("fork"),
        initializer=_initialize_worker,
        initargs=(os.getpid(), parser, tokenizer),
    ) as pool:
        pending: deque[Future[EncodedBatch]] = deque()
        for batch in all_batches:
            pending.append(pool.submit(_encode_batch_in_worker, batch))
            if len(pending) > _PENDING_BATCHES_PER_WORKER * worker_count:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _initialize_worker(parent_pid: int, parser: RowParser, tokenizer: Tokenizer) -> None:
    global _worker_state
    _worker_state = (parser, tokenizer)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    exit_with_parent(parent_pid)


def _encode_batch_in_worker(batch: _RecordBatch) -> EncodedBatch:
    return _encode_batch(batch, *_worker_state)


def _encode_batch(batch: _RecordBatch, parser: RowParser, tokenizer: Tokenizer) -> EncodedBatch:
    """Each stage processes all rows, which is faster than alternating between the stages."""
    counts: Counter[str] = Counter()
    row_issues: list[RowIssue] = []
    rows = []
    for row_number, (line, value, _) in batch:
        try:
            if isinstance(value, InvalidRowError):
                raise value
            row = value if isinstance(value, TextChunk) else parser.parse(value, counts)
        except (InvalidRowError, UnicodeError) as error:
            row_issues.append(_create_row_issue(row_number, line, error))
            continue
        if row is not None:
            rows.append((row_number, line, row))
    encoded_rows = []
    for row_number, line, row in rows:
        try:
            encoded_rows.append((row_number, line, row, _encode_row(row, tokenizer, counts)))
        except (InvalidRowError, UnicodeError) as error:
            row_issues.append(_create_row_issue(row_number, line, error))

    token_arrays = [np.empty(0, np.uint32)]
    entries = []
    for row_number, line, row, samples in encoded_rows:
        token_arrays += [_flag_targets(*sample) for sample in samples]
        row_hash = int.from_bytes(hashlib.blake2b(token_arrays[-1].data, digest_size=8).digest())
        is_text = isinstance(row, TextChunk)
        is_document = is_text or (isinstance(row, TokenizedRow) and row.mask is None)
        start = -1 if isinstance(row, TextChunk) and row.context else 0
        for tokens in token_arrays[-len(samples) :]:
            target_count = np.count_nonzero(tokens >= TARGET_BIT)
            entries.append(
                (start, len(tokens), target_count, row_number, line, row_hash, is_document)
            )
    return EncodedBatch(
        np.concatenate(token_arrays), np.array(entries, INDEX_DTYPE), sorted(row_issues), counts
    )


def _create_row_issue(row: int, line: int, error: InvalidRowError | UnicodeError) -> RowIssue:
    if isinstance(error, InvalidRowError):
        return RowIssue(row, line, error.cause, error.detail, error.is_skippable)
    cause = "the row has bytes that are not UTF-8, or an unpaired surrogate. Save the file as UTF-8"
    return RowIssue(row, line, cause, "")


def _encode_row(row: ParsedRow, tokenizer: Tokenizer, counts: Counter[str]) -> Sequence[_Sample]:
    """Return the samples of `row`. Only a chat can have several."""
    if isinstance(row, Chat):
        message_count = row.trained_indices[-1] + 1
        later_turn_count = len(row.messages) - message_count
        chat = replace(row, messages=row.messages[:message_count]) if later_turn_count else row
        samples = tokenizer.encode_chat(chat, counts)
        if later_turn_count:
            counts["later_turns"] += later_turn_count
        return samples
    if isinstance(row, TextChunk):
        tokens = tokenizer.encode_document(row, counts)
        if len(tokens) < 2 and not row.context:
            raise InvalidRowError("the row has no target token")
        first_target = 0 if row.context else 1
        return [(tokens, [slice(first_target, None)])]
    positions = np.arange(len(row.tokens)) if row.mask is None else np.flatnonzero(row.mask)
    return [(row.tokens[: positions[-1] + 1], [positions[positions > 0]])]


def _flag_targets(tokens: Sequence[int], selections: Sequence[slice | np.ndarray]) -> np.ndarray:
    flagged_tokens = np.asarray(tokens, np.uint32)  # This does not copy an `array`.
    for selection in selections:
        flagged_tokens[selection] |= TARGET_BIT
    return flagged_tokens

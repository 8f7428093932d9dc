"""Extracts the assistant turns to generate from tokenized samples, with the rows they come from."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from finetune.core.config.sections import DataArgs
from finetune.data.messages import Chat
from finetune.data.row_lookup import read_raw_rows, to_row_fields
from finetune.data.row_parser import RowParser
from finetune.data.samples import Sample, SampleCollection
from finetune.data.tokenization import Tokenizer
from finetune.evaluation.answer_decoding import decode_answer
from model.formats.json_file import Json


@dataclass(frozen=True)
class EvalTurn:
    """A trained assistant turn. Its prompt has the data's earlier answers, not generated ones.

    Attributes:
        sample_index: The index of its sample in the collection that it was extracted from.
        prompt: The tokens before the turn, exactly as training sees them.
        target: The turn's tokens, including its stop token.
        expected: The answer in `target`, without the reasoning.
        number: Its position among the row's trained turns, from 1.
        prompt_text: The content of the preceding message.
        fields: The row's fields.
    """

    sample_index: int
    file: Path
    row: int
    prompt: np.ndarray
    target: np.ndarray
    expected: str
    number: int
    prompt_text: str = ""
    fields: Json = field(default_factory=dict)


def shuffle_chat_samples(samples: SampleCollection, seed: int) -> SampleCollection:
    """Return the samples that are not documents, in an order whose prefixes are random subsets."""
    chat_indices = np.flatnonzero(~samples.index["document"])
    return samples.select(np.random.RandomState(seed).permutation(chat_indices))


def extract_turns(samples: SampleCollection, tokenizer: Tokenizer) -> list[EvalTurn]:
    """Return the turns of `samples`, numbered within each sample and without their rows' text."""
    turns = []
    for sample_index, sample in enumerate(samples):
        for number, (start, end) in enumerate(_find_turn_spans(sample, tokenizer), 1):
            prompt, target = sample.tokens[:start], sample.tokens[start:end]
            expected = decode_answer(tokenizer, prompt.tolist(), target[:-1].tolist()).text
            turns.append(
                EvalTurn(sample_index, sample.file, sample.row, prompt, target, expected, number)
            )
    return turns


def attach_rows(
    turns: list[EvalTurn], samples: SampleCollection, tokenizer: Tokenizer, data_args: DataArgs
) -> list[EvalTurn]:
    """Return `turns`, which come from `samples`, completed from their files and in file order."""
    turns_by_file: dict[Path, dict[int, list[EvalTurn]]] = defaultdict(lambda: defaultdict(list))
    for turn in turns:
        turns_by_file[turn.file][turn.row].append(turn)
    parser = RowParser.from_args(data_args, is_chat_source=True)
    completed = []
    for path, turns_by_row in turns_by_file.items():
        for row, raw_row in read_raw_rows(path, parser, turns_by_row):
            fields = to_row_fields(raw_row)
            chat = parser.parse(raw_row)
            for turn in turns_by_row[row]:
                number = turn.number + _count_earlier_turns(samples, turn.sample_index, tokenizer)
                if isinstance(chat, Chat) and number <= len(chat.trained_indices):
                    text = chat.messages[chat.trained_indices[number - 1] - 1]["content"]
                else:
                    text = tokenizer.decode(turn.prompt.tolist())
                completed.append(replace(turn, number=number, prompt_text=text, fields=fields))
    return sorted(completed, key=lambda turn: (turn.file, turn.row, turn.number))


def _find_turn_spans(sample: Sample, tokenizer: Tokenizer) -> list[tuple[int, int]]:
    """A turn ends at a stop token, so masked parts are inside it and a truncated one is dropped."""
    edges = np.flatnonzero(np.diff(sample.mask, prepend=False, append=False))
    spans = []
    turn_start = None
    for start, end in edges.reshape(-1, 2).tolist():
        turn_start = turn_start or start
        if sample.tokens[end - 1] in tokenizer.stop_ids:
            spans.append((turn_start, end))
            turn_start = None
    return spans


def _count_earlier_turns(samples: SampleCollection, index: int, tokenizer: Tokenizer) -> int:
    """A row has several samples if its chat template rewrites earlier turns."""
    entry = samples.index[index]
    file_index = samples.files[entry["file"]].index
    first = int(np.searchsorted(file_index["row"], entry["row"]))
    earlier = file_index[first : np.searchsorted(file_index["start"], entry["start"])]
    entries = np.repeat(entry, len(earlier))
    entries[["start", "length"]] = earlier[["start", "length"]]
    return sum(len(_find_turn_spans(s, tokenizer)) for s in replace(samples, index=entries))

"""Extracts the answer from generated text, and compares it with the accepted answers."""

import re

from finetune.core.config.sections import TaskArgs

_ARTICLES = ("a", "an", "the")


def extract_answer(text: str, args: TaskArgs) -> tuple[str, bool]:
    """Return `(answer, is_final)`, where `is_final` means that more text cannot change the answer.

    The text is truncated at each of `early_stopping_criteria`. The answer is the first line after
    `cot_delimiter`, or the first line of the text if that is unset.
    """
    truncated = text
    for stop_string in args.early_stopping_criteria:
        if stop_string:
            truncated = truncated.partition(stop_string)[0]
    has_stop_string = truncated != text
    if args.cot_delimiter:
        _, _, truncated = truncated.partition(args.cot_delimiter.strip() or args.cot_delimiter)
    answer, newline, _ = truncated.lstrip().partition("\n")
    return answer, has_stop_string or bool(newline)


def matches_answer(generated_text: str, accepted_answers: list[str], args: TaskArgs) -> bool:
    """Whether the generated answer starts with an accepted answer.

    Whole words are compared, so "180" does not match "18".
    """
    split_words = _split_normalized_words if args.do_normalization else str.split
    answer, _ = extract_answer(generated_text, args)
    actual_words = split_words(answer)
    for accepted_answer in accepted_answers:
        expected_words = split_words(accepted_answer)
        if expected_words and actual_words[: len(expected_words)] == expected_words:
            return True
    return False


def _split_normalized_words(text: str) -> list[str]:
    """Return lowercase words without punctuation, and without articles unless all are articles.

    A number keeps its sign and decimal point, and loses thousands separators and a trailing ".0".
    """
    text = re.sub(r"(?<=\d),(?=\d{3})|['’]", "", text.lower())  # noqa: RUF001
    words = re.findall(r"(?<!\w)-?\d+(?:\.\d+)?(?!\w)|[^\W_]+", text)
    words = [re.sub(r"(?<=\d)\.0+$", "", word) for word in words]
    return [word for word in words if word not in _ARTICLES] or words

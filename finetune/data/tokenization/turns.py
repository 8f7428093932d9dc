"""The prompts and answers of a chat's turns, in a time proportional to the chat's length.

Rendering each turn's whole prompt takes quadratic time. A long chat is therefore rendered through a
window: its first messages and the few before the turn. The change in the window's prompt from one
turn to the next is applied to the whole prompt, and the result is verified against
whole renderings.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from finetune.data.row_fields import InvalidRowError
from model.formats.json_file import Json

# Up to this many turns, whole renderings are as fast as windows.
_MAX_TURNS_WITHOUT_WINDOW = 8
# A window moves when it has this many more messages than it needs. A move costs one rendering.
_WINDOW_SLACK_MESSAGES = 8


class Turn[T: (str, list[int])](NamedTuple):
    """A trained turn, as text or as tokens.

    Its prompt is the first `shared_length` items of the previous turn, and then `prompt_suffix`.
    """

    shared_length: int
    prompt_suffix: T
    answer: T


def count_common_prefix[T: (str, list[int])](first: T, second: T) -> int:
    """Return the length of the longest prefix of both sequences."""
    low = 0
    high = min(len(first), len(second))
    if first[:high] == second[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle
    return low


def render_turns[T: (str, list[int])](
    messages: list[Json],
    trained_indices: list[int],
    render_last_turn: Callable[[list[Json]], tuple[T, T]],
    allows_windows: Callable[[], bool] = lambda: True,
) -> list[Turn[T]]:
    """Return the turn of each trained message.

    Args:
        render_last_turn: Returns the prompt and the answer of the last of the given messages.
        allows_windows: Returns false if a prompt may depend on messages outside its window in a
            way that the verified turns would not reveal.
    """
    if len(trained_indices) > _MAX_TURNS_WITHOUT_WINDOW and allows_windows():
        # The error may be the window's alone. If not, it is raised again below.
        with suppress(InvalidRowError):
            if turns := _render_with_windows(messages, trained_indices, render_last_turn):
                return turns
    turns = []
    previous_prompt = None
    for index in trained_indices:
        prompt, answer = render_last_turn(messages[: index + 1])
        shared_length = count_common_prefix(previous_prompt, prompt) if previous_prompt else 0
        turns.append(Turn(shared_length, prompt[shared_length:], answer))
        previous_prompt = prompt
    return turns


def _render_with_windows[T: (str, list[int])](
    messages: list[Json],
    trained_indices: list[int],
    render_last_turn: Callable[[list[Json]], tuple[T, T]],
) -> list[Turn[T]]:
    """Verify the last turn, and each whose index is a power of two. Return none on a mismatch."""
    head_length = next(
        index for index, message in enumerate(messages) if index and message["role"] == "assistant"
    )
    head = messages[:head_length]
    start = head_length
    prompt, answer = render_last_turn(messages[: trained_indices[0] + 1])
    window_prompt = prompt
    turns = [Turn(0, prompt, answer)]
    for turn_index in range(1, len(trained_indices)):
        previous_index = trained_indices[turn_index - 1]
        index = trained_indices[turn_index]
        latest_start = max(_find_window_start(messages, previous_index, index), head_length)
        if not start <= latest_start < start + _WINDOW_SLACK_MESSAGES:
            start = latest_start
            window_prompt, _ = render_last_turn(head + messages[start : previous_index + 1])
        next_window_prompt, answer = render_last_turn(head + messages[start : index + 1])
        common_length = count_common_prefix(window_prompt, next_window_prompt)
        shared_length = len(prompt) - (len(window_prompt) - common_length)
        if shared_length < 0 or prompt[shared_length:] != window_prompt[common_length:]:
            return []
        turns.append(Turn(shared_length, next_window_prompt[common_length:], answer))
        prompt = prompt[:shared_length]
        prompt += turns[-1].prompt_suffix  # Unlike `+`, this extends a string without a copy.
        window_prompt = next_window_prompt

        is_sampled = turn_index.bit_count() == 1 or index == trained_indices[-1]
        is_verified = is_sampled and start > head_length
        if is_verified and render_last_turn(messages[: index + 1]) != (prompt, answer):
            return []
    return turns


def _find_window_start(messages: list[Json], previous_index: int, index: int) -> int:
    """Return the assistant message before all that a template may rewrite between the two turns.

    A new question or a final answer may rewrite everything since the previous question. One more
    tool call rewrites only the previous one.
    """
    continues_tool_calls = "tool_calls" in messages[index] and all(
        message["role"] == "tool" or "tool_calls" in message
        for message in messages[previous_index:index]
    )
    start = previous_index
    while start and not continues_tool_calls and messages[start]["role"] != "user":
        start -= 1
    start -= 1
    while start > 0 and messages[start]["role"] != "assistant":
        start -= 1
    return start

"""The text of a chat's prompts and answers under a template, verified against the chat."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count

from finetune.data.messages import Chat
from finetune.data.row_fields import InvalidRowError
from finetune.data.tokenization.chat_template import ChatTemplate, build_tool, build_tool_call
from finetune.data.tokenization.content_check import (
    RenderedText,
    drops_reasoning,
    find_dropped_answer_part,
    find_dropped_context_part,
    has_tool_details,
    has_tool_names,
)
from finetune.data.tokenization.control_tokens import THINK_TAGS, compile_alternatives
from finetune.data.tokenization.message_format import ANSWER, QUESTION, MessageFormat
from finetune.data.tokenization.reasoning import find_reasoning_block
from finetune.data.tokenization.turns import Turn, count_common_prefix, render_turns
from model.formats.json_file import Json

# Each variable that may select the thinking mode, with its values for off and on.
_THINKING_SWITCHES = (
    ("enable_thinking", False, True),
    ("thinking", False, True),
    ("reasoning_effort", "none", "high"),
)

# For each message: its role, whether it has content, whether it has reasoning, and its number of
# tool calls. These are plain tuples because they are built for every row.
_ChatStructure = tuple[tuple[str, bool, bool, int], ...]


class DroppedContentError(InvalidRowError):
    """A part of a chat is missing from its rendering."""

    def __init__(self, description: str) -> None:
        super().__init__(
            f"the model's chat template drops {description}. Use a model whose template renders "
            "this content, set data.chat_template, or remove it from the data"
        )


class ChatRenderer:
    """Renders chats whose control tokens are already escaped.

    Args:
        stop_spellings: The tokens that end an answer. The first ends one that has none.
        configured_variables: The names in `data.chat_template_kwargs`.
    """

    def __init__(
        self,
        template: ChatTemplate,
        message_format: MessageFormat,
        stop_spellings: list[str],
        configured_variables: Collection[str],
    ) -> None:
        self._template = template
        self._format = message_format
        self._eos_spelling = stop_spellings[0]
        self._stop_pattern = compile_alternatives(stop_spellings)
        prompt = message_format.try_render([QUESTION], True)
        full_text = message_format.try_render([QUESTION, ANSWER])
        self._block = find_reasoning_block(template.source, prompt, full_text)
        self._modes_by_has_reasoning: dict[bool, Json] = {}
        if not any(name in configured_variables for name, _, _ in _THINKING_SWITCHES):
            self._modes_by_has_reasoning = self._find_thinking_modes(prompt, full_text)
        self._find_structural_drop_cached = lru_cache(maxsize=1024)(self._find_structural_drop)

    def select_thinking_mode(self, chat: Chat) -> Chat:
        """Add the argument that matches the trained answers, if the default contradicts them."""
        modes = self._modes_by_has_reasoning
        if not modes or any(name in chat.template_arguments for name, _, _ in _THINKING_SWITCHES):
            return chat
        mode = modes.get(any(self._has_reasoning(chat.messages[i]) for i in chat.trained_indices))
        return replace(chat, template_arguments=chat.template_arguments | mode) if mode else chat

    def render_prompt(self, chat: Chat) -> str:
        """Return the prompt for the message after the last of `chat`."""
        chat = replace(chat, trained_indices=[])
        prompt = self._render_verified_prompt(chat)
        self._reject_structural_drop(chat)
        return prompt

    def render_turns(self, chat: Chat, counts: Counter[str]) -> list[Turn[str]]:
        """Return each trained turn, whose answer ends with a stop token.

        A loss that inference has too is counted. Any other raises DroppedContentError.
        """
        turns = self._render_verified_turns(chat, counts)
        self._reject_structural_drop(chat)
        return turns

    def terminate_answer(self, text: str, content: str = "") -> str:
        """End `text` at the first stop token that is not a part of `content`, or append EOS."""
        position = 0
        for _ in range(len(self._stop_pattern.findall(content)) + 1):
            stop = self._stop_pattern.search(text, position)
            if not stop:
                return text.rstrip() + self._eos_spelling
            position = stop.end()
        return text[:position]

    def _find_thinking_modes(self, default_prompt: str, full_text: str) -> dict[bool, Json]:
        """Return the argument for chats with, or without, reasoning that the default mode lacks."""
        for name, off_value, on_value in _THINKING_SWITCHES:
            if name not in self._template.variable_names:
                continue
            off_prompt = self._format.try_render([QUESTION], True, **{name: off_value})
            on_prompt = self._format.try_render([QUESTION], True, **{name: on_value})
            if not (off_prompt and on_prompt) or off_prompt == on_prompt:
                continue
            # A template may treat an effort that it does not know as its default.
            is_off_value_known = off_value is False or str(off_value) in off_prompt
            if default_prompt == off_prompt and is_off_value_known:
                return {True: {name: on_value}}
            # An answer that is trained with an empty block is consistent with thinking.
            last_turns = "".join(text.rpartition("QUESTION")[2] for text in (on_prompt, full_text))
            has_block = self._block and any(tag in last_turns for tag in self._block[:2])
            if default_prompt == on_prompt and off_value is False and not has_block:
                return {False: {name: off_value}}
        return {}

    def _has_reasoning(self, message: Json) -> bool:
        if self._block:
            return self._block.split_message(message)[0] is not None
        return "reasoning_content" in message

    def _render(self, chat: Chat, messages: list[Json], add_generation_prompt: bool) -> str:
        return self._format.render(
            messages, chat.tools, add_generation_prompt, chat.template_arguments
        )

    def _render_verified_prompt(self, chat: Chat) -> str:
        """A part may be absent from the prompt if the prompt of an earlier answer has it."""
        messages = chat.messages
        prompt = self._render(chat, messages, True)

        def iterate_prompts() -> Iterator[str]:
            yield prompt
            for index in range(1, len(messages)):
                if messages[index]["role"] == "assistant":
                    yield self._render(chat, messages[:index], True)

        _verify_context(messages, chat.tools, iterate_prompts())
        return prompt

    def _render_verified_turns(self, chat: Chat, counts: Counter[str]) -> list[Turn[str]]:
        messages = chat.messages
        turns = render_turns(
            messages,
            chat.trained_indices,
            partial(self._render_last_turn, chat),
            partial(self._allows_windows, messages),
        )
        trained_indices = set(chat.trained_indices)
        context = [message for i, message in enumerate(messages) if i not in trained_indices]
        rendered = _verify_context(context, chat.tools, _iterate_prompt_texts(turns))
        for index, turn in zip(chat.trained_indices, turns, strict=True):
            if description := find_dropped_answer_part(messages[index], turn.answer):
                raise DroppedContentError(description)
        if chat.tools and not has_tool_details(chat.tools, rendered):
            counts["template_drops:a description, parameter or listed value of a tool"] += 1
        if any(m["role"] == "assistant" and drops_reasoning(m, rendered) for m in context):
            counts["template_drops:the reasoning of a turn that is not trained"] += 1
        return turns

    def _allows_windows(self, messages: list[Json]) -> bool:
        """Whether only the first and the latest `messages` can affect what a turn changes."""
        template = self._template
        questions = [message["content"] for message in messages if message["role"] == "user"]
        if template.has_thresholds or (
            template.compares_messages and len(set(questions)) < len(questions)
        ):
            return False
        # A message may set a state, such as a thinking mode, that outlasts its window.
        markers = template.searched_strings - set(THINK_TAGS)
        return not any(
            marker in message["content"] for message in messages[1:] for marker in markers
        )

    def _render_last_turn(self, chat: Chat, messages: list[Json]) -> tuple[str, str]:
        """Return the prompt of the last message, and its answer as a model would generate it."""
        *context, message = messages
        prompt = self._render(chat, context, True)
        answer = self._render_continuation(chat, context, message, prompt)
        if answer is None or not self._has_intact_reasoning(message, prompt, answer):
            answer = self._compose_answer(chat, context, message, prompt)
        own_text = message["content"] + message.get("reasoning_content", "")
        return prompt, self.terminate_answer(answer, own_text)

    def _iterate_renderings(
        self, chat: Chat, context: list[Json], message: Json, prompt: str
    ) -> Iterator[tuple[list[Json], str, str]]:
        """Yield a context, its prompt, and its rendering with `message`: whole, then shortened.

        An answer may change how earlier messages are rendered: Mistral's templates omit the system
        prompt, and gpt-oss the reasoning of tool calls. The answer is then located in a rendering
        that starts at the last question, or that has only this question.
        """
        yield context, prompt, self._render(chat, [*context, message], False)
        question_indices = [i for i, earlier in enumerate(context) if earlier["role"] == "user"]
        start = question_indices[-1] if question_indices else 0
        for short_context in (context[start:], context[start : start + 1]):
            with suppress(InvalidRowError):
                short_prompt = self._render(chat, short_context, True)
                yield (
                    short_context,
                    short_prompt,
                    self._render(chat, [*short_context, message], False),
                )

    def _render_continuation(
        self, chat: Chat, context: list[Json], message: Json, prompt: str
    ) -> str | None:
        """Return what the template renders after the prompt, or None if the prompt is no prefix."""
        for _, prefix, full_text in self._iterate_renderings(chat, context, message, prompt):
            if full_text.startswith(prefix) and (
                prefix is prompt or self._find_prefill(prefix) == self._find_prefill(prompt)
            ):
                return full_text[len(prefix) :]
        return None

    def _find_prefill(self, prompt: str) -> str:
        return self._block.find_prefill(prompt) if self._block else ""

    def _has_intact_reasoning(self, message: Json, prompt: str, answer: str) -> bool:
        """Whether `answer` needs no repair: it has the message's reasoning, in its only block."""
        if not self._block or not self._has_reasoning(message):
            return True
        opening, closing, _ = self._block
        text = self._find_prefill(prompt) + answer
        return (
            text.count(opening) <= max(message["content"].count(opening), 1)
            and text.count(closing) == max(message["content"].count(closing), 1)
            and not find_dropped_answer_part(message, answer)
        )

    def _compose_answer(self, chat: Chat, context: list[Json], message: Json, prompt: str) -> str:
        """Return the reasoning block as it continues the pre-filled text, and then the answer."""
        if not self._block:
            return self._render_body(chat, context, message, prompt)
        reasoning, remainder = self._block.split_message(message)
        body = self._block.remove_empty_block(self._render_body(chat, context, remainder, prompt))
        prefill = self._find_prefill(prompt)
        is_closed = self._block.closing in prefill
        if is_closed and reasoning and not reasoning.isspace():
            raise InvalidRowError(
                "the answer has reasoning, but its prompt disables thinking. Remove the reasoning, "
                "or enable thinking in the row or in data.chat_template_kwargs"
            )
        if is_closed or (reasoning is None and not prefill):
            return body
        return self._block.complete_block(prefill, message) + body

    def _render_body(self, chat: Chat, context: list[Json], message: Json, prompt: str) -> str:
        """Return what the template renders after the header of the assistant's turn."""
        renderings = list(self._iterate_renderings(chat, context, message, prompt))

        def iterate_headers() -> Iterator[tuple[str, str]]:
            for _, prefix, full_text in renderings:
                yield prefix.removesuffix(self._find_prefill(prefix)), full_text
            # Whatever else is pre-filled follows the text before a placeholder answer.
            for messages, prefix, full_text in renderings:
                header = self._render(chat, [*messages, ANSWER], False).rpartition("ANSWER")[0]
                if header and prefix.startswith(header.rstrip()):
                    yield header, full_text

        for header, full_text in iterate_headers():
            if full_text.startswith(header.rstrip()):
                return full_text[count_common_prefix(header, full_text) :]
        raise InvalidRowError(
            "the chat template's generation prompt is not a prefix of the rendered answer, so "
            "training would use a prompt that inference never builds. Check "
            "data.chat_template_kwargs, or set data.chat_template"
        )

    def _reject_structural_drop(self, chat: Chat) -> None:
        """Short text may occur in a rendering by chance, so a chat of unique markers is checked."""
        structure = tuple(
            [
                (
                    message["role"],
                    bool(message["content"]),
                    "reasoning_content" in message,
                    len(message.get("tool_calls", ())),
                )
                for message in chat.messages
            ]
        )
        arguments = json.dumps(chat.template_arguments) if chat.template_arguments else "{}"
        if cause := self._find_structural_drop_cached(
            structure, tuple(chat.trained_indices), bool(chat.tools), arguments
        ):
            raise InvalidRowError(cause)

    def _find_structural_drop(
        self,
        structure: _ChatStructure,
        trained_indices: tuple[int, ...],
        has_tools: bool,
        arguments: str,
    ) -> str | None:
        markers = (f"w{index:07d}w" for index in count())
        chat = Chat(
            [_build_marked_message(*fields, markers) for fields in structure],
            [build_tool(next(markers))] if has_tools else [],
            list(trained_indices),
            json.loads(arguments),
        )
        try:
            if trained_indices:
                self._render_verified_turns(chat, Counter())
            else:
                self._render_verified_prompt(chat)
        except DroppedContentError as error:
            return error.cause
        except InvalidRowError:
            pass  # The template rejects the markers, and it has accepted the chat's own text.
        return None


def _iterate_prompt_texts(turns: list[Turn[str]]) -> Iterator[str]:
    """Yield the text that the turns add to the prompt, and then each whole prompt."""
    yield "".join([turn.prompt_suffix for turn in turns])
    prompt = ""
    for turn in turns:
        prompt = prompt[: turn.shared_length] + turn.prompt_suffix
        yield prompt


def _verify_context(
    messages: list[Json], tools: list[Json], prompts: Iterator[str]
) -> RenderedText:
    """Raise unless each message, and the tools, are in one of `prompts`. Returns the first."""
    first_prompt = rendered = RenderedText(next(prompts))
    while True:
        if tools and has_tool_names(tools, rendered):
            tools = []
        messages = [message for message in messages if find_dropped_context_part(message, rendered)]
        if not messages and not tools:
            return first_prompt
        prompt = next(prompts, None)
        if prompt is None:
            description = "the tools" if tools else find_dropped_context_part(messages[0], rendered)
            raise DroppedContentError(str(description))
        rendered = RenderedText(prompt)


def _build_marked_message(
    role: str, has_content: bool, has_reasoning: bool, call_count: int, markers: Iterator[str]
) -> Json:
    message: Json = {"role": role, "content": next(markers) if has_content else ""}
    if role == "tool":
        message |= {"name": "name", "tool_call_id": build_tool_call("name")["id"]}
    if has_reasoning:
        message["reasoning_content"] = next(markers)
    if call_count:
        message["tool_calls"] = [
            build_tool_call(next(markers), {"argument": next(markers)}) for _ in range(call_count)
        ]
    return message

"""Conversion of OpenAI's messages to the fields that a chat template reads."""

import json
import re
from collections.abc import Callable, Container

from finetune.core.errors import UserError
from finetune.data.tokenization.chat_template import ChatTemplate, build_tool, build_tool_call
from model.formats.json_file import Json

_Converter = Callable[[Json], Json]

QUESTION: Json = {"role": "user", "content": "QUESTION"}
ANSWER: Json = {"role": "assistant", "content": "ANSWER"}
REASONED_ANSWER = ANSWER | {"reasoning_content": "REASONING"}
TOOL_CALL: Json = {"role": "assistant", "content": "", "tool_calls": [build_tool_call("CALLED")]}
TOOLS = [build_tool("DEFINED")]


class MessageFormat:
    """Selects, for content, reasoning and tool calls, the first form that `template` renders.

    A message keeps OpenAI's form if the template renders that, or renders no form at all.
    """

    def __init__(self, template: ChatTemplate, control_spellings: Container[str]) -> None:
        self._template = template
        self._converters: list[_Converter] = []
        self._has_tools_in_system_message = False
        if re.search(r"""[."']thinking\b""", template.source):
            self._converters.append(_alias_reasoning)
        self._select_converter(ANSWER, "ANSWER", [_convert_text_to_parts])
        if not self.try_render([QUESTION, ANSWER]):
            return
        self._select_converter(REASONED_ANSWER, "REASONING", [_convert_reasoning_to_part])
        call_converters: list[_Converter] = [
            _serialize_arguments,
            _serialize_arguments_without_content,
        ]
        if "function_calls" in template.source:
            call_converters.append(_convert_to_function_calls)
        if "<tool_call>" in template.source:
            call_converters.append(_write_tagged_calls)
        if "<|tool_list_start|>" in template.source or "<|tool_call_start|>" in control_spellings:
            call_converters.append(_write_python_calls)
        self._select_converter(TOOL_CALL, "CALLED", call_converters)
        self._has_tools_in_system_message = _convert_to_function_calls in self._converters

    def render(
        self, messages: list[Json], tools: list[Json], add_generation_prompt: bool, arguments: Json
    ) -> str:
        """Convert `messages`, and pass all parameters to `ChatTemplate.render`."""
        if tools and self._has_tools_in_system_message:
            messages = _attach_functions(messages, tools)
        for convert in self._converters:
            messages = list(map(convert, messages))
        return self._template.render(messages, tools, add_generation_prompt, arguments)

    def try_render(
        self, messages: list[Json], add_generation_prompt: bool = False, **arguments: object
    ) -> str:
        """Render a synthetic chat, or return "" if the template fails on it."""
        tools = TOOLS if "tool_calls" in messages[-1] else []
        try:
            return self.render(messages, tools, add_generation_prompt, arguments)
        except UserError:
            # Plain text needs no template, so the error is raised only for a chat in the data.
            return ""

    def _select_converter(self, message: Json, marker: str, candidates: list[_Converter]) -> None:
        def is_rendered() -> bool:
            text = self.try_render([QUESTION, message], enable_thinking=True)
            # A template that does not read content parts may print the list as it is.
            return marker in text and not re.search(r"""["']text["']: ["']ANSWER""", text)

        if is_rendered():
            return
        for converter in candidates:
            self._converters.insert(0, converter)
            if is_rendered():
                return
            del self._converters[0]


def _convert_text_to_parts(message: Json) -> Json:
    """The templates of vision models read only content parts."""
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _alias_reasoning(message: Json) -> Json:
    """gpt-oss and LFM2.5 read `thinking`, which transformers adds too."""
    if "reasoning_content" not in message:
        return message
    return message | {"thinking": message["reasoning_content"]}


def _convert_reasoning_to_part(message: Json) -> Json:
    """Mistral's reasoning models read a content part."""
    if "reasoning_content" not in message:
        return message
    parts = [
        {"type": "thinking", "thinking": message["reasoning_content"]},
        {"type": "text", "text": message["content"]},
    ]
    return message | {"content": parts}


def _serialize_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _serialize_arguments(message: Json) -> Json:
    """DeepSeek reads arguments as JSON text."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = _serialize_json(call["function"]["arguments"])
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _serialize_arguments_without_content(message: Json) -> Json:
    """DeepSeek V3 renders calls only if the content is null."""
    if "tool_calls" not in message:
        return message
    return _serialize_arguments(message) | {"content": message["content"] or None}


def _format_python_calls(message: Json) -> list[str]:
    texts = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"].items()
        argument_text = ", ".join(f"{name}={_serialize_json(value)}" for name, value in arguments)
        texts.append(f"{call['function']['name']}({argument_text})")
    return texts


def _convert_to_function_calls(message: Json) -> Json:
    """OLMo 3 Think reads calls as text, and results from the role `environment`."""
    if message["role"] == "tool":
        return message | {"role": "environment"}
    if "tool_calls" not in message:
        return message
    return message | {"function_calls": "\n".join(_format_python_calls(message))}


def _attach_functions(messages: list[Json], tools: list[Json]) -> list[Json]:
    """OLMo 3 Think reads tool definitions from a system message or from a user's message."""
    return [messages[0] | {"functions": _serialize_json(tools)}, *messages[1:]]


def _write_tagged_calls(message: Json) -> Json:
    """SmolLM3's template describes this form to the model, and expects it in the content."""
    if "tool_calls" not in message:
        return message
    parts = [message["content"]] if message["content"] else []
    for call in message["tool_calls"]:
        parts.append(f"<tool_call>\n{_serialize_json(call['function'])}\n</tool_call>")
    return message | {"content": "\n".join(parts)}


def _write_python_calls(message: Json) -> Json:
    """LFM2 generates this form, and its first templates expect it in the content."""
    if "tool_calls" not in message:
        return message
    calls = ", ".join(_format_python_calls(message))
    return message | {
        "content": f"<|tool_call_start|>[{calls}]<|tool_call_end|>{message['content']}"
    }

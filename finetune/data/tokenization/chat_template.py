"""Rendering of a model's Jinja chat template, with the same output as transformers."""

import json
import re
from contextlib import suppress
from datetime import date
from functools import lru_cache
from itertools import product
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes

from finetune.core.errors import UserError
from finetune.data.row_fields import InvalidRowError
from finetune.data.tokenization.control_tokens import ESCAPE_SEQUENCE
from finetune.data.tokenization.sandbox import (
    BoundedEnvironment,
    BudgetExceededError,
    render_bounded,
)
from model.formats.json_file import Json

# Some templates print the current date, but tokens must not depend on it. This is the default
# date in Llama 3.1's template.
_FIXED_DATE = date(2024, 7, 26)
_TEMPLATE_REMEDY = "Correct the template, or set data.chat_template to another one."
_DATE_MACRO = "{%- macro strftime_now(format) -%}"
# What `repr`, or JSON in ASCII, makes of an escaped control token's separator.
_QUOTED_ESCAPE_SEQUENCE = ascii(ESCAPE_SEQUENCE)[1:-1]
_SEARCH_METHODS = ("endswith", "find", "partition", "rsplit", "split", "startswith")


def prepend_variable_defaults(source: str, variables: Json) -> str:
    """Write `variables` into the template as defaults, so that a saved template includes them."""
    statements = []
    for name, value in variables.items():
        if not name.isidentifier():
            raise UserError(f"data.chat_template_kwargs: {name!r} is not a valid variable name")
        statements.append(
            f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}"
        )
    return _prepend_statements("".join(statements), source)


def pin_date(source: str) -> str:
    """Define `strftime_now` in the template, so that any program renders the date of training."""
    if "strftime_now" not in source or _DATE_MACRO in source:
        return source
    replacements = "".join(
        f" | replace({directive!r}, {_FIXED_DATE.strftime(directive)!r})"
        for directive in sorted(set(re.findall(r"%-?[A-Za-z]", source)))
    )
    return _prepend_statements(
        f"{_DATE_MACRO}{{{{- format{replacements} -}}}}{{%- endmacro %}}", source
    )


def _prepend_statements(statements: str, source: str) -> str:
    """`trim_blocks` removes the newline, and none of the whitespace that starts `source`."""
    return f"{statements}\n{source}" if statements else source


class ChatTemplate:
    """A compiled chat template. `special_tokens` maps variables such as `bos_token` to text.

    Attributes:
        variable_names: The variables that the template reads.
        searched_strings: The literals that the template may search for in a message's text.
        has_thresholds: Whether the template compares an index or a count with a constant above 2.
        compares_messages: Whether the template identifies a message by comparing its value.
    """

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        environment = BoundedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _serialize_json
        environment.globals |= special_tokens | {"documents": None}
        environment.globals["raise_exception"] = _raise_template_error
        environment.globals["strftime_now"] = _FIXED_DATE.strftime
        # Targets are located without `generation` tags, so the tags only have to parse.
        source = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", source)
        try:
            tree = environment.parse(source)
            self.variable_names = {
                node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"
            }
            self.searched_strings = _list_searched_strings(tree)
            self.has_thresholds = _has_thresholds(tree)
            self.compares_messages = _compares_messages(tree)
            self._template = environment.compile_bounded(tree)
        except Exception as error:  # Deep nesting raises RecursionError or SyntaxError.
            raise UserError(
                f"the chat template is not valid Jinja: {_format_exception(error)}"
            ) from None
        self._fails_on_minimal_chats_cached = lru_cache(maxsize=2)(self._fails_on_minimal_chats)

    def render(
        self,
        messages: list[Json],
        tools: list[Json],
        add_generation_prompt: bool,
        arguments: Json | None = None,
    ) -> str:
        """Render a chat, with `arguments` as additional variables.

        Raises InvalidRowError if the template fails on this chat only, and a plain UserError if
        it exceeds its work budget or also fails on minimal chats.
        """
        try:
            return self._render_unchecked(messages, tools, add_generation_prompt, arguments)
        except BudgetExceededError as error:
            raise UserError(
                f"the chat template exceeds its work limit on a chat of {len(messages):,} "
                f"message(s): {error}. {_TEMPLATE_REMEDY}"
            ) from None
        except Exception as error:
            cause = _format_exception(error)
        if self._fails_on_minimal_chats_cached(add_generation_prompt):
            raise UserError(
                f"the chat template fails even on a minimal chat: {cause}. {_TEMPLATE_REMEDY}"
            )
        raise InvalidRowError(f"the model's chat template rejects the chat: {cause}")

    def _render_unchecked(
        self,
        messages: list[Json],
        tools: list[Json],
        add_generation_prompt: bool,
        arguments: Json | None = None,
    ) -> str:
        variables = {
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        text = render_bounded(self._template, arguments | variables if arguments else variables)
        return text.replace(_QUOTED_ESCAPE_SEQUENCE, ESCAPE_SEQUENCE)

    def _fails_on_minimal_chats(self, add_generation_prompt: bool) -> bool:
        """A template may require a system message or tools, so each combination is tried."""
        roles = ["system", "user"] if add_generation_prompt else ["system", "user", "assistant"]
        with_system = [{"role": role, "content": "text"} for role in roles]
        for messages, tools in product((with_system[1:], with_system), ([], [build_tool("name")])):
            with suppress(Exception):
                self._render_unchecked(messages, tools, add_generation_prompt)
                return False
        return True


def _list_searched_strings(tree: nodes.Template) -> set[str]:
    """Return the operands of `in`, except for probable dict keys, and of string searches."""
    literals = []
    for comparison in tree.find_all(nodes.Compare):
        operand = comparison.ops[0]
        if operand.op in ("in", "notin") and isinstance(comparison.expr, nodes.Const):
            is_key = str(comparison.expr.value).isidentifier() and "content" not in repr(operand)
            if not is_key:
                literals.append(comparison.expr)
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCH_METHODS:
            literals += [argument for argument in call.args if isinstance(argument, nodes.Const)]
    return {node.value for node in literals if isinstance(node.value, str) and node.value.strip()}


def _has_thresholds(tree: nodes.Template) -> bool:
    for node in tree.find_all((nodes.Compare, nodes.Mod, nodes.Test)):
        values = [constant.value for constant in node.find_all(nodes.Const)]
        if not any(isinstance(value, int) and value > 2 for value in values):
            continue
        # The length of a single value, such as a call's id, is the same in any chat.
        operand = getattr(node, "expr", None)
        if not isinstance(operand, nodes.Filter) or "messages" in repr(operand):
            return True
    return False


def _compares_messages(tree: nodes.Template) -> bool:
    """Find a comparison such as `message == user_messages[-1]`."""
    return any(
        isinstance(comparison.expr, nodes.Name)
        and isinstance(comparison.ops[0].expr, nodes.Getitem)
        and isinstance(comparison.ops[0].expr.arg, nodes.Neg)
        for comparison in tree.find_all(nodes.Compare)
    )


def build_tool_call(name: str, arguments: Json | None = None) -> Json:
    """Return a synthetic tool call."""
    function = {"name": name, "arguments": arguments or {}}
    return {"id": "123456789", "type": "function", "function": function}


def build_tool(name: str) -> Json:
    """Return a synthetic tool definition."""
    schema = {"type": "object", "properties": {}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


def _serialize_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _format_exception(error: Exception) -> str:
    return str(error) if isinstance(error, TemplateError) else f"{type(error).__name__}: {error}"

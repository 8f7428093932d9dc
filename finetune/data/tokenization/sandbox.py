"""A Jinja sandbox with a deterministic work budget, which grows with the size of the input.

A step is a loop iteration, or work of about the same cost. A loop is charged its whole length when
it starts, so that iterations run at full speed.
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from contextvars import ContextVar
from functools import wraps
from types import BuiltinMethodType
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

_BASE_STEPS = 200_000
_STEPS_PER_VALUE = 100
# Some templates scan the conversation, or all tool calls, once for each message.
_STEPS_PER_MESSAGE_OBJECT_PAIR = 2
_STEPS_PER_CHARACTER = 4
_CALL_STEPS = 4
# Copying is cheap, so this many characters or list items are one step.
_CHARACTERS_PER_STEP = 256
_ITEMS_PER_STEP = 8
# The maximum length of any one string or list, including the output.
_BASE_LENGTH = 1_000_000
_LENGTH_PER_CHARACTER = 16
_LENGTH_PER_VALUE = 1_000
_MAX_INTEGER_BITS = 16_384

_SEQUENCE_TYPES = (list, tuple, range)
_DICT_ATTRIBUTES = frozenset(dir(dict))
# Attributes that the sandbox always allows, unwrapped.
_SAFE_ATTRIBUTES: dict[type, Container[str]] = {
    dict: {"get", "items", "keys", "values"},
    str: {name for name in dir(str) if not name.startswith(("_", "format"))},
    LoopContext: {"first", "index", "index0", "last"},
}
_CONSTANT_TIME_FILTERS = frozenset(("count", "d", "default", "first", "last", "length"))
# Filters and string methods whose result can be far longer than their arguments.
_PADDING_OPERATIONS = frozenset(("batch", "center", "ljust", "rjust", "slice", "zfill"))
_EXPANDING_OPERATIONS = _PADDING_OPERATIONS | {"expandtabs", "format", "indent", "join", "replace"}
_FORMAT_FIELD_PATTERN = re.compile(r"%[-+ #0]*[\d.]+|\{[^{}]*:[^{}]*\}")


class BudgetExceededError(Exception):
    """The template did more work, or built a longer value, than its input justifies."""


class _Budget:
    """The step count and limits of one render.

    The limits are scaled to the input only if the base limits are exceeded, which is rare.
    """

    def __init__(self, variables: dict[str, Any]) -> None:
        self._unmeasured_variables: dict[str, Any] | None = variables
        self.steps = 0
        self.max_steps = _BASE_STEPS
        self.max_length = _BASE_LENGTH

    def charge(self, steps: int, length: int = 0) -> None:
        """Add `steps`, and check the `length` of a value that was or is about to be built."""
        self.steps += steps
        if self.steps <= self.max_steps and length <= self.max_length:
            return
        self._scale_limits()
        if length > self.max_length:
            raise BudgetExceededError(f"it builds a string or list longer than {self.max_length:,}")
        if self.steps > self.max_steps:
            raise BudgetExceededError(
                f"its loops and calls take more than {self.max_steps:,} steps"
            )

    def _scale_limits(self) -> None:
        variables = self._unmeasured_variables
        if variables is None:
            return
        self._unmeasured_variables = None
        values = list(_walk_values(variables))
        character_count = sum(len(value) for value in values if isinstance(value, str))
        object_count = sum(isinstance(value, dict) for value in values)
        self.max_steps += (
            _STEPS_PER_VALUE * len(values)
            + _STEPS_PER_CHARACTER * character_count
            + _STEPS_PER_MESSAGE_OBJECT_PAIR * object_count * len(variables["messages"])
        )
        self.max_length += _LENGTH_PER_CHARACTER * character_count + _LENGTH_PER_VALUE * len(values)


# Unset during compilation. Jinja then treats the LookupError as "not a constant expression".
_budget: ContextVar[_Budget] = ContextVar("budget")


def _walk_values(root: Any) -> Iterator[Any]:
    """Yield every nested value and key, once for each reference to it."""
    pending = [root]
    while pending:
        value = pending.pop()
        yield value
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value


def _charge_loop(iterable: Iterable[Any]) -> Iterable[Any]:
    items: Any = iterable if hasattr(iterable, "__len__") else list(iterable)
    _budget.get().charge(len(items))
    return items


def _charge_value(value: Any) -> Any:
    if isinstance(value, str):
        length = len(value)
        if length >= _CHARACTERS_PER_STEP:
            _budget.get().charge(length // _CHARACTERS_PER_STEP, length)
    elif isinstance(value, _SEQUENCE_TYPES):
        _budget.get().charge(len(value) // _ITEMS_PER_STEP, len(value))
    return value


def _charge_nested(container: Any, copies: int = 1) -> Any:
    """Charge the expanded size, which `[x, x]` doubles without copying anything."""
    budget = _budget.get()
    length = 0
    for value in _walk_values(container):
        length += len(value) if isinstance(value, str | range) else 1
        budget.charge(1, length * copies)
    return container


def _check_format_widths(pattern: str) -> None:
    for field in _FORMAT_FIELD_PATTERN.findall(pattern):
        _budget.get().charge(0, max(map(int, re.findall(r"\d+", field)), default=0))


def _check_expansion(name: str, value: Any, arguments: list[Any]) -> None:
    """Check the length that a filter or string method would allocate, before it does."""
    width = 0
    length = 0
    string_arguments = []
    for argument in arguments:
        if isinstance(argument, str):
            string_arguments.append(argument)
        elif isinstance(argument, int):
            width = max(width, argument)
    if name in _PADDING_OPERATIONS:
        length = width
    elif name == "join":
        if string_arguments and hasattr(value, "__len__"):
            length = len(value) * len(string_arguments[0])
    elif not isinstance(value, str):
        return
    elif name == "format":
        _check_format_widths(value)
    elif name == "replace" and len(string_arguments) == 2:
        length = value.count(string_arguments[0]) * len(string_arguments[1])
    elif name == "indent":
        length = (value.count("\n") + 1) * max([width, *map(len, string_arguments)])
    elif name == "expandtabs":
        length = value.count("\t") * width
    if length > _BASE_LENGTH:
        _budget.get().charge(0, length)


def _limit_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja passes some filters a context before the value.
    value_index = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def call_filter(*args: Any, **kwargs: Any) -> Any:
        value, *arguments = args[value_index:]
        if hasattr(value, "__next__"):
            value = list(value)
        _check_expansion(name, value, [*arguments, *kwargs.values()])
        return function(*args[:value_index], value, *arguments, **kwargs)

    return call_filter


class _Instrumenter(NodeTransformer):
    """Passes each loop's iterable, and each value that may be large, through a charging filter."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _apply_filter("_charge_loop", node.iter)
        elif isinstance(node, nodes.Add):
            # In `a + b + c` only the final sum is charged.
            if isinstance(node.left, nodes.Filter) and node.left.name == "_charge_value":
                node.left = node.left.node or node.left
            return _apply_filter("_charge_value", node)
        elif isinstance(node, nodes.Filter) and node.name not in _CONSTANT_TIME_FILTERS:
            if node.node and not isinstance(node.node, nodes.Filter) and node.name != "trim":
                node.node = _apply_filter("_charge_value", node.node)
            return _apply_filter("_charge_value", node)
        elif isinstance(node, nodes.Concat) or (
            isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        ):
            return _apply_filter("_charge_value", node)
        elif isinstance(node, nodes.List | nodes.Tuple | nodes.Dict) and _can_repeat_value(node):
            return _apply_filter("_charge_nested", node)
        return node


def _can_repeat_value(literal: nodes.Node) -> bool:
    """Only a literal that reads two or more variables can contain a value twice."""
    return sum(name.ctx == "load" for name in literal.find_all(nodes.Name)) > 1


def _apply_filter(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    """A sandboxed environment whose templates charge their work to the current render's budget."""

    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        del self.globals["lipsum"]  # Its output is random and unbounded.
        for name in _EXPANDING_OPERATIONS & self.filters.keys():
            self.filters[name] = _limit_filter(name, self.filters[name])
        for function in (_charge_loop, _charge_value, _charge_nested):
            self.filters[function.__name__] = function

    def compile_bounded(self, tree: nodes.Template) -> Template:
        """Instrument and compile `tree`. The result must be rendered with `render_bounded`."""
        tree = _Instrumenter().visit(tree)
        tree.set_environment(self)
        template = self.from_string(tree)
        # Every render copies the globals, which is several times faster from a plain dict.
        template.globals = dict(template.globals)
        return template

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up an attribute. The fast paths offset the cost of charging the budget."""
        object_type = type(obj)
        if object_type is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(object_type, ()) or (
            object_type is Namespace and attribute[:1] != "_" and hasattr(obj, attribute)
        ):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def concat(self, parts: Iterable[str]) -> str:
        """Join the output of the template, of a macro, or of a `set` block."""
        parts = list(parts)
        length = sum(map(len, parts))
        if length >= _CHARACTERS_PER_STEP:
            _budget.get().charge(length // _CHARACTERS_PER_STEP, length)
        return "".join(parts)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Charge and perform a call from a template."""
        _budget.get().charge(_CALL_STEPS)
        function_type = type(function)
        if function_type is Macro or function_type is BuiltinMethodType:
            # Jinja passes these for callables that take the context, which neither of these does.
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
        if function_type is Macro:  # `concat` charges a macro's output.
            return function(context.eval_ctx, *args, **kwargs)
        name = getattr(function, "__name__", None)
        if function_type is LoopContext and args:  # This is a recursive loop.
            args = (_charge_loop(args[0]), *args[1:])
        elif name in _EXPANDING_OPERATIONS:
            # The sandbox wraps `str.format`.
            text = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            if name == "join" and args:
                args = (list(args[0]), *args[1:])
                _check_expansion(name, args[0], [text])
            else:
                _check_expansion(name, text, list(args))
        if function_type is BuiltinMethodType:
            return _charge_value(function(*args, **kwargs))
        return _charge_value(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Check the size of the result of `*`, `**` or `%`, and then compute it."""
        if operator == "%":
            if not isinstance(left, str):
                return left % right
            _check_format_widths(left)
        elif isinstance(left, int) and isinstance(right, int):
            if operator == "**" and left:
                result_bits = (left.bit_length() - 1) * right
            else:
                result_bits = left.bit_length() + right.bit_length()
            if result_bits > _MAX_INTEGER_BITS and (operator == "*" or right > 0):
                raise BudgetExceededError(
                    f"it computes an integer of over {_MAX_INTEGER_BITS:,} bits"
                )
        elif operator == "*":
            sequence, count = (right, left) if isinstance(left, int) else (left, right)
            if isinstance(count, int):
                _charge_nested(sequence, count)
        return _charge_value(super().call_binop(context, operator, left, right))


def render_bounded(template: Template, variables: dict[str, Any]) -> str:
    """Render with a new budget, or raise BudgetExceededError. `variables` needs `messages`."""
    reset_token = _budget.set(_Budget(variables))
    try:
        return template.render(variables)
    finally:
        _budget.reset(reset_token)

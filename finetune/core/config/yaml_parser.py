"""Parses YAML with every scalar as a string, and limits nesting depth and alias expansion."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any

import yaml

from finetune.core.errors import UserError

_MAX_DEPTH = 64
# The total size of everything that aliases repeat. Values that occur once are not limited.
_MAX_REPEATED_VALUES = 100_000
# A string counts as one value, plus one per this many characters.
_CHARACTERS_PER_VALUE = 100


class _StringLoader(yaml.SafeLoader):
    """Loads every scalar as a string, so that the declared type of its key determines its value.

    YAML's implicit typing would read `6e-5` as a string, `010` as the octal number 8, and a
    directory named `2024` as an integer.
    """

    # Only the resolver for the merge key `<<` remains.
    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}  # noqa: RUF012

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Duplicates are detected before construction, which adds the keys merged by `<<`.
        node = super().compose_mapping_node(anchor)
        key_lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            line = key.start_mark.line + 1
            if key.value in key_lines:
                raise yaml.YAMLError(
                    f"duplicate key `{key.value}`, on lines {key_lines[key.value]} and {line}. "
                    "Remove one of them."
                )
            key_lines[key.value] = line
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        # Merge keys are expanded during construction, so the node graph is checked first.
        _check_graph(node, _get_node_content, _describe_node)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):
            raise yaml.YAMLError(f"{_describe_node(node)} is not a valid {node.tag}") from None


def parse_yaml(source: str | IO[bytes], name: str) -> Any:
    """Parse `source`. Raises UserError prefixed with `name`, a file name or a config key."""
    try:
        return yaml.load(source, _StringLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{name}: {error}") from None
    except RecursionError:
        raise UserError(f"{name}: values are nested more than {_MAX_DEPTH} levels deep") from None


def read_yaml(path: Path) -> Any:
    """Parse the YAML file at `path`. Raises UserError if it is invalid."""
    # Given a file object, PyYAML's errors do not quote the line, which may contain a secret.
    with path.open("rb") as file:
        return parse_yaml(file, str(path))


def check_expansion(config: Mapping[str, Any]) -> None:
    """Raise ValueError if a Python value is cyclic, too deep, or repeats too many values."""
    for key, value in config.items():
        try:
            _check_graph(value, _get_python_content, lambda _: "a value")
        except ValueError as error:
            raise ValueError(f"in `{key}`, {error}") from None


def _describe_node(node: yaml.Node) -> str:
    return f"the value on line {node.start_mark.line + 1}"


def _get_node_content(node: yaml.Node) -> str | Iterable[yaml.Node]:
    return chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value


def _get_python_content(value: Any) -> str | Iterable[Any]:
    if isinstance(value, Mapping):
        return chain.from_iterable(value.items())
    return value if isinstance(value, str | list | tuple | set | frozenset) else ""


def _check_graph(
    root: Any,
    get_content: Callable[[Any], str | Iterable[Any]],
    describe_vertex: Callable[[Any], str],
) -> None:
    """Raise ValueError if the graph under `root` is cyclic, too deep, or repeats too many values.

    Each vertex is traversed once. `get_content` returns a scalar's text or a container's children,
    and `describe_vertex` names a vertex in an error message.
    """
    # Maps a vertex's id to its expanded size, its height and the vertex itself. The reference to
    # the vertex prevents its id from being reused.
    visited: dict[int, tuple[int, int, Any]] = {}
    ancestor_ids: set[int] = set()
    repeated_count = 0

    def measure_vertex(vertex: Any) -> tuple[int, int]:
        nonlocal repeated_count
        if id(vertex) in ancestor_ids:
            raise ValueError(
                f"{describe_vertex(vertex)} contains itself. Remove the cyclic reference."
            )
        size, height, _ = visited.get(id(vertex), (1, 0, None))
        if len(ancestor_ids) + height > _MAX_DEPTH:
            raise ValueError(
                f"{describe_vertex(vertex)} is nested more than {_MAX_DEPTH} levels deep"
            )
        if id(vertex) in visited:
            # The reference itself is written out in the input, so it is not counted.
            repeated_count += size - 1
            if repeated_count > _MAX_REPEATED_VALUES:
                raise ValueError(
                    f"{describe_vertex(vertex)} expands to more than {_MAX_REPEATED_VALUES:,} "
                    "values through repeated references. Use fewer nested aliases."
                )
            return size, height
        content = get_content(vertex)
        if isinstance(content, str):
            size += len(content) // _CHARACTERS_PER_VALUE
        else:
            ancestor_ids.add(id(vertex))
            for child_size, child_height in map(measure_vertex, content):
                size += child_size
                height = max(height, child_height + 1)
            ancestor_ids.remove(id(vertex))
        visited[id(vertex)] = size, height, vertex
        return size, height

    measure_vertex(root)

"""Finds and replaces the tensors that a block reads: its metadata and its parameters."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Tensor, nn


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Copy nested dataclasses, tuples and dicts, with `function` applied once to each tensor."""
    results: dict[int, Tensor] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            if id(item) not in results:
                results[id(item)] = function(item)
            return results[id(item)]
        if type(item) is tuple:
            return tuple(map(visit, item))
        if isinstance(item, dict):
            return {key: visit(child) for key, child in item.items()}
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{f.name: visit(getattr(item, f.name)) for f in fields(item)})
        return item

    return visit(value)


def list_tensors(value: Any) -> list[Tensor]:
    """Return the distinct tensors in `value`, in the order in which `map_tensors` visits them."""
    tensors = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(value, collect)
    return tensors


@contextmanager
def substitute_parameters(module: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Replace the named parameters of `module` by new ones that share the memory of `values`."""
    originals = []
    try:
        for name, value in values.items():
            owner_name, _, attribute = name.rpartition(".")
            owner = module.get_submodule(owner_name)
            originals.append((owner, attribute, getattr(owner, attribute)))
            setattr(owner, attribute, nn.Parameter(value.detach()))
        yield
    finally:
        for owner, attribute, parameter in originals:
            setattr(owner, attribute, parameter)

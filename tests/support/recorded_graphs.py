"""A stand-in for CUDA graphs on a CPU, which records operators and replays them.

As with a real graph, a replay runs no Python code of the captured function, reads and writes the
memory that the capture used, and keeps every scalar argument. A capture has no effect itself.
"""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from model.ops import compilation, graphs

aten = torch.ops.aten
SYNCHRONIZING_OPERATORS = {
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.equal,
    aten.nonzero,
    aten.masked_select,
    aten.bincount,
    aten._unique2,
}


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def get_address(tensor):
    return tensor.untyped_storage().data_ptr()


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator.overloadpacket in SYNCHRONIZING_OPERATORS:
            raise RuntimeError(f"{operator} waits for the device during a capture")
        names = [argument.name for argument in operator._schema.arguments]
        values = dict(zip(names, arguments, strict=False)) | options
        for argument in operator._schema.arguments:
            if argument.is_write:
                targets = list_tensors(values.get(argument.name))
                self.overwritten += [(tensor.data, tensor.clone()) for tensor in targets]
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (arguments, options))
        result = operator(*arguments, **options)
        addresses = {get_address(tensor) for tensor in list_tensors(inputs)}
        outputs = {
            index: tensor.data
            for index, tensor in enumerate(list_tensors(result))
            if get_address(tensor) not in addresses
        }
        if outputs or operator._schema.is_mutable:
            self.calls.append((operator, inputs, outputs))
        return result

    @torch.inference_mode()
    def undo(self):
        for tensor, original in reversed(self.overwritten):
            tensor.copy_(original)
        for _, _, outputs in self.calls:
            for tensor in outputs.values():
                if tensor.is_floating_point():
                    tensor.fill_(torch.nan)

    @torch.inference_mode()
    def replay(self):
        for operator, (arguments, options), outputs in self.calls:
            results = list_tensors(operator(*arguments, **options))
            for index, tensor in outputs.items():
                tensor.copy_(results[index])


class RecordedGraphs:
    """Has the methods of `GraphPool`, and counts its captures and replays."""

    def __init__(self):
        self.capture_count = 0
        self.replay_count = 0

    def warm_up(self, function):
        return function()

    def capture(self, function):
        with OperatorRecorder() as recorder:
            result = function()
        recorder.undo()
        self.capture_count += 1
        return partial(self._replay, recorder), result

    def _replay(self, recorder):
        self.replay_count += 1
        recorder.replay()


def trace_without_generating_code(monkeypatch):
    """Make compilation trace and partition as usual, but run torch's own operators."""
    monkeypatch.setattr(compilation, "BACKEND", "aot_eager")


def install_recorded_graphs(monkeypatch):
    """Make every device capture with the stand-in, which is returned."""
    stand_in = RecordedGraphs()
    monkeypatch.setattr(graphs, "create_pool", lambda device: stand_in)
    # Generated kernels are not operators, so they could not be recorded.
    trace_without_generating_code(monkeypatch)
    return stand_in

"""Run an exported program on an example, and record the `Trace` from which its folds are planned.

An `nn.Module` is recorded in the same form, so one planner serves both. An fx interpreter hands
each operator to the `Tracker`, which writes a `Call` for it. The example shows which tensors share
memory, and which are `Constant`s: weights, or computed from weights alone. All others are
`Activation`s. The sizes come from the graph, so a dynamic one stays a symbol. A tensor that no fold
may change, such as an output or what a subgraph reads, is *pinned* with the reason to report.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from bnfold.core.reasons import Reason
from bnfold.torch.exported.nodes import SIZE_READERS, arguments, module_of, name_of
from bnfold.torch.model.examples import Example
from bnfold.torch.model.failures import failing_as
from bnfold.torch.model.operators import schema_of
from bnfold.torch.model.private import (
    HigherOrderOperator,
    OperatorBase,
    checked_flattener,
    tree_leaves,
)
from bnfold.torch.model.running import isolated
from bnfold.torch.model.tensors import is_plain, tensors_in, tied_names
from bnfold.torch.trace.calls import Activation, Constant, Frame, Slot, Trace
from bnfold.torch.trace.tracker import Tracker

_EXPANDS = ("expand", "expand_as")
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def trace_exported(
    exported: ExportedProgram, example: Example, graph: fx.Graph | None = None
) -> Trace:
    """Record the program's graph, or a copy of it. Each call's `fx_node` is its node there."""
    trace = Trace(has_exact_sizes=True, tied=tied_names(exported.state_dict))
    stored = _copy_stored(exported, trace)
    with isolated(), failing_as(example.failure):
        given = example.cloned()
        # This checks the example against the graph's shapes, and puts its keywords in order.
        leaves, _ = checked_flattener(exported)(given.args, dict(given.kwargs))
        tracker = Tracker(trace, tensors_in(leaves))
        outputs = _Interpreter(exported, graph, tracker).run(*stored, *leaves)
        tracker.pin(outputs, Reason.BOUNDARY)
    for call in trace.calls:
        if isinstance(call.func, HigherOrderOperator):  # a subgraph may write to what it reads
            for value in call.inputs:
                value.memory.write_times.append(call.time)
    return trace


def _copy_stored(exported: ExportedProgram, trace: Trace) -> list[Any]:
    """Copy the graph's inputs that come before the user's: parameters, buffers and constants.

    Each dense tensor gets a `Slot`, the trace's record of a stored tensor. One that the program
    writes to, such as a buffer that it updates, is marked as volatile, and no fold uses it.
    """
    stored = exported.constants | exported.state_dict
    written = {spec.target for spec in exported.graph_signature.output_specs}
    inputs = []
    for spec in exported.graph_signature.input_specs:
        if spec.kind is InputKind.USER_INPUT:
            break
        # An input without a target is an effect token, which only orders side effects.
        item = stored[spec.target] if spec.target else torch.empty(0)
        if spec.target and isinstance(item, Tensor):
            item = item.detach().clone()
            if is_plain(item):
                trace.slots[spec.target] = Slot(spec.target, item)
                trace.slots[spec.target].is_volatile = spec.target in written
        inputs.append(item)
    return inputs


class _Interpreter(fx.Interpreter):
    def __init__(self, exported: ExportedProgram, graph: fx.Graph | None, tracker: Tracker) -> None:
        super().__init__(exported.graph_module, graph=graph)
        self.extra_traceback = False
        self._tracker = tracker
        self._frames: dict[object, Frame] = {}
        # With `preserve_module_call_signature`, the inputs and outputs of those modules must stay.
        signatures = [entry.signature for entry in exported.module_call_graph if entry.signature]
        self._preserved = {arg.name for each in signatures for arg in (*each.inputs, *each.outputs)}

    def run_node(self, n: fx.Node) -> Any:
        if n.target is operator.getitem or n.op != "call_function" or name_of(n) in SIZE_READERS:
            result = super().run_node(n)  # it computes nothing from a tensor's values
        elif isinstance(n.target, OperatorBase):
            result = self._run_operator(n)
        else:  # it is a Python function, which could do anything with its arguments
            result = super().run_node(n)
            self._tracker.pin(self.fetch_args_kwargs_from_env(n), Reason.NO_RULE)
        # Link the trace's record of the result to the first node that gives it.
        held = self._tracker.peek(result) if isinstance(result, Tensor) else None
        if isinstance(held, Activation) and held.fx_node is None:
            held.fx_node = n
            _take_shape(held, n.meta["val"])
        if n.name in self._preserved:
            self._tracker.pin(result, Reason.BOUNDARY)
        return result

    def _run_operator(self, node: fx.Node) -> Any:
        tracker = self._tracker
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if _only_broadcasts(node) and isinstance(tracker.peek(args[0]), Constant):
            return args[0]  # skip the expand, so that its readers see one number for each channel
        dynamic = frozenset(name for name, item in arguments(node).items() if _has_symbol(item))
        tensors = tensors_in((args, kwargs))
        if dynamic and all(isinstance(tracker.peek(tensor), Constant) for tensor in tensors):
            # The result would pass for a constant, although it depends on a dynamic size.
            tracker.pin(tensors, Reason.DYNAMIC_WEIGHTS)

        # A frame holds the operators of one module call.
        module_call = tuple(node.meta.get("nn_module_stack") or ())
        frame = Frame(module_of(node)[0], tracker.trace.runs[0])
        tracker.frame = self._frames.setdefault(module_call, frame)
        result, call = tracker.run(
            node.target, args, kwargs, dynamic_arguments=dynamic, fx_node=node
        )
        fakes = [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]
        for value, fake in zip(call.outputs, fakes, strict=False):
            _take_shape(value, fake)
        if isinstance(node.target, HigherOrderOperator):
            tracker.pin(tensors, Reason.CAPTURED)
        return result


def _only_broadcasts(node: fx.Node) -> bool:
    """Whether the node is a needless expand, since each of its readers broadcasts to that size."""

    def is_full_size(other: object) -> bool:
        if not isinstance(other, fx.Node) or name_of(other) in _EXPANDS:
            return False
        # Compare the text, since comparing symbolic sizes would add a guard on them.
        return str(getattr(other.meta["val"], "shape", None)) == str(node.meta["val"].shape)

    return (
        name_of(node) in _EXPANDS
        and all(
            name_of(user) in ("add", "sub", "mul", "div")
            and not schema_of(user.target).written  # it does not work in place
            and any(map(is_full_size, user.args[:2]))
            for user in node.users
        )
    )


def _has_symbol(argument: Any) -> bool:
    nodes = (leaf for leaf in tree_leaves(argument) if isinstance(leaf, fx.Node))
    return any(isinstance(node.meta.get("val"), _SYMBOLS) for node in nodes)


def _take_shape(value: Activation, fake: Tensor) -> None:
    """Give the value the graph's sizes, with the text of its formula for each dynamic one."""
    if value.shape is not None:
        sizes = map(str, fake.shape)
        value.shape = tuple(int(size) if size.isdigit() else size for size in sizes)

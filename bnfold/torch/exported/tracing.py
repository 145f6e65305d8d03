"""Run an exported graph node by node through the tracker, which gives a trace as of a module.

The example shows which tensors share memory. The sizes come from the graph, so a dynamic one stays
a symbol.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from bnfold.core.graph import Value
from bnfold.core.reasons import Reason
from bnfold.torch.exported.nodes import arguments, module_of, name_of, operators
from bnfold.torch.lift import weighted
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
from bnfold.torch.trace.calls import Call, Constant, Frame, Slot, Trace
from bnfold.torch.trace.tracker import Tracker

_SIZE_READERS = ("sym_size", "sym_numel", "sym_stride", "sym_storage_offset")
_EXPANDS = ("expand", "expand_as")
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def trace_exported(exported: ExportedProgram, example: Example) -> Trace:
    """Runs the graph on the example and records it. Each call's `source` is its node."""
    tracer = _Tracer(exported)
    with isolated(), failing_as(example.failure):
        given = example.fresh()
        # This checks the example against the graph's shapes, and puts its keywords in order.
        tracer.follow(checked_flattener(exported)(given.args, dict(given.kwargs))[0])
    return tracer.trace


class _Tracer(fx.Interpreter):
    def __init__(self, exported: ExportedProgram) -> None:
        super().__init__(exported.graph_module)
        self.extra_traceback = False
        self.exported = exported
        self.trace = Trace(states_sizes=True)
        self._stored: dict[str, Any] = {}
        written = {spec.target for spec in exported.graph_signature.output_specs}
        for spec in exported.graph_signature.input_specs:
            if spec.kind is not InputKind.USER_INPUT and spec.target is not None:
                item = exported.state_dict.get(spec.target, exported.constants.get(spec.target))
                item = self._stored[spec.target] = (
                    item.detach().clone() if isinstance(item, Tensor) else item
                )
                if isinstance(item, Tensor) and is_plain(item):
                    self.trace.slots[spec.target] = Slot(
                        spec.target, item, is_volatile=spec.target in written
                    )
        self.trace.tied = tied_names(exported.state_dict)
        signatures = [entry.signature for entry in exported.module_call_graph if entry.signature]
        self._preserved = {
            arg.name for signature in signatures for arg in (*signature.inputs, *signature.outputs)
        }
        self._frames: dict[object, Frame] = {}
        self._unseen_writes: list[Call] = []
        self._tracker: Tracker

    def follow(self, leaves: tuple[Any, ...]) -> None:
        self._tracker = Tracker(self.trace)
        given = iter(leaves)
        specs = self.exported.graph_signature.input_specs
        inputs = [
            next(given)
            if spec.kind is InputKind.USER_INPUT
            else self._stored.get(spec.target or "", torch.empty(0))
            for spec in specs
        ]
        for tensor in tensors_in(leaves):
            self._tracker.add_input(tensor)
        self._tracker.pin(self.run(*inputs), Reason.BOUNDARY)
        for call in self._unseen_writes:
            for value in call.inputs:
                self.trace.facts[value].memory.writes.append(call.time)

    def run_node(self, n: fx.Node) -> Any:
        is_operator = isinstance(n.target, OperatorBase) and name_of(n) not in _SIZE_READERS
        result = self._operator(n) if is_operator else super().run_node(n)
        if n.op == "placeholder" and isinstance(result, Tensor):
            _take_shape(self._tracker.peek(result), n.meta["val"])
        if n.op == "call_function" and not is_operator and n.target is not operator.getitem:
            self._tracker.pin(
                [] if name_of(n) in _SIZE_READERS else self.fetch_args_kwargs_from_env(n),
                Reason.NO_RULE,
            )
        if n.name in self._preserved:
            self._tracker.pin(result, Reason.BOUNDARY)
        return result

    def _operator(self, node: fx.Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if _only_broadcasts(node) and isinstance(self._tracker.peek(args[0]), Constant):
            return args[0]  # so that its readers are seen as arithmetic with a constant
        tracker = self._tracker
        tensors = tensors_in((args, kwargs))
        is_symbolic = any(
            isinstance(other.meta.get("val"), _SYMBOLS) for other in node.all_input_nodes
        )
        if is_symbolic and all(isinstance(tracker.peek(tensor), Constant) for tensor in tensors):
            # Nothing that is computed from them and a dynamic size may count as fixed.
            tracker.pin(tensors, Reason.DYNAMIC_WEIGHTS)
        tracker.frame = self._frame(node, is_symbolic)
        is_hidden = is_symbolic and name_of(node) in weighted.CONVOLUTIONS
        result, call = tracker.run(node.target, args, kwargs, is_hidden, _symbolic_arguments(node))
        call.source = node
        examples = [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]
        for value, example in zip(call.outputs, examples, strict=False):
            _take_shape(value, example)
        if isinstance(node.target, HigherOrderOperator):
            tracker.pin((args, kwargs), Reason.CAPTURED)
            inner = (
                other
                for part in tree_leaves(args)
                if isinstance(part, fx.GraphModule)
                for other in operators(part)
            )
            if any(schema_of(other.target).written for other in inner):
                self._unseen_writes.append(call)
        return result

    def _frame(self, node: fx.Node, is_symbolic: bool) -> Frame:
        """The frame of the module call that made the node. A symbolic operator gets its own."""
        key = node if is_symbolic else tuple(node.meta.get("nn_module_stack") or ())
        if key not in self._frames:
            path = module_of(node)[0]
            self._frames[key] = Frame(path, self.trace.runs[0])
        return self._frames[key]


def _only_broadcasts(node: fx.Node) -> bool:
    """Whether the node expands a tensor as each of its readers would by itself."""

    def is_full_size(other: object) -> bool:
        if not isinstance(other, fx.Node) or name_of(other) in _EXPANDS:
            return False
        return str(getattr(other.meta["val"], "shape", None)) == str(node.meta["val"].shape)

    return name_of(node) in _EXPANDS and all(
        name_of(user) in ("add", "sub", "mul", "div")
        and not schema_of(user.target).written
        and any(map(is_full_size, user.args[:2]))
        for user in node.users
    )


def _symbolic_arguments(node: fx.Node) -> list[str]:
    def is_symbol(leaf: object) -> bool:
        return isinstance(leaf, fx.Node) and isinstance(leaf.meta.get("val"), _SYMBOLS)

    return [
        name for name, item in arguments(node).items() if any(map(is_symbol, tree_leaves(item)))
    ]


def _take_shape(value: object, example: Tensor) -> None:
    if isinstance(value, Value) and value.shape is not None:
        sizes = [size if isinstance(size, int) else size.node.expr for size in example.shape]
        value.shape = tuple(
            int(size) if isinstance(size, int) or size.is_Integer else str(size) for size in sizes
        )

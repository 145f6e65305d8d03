"""Expand calls of local functions, and afterwards put back each call that no fold touched.

A BatchNorm inside an ONNX function has other weights at each call, and the layer that it folds into
may lie outside. So every call is first replaced with a copy of the function's nodes:

    y = local.Block(x, w)  named "b"    →    b/t = Conv(x, w);  y = Relu(b/t)

onnx.inliner cannot serve, since it does not say which nodes came from which call. A `Scope` is the
index of a graph, and `Names` makes up unused names. `keep_in_order` sorts a protobuf list in place,
and drops the members that it is not given.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from bnfold.errors import InputError
from bnfold.onnx.model.scope import (
    Names,
    Scope,
    bodies_of,
    invalid,
    keep_in_order,
    subgraphs,
    update_sharding_specs,
)

MAX_DEPTH = 32
MAX_NODES = 1_000_000

_Key = tuple[str, str, str]
"""A function's domain, name and overload."""


@dataclass
class _Expansion:
    """One call, and the nodes that took its place."""

    graph: GraphProto
    call: NodeProto
    nodes: list[NodeProto]
    contents: list[bytes]
    """The nodes as they were before any fold."""

    def is_untouched(self, present: Container[int]) -> bool:
        """`present` holds the `id` of each node that the graph has now."""
        if not self.nodes or not all(id(node) in present for node in self.nodes):
            return False
        return [node.SerializeToString() for node in self.nodes] == self.contents


class Inlining:
    """Expands a model's calls in place. The nodes of a call `block` are named `block/NAME`."""

    def __init__(self, model: onnx.ModelProto, root: Scope) -> None:
        self._model = model
        self._names = Names(root)
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._expansions: list[_Expansion] = []
        self._node_counts: dict[_Key, int] = {}
        self._import_count = len(model.opset_import)
        self._was_called = self._reachable(model.graph.node)
        self.callers: dict[str, tuple[str, ...]] = {}
        """For each new node's name, the calls that it lies in. `--keep` may name any of them."""
        if self._expanded_size(model.graph.node, ()) > MAX_NODES:
            raise InputError(
                f"the model's functions expand to over {MAX_NODES:,} nodes, which is bnfold's limit"
            )
        self._expand_in(model.graph, ())

    def drop_unfit_for(self, opset: int) -> None:
        """After a conversion to `opset`, make sure that no function stays that it could break.

        Only the expanded nodes were converted, and `restore` puts a call back only if they did not
        change. That misses two kinds of function. One that is never called is deleted here. One
        may use an attribute that the new opset lacks, which a call that omits it does not show.
        Its calls stay expanded.
        """
        self._keep_only(self._was_called)
        unfit = {
            key
            for key, function in self._functions.items()
            if any(_has_unknown_attribute(node, opset) for node in _walk(function.node))
        }
        self._expansions = [
            expansion
            for expansion in self._expansions
            if unfit.isdisjoint(self._reachable([expansion.call]))
        ]

    def restore(self) -> None:
        """Put back the untouched calls, and drop the functions that only the others called."""
        graphs = {id(expansion.graph): expansion.graph for expansion in self._expansions}
        for graph in graphs.values():
            self._restore_calls(graph)
        never_called = self._functions.keys() - self._was_called
        needed = never_called | self._reachable(self._model.graph.node)
        for key in never_called:
            needed |= self._reachable(self._functions[key].node)
        self._keep_only(needed)

        # The opsets that were imported for expanded nodes stay only if such nodes do.
        domains = {node.domain for node in _walk(self._model.graph.node)}
        opsets = self._model.opset_import
        imported = [entry for entry in opsets[self._import_count :] if entry.domain in domains]
        keep_in_order(opsets, [*opsets[: self._import_count], *imported])

    def _restore_calls(self, graph: GraphProto) -> None:
        """Put each untouched call where the last of its nodes is, and drop those nodes."""
        order = {id(node): node for node in graph.node}
        for expansion in self._expansions:
            if expansion.graph is graph and expansion.is_untouched(order):
                *others, last = expansion.nodes
                graph.node.append(expansion.call)
                order[id(last)] = graph.node[-1]
                for node in others:
                    del order[id(node)]
        keep_in_order(graph.node, list(order.values()))

    def _keep_only(self, keys: Container[_Key]) -> None:
        self._functions = {key: each for key, each in self._functions.items() if key in keys}
        keep_in_order(self._model.functions, list(self._functions.values()))

    def _called(self, node: NodeProto) -> _Key | None:
        """The local function that a node calls, if any."""
        key = node.domain, node.op_type, node.overload
        return key if key in self._functions else None

    def _reachable(self, nodes: Iterable[NodeProto]) -> set[_Key]:
        """The functions that the nodes call, directly or not."""
        found = set()
        stack = [nodes]
        while stack:
            for key in map(self._called, _walk(stack.pop())):
                if key and key not in found:
                    found.add(key)
                    stack.append(self._functions[key].node)
        return found

    def _expanded_size(self, nodes: Iterable[NodeProto], callers: tuple[_Key, ...]) -> int:
        """Count the nodes that expanding would give, and refuse recursion, before any is made."""
        total = 0
        for node in _walk(nodes):
            total += 1
            key = self._called(node)
            if key is None:
                continue
            if key in callers:
                raise invalid(f"the function '{node.op_type}' calls itself")
            if len(callers) >= MAX_DEPTH:
                raise InputError(
                    f"the model's functions nest over {MAX_DEPTH} deep, which is bnfold's limit"
                )
            if key not in self._node_counts:
                self._node_counts[key] = self._expanded_size(
                    self._functions[key].node, (*callers, key)
                )
            total += self._node_counts[key]
        return total

    def _expand_in(self, graph: GraphProto, callers: tuple[str, ...]) -> None:
        """Expand the calls of a graph. `callers` names the calls that the graph lies inside."""
        order: list[NodeProto] = []
        for node in list(graph.node):
            expanded = self._expand(graph, node, callers)
            if self._called(node) and not callers:  # only outermost calls can be put back
                contents = [each.SerializeToString() for each in expanded]
                self._expansions.append(_Expansion(graph, node, expanded, contents))
            order += expanded
        keep_in_order(graph.node, order)

    def _expand(
        self, graph: GraphProto, call: NodeProto, callers: tuple[str, ...]
    ) -> list[NodeProto]:
        """The nodes that take the place of `call`: itself, if it calls no function."""
        if callers:
            self.callers[call.name] = callers
        key = self._called(call)
        if key is None:
            for body in bodies_of(call):
                self._expand_in(body, callers)
            return [call]
        function = self._functions[key]
        prefix = call.name or self._names.fresh(call.op_type)
        self._import_opsets(function)

        # From the function's tensor names to those of this call.
        names = dict.fromkeys(["", *function.input], "")  # an input that is left out stays empty
        names.update(zip(function.input, call.input, strict=False))
        identities = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and formal in names:  # the function returns an input, or one value twice
                identities.append(helper.make_node("Identity", [names[formal]], [actual]))
            elif actual:
                names[formal] = actual
        arguments = {each.name: each for each in (*function.attribute_proto, *call.attribute)}

        expanded = []
        for template in function.node:
            node = graph.node.add()
            node.CopyFrom(template)
            self._bind(node, prefix, names, arguments)
            expanded += self._expand(graph, node, (*callers, prefix))
        for identity in identities:
            graph.node.append(identity)
            expanded.append(graph.node[-1])
        return expanded

    def _bind(
        self,
        node: NodeProto,
        prefix: str,
        names: dict[str, str],
        arguments: Mapping[str, AttributeProto],
    ) -> None:
        """Give a copy of a function's node the tensor names and the attributes of one call."""

        def local(name: str) -> str:
            if name not in names:
                names[name] = self._names.fresh(f"{prefix}/{name}")
            return names[name]

        node.name = self._names.fresh(f"{prefix}/{node.name or node.op_type}")
        old_inputs = node.input[:]
        old_outputs = node.output[:]
        node.input[:] = list(map(local, old_inputs))
        node.output[:] = list(map(local, old_outputs))
        update_sharding_specs(node, old_inputs, old_outputs)  # multi-device settings name tensors
        for attribute in list(node.attribute):
            # A ref_attr_name stands for an attribute of the call, which the call may leave out.
            if attribute.ref_attr_name in arguments:
                name = attribute.name
                attribute.CopyFrom(arguments[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
            else:
                for body in subgraphs(attribute):
                    sparse = (tensor.values for tensor in body.sparse_initializer)
                    for value in (*body.input, *body.output, *body.value_info):
                        value.name = local(value.name)
                    for tensor in (*body.initializer, *sparse):
                        tensor.name = local(tensor.name)
                    for inner in body.node:
                        self._bind(inner, prefix, names, arguments)

    def _import_opsets(self, function: FunctionProto) -> None:
        """The expanded nodes need the model to import the domains that their function did."""
        versions = {entry.domain: entry.version for entry in self._model.opset_import}
        for entry in function.opset_import:
            if entry.domain not in versions:
                self._model.opset_import.append(entry)
            elif entry.version != versions[entry.domain]:
                _check_same_operators(function, entry, versions[entry.domain])


def _check_same_operators(
    function: FunctionProto, entry: onnx.OperatorSetIdProto, model_version: int
) -> None:
    """A function may import another opset than the model only if its operators are the same."""
    for node in _walk(function.node):
        schemas = (_schema(node, version) for version in (entry.version, model_version))
        revisions = {schema and schema.since_version for schema in schemas}
        if node.domain == entry.domain and len(revisions) > 1:
            raise invalid(
                f"the function '{function.name}' and the model disagree on {node.op_type}'s opset"
            )


def _has_unknown_attribute(node: NodeProto, opset: int) -> bool:
    schema = None if node.domain else _schema(node, opset)
    if schema is None:
        return False
    return any(attribute.name not in schema.attributes for attribute in node.attribute)


def _schema(node: NodeProto, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(node.op_type, version, node.domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from _walk(body.node)

"""Expand calls of local functions, and afterwards put back each call that no fold touched.

onnx.inliner cannot serve: it does not say which nodes came from which call.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from bnfold.errors import InputError
from bnfold.onnx.model.names import Names
from bnfold.onnx.model.scope import Scope, arrange, bodies_of, invalid, rename_shardings, subgraphs

MAX_DEPTH = 32
MAX_NODES = 1_000_000

_Key = tuple[str, str, str]


@dataclass
class _Expansion:
    graph: GraphProto
    call: NodeProto
    nodes: list[NodeProto]
    contents: list[bytes]


class Inlining:
    """Expands a model's function calls. The nodes of a call `block` are named `block/NAME`, for `keep` to match."""

    def __init__(self, model: onnx.ModelProto, root: Scope) -> None:
        self._model, self._names = model, Names(root)
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._expansions: list[_Expansion] = []
        self._sizes: dict[_Key, int] = {}
        self._own_opsets = len(model.opset_import)
        self._was_called = set(self._reachable(model.graph.node))
        self.callers: dict[str, tuple[str, ...]] = {}
        """For each new node's name, the calls that it lies in."""
        if self._size(model.graph.node, ()) > MAX_NODES:
            raise InputError(
                f"the model's functions expand to over {MAX_NODES:,} nodes, which is bnfold's limit"
            )
        self._expand_in(model.graph, ())

    def _called(self, node: NodeProto) -> _Key | None:
        key = node.domain, node.op_type, node.overload
        return key if key in self._functions else None

    def _reachable(self, nodes: Iterable[NodeProto]) -> Iterator[_Key]:
        seen, stack = set(), [nodes]
        while stack:
            for node in _walk(stack.pop()):
                if (key := self._called(node)) and key not in seen:
                    seen.add(key)
                    stack.append(self._functions[key].node)
                    yield key

    def _size(self, nodes: Iterable[NodeProto], path: tuple[_Key, ...]) -> int:
        total = 0
        for node in _walk(nodes):
            key = self._called(node)
            if key in path:
                raise invalid(f"the function '{node.op_type}' calls itself")
            if key and len(path) >= MAX_DEPTH:
                raise InputError(
                    f"the model's functions nest over {MAX_DEPTH} deep, which is bnfold's limit"
                )
            if key and key not in self._sizes:
                self._sizes[key] = self._size(self._functions[key].node, (*path, key))
            total += 1 + (self._sizes[key] if key else 0)
        return total

    def _expand_in(self, graph: GraphProto, callers: tuple[str, ...]) -> None:
        order: list[NodeProto] = []
        for node in list(graph.node):
            expanded = self._expand(graph, node, callers)
            if self._called(node) and not callers:
                self._expansions.append(
                    _Expansion(graph, node, expanded, [n.SerializeToString() for n in expanded])
                )
            order += expanded
        arrange(graph.node, order)

    def _expand(
        self, graph: GraphProto, call: NodeProto, callers: tuple[str, ...]
    ) -> list[NodeProto]:
        key = self._called(call)
        if callers:
            self.callers[call.name] = callers
        if key is None:
            for body in bodies_of(call):
                self._expand_in(body, callers)
            return [call]
        function, prefix = self._functions[key], call.name or self._names.fresh(call.op_type)
        self._import_opsets(function)
        names = dict.fromkeys(["", *function.input], "") | dict(
            zip(function.input, call.input, strict=False)
        )
        handed_on = []
        for formal, actual in zip(function.output, call.output, strict=False):
            if actual and formal in names:
                handed_on.append(helper.make_node("Identity", [names[formal]], [actual]))
            elif actual:
                names[formal] = actual
        arguments = {
            attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)
        }
        expanded = []
        for template in function.node:
            node = graph.node.add()
            node.CopyFrom(template)
            self._bind(node, prefix, names, arguments)
            expanded += self._expand(graph, node, (*callers, prefix))
        for identity in handed_on:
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
        def local(name: str) -> str:
            if name not in names:
                names[name] = self._names.fresh(f"{prefix}/{name}")
            return names[name]

        node.name = self._names.fresh(f"{prefix}/{node.name or node.op_type}")
        inputs, outputs = node.input[:], node.output[:]
        node.input[:], node.output[:] = list(map(local, inputs)), list(map(local, outputs))
        rename_shardings(node, inputs, outputs)
        for attribute in list(node.attribute):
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
        versions = {entry.domain: entry.version for entry in self._model.opset_import}
        for entry in function.opset_import:
            if entry.domain not in versions:
                self._model.opset_import.append(entry)
            elif entry.version != versions[entry.domain]:
                for node in _walk(function.node):
                    meanings = {
                        _revision(node, version)
                        for version in (entry.version, versions[entry.domain])
                    }
                    if node.domain == entry.domain and len(meanings) > 1:
                        raise invalid(
                            f"the function '{function.name}' and the model disagree on {node.op_type}'s opset"
                        )

    def drop_uncalled(self) -> None:
        """Remove the functions that the model never called."""
        self._functions = {
            key: function for key, function in self._functions.items() if key in self._was_called
        }
        arrange(self._model.functions, list(self._functions.values()))

    def restore(self) -> None:
        """Put back the untouched calls, and drop the functions that only the others called."""
        graphs = {id(expansion.graph): expansion.graph for expansion in self._expansions}
        for graph in graphs.values():
            order = {id(node): node for node in graph.node}
            for expansion in (
                expansion for expansion in self._expansions if expansion.graph is graph
            ):
                nodes = expansion.nodes
                if (
                    nodes
                    and all(id(n) in order for n in nodes)
                    and [n.SerializeToString() for n in nodes] == expansion.contents
                ):
                    graph.node.append(expansion.call)
                    order[id(nodes[-1])] = graph.node[-1]
                    for node in nodes[:-1]:
                        del order[id(node)]
            arrange(graph.node, list(order.values()))
        unused = self._was_called.difference(self._reachable(self._model.graph.node))
        spare = (
            function.node
            for key, function in self._functions.items()
            if key not in self._was_called
        )
        unused.difference_update(key for nodes in spare for key in self._reachable(nodes))
        arrange(
            self._model.functions,
            [function for key, function in self._functions.items() if key not in unused],
        )
        domains = {node.domain for node in _walk(self._model.graph.node)}
        opsets = enumerate(self._model.opset_import)
        arrange(
            self._model.opset_import,
            [e for i, e in opsets if i < self._own_opsets or e.domain in domains],
        )


def _revision(node: NodeProto, version: int) -> int | None:
    try:
        return int(onnx.defs.get_schema(node.op_type, version, node.domain).since_version)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from _walk(body.node)

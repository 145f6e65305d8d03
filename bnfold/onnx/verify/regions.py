"""Find the regions in which two ONNX models differ, so that each can be checked on its own.

Two tensors with the same name in both models are *twins*, and should have the same value. Where the
models compute twins in different ways, a region ends. It reaches back to the twins that they are
computed from. Here the one region goes from x to y:

    first:   y = BatchNormalization(Conv(x, w), ...)     z = Relu(y)
    second:  y = Conv(x, w2, b2)                         z = Relu(y)

Everything outside the regions is the same in both models, so if each region computes the same
function, the models do. `region_check.py` tests that by running both sides on the same inputs,
such as random noise. Nothing here knows how one model was made from the other.

A `Graph` holds a model's tensors. Each is an input, is `stored` in the file, or has a `node` that
`reads` other tensors. It `depends_on` NOTHING, the inputs' SIZES or the DATA, in increasing order.
A `Scope` is the main graph or a subgraph, which is one of a node's `bodies`. `trace_back` cuts out
a `Piece`: some outputs, and the `computed` tensors back to those that count as its inputs. `LAYERS`
are the Convs, Gemm and MatMul, and the keys of `PRECISIONS` are the float types.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cached_property

import numpy as np
from onnx import TensorProto

from bnfold.core.precision import FLOAT32, Precision, coarsest
from bnfold.onnx.model.scope import LAYERS, OnnxNode, Scope, subgraphs
from bnfold.onnx.model.tensors import PRECISIONS, is_external
from bnfold.onnx.verify.graph import (
    READS_ONLY_SIZES,
    DependsOn,
    Graph,
    Piece,
    Tensor,
    read_stored,
    trace_back,
)

# The operators that are affine, at least with some arguments, and so hide no error.
_LINEAR = {
    *LAYERS,
    *("Add", "BatchNormalization", "Div", "LeakyRelu", "Mean", "Mul", "Neg", "Sub", "Sum"),
    *("AveragePool", "GlobalAveragePool", "ReduceMean", "Resize", "Upsample"),
    *("Cast", "Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "Identity"),
    *("Pad", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
_PIECEWISE_LINEAR = {"Abs", "GlobalMaxPool", "MaxPool", "PRelu", "ReduceMax", "ReduceMin", "Relu"}
_MAX_EXTENSIONS = 32
_SAMPLED_ELEMENTS = 256
# The opsets in which an operator's meaning changed although a node may be spelled as before.
_REDEFINED_IN = {
    "DFT": 20,
    "GroupNormalization": 21,
    "Hardmax": 13,
    "LogSoftmax": 13,
    "Resize": 11,
    "RoiAlign": 16,
    "Softmax": 13,
}

Twins = Mapping[Tensor, Tensor]


class Matching:
    """The twins of two models, and a number for each tensor that says how it is computed.

    This is a compiler's value numbering. A stored tensor is numbered by its content, and a node's
    result by the operator, the attributes and the numbers of the inputs. An input that has a twin
    counts by its name alone, so a change does not spread: the two z above get one number.
    """

    def __init__(self, first: Graph, second: Graph) -> None:
        self._first = first
        self._second = second
        self._scope_twins = dict(_paired_scopes(first.root, second.root))
        self._numbers_by_key: dict[Hashable, int] = {}
        self._stored_by_sample: dict[Hashable, list[TensorProto]] = defaultdict(list)
        self.numbers: dict[Tensor, int] = {}
        self.twins: dict[Tensor, Tensor] = {}
        """In both directions. Weights have none, since a fold may keep a changed weight's name."""

        for (scope, name), tensor in first.tensors.items():
            twin = second.tensors.get((self._scope_twins.get(scope, scope), name))
            if twin is None:
                continue
            is_weight = tensor.is_constant and twin.is_constant and name not in scope.outputs
            if not is_weight:
                self.twins[tensor] = twin
                self.twins[twin] = tensor
        self._number_all()
        reused = self._reused_names()
        if reused:
            for tensor in reused:
                del self.twins[self.twins.pop(tensor)]  # both directions
            self._number_all()

    def changed(self) -> list[Tensor]:
        """The tensors of the first model whose twins are computed in another way."""
        shared = (tensor for tensor in self._first.tensors.values() if tensor in self.twins)
        return [each for each in shared if self.numbers[each] != self.numbers[self.twins[each]]]

    def unpaired_ifs(self) -> Iterator[OnnxNode]:
        """The changed Ifs that cannot be checked, since a run takes only one arm.

        Arms are checked as regions of their own if the other model has arms with the same names.
        """
        paired = {*self._scope_twins, *self._scope_twins.values()}
        for graph, other in (self._first, self._second), (self._second, self._first):
            in_other = {self.numbers[tensor] for tensor in other.tensors.values()}
            for tensor in graph.tensors.values():
                if not tensor.node or tensor.operator != "If" or self.numbers[tensor] in in_other:
                    continue
                data_picks_arm = tensor.reads[0].depends_on is DependsOn.DATA
                if data_picks_arm and not paired.issuperset(tensor.node.bodies):
                    yield tensor.node

    def _reused_names(self) -> list[Tensor]:
        """The changed results of layers that only changed nodes read. They must not be twins.

        Other tools fold a BatchNorm into a Conv and leave the Conv's result its old name, although
        it now has the BatchNorm's value.
        """
        in_second = {self.numbers[tensor] for tensor in self._second.tensors.values()}
        read_by_unchanged = set()
        for tensor in self._first.tensors.values():
            if tensor.depends_on is DependsOn.DATA and self.numbers[tensor] in in_second:
                read_by_unchanged.update(tensor.reads)
        of_layers = (tensor for tensor in self.changed() if tensor.operator in LAYERS)
        inner = (tensor for tensor in of_layers if tensor.name not in tensor.scope.outputs)
        return [tensor for tensor in inner if tensor not in read_by_unchanged]

    def _number_all(self) -> None:
        for graph in self._first, self._second:
            for tensor in graph.tensors.values():
                if tensor.node:
                    key = self._result_key(graph, tensor, tensor.node)
                    self.numbers[tensor] = self._number(key)
                elif tensor.stored is None:
                    self.numbers[tensor] = self._number(_input_key(tensor))
                elif tensor not in self.numbers:  # a second numbering need not read it again
                    self.numbers[tensor] = self._number(self._content_key(tensor.stored))

    def _number(self, key: Hashable) -> int:
        return self._numbers_by_key.setdefault(key, len(self._numbers_by_key))

    def _result_key(self, graph: Graph, result: Tensor, node: OnnxNode) -> Hashable:
        """All that decides the value of one of a node's results."""

        def operand(scope: Scope, name: str) -> int:
            tensor = graph.find(scope, name)
            if tensor in self.twins:  # the pair has one number, however each twin is computed
                return self._number(frozenset((tensor, self.twins[tensor])))
            return self.numbers[tensor]

        inputs = tuple(name and operand(result.scope, name) for name in node.inputs)
        plain = (each for each in node.attributes.values() if not subgraphs(each))
        attributes = frozenset(attribute.SerializeToString() for attribute in plain)
        bodies = frozenset(
            (place, tuple(operand(body, name) for name in body.outputs))
            for place, body in _bodies_by_attribute(node).items()
        )
        operator = node.kind, graph.model.opset >= _REDEFINED_IN.get(node.kind, 0)
        which_result = node.outputs.index(result.name), len(node.outputs)
        return operator, inputs, attributes, bodies, which_result

    def _content_key(self, stored: TensorProto) -> Hashable:
        """A key that is equal for equal tensors.

        Hashing a large one is slow. So its key is a sample of its elements, and its index among
        the different tensors that have that sample.
        """
        header = stored.data_type, tuple(stored.dims)
        if stored.data_type == TensorProto.STRING:
            return header, tuple(stored.string_data)
        values = read_stored(stored).ravel()
        step = math.ceil(values.size / _SAMPLED_ELEMENTS)
        if step <= 1:
            return header, values.tobytes()
        sample = header, values[::step].tobytes()
        similar = self._stored_by_sample[sample]
        for index, other in enumerate(similar):
            if is_external(stored) and stored.external_data == other.external_data:
                return sample, index
            if np.array_equal(values.view(np.uint8), read_stored(other).ravel().view(np.uint8)):
                return sample, index
        similar.append(stored)
        return sample, len(similar) - 1


def _input_key(tensor: Tensor) -> Hashable:
    """The model's inputs are fed by name. A subgraph's are passed by position."""
    scope = tensor.scope
    depth = 0
    while scope.parent:
        scope = scope.parent
        depth += 1
    if depth == 0:
        return tensor.name
    return "subgraph input", depth, tensor.scope.inputs.index(tensor.name)


def _bodies_by_attribute(node: OnnxNode) -> dict[tuple[str, int], Scope]:
    """A node's subgraphs, by their attribute's name and their index in it."""
    if not node.bodies:
        return {}
    attributes = node.proto.attribute
    places = [(each.name, index) for each in attributes for index in range(len(subgraphs(each)))]
    return dict(zip(places, node.bodies, strict=True))


def _paired_scopes(first: Scope, second: Scope) -> Iterator[tuple[Scope, Scope]]:
    """These two graphs, and the pairs of subgraphs that take and give the same names."""
    yield first, second
    for node in first.nodes:
        twin = second.producers.get(node.outputs[0]) if node.bodies and node.outputs else None
        if twin is None or twin.kind != node.kind:
            continue
        theirs = _bodies_by_attribute(twin)
        for place, body in _bodies_by_attribute(node).items():
            other = theirs.get(place)
            if other and other.inputs == body.inputs and other.outputs == body.outputs:
                yield from _paired_scopes(body, other)


class Region:
    """Two pieces, one of each model, that should compute the same outputs from the same inputs."""

    def __init__(self, outputs: list[Tensor], matching: Matching) -> None:
        twins = matching.twins
        self.first, self.second = _pieces(outputs, twins)
        of_second = (twins.get(tensor, tensor) for tensor in self.second.inputs)
        self.inputs = list(dict.fromkeys([*self.first.inputs, *of_second]))
        """The inputs of both pieces, as the first model's tensors."""
        self.computed = [*self.first.computed, *self.second.computed]
        self.has_layer = any(tensor.operator in LAYERS for tensor in self.first.computed)
        self.is_piecewise_linear = _is_piecewise_linear(self.computed)
        self._matching = matching

    def unchanged_constants(self) -> set[Tensor]:
        """The constants that both pieces have. The check takes most of them to have no rounding."""
        numbers = self._matching.numbers
        in_both = {numbers[tensor] for tensor in self.first.constants}
        in_both &= {numbers[tensor] for tensor in self.second.constants}
        constants = (*self.first.constants, *self.second.constants)
        return {tensor for tensor in constants if numbers[tensor] in in_both}

    def may_saturate(self, output: Tensor) -> bool:
        """Whether an operator such as a Sigmoid could hide a wrong layer from this output.

        Agreement then counts only if the output varies over the inputs that were tried.
        """
        is_data = output.depends_on is DependsOn.DATA
        if self.is_piecewise_linear or not (self.has_layer and is_data):
            return False
        inputs = {*self.first.inputs, *self.second.inputs}
        upstream = trace_back([output, self._matching.twins[output]], inputs.__contains__)
        return not _is_piecewise_linear(upstream.computed)

    @cached_property
    def name(self) -> str:
        """The name of its first node that the second model lacks: a BatchNorm, if there is one."""
        nodes = self.first.nodes
        if not nodes:
            return self.first.outputs[0].name
        kept = {node.name for node in self.second.nodes}
        gone = [node for node in nodes if node.name not in kept]
        norms = [node for node in gone if node.kind == "BatchNormalization"]
        candidates = [*norms, *gone, nodes[-1]]
        return candidates[0].name

    @cached_property
    def precision(self) -> Precision:
        """The coarsest float type of its data or, if that is not known, of its weights."""
        weights = [*self.first.constants, *self.second.constants]
        for tensors in ([*self.inputs, *self.computed], weights):
            types = {tensor.dtype for tensor in tensors} & PRECISIONS.keys()
            if types:
                return coarsest(*(PRECISIONS[dtype] for dtype in types))
        return FLOAT32

    @cached_property
    def non_data_names(self) -> set[str]:
        """The names of the tensors that are not data, so that noise must not replace them.

        They are sizes, a Resize's scales, an exponent, and what those are computed from.
        """
        found = {tensor for tensor in self.inputs if tensor.depends_on is DependsOn.SIZES}
        for tensor in reversed(self.computed):
            if tensor.operator in READS_ONLY_SIZES:
                continue
            is_size = tensor.depends_on is DependsOn.SIZES
            if tensor in found or is_size or tensor.operator == "Range":
                found.update(tensor.reads)
            elif tensor.operator in ("Pow", "Resize", "Upsample"):
                found.update(tensor.reads[1:])
        return {tensor.name for tensor in found}


def _is_piecewise_linear(computed: Iterable[Tensor]) -> bool:
    """Whether these tensors' nodes suit data of any size, unlike a Tanh, which saturates."""
    operators = {tensor.operator for tensor in computed if tensor.depends_on is DependsOn.DATA}
    return operators <= _LINEAR | _PIECEWISE_LINEAR


def find_regions(matching: Matching) -> list[Region]:
    """The regions of two models with the same inputs and outputs, in the order of computation."""
    changed: dict[Scope, list[Tensor]] = defaultdict(list)  # a subgraph has regions of its own
    for tensor in matching.changed():
        changed[tensor.scope].append(tensor)
    groups = [group for each in changed.values() for group in _groups(each, matching.twins)]
    groups.sort(key=lambda outputs: outputs[0].position)
    return [Region(outputs, matching) for outputs in groups]


def _groups(changed: list[Tensor], twins: Twins) -> Iterable[list[Tensor]]:
    """Group the changed tensors by union-find. Two that need one twinless tensor share a region."""
    parents: dict[Tensor, Tensor] = {}

    def root_of(tensor: Tensor) -> Tensor:
        while parents[tensor] is not tensor:
            parents[tensor] = parents[parents[tensor]]
            tensor = parents[tensor]
        return tensor

    for output in changed:
        parents[output] = output
        stack = [*output.reads, *twins[output].reads]
        while stack:
            tensor = stack.pop()
            if tensor.is_constant or tensor in twins:
                continue
            if tensor in parents:
                parents[root_of(tensor)] = output
            else:
                parents[tensor] = output
                stack += tensor.reads
    groups = defaultdict(list)
    for output in changed:
        groups[root_of(output)].append(output)
    return groups.values()


def _pieces(outputs: list[Tensor], twins: Twins) -> tuple[Piece, Piece]:
    """Both models' pieces, extended back until they start from the same, independent tensors.

    One model may read a tensor that the other one bypasses, as when a Pad has gone into one Conv
    and stays for another reader. That tensor must be computed, since noise would not fit the rest.
    """
    inside = set(outputs)  # the twins that the pieces must compute, and not take as inputs

    def is_input(tensor: Tensor) -> bool:
        twin = twins.get(tensor)
        if twin is None or tensor in inside or twin in inside:
            return False
        # Integer sizes must fit the data, so they are computed from it. Float scales are fed.
        depends_on = min(tensor.depends_on, twin.depends_on)
        if depends_on is DependsOn.SIZES:
            return tensor.dtype in PRECISIONS
        return depends_on is DependsOn.DATA

    tried = []
    for _ in range(_MAX_EXTENSIONS):
        first = trace_back(outputs, is_input)
        second = trace_back((twins[tensor] for tensor in outputs), is_input)
        tried.append((first, second))
        of_first = _value_inputs(first)
        of_second = {twins.get(tensor, tensor) for tensor in _value_inputs(second)}
        dependent = _linear_steps_between(of_first | of_second, first.computed)
        read_by_one = [tensor for tensor in of_first ^ of_second if tensor.node]
        if dependent:  # with inputs x and Pad(x), separate noise for each would not fit together
            inside.update(dependent)
        elif read_by_one:  # only one piece takes these, so compute the latest from earlier tensors
            inside.add(max(read_by_one, key=lambda tensor: tensor.position))
        else:
            return first, second
    return tried[0]  # no extension helped, so take the smallest pieces


def _value_inputs(piece: Piece) -> set[Tensor]:
    """The inputs whose values, and not only whose sizes, reach the outputs."""
    needed = set(piece.outputs)
    for tensor in reversed(piece.computed):
        if tensor in needed and tensor.operator not in READS_ONLY_SIZES:
            needed.update(tensor.reads)
    return needed.intersection(piece.inputs)


def _linear_steps_between(inputs: set[Tensor], inner: list[Tensor]) -> set[Tensor]:
    """The inputs that follow linearly from a piece's other tensors, and the tensors on the way."""
    if len(inputs) < 2:
        return set()
    earliest = min(tensor.position for tensor in inputs)
    linear = trace_back(
        inputs, lambda each: each.position <= earliest or each.operator not in _LINEAR
    )
    in_piece = inputs.union(inner)
    found: set[Tensor] = set()
    for tensor in linear.computed:
        if any(read in in_piece or read in found for read in tensor.reads):
            found.add(tensor)
    return found.difference(inner)

"""Find the regions in which two models differ.

A tensor that has the same name in both models is *shared*, and should have the same value. Where
the models compute a shared tensor in different ways, a region ends. It reaches back to the shared
tensors that it is computed from. Everything outside the regions is the same in both models, so if
each region computes the same function, the models do.

Only the graphs are compared. Nothing here knows how one model was made from the other.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from bnfold.core.precision import FLOAT32, Precision, coarsest
from bnfold.onnx.model.scope import LAYERS, OnnxNode, Scope
from bnfold.onnx.model.tensors import PRECISIONS
from bnfold.onnx.verify.graph import READS_ONLY_SIZES, Graph, Kind, Tensor, bodies_by_attribute
from bnfold.onnx.verify.identities import Identities

LINEAR = {
    *LAYERS,
    *("Add", "BatchNormalization", "Div", "LeakyRelu", "Mean", "Mul", "Neg", "Sub", "Sum"),
    *("AveragePool", "GlobalAveragePool", "ReduceMean", "Resize", "Upsample"),
    *("Cast", "Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "Identity"),
    *("Pad", "Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}
"""The operators that are affine, at least with some arguments, and so hide no error."""
_PIECEWISE_LINEAR = {"Abs", "GlobalMaxPool", "MaxPool", "PRelu", "ReduceMax", "ReduceMin", "Relu"}
_MAX_EXTENSIONS = 32


@dataclass
class Piece:
    """A part of one model. Each list is in the order of computation."""

    outputs: list[Tensor]
    inputs: list[Tensor]
    constants: list[Tensor]
    computed: list[Tensor]

    @property
    def nodes(self) -> list[OnnxNode]:
        return list(dict.fromkeys(tensor.node for tensor in self.computed if tensor.node))

    def value_inputs(self) -> set[Tensor]:
        """The inputs whose values, and not only whose sizes, reach the outputs."""
        needed = set(self.outputs)
        for tensor in reversed(self.computed):
            assert tensor.node is not None
            if tensor in needed and tensor.node.kind not in READS_ONLY_SIZES:
                needed.update(tensor.reads)
        return needed.intersection(self.inputs)


def trace_back(outputs: Iterable[Tensor], is_input: Callable[[Tensor], bool]) -> Piece:
    """The piece that computes these tensors from constants, and from those that `is_input`."""
    return _trace(list(outputs), is_input, lambda tensor: tensor.kind is Kind.CONSTANT)


def trace_constant(constant: Tensor) -> Piece:
    """The piece that computes a constant from stored tensors."""
    return _trace([constant], lambda _: False, lambda tensor: tensor.stored is not None)


def _trace(
    outputs: list[Tensor], is_input: Callable[[Tensor], bool], is_constant: Callable[[Tensor], bool]
) -> Piece:
    piece = Piece(outputs, [], [], [])
    seen = set(outputs)
    stack = list(seen)
    while stack:
        tensor = stack.pop()
        if is_constant(tensor):
            piece.constants.append(tensor)
        elif tensor.node is None or is_input(tensor):
            piece.inputs.append(tensor)
        else:
            piece.computed.append(tensor)
            stack += set(tensor.reads) - seen
            seen.update(tensor.reads)
    for found in (piece.inputs, piece.constants, piece.computed):
        found.sort(key=lambda tensor: tensor.position)
    return piece


@dataclass
class Region:
    """Two pieces, one of each model, that should compute the same outputs from the same inputs."""

    scope: Scope
    """The graph of the first model that holds the outputs."""
    first: Piece
    second: Piece
    inputs: list[Tensor]
    """The inputs of both pieces. A shared one is listed once, as the first model's tensor."""
    unchanged_constants: set[Tensor]
    """The constants of either piece that the other one has too."""
    unpaired_ifs: list[OnnxNode]
    """The changed Ifs whose arms are no regions of their own. A run takes only one of the arms."""

    @cached_property
    def has_layer(self) -> bool:
        return any(node.kind in LAYERS for node in self.first.nodes)

    @cached_property
    def precision(self) -> Precision:
        """The coarsest type of its data or, if that is not known, of its weights."""
        data = [*self.inputs, *self.first.computed, *self.second.computed]
        for tensors in (data, [*self.first.constants, *self.second.constants]):
            types = {tensor.dtype for tensor in tensors} & PRECISIONS.keys()
            if types:
                return coarsest(*(PRECISIONS[dtype] for dtype in types))
        return FLOAT32

    @cached_property
    def arguments(self) -> set[str]:
        """The names of the tensors that are not data, and so must keep their values.

        They are sizes, a Resize's scales, an exponent, and what those are computed from.
        """
        found = {tensor for tensor in self.inputs if tensor.kind is Kind.SIZE}
        for tensor in reversed([*self.first.computed, *self.second.computed]):
            assert tensor.node is not None
            if tensor.node.kind in READS_ONLY_SIZES:
                continue
            if tensor in found or tensor.kind is Kind.SIZE or tensor.node.kind == "Range":
                found.update(tensor.reads)
            elif tensor.node.kind in ("Pow", "Resize", "Upsample"):
                found.update(tensor.reads[1:])
        return {tensor.name for tensor in found}

    @cached_property
    def is_piecewise_linear(self) -> bool:
        """Whether it takes any values, and has no scale of its own as a Sigmoid has."""
        return _is_piecewise_linear([*self.first.computed, *self.second.computed])

    def may_saturate(self, output: Tensor) -> bool:
        """Whether an operator such as a Sigmoid leads to this output, in either model."""
        twin = self.second.outputs[self.first.outputs.index(output)]
        inputs = {*self.first.inputs, *self.second.inputs}
        return not _is_piecewise_linear(trace_back([output, twin], inputs.__contains__).computed)

    @property
    def name(self) -> str:
        """The name of its first node that the second model lacks: a BatchNorm, if there is one."""
        nodes = self.first.nodes
        if not nodes:
            return self.first.outputs[0].name
        kept = {node.name for node in self.second.nodes}
        gone = [node for node in nodes if node.name not in kept]
        norms = [node for node in gone if node.kind == "BatchNormalization"]
        return (norms or gone or nodes[-1:])[0].name


def _is_piecewise_linear(computed: Iterable[Tensor]) -> bool:
    kinds = {each.node.kind for each in computed if each.node and each.kind is Kind.DATA}
    return kinds <= LINEAR | _PIECEWISE_LINEAR


def find_regions(first: Graph, second: Graph) -> list[Region]:
    """The regions of two models with the same inputs and outputs, in the order of computation."""
    return _Finder(first, second).regions()


class _Finder:
    def __init__(self, first: Graph, second: Graph) -> None:
        self._first = first
        self._second = second
        self._scopes = dict(_matching_scopes(first.root, second.root))
        self._twins: dict[Tensor, Tensor] = {}
        """Maps each shared tensor to the other model's, in both directions."""
        for mine, theirs in self._scopes.items():
            self._share_names(mine, theirs)
        identities = Identities(first, second)
        self._numbers = identities.of
        identities.assign(self._twins)
        reused = self._reused_names()
        if reused:
            for tensor in reused:
                del self._twins[self._twins.pop(tensor)]
            identities.assign(self._twins)

    def _share_names(self, mine: Scope, theirs: Scope) -> None:
        for name, tensor in self._first.tensors[mine].items():
            twin = self._second.tensors[theirs].get(name)
            if twin is None:
                continue
            is_weight = tensor.kind is Kind.CONSTANT and twin.kind is Kind.CONSTANT
            if not is_weight or name in mine.outputs:
                self._twins[tensor] = twin
                self._twins[twin] = tensor

    def _changed(self, scope: Scope) -> list[Tensor]:
        """The shared tensors of one of the first model's graphs that the second computes anew."""
        return [
            tensor
            for tensor in self._first.tensors[scope].values()
            if tensor in self._twins and self._numbers[tensor] != self._numbers[self._twins[tensor]]
        ]

    def _reused_names(self) -> list[Tensor]:
        """The changed results of layers that no node reads in the same way in both models.

        Other tools fold a BatchNorm into a Conv and leave the Conv's result its old name. Such a
        name promises nothing, so the region goes on to the next shared tensor.
        """
        in_second = {self._numbers[tensor] for tensor in self._second.all_tensors()}
        read_alike = set()
        for tensor in self._first.all_tensors():
            if tensor.kind is Kind.DATA and self._numbers[tensor] in in_second:
                read_alike.update(tensor.reads)
        return [
            tensor
            for scope in self._scopes
            for tensor in self._changed(scope)
            if tensor.node
            and tensor.node.kind in LAYERS
            and tensor not in read_alike
            and tensor.name not in scope.outputs
        ]

    def regions(self) -> list[Region]:
        found = []
        for scope in self._scopes:
            found += [self._region(scope, outputs) for outputs in self._groups(scope)]
        return sorted(found, key=lambda region: region.first.outputs[0].position)

    def _groups(self, scope: Scope) -> list[list[Tensor]]:
        """The changed tensors, with those together that are computed from one unshared tensor."""
        leaders: dict[Tensor, Tensor] = {}

        def leader_of(tensor: Tensor) -> Tensor:
            while leaders[tensor] is not tensor:
                leaders[tensor] = leaders[leaders[tensor]]
                tensor = leaders[tensor]
            return tensor

        changed = self._changed(scope)
        for output in changed:
            leaders[output] = output
            stack = [*output.reads, *self._twins[output].reads]
            while stack:
                tensor = stack.pop()
                if tensor.kind is Kind.CONSTANT or tensor in self._twins:
                    continue
                if tensor in leaders:
                    leaders[leader_of(tensor)] = output
                else:
                    leaders[tensor] = output
                    stack += tensor.reads
        groups: dict[Tensor, list[Tensor]] = {}
        for output in changed:
            groups.setdefault(leader_of(output), []).append(output)
        return list(groups.values())

    def _region(self, scope: Scope, outputs: list[Tensor]) -> Region:
        first, second = self._pieces(outputs)
        theirs = (self._twins.get(tensor, tensor) for tensor in second.inputs)
        inputs = list(dict.fromkeys([*first.inputs, *theirs]))
        in_both = {self._numbers[tensor] for tensor in first.constants}
        in_both &= {self._numbers[tensor] for tensor in second.constants}
        constants = [*first.constants, *second.constants]
        unchanged = {tensor for tensor in constants if self._numbers[tensor] in in_both}
        unpaired_ifs = list(self._unpaired_ifs(first, second))
        return Region(scope, first, second, inputs, unchanged, unpaired_ifs)

    def _unpaired_ifs(self, first: Piece, second: Piece) -> Iterator[OnnxNode]:
        """The Ifs in the first piece, at any depth, whose data picks an arm that has no twin."""
        in_second = {self._numbers[tensor] for tensor in second.computed}
        stack = [tensor for tensor in first.computed if self._numbers[tensor] not in in_second]
        seen: set[OnnxNode] = set()
        while stack:
            tensor = stack.pop()
            node = tensor.node
            if node is None or node in seen:
                continue
            seen.add(node)
            unpaired = [body for body in node.bodies if body not in self._scopes]
            if unpaired and node.kind == "If":
                condition = self._first.find(tensor.scope, node.inputs[0])
                if condition.kind is Kind.DATA:
                    yield node
            for body in unpaired:
                stack += self._first.tensors[body].values()

    def _pieces(self, outputs: list[Tensor]) -> tuple[Piece, Piece]:
        """Both models' pieces, extended back until they start from the same, independent tensors.

        One model may read a shared tensor that the other one bypasses, as when a Pad has gone into
        one Conv and stays for another reader. That tensor must be computed, not made up.
        """
        computed = set(outputs)
        smallest = self._trace_both(outputs, computed)
        pieces = smallest
        for _ in range(_MAX_EXTENSIONS):
            mine = pieces[0].value_inputs()
            theirs = {self._twins.get(tensor, tensor) for tensor in pieces[1].value_inputs()}
            dependent = _linear_steps_between(mine | theirs, pieces[0].computed)
            one_sided = [tensor for tensor in mine ^ theirs if tensor.node]
            if dependent:
                computed.update(dependent)
            elif one_sided:
                computed.add(max(one_sided, key=lambda tensor: tensor.position))
            else:
                return pieces
            pieces = self._trace_both(outputs, computed)
        return smallest

    def _trace_both(self, outputs: list[Tensor], computed: set[Tensor]) -> tuple[Piece, Piece]:
        def is_input(tensor: Tensor) -> bool:
            twin = self._twins.get(tensor)
            if twin is None or tensor in computed or twin in computed:
                return False
            # Sizes must fit the data, so they are computed from it.
            kind = min(tensor.kind, twin.kind)
            return kind is Kind.DATA or (kind is Kind.SIZE and tensor.dtype in PRECISIONS)

        twins = [self._twins[tensor] for tensor in outputs]
        return trace_back(outputs, is_input), trace_back(twins, is_input)


def _linear_steps_between(inputs: set[Tensor], inner: list[Tensor]) -> set[Tensor]:
    """The tensors by which some inputs of a piece follow linearly from its other tensors."""
    if len(inputs) < 2:
        return set()
    earliest = min(tensor.position for tensor in inputs)

    def ends_search(tensor: Tensor) -> bool:
        assert tensor.node is not None
        return tensor.position <= earliest or tensor.node.kind not in LINEAR

    in_piece = inputs.union(inner)
    found: set[Tensor] = set()
    for tensor in trace_back(inputs, ends_search).computed:
        if any(read in in_piece or read in found for read in tensor.reads):
            found.add(tensor)
    return found.difference(inner)


def _matching_scopes(first: Scope, second: Scope) -> Iterator[tuple[Scope, Scope]]:
    """These two graphs, and the pairs of subgraphs that take and give the same names."""
    yield first, second
    for node in first.nodes:
        twin = second.producers.get(node.outputs[0]) if node.bodies and node.outputs else None
        if twin is None or twin.kind != node.kind:
            continue
        theirs = bodies_by_attribute(twin)
        for attribute, body in bodies_by_attribute(node).items():
            other = theirs.get(attribute)
            if other and other.inputs == body.inputs and other.outputs == body.outputs:
                yield from _matching_scopes(body, other)

"""Tell whether the paths through a model's code make and use a tensor alike.

A fold is planned on the recorded calls, and changes some tensors. It holds for every other call if
each of those tensors is made and used alike on every path. Here the layer's output is not:

    y = self.conv(x)
    return self.norm(y) if x.shape[0] > 1 else y

So each path gives each *port* a fingerprint. The ports are a submodule's input and output, and the
stored tensors. An input's fingerprint is the expression that computes it. An output's is all that
is computed from it, up to the next submodules. A port is *steady* if it has only one fingerprint,
and meets no opaque code and no number that a caller can choose, as in `y[:, start:]`.

In this file a run is the list of its operations, and `path` is that of the module that made it.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from enum import Enum, auto

from bnfold.torch.blocks.symbols import Kind, Operation
from bnfold.torch.forwards import OPERATORS

_CASTS = frozenset({"to", "type_as"})
_REPLAYABLE = (OPERATORS | {"truediv", "T", "dropout"}) - {"contiguous"}
"""The operators that leave the same record on every input. `contiguous` may leave none."""


class Side(Enum):
    INPUT = auto()
    OUTPUT = auto()
    STORED = auto()


Port = tuple[Side, str]
"""With the path of a module, or of a stored tensor."""


def _source_port(path: str, method: str, operation: Operation) -> Port | None:
    """The port by which a tensor comes into a module's code, if this operation is one."""
    if operation.kind is Kind.CALL:
        return Side.OUTPUT, operation.name
    if operation.kind is Kind.STORED:
        return Side.STORED, operation.name
    if operation.kind is Kind.ARGUMENT and operation.is_tensor and method == "forward":
        return Side.INPUT, path
    return None


def exposed_ports(path: str, method: str, run: Sequence[Operation]) -> Iterator[Port]:
    """The ports whose tensors reach opaque code, a caller's number, or another method's result."""
    exposed: set[Operation] = set()
    constants = _constants(run)
    for operation in reversed(run):
        is_open = any(not operand.is_tensor for operand in _parameters_of(operation))
        if operation in constants and operation.name in _CASTS:
            is_open = False  # as in self.weight.to(x.dtype)
        if operation.kind is Kind.RETURN:
            is_open = method != "forward"
        is_passed_on = operation in exposed and operation.kind is Kind.OPERATOR
        if is_open or is_passed_on or operation.kind is Kind.OPAQUE:
            exposed.update(operation.operands)

        port = _source_port(path, method, operation)
        if port and (operation in exposed or not operation.is_tensor):
            yield port


def _parameters_of(operation: Operation) -> Sequence[Operation]:
    """The operands that could be a bound, an axis or a factor. A layer's input is none of those."""
    is_layer = operation.name == "linear" or operation.name.startswith("conv")
    if operation.kind is Kind.CALL or (operation.kind is Kind.OPERATOR and is_layer):
        return operation.operands[1:]
    return operation.operands


def _constants(run: Sequence[Operation]) -> set[Operation]:
    """The operations that depend on stored tensors and on metadata alone."""
    found: set[Operation] = set()
    for operation in run:
        operands = [each for each in operation.operands if each.kind is not Kind.METADATA]
        is_derived = operation.kind is Kind.OPERATOR and operands and found.issuperset(operands)
        if operation.kind is Kind.STORED or is_derived:
            found.add(operation)
    return found


def fingerprints(
    path: str, method: str, run: Sequence[Operation], unsteady: Container[Port]
) -> dict[tuple[Port, bool], set[int]]:
    """The fingerprints of the ports in one run, apart for a module's own code and its callers'."""
    found: dict[tuple[Port, bool], set[int]] = defaultdict(set)
    # A tensor that no fold can change gets 0, since it does not matter how that one is made.
    values: dict[Operation, int] = {}
    expressions: dict[Operation, int] = {}
    for operation in run:
        operands = tuple(values[operand] for operand in operation.operands)
        expressions[operation] = hash((operation.name, operation.literals, operands))
        port = _source_port(path, method, operation)
        values[operation] = 0
        if port and port not in unsteady:
            is_argument = operation.kind is Kind.ARGUMENT
            values[operation] = hash((port, operation.name if is_argument else ""))
        elif operation.kind is Kind.OPERATOR and any(operands):
            values[operation] = expressions[operation]

        made = expressions[operation] if any(operands) else 0
        if operation.kind is Kind.CALL:
            found[(Side.INPUT, operation.name), False].add(made)
        elif operation.kind is Kind.RETURN and method == "forward":
            found[(Side.OUTPUT, path), True].add(made)

    readers: dict[Operation, set[int]] = defaultdict(set)
    for operation in reversed(run):
        future = hash(frozenset(readers[operation]))
        port = _source_port(path, method, operation)
        if port and (operation.kind is not Kind.STORED or readers[operation]):
            found[port, operation.kind is Kind.ARGUMENT].add(future)
        if operation.kind is not Kind.OPERATOR:
            future = 0
        for operand in operation.operands:
            readers[operand].add(hash((expressions[operation], future)))
    return found


def is_straight(runs: Sequence[Sequence[Operation]]) -> bool:
    """Whether all paths run the same operators, and the record of one call shows them all."""
    listings = set()
    for run in runs:
        constants = _constants(run)
        steps = [each for each in run if each.kind is not Kind.METADATA or each.is_tensor]
        numbers = {operation: number for number, operation in enumerate(steps)}
        for operation in steps:
            if operation.kind in (Kind.OPAQUE, Kind.MODULE, Kind.METADATA):
                return False
            if operation in constants and operation.name in _CASTS:
                continue
            if not all(operand.is_tensor for operand in operation.operands):
                return False
            is_listed = operation.name in _REPLAYABLE or operation in constants
            if operation.kind is Kind.OPERATOR and not is_listed:
                return False
            if operation.name.startswith("adaptive_") and "None" in operation.literals:
                return False  # None stands for the input's size
        listings.add(tuple((op.name, op.literals, *map(numbers.get, op.operands)) for op in steps))
    return len(listings) == 1


def called_modules(run: Sequence[Operation]) -> set[str]:
    return {operation.name for operation in run if operation.kind is Kind.CALL}


def computes(run: Sequence[Operation]) -> bool:
    """Whether a path runs a layer. Those that set up, convert or save weights do not."""
    sources: dict[Operation, set[Kind]] = {}
    mixed: set[Operation] = set()
    for operation in run:
        if operation.kind is Kind.CALL:
            return True
        kinds = {operation.kind}.union(*(sources[operand] for operand in operation.operands))
        sources[operation] = kinds
        has_weights = Kind.STORED in kinds or Kind.MODULE in kinds
        mixes = has_weights and Kind.ARGUMENT in kinds and operation.kind is not Kind.RETURN
        if mixes or not mixed.isdisjoint(operation.operands):
            mixed.add(operation)
    return bool(run) and run[-1].kind is Kind.RETURN and run[-1] in mixed


def is_part_of(runs: Sequence[Sequence[Operation]], others: Sequence[Sequence[Operation]]) -> bool:
    """Whether each of the runs calls some, but not all, of the submodules of one of the others."""
    return all(any(called_modules(run) < called_modules(other) for other in others) for run in runs)

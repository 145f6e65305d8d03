"""Tell whether the paths through a model's code make and use a tensor alike.

A fold is planned on the recorded calls, and changes some tensors. It holds for every other call if
each of those tensors is made and used alike on every path. Here the layer's output is not:

    y = self.conv(x)
    return self.norm(y) if x.shape[0] > 1 else y

A `Run` is one path through one method: a list of operations on symbols (`symbols.py`). A *port* is
where a tensor passes from one module's code to another's: a module's input, its output, or a
stored tensor. Each run gives each port a fingerprint. An input's is the expression that computes
it. An output's is all that is computed from it, up to the next submodules. A port *varies* if it
has several fingerprints, or if it is *exposed*: it meets code that was not followed (`OPAQUE`), or
a number that a caller picks, as in `y[:, n:]`.

An `Operation` has the earlier ones that it reads as `operands`, and the text of its other arguments
as `literals`. Its kind is `CALL` for a submodule, `STORED` for a parameter or buffer, and `MODULE`
for a submodule that is passed as an argument. These have their dotted path as `name`. `METADATA`
is a size, a dtype or the like. It `is_constant` if it comes from stored tensors and metadata alone.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from enum import Enum, auto

from bnfold.torch.blocks.symbols import Kind, Operation, Run
from bnfold.torch.forwards import OPERATORS

# OPERATORS are those that a generated forward may run. Symbols know some by other names.
_REPLAYABLE = (OPERATORS | {"truediv", "T", "dropout"}) - {"contiguous"}
"""The operators that are recorded alike on every input. `contiguous` is skipped on some inputs."""


# A module's own code and its caller's code each give its ports a fingerprint. They are kept apart.
_FROM_INSIDE = True
_FROM_CALLER = False


class Side(Enum):
    INPUT = auto()
    OUTPUT = auto()
    STORED = auto()


Port = tuple[Side, str]
"""A side, and the dotted path of the module or the stored tensor."""


def varying_ports(runs: Sequence[Run], known: set[Port], called: Container[str]) -> set[Port]:
    """The `known` ports, and those that vary in these runs. `called` are the modules that run."""
    varying = known.union(*(_exposed_ports(run, called) for run in runs))
    found: dict[tuple[Port, bool], set[frozenset[int]]] = defaultdict(set)
    for run in runs:
        for place, fingerprint in _fingerprints(run, varying).items():
            found[place].add(frozenset(fingerprint))
    return varying | {port for (port, _), fingerprints in found.items() if len(fingerprints) > 1}


def _incoming_port(run: Run, operation: Operation) -> Port | None:
    """The port by which a tensor comes into a module's code, if this operation is one."""
    if operation.kind is Kind.CALL:
        return Side.OUTPUT, operation.name
    if operation.kind is Kind.STORED:
        return Side.STORED, operation.name
    if operation.kind is Kind.ARGUMENT and operation.is_tensor and run.method == "forward":
        return Side.INPUT, run.path
    return None


def _exposed_ports(run: Run, called: Container[str]) -> Iterator[Port]:
    """The ports that vary whatever the other runs do. Exposure spreads back through operators."""
    exposed: set[Operation] = set()
    for operation in reversed(run.operations):
        is_passed_on = operation in exposed and operation.kind is Kind.OPERATOR
        if is_passed_on or _exposes_operands(run, operation):
            exposed.update(operation.operands)
        port = _incoming_port(run, operation)
        # A submodule that returns a tuple or the like has no single tensor to keep track of.
        if port and (operation in exposed or not operation.is_tensor):
            yield port

        for operand in operation.operands:
            owner = operand.name.rpartition(".")[0]
            if operand.kind is Kind.MODULE:  # other code may call it
                yield from ((Side.INPUT, operand.name), (Side.OUTPUT, operand.name))
            elif operand.kind is Kind.STORED and owner != run.path and owner in called:
                yield Side.STORED, operand.name  # both this code and the tensor's module read it


def _exposes_operands(run: Run, operation: Operation) -> bool:
    """Whether they meet opaque code, a number that can differ, or another method's caller."""
    if operation.kind is Kind.RETURN:
        return run.method != "forward"
    operands = operation.operands
    is_layer = operation.name == "linear" or operation.name.startswith("conv")
    if operation.kind is Kind.CALL or (operation.kind is Kind.OPERATOR and is_layer):
        operands = operands[1:]  # the input cannot be a bound, an axis or a factor
    takes_number = any(not operand.is_tensor for operand in operands)
    return operation.kind is Kind.OPAQUE or (takes_number and not _casts_constant(operation))


def _casts_constant(operation: Operation) -> bool:
    """Whether it is like `self.weight.to(x.dtype)`."""
    return operation.name in ("to", "type_as") and operation.is_constant


def _fingerprints(run: Run, varying: Container[Port]) -> dict[tuple[Port, bool], set[int]]:
    """The fingerprints in one run, by port and by whether it is seen from inside its module."""
    found: dict[tuple[Port, bool], set[int]] = defaultdict(set)
    # First pass: how each tensor is made. `expressions` hashes an operation with its operands'
    # `identities`. A tensor from a port is identified by that port, and a computed one by its
    # expression. One that no fold can change has the identity 0, however it is made.
    identities: dict[Operation, int] = {}
    expressions: dict[Operation, int] = {}
    for operation in run.operations:
        operands = tuple(identities[operand] for operand in operation.operands)
        expressions[operation] = hash((operation.name, operation.literals, operands))
        port = _incoming_port(run, operation)
        identities[operation] = 0
        if port and port not in varying:
            identities[operation] = hash((port, operation.name))
        elif operation.kind is Kind.OPERATOR and any(operands):
            identities[operation] = expressions[operation]

        made = expressions[operation] if any(operands) else 0
        if operation.kind is Kind.CALL:
            found[(Side.INPUT, operation.name), _FROM_CALLER].add(made)
        elif operation.kind is Kind.RETURN and run.method == "forward":
            found[(Side.OUTPUT, run.path), _FROM_INSIDE].add(made)

    # Second pass, backwards: how each tensor is used. `usage` hashes all that is computed from it.
    readers: dict[Operation, set[int]] = defaultdict(set)
    for operation in reversed(run.operations):
        usage = hash(frozenset(readers[operation]))
        port = _incoming_port(run, operation)
        if port and (operation.kind is not Kind.STORED or readers[operation]):
            is_from_inside = operation.kind is Kind.ARGUMENT
            found[port, is_from_inside].add(usage)
        if operation.kind is not Kind.OPERATOR:
            usage = 0  # what follows a submodule belongs to that one's output port
        for operand in operation.operands:
            readers[operand].add(hash((expressions[operation], usage)))
    return found


def run_same_operators(runs: Sequence[Run]) -> bool:
    """Whether all runs do the same, and the record of one real call shows all of that."""
    listings = set()
    for run in runs:
        # Merely reading a size computes nothing. Metadata that is a tensor is like `zeros_like(x)`.
        steps = [op for op in run.operations if op.kind is not Kind.METADATA or op.is_tensor]
        if not all(map(_is_replayable, steps)):
            return False
        numbers = {operation: number for number, operation in enumerate(steps)}
        listings.add(tuple((op.name, op.literals, *map(numbers.get, op.operands)) for op in steps))
    return len(listings) == 1


def _is_replayable(operation: Operation) -> bool:
    """Whether it is recorded as the same operator, with the same numbers, on every input."""
    if operation.kind in (Kind.OPAQUE, Kind.MODULE, Kind.METADATA):
        return False
    if not all(operand.is_tensor for operand in operation.operands):
        return _casts_constant(operation)
    if operation.name.startswith("adaptive_") and "None" in operation.literals:
        return False  # None stands for the input's size
    is_listed = operation.name in _REPLAYABLE or operation.is_constant
    return is_listed or operation.kind is not Kind.OPERATOR


def state_dicts_computed_with(run: Run) -> list[str]:
    """The modules whose state dict may meet the caller's data, as in `x @ state["weight"]`."""
    for operation in run.operations:
        is_computed = operation.kind in (Kind.OPERATOR, Kind.CALL)
        if is_computed and {Kind.STATE_DICT, Kind.ARGUMENT} <= operation.origins:
            return [each.name for each in run.operations if each.kind is Kind.STATE_DICT]
    return []


def runs_a_layer(run: Run) -> bool:
    """Whether it calls a submodule, or returns what it has computed from weights and arguments.

    A path that only sets up, converts or saves weights does neither.
    """
    has_returned = run.operations and run.operations[-1].kind is Kind.RETURN
    for result in run.operations[-1].operands if has_returned else ():
        # `origins` holds the kinds of all operations that went into it.
        if Kind.ARGUMENT in result.origins and result.origins & {Kind.STORED, Kind.MODULE}:
            return True
    return bool(run.called_modules)

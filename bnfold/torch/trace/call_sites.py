"""Tell which arguments of a PyTorch function are the same on every call, from the Python code that called it.

A number carries no sign of where it came from, so the code is read instead. A literal, a global and a module's
attribute are fixed. Any other expression is *loose*: it may hold a size, a value or an argument of `forward`.
"""

import dis
import sys
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType

_WRAPPERS = (
    "bnfold.torch.",
    "torch.overrides",
    "torch.nn.functional",
    "torch.functional",
    "torch._",
)
_PADDING = ("PRECALL", "KW_NAMES", "EXTENDED_ARG", "PUSH_NULL", "NOP")
_CALLS = ("CALL", "CALL_KW", "PRECALL")
_LOOKUPS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_PURE = ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_", "LIST_", "UNARY_", "BINARY_", *_PADDING)
_SPREAD = ("size", "shape", "repeats", "dims")
"""List arguments that Python may also pass as separate numbers, as in `x.view(2, 3)`."""

Steps = list[dis.Instruction]
Key = int | str


@dataclass(frozen=True)
class Site:
    function: str
    loose: frozenset[Key] | None
    """The positions and keywords of the loose arguments. None where the code cannot be read."""

    def loose_names(self, operator: str, names: list[str]) -> set[str]:
        """The names of the loose arguments of an aten operator that the function ran."""
        if self.loose is None:
            return set(names)
        keys = self.loose - {0}  # as a rule the tensor itself
        if self.function == "__getitem__" and keys:
            return set(names) - {"dim"}
        if spread := [position for position, name in enumerate(names[:2]) if name in _SPREAD]:
            keys = frozenset(min(key, spread[0]) if isinstance(key, int) else key for key in keys)
        found = {
            names[key] if isinstance(key, int) and key < len(names) else str(key) for key in keys
        }
        is_same = self.function.removesuffix("_") == operator and found.issubset(names)
        return (
            found.union(names[:1] if 0 in self.loose else ())
            if is_same or not found
            else set(names)
        )


def current_site(function: str, is_method: bool, modules: Container[int]) -> Site:
    """Reads the calling line. Attributes are fixed only on the model's own modules, whose ids are in `modules`."""
    caller: FrameType = sys._getframe(1)
    while caller.f_back and caller.f_globals.get("__name__", "").startswith(_WRAPPERS):
        caller = caller.f_back
    operands = _operands(caller.f_code, caller.f_lasti, is_method)
    if operands is None:
        return Site(function, None)
    variables = caller.f_locals

    def is_fixed(names: frozenset[str] | None) -> bool:
        return names is not None and all(id(variables.get(name)) in modules for name in names)

    return Site(function, frozenset(key for key, names in operands.items() if not is_fixed(names)))


@lru_cache(maxsize=1024)
def assigned_names(code: CodeType) -> frozenset[str]:
    """The attributes and globals that the code sets."""
    steps = dis.get_instructions(code)
    return frozenset(step.argval for step in steps if step.opname in ("STORE_ATTR", "STORE_GLOBAL"))


@lru_cache(maxsize=4096)
def _operands(
    code: CodeType, offset: int, is_method: bool
) -> Mapping[Key, frozenset[str] | None] | None:
    """The variables behind each operand of the instruction at `offset`, or None for an operand that does more."""
    steps = list(dis.get_instructions(code))
    end = max(index for index, step in enumerate(steps) if step.offset <= offset)
    last = steps[end]
    # Since Python 3.12, the call in `f(0 if n else 1)` may be copied into both arms, each with its literal.
    if (
        last.is_jump_target
        or sum((step.opname, step.positions) == (last.opname, last.positions) for step in steps) > 1
    ):
        return None
    steps = steps[:end]
    keys = _keys(last, steps, code, is_method)
    if keys is None:
        return None
    found: dict[Key, frozenset[str] | None] = dict.fromkeys(keys)
    for key in reversed(keys):
        if (operand := _pop_expression(steps)) is None:
            return found
        found[key] = _variables(operand, assigned_names(code))
        if operand[-1].is_jump_target:  # the operand before it branches
            return found
    if last.opname.startswith("BINARY"):
        return found
    callee = next((step for step in reversed(steps) if step.opname not in _PADDING), None)
    return (
        found if callee and callee.opname in _LOOKUPS else None
    )  # a local function may hold numbers of its own


def _keys(last: dis.Instruction, steps: Steps, code: CodeType, is_method: bool) -> list[Key] | None:
    """The position or keyword of each operand on the stack. Takes the steps that only name keywords off `steps`."""
    if last.opname == "BINARY_SLICE":
        return [1, 2]
    if last.opname == "BINARY_SUBSCR" or last.argrepr == "[]":
        is_spelled_out = steps[-1].opname.startswith(("BUILD_", "LOAD_CONST", "LOAD_SMALL_INT"))
        return [1] if is_spelled_out else None
    if last.opname not in _CALLS:
        return None
    keywords: tuple[str, ...] = steps.pop().argval if last.opname.endswith("_KW") else ()
    while steps[-1].opname in ("PRECALL", "KW_NAMES", "EXTENDED_ARG"):
        if (step := steps.pop()).is_jump_target:
            return None
        if step.opname == "KW_NAMES":
            keywords = code.co_consts[step.arg or 0]
    return [*range(is_method, is_method + last.argval - len(keywords)), *keywords]


def _pop_expression(steps: Steps) -> Steps | None:
    """Takes the instructions of the last expression off `steps`, and returns them. None if they branch."""
    taken: Steps = []
    depth = 0
    while depth < 1:
        if not steps or (taken and taken[-1].is_jump_target) or "JUMP" in steps[-1].opname:
            return None
        step = steps.pop()
        if step.opname.count("FAST") == 2:  # two instructions in one, since Python 3.13
            first = "STORE_FAST" if step.opname.startswith("STORE") else "LOAD_FAST"
            second = "STORE_FAST" if step.opname.endswith("STORE_FAST") else "LOAD_FAST"
            halves = zip((first, second), step.argval, strict=True)
            steps += [
                step._replace(opname=op, opcode=dis.opmap[op], arg=0, argval=name)
                for op, name in halves
            ]
            continue
        taken.append(step)
        depth += dis.stack_effect(step.opcode, step.arg)
    while steps and steps[-1].opname == "EXTENDED_ARG":
        taken.append(steps.pop())
    return taken if depth == 1 else None


def _variables(operand: Steps, assigned: Container[str]) -> frozenset[str] | None:
    names = set()
    for step in operand:
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            names.add(step.argval)
        elif (
            step.argval in assigned
            if step.opname in _LOOKUPS
            else not step.opname.startswith(_PURE)
        ):
            return None
    return frozenset(names)

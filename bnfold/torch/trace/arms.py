"""Read what the arms of a Python branch can reach, since the trace shows only the arm that ran."""

import dis
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from bnfold.torch.model.private import children_of
from bnfold.torch.model.tensors import tensors_in

BETWEEN = ("TO_BOOL", "COPY", "SWAP", "EXTENDED_ARG", "UNARY_NOT")
"""Instructions that may stand between a comparison and its jump."""
_STATEMENT_ENDS = ("STORE_", "POP_TOP", "RETURN_", "RAISE_", "JUMP_BACKWARD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")

Steps = list[dis.Instruction]


@dataclass
class Reach:
    tensors: list[Tensor] = field(default_factory=list)
    modules: list[nn.Module] = field(default_factory=list)
    """Those that an arm may call, or take weights from."""
    steers_later_code: bool = False
    """An arm may leave a flag, a number or a function behind, which code after the branch acts on."""


class _Arms(NamedTuple):
    steps: Steps
    is_statement: bool
    is_last: bool = False
    """No code of the function runs after these steps."""


def reach_of(caller: FrameType) -> Reach:
    """For the branch whose condition `caller` is working out."""
    (steps, is_statement, is_last), variables, reach = (
        _arms(caller.f_code, caller.f_lasti),
        caller.f_locals,
        Reach(),
    )
    reach.steers_later_code = not is_statement
    for position, step in enumerate(steps):
        names = (
            step.argval if isinstance(step.argval, tuple) else (step.argval,)
        )  # two in one, since Python 3.13
        if step.opname.startswith("STORE_"):
            is_harmless = is_last or isinstance(variables.get(names[0]), Tensor)
            reach.steers_later_code |= "FAST" not in step.opname or not is_harmless
        elif step.opname.startswith("RETURN_"):
            reach.steers_later_code |= (
                "CONST" in step.opname or steps[position - 1].opname in _CONSTANTS
            )
        for name in names if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF" else ():
            if isinstance(item := variables.get(name), nn.Module):
                reach.modules += _modules_meant(
                    item, steps[position + 1 :] if name == names[-1] else [], name
                )
            else:
                reach.tensors += tensors_in(item)
                reach.modules += [part for part in _items(item) if isinstance(part, nn.Module)]
    return reach


def _items(item: Any) -> Any:
    return (
        item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
    )


def _modules_meant(module: nn.Module, after: Steps, variable: str) -> list[nn.Module]:
    """Follows an expression such as `self.stem[0]`. Where it cannot be followed, all parts of the module count."""
    for step in after:
        if step.opname == "STORE_ATTR":
            return []
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval not in children_of(module):
            if hasattr(type(module), step.argval):  # a method or a property
                return list(module.modules())
            return [module] if isinstance(getattr(module, step.argval, None), Tensor) else []
        if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            is_called = type(module).forward is not nn.Module.forward and variable != "self"
            is_indexed = step.opname in (*_CONSTANTS, "GET_ITER") or _is_index(
                after[after.index(step) :]
            )
            return [module] if is_called and not is_indexed else list(module.modules())
        module, variable = children_of(module)[step.argval] or module, step.argval
    return list(module.modules())


def _is_index(steps: Steps) -> bool:
    return len(steps) > 1 and (steps[1].opname == "BINARY_SUBSCR" or steps[1].argrepr == "[]")


@lru_cache(maxsize=1024)
def _arms(code: CodeType, offset: int) -> _Arms:
    """The instructions from the jump to where the arms meet. If one leaves the function or the loop, all the rest."""
    rest = [step for step in dis.get_instructions(code) if step.offset >= offset]
    rest = rest[1:] if rest and rest[0].opname in ("COMPARE_OP", "CONTAINS_OP") else rest
    jump = next((step for step in rest if step.opname not in BETWEEN), None)
    if jump is None or "_IF_" not in jump.opname or jump.argval < jump.offset:
        return _Arms(rest, is_statement=False)
    end, found = jump.argval, list[dis.Instruction]()
    for step in rest[rest.index(jump) + 1 :]:
        if step.offset >= end:
            break
        found.append(step)
        is_jump = step.opcode in dis.hasjrel
        if step.opname.startswith("RETURN_") or (is_jump and step.argval < jump.offset):
            end = len(code.co_code)
        elif is_jump:
            end = max(end, step.argval)
    is_last = end == len(code.co_code) and not any("BACKWARD" in step.opname for step in found)
    return _Arms(found, bool(found) and found[-1].opname.startswith(_STATEMENT_ENDS), is_last)

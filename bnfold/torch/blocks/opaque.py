"""Bound what code that is not followed can do with the modules that a method hands to it.

    def features(self, x):
        return Extractor(self.stem)(x)

A `Run` of this method on symbols does not enter `Extractor`. It only writes down an `OPAQUE`
operation with the operand "stem". That code may then get at whatever it mentions, which are its
*names* (`names.py`). If these include "conv", then `stem.conv` must take and return what it did.
"""

import re
from collections.abc import Mapping

from torch import nn

from bnfold.torch.blocks.names import CHILD_ACCESSORS, helper_methods, names_in_object, reachable
from bnfold.torch.blocks.ports import runs_a_layer
from bnfold.torch.blocks.sandbox import Attribute
from bnfold.torch.blocks.symbols import Kind, Run

_HOOKS = re.compile(r"register_\w*hook")
_SWITCHES = frozenset({"train", "apply"})
"""These methods of a module can change how every module inside it behaves."""


def within_reach(
    run: Run, modules: Mapping[str, nn.Module]
) -> tuple[set[nn.Module], set[Attribute]]:
    """The modules that the run's opaque code may call or change, and the attributes it may set."""
    operations = run.operations
    if run.method != "forward" and not runs_a_layer(run):
        # It only sets the model up or saves it. Of that, just a hook sees later calls.
        operations = [each for each in operations if _HOOKS.fullmatch(each.name)]

    given = []
    texts = []
    is_before_a_call = False
    for operation in reversed(operations):
        is_before_a_call |= operation.kind is Kind.CALL
        is_late_switch = operation.name in _SWITCHES and not is_before_a_call
        if operation.kind is Kind.OPAQUE and not is_late_switch:  # that cannot change this result
            given += [modules[each.name] for each in operation.operands if each.kind is Kind.MODULE]
            texts += [operation.name, operation.literals]
    if not given:
        return set(), set()

    # A name may also reach the code as a string, or be read from an object that the code returns.
    words = frozenset(re.findall(r"\w+", " ".join(texts)))
    names = words.union(*map(names_in_object, run.opaque_code))
    parts = {part for module in set(given) for part in (module, *reachable(module, names))}
    for part in list(parts):
        kind: type = type(part)
        if names & (CHILD_ACCESSORS | _SWITCHES | helper_methods(kind)):
            parts.update(part.modules())
    settings = names - vars(nn.Module()).keys()
    return parts, {(id(part), name) for part in parts for name in settings & vars(part).keys()}

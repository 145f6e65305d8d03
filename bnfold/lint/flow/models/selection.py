"""Layers that code picks out of a model by their type."""

from __future__ import annotations

import ast
from functools import lru_cache

from bnfold.lint.flow.values import Call, Thing
from bnfold.lint.source import Source, walk


def narrowed_by_type(call: Call) -> Call:
    """A layer that is collected under a test of its type no longer stands for all of its model's layers."""
    layer = call.get(0)
    if not (isinstance(layer, Thing) and layer.name == "[]" and layer.root.is_module):
        return call
    if call.site.node not in _calls_on_tested_types(call.site.source):
        return call
    chosen = Thing(layer.tags)
    chosen.name, chosen.parent, chosen.is_chosen_by_type = layer.name, layer.parent, True
    return Call(call.site, [chosen], {})


@lru_cache(maxsize=8)
def _calls_on_tested_types(source: Source) -> set[ast.AST]:
    """The calls such as `found.append(x)` that stand under `if isinstance(x, ...)` or `if type(x) == ...`."""
    found: set[ast.AST] = set()
    for branch in walk(source.tree):
        if isinstance(branch, ast.If) and (tested := _subject_of_type_test(branch.test)):
            calls = (
                node
                for node in walk(*branch.body)
                if isinstance(node, ast.Call) and len(node.args) == 1
            )
            found.update(call for call in calls if ast.dump(call.args[0]) == ast.dump(tested))
    return found


def _subject_of_type_test(test: ast.expr) -> ast.expr | None:
    if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq | ast.Is | ast.In):
        test = test.left
    if (
        isinstance(test, ast.Call)
        and getattr(test.func, "id", "") in ("isinstance", "type")
        and test.args
    ):
        return test.args[0]
    return None

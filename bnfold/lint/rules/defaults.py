"""Decide whether a call in a method stands behind a setting that is off by default.

def __init__(self, by_row=False):
    self.by_row = by_row

def forward(self, x):
    if self.by_row:
        x = F.dropout(x, training=True)  # Never runs, unless someone passes `by_row`.
"""

from __future__ import annotations

import ast

from bnfold.lint.flow.models.reach import chance_of
from bnfold.lint.flow.values import Risk, Thing, Usual
from bnfold.lint.source import Source, children, walk
from bnfold.lint.vocabulary import last_name


def is_off_by_default(
    source: Source, cls: ast.ClassDef, method: ast.FunctionDef, call: ast.Call
) -> bool:
    conditions = []
    node: ast.AST = method
    while node is not call:
        inner = next(child for child in children(node) if call in walk(child))
        if isinstance(node, ast.If) and inner is not node.test:
            conditions.append((node.test, inner in node.body))
        elif isinstance(node, ast.IfExp) and inner is not node.test:
            conditions.append((node.test, inner is node.body))
        node = inner
    if not conditions:
        return False
    return chance_of(_default_instance(source, cls), tuple(conditions)) is not Risk.KNOWN


def _default_instance(source: Source, cls: ast.ClassDef) -> Thing:
    instance = Thing()
    for init in cls.body:
        if not (isinstance(init, ast.FunctionDef) and init.name == "__init__"):
            continue
        names = [parameter.arg for parameter in init.args.args[1:]]
        defaults = dict(zip(reversed(names), reversed(init.args.defaults), strict=False))
        for parameter, default in zip(init.args.kwonlyargs, init.args.kw_defaults, strict=True):
            if default:
                defaults[parameter.arg] = default
        for call in walk(source.tree):
            if isinstance(call, ast.Call) and last_name(call.func) == cls.name:
                given = [*zip(names, call.args, strict=False)]
                given += [(keyword.arg or "", keyword.value) for keyword in call.keywords]
                for name, value in given:
                    if name in defaults and ast.dump(value) != ast.dump(defaults[name]):
                        del defaults[name]
        for statement in init.body:
            if not isinstance(statement, ast.Assign):
                continue
            targets = getattr(statement.targets[0], "elts", statement.targets)
            values = getattr(statement.value, "elts", [statement.value])
            for target, value in zip(targets, values, strict=False):
                default = defaults.get(getattr(value, "id", ""))
                if isinstance(default, ast.Constant):
                    instance.attributes[last_name(target)] = Usual(default.value)
    return instance

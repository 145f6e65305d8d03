"""The models that a project defines, as evidence about one that it picks at run time."""

from __future__ import annotations

import ast
import os
import re

from bnfold.lint.discovery import ancestors
from bnfold.lint.flow.project import Project
from bnfold.lint.source import Site, walk
from bnfold.lint.vocabulary import last_name

_MIN_SHARE = 0.6
_WEIGHTED_LAYER = re.compile(r"nn\.(?:Conv|Linear|LSTM|GRU|Transformer|BatchNorm|Dropout)\w*\(")
_MODE_LAYER = re.compile(
    r"(?m)^(?![ \t]*(?:if|elif|import|from) )[^#\n]*(?:nn|F)\."
    r"(BatchNorm\dd|[dD]ropout(?:\dd)?|(?:LSTM|GRU)(?=\([^()]*dropout=(?!0\.?0?[,)])))\b"
)


def typical_layer(project: Project, user: str) -> tuple[str, Site] | None:
    """A layer that depends on the mode, if most of the files nearest to `user` that define a model have one."""
    defining = {
        path: text
        for path, text in project.texts_around(user).items()
        if "def forward" in text and _WEIGHTED_LAYER.search(text)
    }
    for folder in ancestors(os.path.dirname(user)):
        if near := sorted(path for path in defining if path.startswith(os.path.join(folder, ""))):
            break
    found = [(path, match) for path in near if (match := _MODE_LAYER.search(defining[path]))]
    if len(found) < _MIN_SHARE * len(near):
        return None
    for path, match in found:
        source = project.try_read(path)
        nodes = [node for node in walk(source.tree) if isinstance(node, ast.Attribute)] if source else []
        named = [node for node in nodes if last_name(node) == match[1]]
        if source and named:
            return match[1], Site(source, min(named, key=lambda node: node.lineno))
    return None

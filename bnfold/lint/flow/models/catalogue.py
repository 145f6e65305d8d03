"""The models that a project defines, as evidence about one that it picks at run time."""

from __future__ import annotations

import ast
import os
import re

from bnfold.lint.discovery import ancestors
from bnfold.lint.flow.project import Project
from bnfold.lint.flow.relevance import switches_modes
from bnfold.lint.source import Site, walk
from bnfold.lint.vocabulary import last_name

_MIN_SHARE = 0.6
_WEIGHTED_LAYER = re.compile(r"nn\.(?:Conv|Linear|LSTM|GRU|Transformer|BatchNorm|Dropout)\w*\(")
_MODE_LAYER = re.compile(
    r"(?m)^(?![ \t]*(?:if|elif|import|from) )[^#\n]*(?:nn|F)\."
    r"(BatchNorm\dd|[dD]ropout(?:\dd)?|(?:LSTM|GRU)(?=\([^()]*dropout=(?!0\.?0?[,)])))\b"
)
_CALLS_A_PART = re.compile(r"\bself(?:\.\w+)?\(")


def only_runs_layers(project: Project, user: str, method: str) -> bool:
    """Whether the project's models have this method, and all that have it call a part and switch no mode."""
    start = f"def {method}(self"
    definition = re.compile(rf"(?m)^( +){re.escape(start)}.*((?:\n(?:\1[ )].*)?)*)")
    texts = [text for text in project.texts_around(user).values() if start in text]
    bodies = [match[2] for text in texts for match in definition.finditer(text)]
    is_of_models = bool(bodies) and all("def forward" in text for text in texts)
    return is_of_models and all(
        _CALLS_A_PART.search(body) and not switches_modes(body) for body in bodies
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
        nodes = (
            [node for node in walk(source.tree) if isinstance(node, ast.Attribute)]
            if source
            else []
        )
        named = [node for node in nodes if last_name(node) == match[1]]
        if source and named:
            return match[1], Site(source, min(named, key=lambda node: node.lineno))
    return None

"""Tell from their text which files and functions are worth running. Most code never touches a model."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable
from functools import lru_cache

from bnfold.lint.flow.values import Class, Function
from bnfold.lint.source import Source

_SIGNS_OF_PYTORCH = (
    "timm",
    "state_dict",
    "pretrained",
    "checkpoint",
    ".eval",
    ".cuda(",
    ".backward(",
)
_OTHER_FRAMEWORK = r"(?m)^\s*(?:import|from) (?:paddle|tensorflow|keras|mxnet|mindspore|jittor|chainer|jax|mlx|oneflow)"

# Each pattern starts with a literal, which the regex engine finds many times faster than an alternation.
_SWITCHES = (r"\.eval\b(?!_)", r"\.train\b(?!_)", r"\.training = ")
_MANAGES = (*_SWITCHES, r"load_state_dict\(", r"\.backward\(", r"jit\.trace", r"\.export\(")
_RUNS = (r"\.train\(", r"\.backward\(", r"no_grad", r"inference_mode\(", r"\b(?:model|net)\(")
_PRETRAINED = (r"pretrained=[\"'T]", r"weights=[\"'A-Zm]")
_MAKES_OR_RUNS = (
    *_MANAGES,
    r"no_grad",
    r"inference_mode",
    r"\.load\((?<!json\.load\()(?<!np\.load\()",
    r"load_\w*(?:model|net|checkpoint|ckpt|weight)\w*\(",
    *_PRETRAINED,
    r"time\(\)",
    r"perf_counter",
    r"models\.\w+\(",
    r"self(?:\.forward)?\(",
    r"odel(?:_?[a-zA-Z0-9]{0,4}|\.forward)\(",
    r"net(?<![a-zA-Z]net)(?:work)?_?[A-Z0-9]*(?:\.forward)?\(",
)
_MAY_MAKE = (
    r"(?i)model|net|nn\.|torch\.load|pretrained|backbone|coder|\.eval|time\(|parse_args",
    r"\]\(|return [A-Z]\w+\(",
)
_PROSE = r'(?s)""".*?"""|\#[^\n]*'


def may_use_pytorch(text: str) -> bool:
    if "torch" in text:
        return True
    return any(sign in text for sign in _SIGNS_OF_PYTORCH) and not re.search(_OTHER_FRAMEWORK, text)


def is_test_file(source: Source) -> bool:
    """Whether a file holds unit tests. Many a `test_model.py` is a script that scores a model instead."""
    *folders, name = source.path.split(os.sep)
    if folders[-1] == "tests" and source.mentions(r"(?m)^(?:import|from) (?:pytest|unittest)"):
        return True
    if "def test" not in source.text or not re.search(r"(?i)test", f"{name} {folders[-1]}"):
        return False
    if source.mentions(r"(?m)^\s*(?:import|from) (?:pytest|unittest)|^class \w*Test|self\.assert"):
        return True
    return "tests" in folders[-3:] or (
        source.mentions(r"(?m)^def test_") and not source.mentions("__main__|argparse")
    )


def touches_models(text: str) -> bool:
    return _has_any(_MAKES_OR_RUNS, text)


def manages_modes(text: str) -> bool:
    return _has_any(_MANAGES, text)


def switches_modes(text: str) -> bool:
    return _has_any(_SWITCHES, text)


def _has_any(patterns: Iterable[str], text: str) -> bool:
    found = [pattern for pattern in patterns if re.search(pattern, text)]
    code = re.sub(_PROSE, "", text) if found else ""
    return any(re.search(pattern, code) for pattern in found)


def worth_running(
    definitions: list[Function | Class], model_names: set[str]
) -> list[Function | Class]:
    """Those that touch a model, name a variable that holds one, or name another definition that is worth running."""
    nodes = {item: item.node for item in definitions if not isinstance(item.node, ast.Lambda)}
    nodes = {item: node for item, node in nodes.items() if not _is_zoo_factory(node)}
    texts = {item: item.scope.source.text_of(node) for item, node in nodes.items()}
    chosen = {item for item, text in texts.items() if touches_models(text)}
    # Merely building an untrained module is no mistake, and model zoos do it hundreds of times in a file.
    modules = {item for item in nodes if "forward" in getattr(item, "methods", ())}
    nodes = {
        item: node
        for item, node in nodes.items()
        if item not in modules or _has_any(_PRETRAINED, texts[item])
    }
    names = model_names | {nodes[item].name for item in chosen if item in nodes}
    while names:
        found = [
            item
            for item in texts
            if item not in chosen and not names.isdisjoint(words_in(texts[item]))
        ]
        chosen.update(found)
        names = {nodes[item].name for item in found if item in nodes}
    return [item for item in definitions if item in chosen]


def _is_zoo_factory(node: ast.stmt) -> bool:
    """Whether a function only builds a model, like `resnet50(pretrained=False)`. It is run only where called."""
    if (
        not isinstance(node, ast.FunctionDef)
        or not node.args.kwarg
        or not isinstance(node.body[-1], ast.Return)
    ):
        return False
    takes_weights = any(
        arg.arg in ("pretrained", "weights") for arg in [*node.args.args, *node.args.kwonlyargs]
    )
    return takes_weights and not any(
        isinstance(statement, ast.For | ast.While | ast.With) for statement in node.body
    )


@lru_cache(maxsize=4096)
def words_in(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))


@lru_cache(maxsize=4096)
def runs_models(node: ast.stmt | ast.Lambda, source: Source) -> bool:
    """Whether a function's own text trains or evaluates."""
    return _has_any(_RUNS, source.text_of(node))


@lru_cache(maxsize=4096)
def speaks_of_models(node: ast.stmt, source: Source) -> bool:
    """Whether a function in another file may make a model, though it is given none."""
    return any(re.search(pattern, source.text_of(node)) for pattern in _MAY_MAKE)

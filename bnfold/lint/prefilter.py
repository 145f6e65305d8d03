"""Tell from their text which files and functions are worth the linter's time.

The linter finds train/eval mistakes by abstract interpretation. Most code never touches a model,
and a regular expression sees that far faster. Reading too much only costs time, while skipping too
much can hide a mistake. A `Source` is a file's path and text.
"""

import os
import re
from collections.abc import Iterable
from functools import lru_cache

from bnfold.lint.source import Source

_SIGNS_OF_PYTORCH = r"timm|state_dict|pretrained|checkpoint|\.eval|\.cuda\(|\.backward\("
_OTHER_FRAMEWORK = (
    r"(?m)^\s*(?:import|from) "
    r"(?:paddle|tensorflow|keras|mxnet|mindspore|jittor|chainer|jax|mlx|oneflow)"
)
_COMMENT_OR_DOCSTRING = r'(?s)""".*?"""|\#[^\n]*'

# The patterns are searched one by one, since a leading literal is found many times faster than an
# alternation. That is why `odel` stands for `model` and `Model`, and look-behinds come second.
_SWITCHES = (r"\.eval\b(?!_)", r"\.train\b(?!_)", r"\.training = ")
_MANAGES = (*_SWITCHES, r"load_state_dict\(", r"\.backward\(", r"jit\.trace", r"\.export\(")
_RUNS = (r"\.train\(", r"\.backward\(", r"no_grad", r"inference_mode\(", r"\b(?:model|net)\(")
_PRETRAINED = (r"pretrained=[\"'T]", r"weights=[\"'A-Zm]")  # `="a"`, `=True`, `=models.X`.
# `torch.load(` and `load_checkpoint(`, but not `json.load(` or `np.load(`.
_LOADS = (
    r"\.load\((?<!json\.load\()(?<!np\.load\()",
    r"load_\w*(?:model|net|checkpoint|ckpt|weight)\w*\(",
)
# `models.resnet18(`, `self(`, `model_ft(` and `netG(`, but not `resnet(`.
_CALLS_A_MODEL = (
    r"models\.\w+\(",
    r"self(?:\.forward)?\(",
    r"odel(?:_?[a-zA-Z0-9]{0,4}|\.forward)\(",
    r"net(?<![a-zA-Z]net)(?:work)?_?[A-Z0-9]*(?:\.forward)?\(",
)
_INFERENCE = (r"no_grad", r"inference_mode", r"time\(\)", r"perf_counter")
_TOUCHES = (*_MANAGES, *_INFERENCE, *_LOADS, *_PRETRAINED, *_CALLS_A_MODEL)
# A telling word, a call such as `table[key]()`, or `return Class()`.
_MAY_MAKE = (
    r"(?i:model|net|nn\.|torch\.load|pretrained|backbone|coder|\.eval|time\(|parse_args)"
    r"|\]\(|return [A-Z]\w+\("
)


def may_use_pytorch(source: Source) -> bool:
    """Whether a file names torch, or shows signs of it and imports no other framework."""
    if "torch" in source.text:
        return True
    return source.mentions(_SIGNS_OF_PYTORCH) and not source.mentions(_OTHER_FRAMEWORK)


def is_test_file(source: Source) -> bool:
    """Whether a file holds unit tests, which may well use a mode on purpose.

    The name alone does not tell, since many a `test_model.py` scores a model.
    """
    *folders, name = source.path.split(os.sep)
    if folders[-1] == "tests" and source.mentions(r"(?m)^(?:import|from) (?:pytest|unittest)"):
        return True
    if "def test" not in source.text or "test" not in f"{name} {folders[-1]}".lower():
        return False
    if source.mentions(r"(?m)^\s*(?:import|from) (?:pytest|unittest)|^class \w*Test|self\.assert"):
        return True
    if "tests" in folders[-3:]:
        return True
    return source.mentions(r"(?m)^def test_") and not source.mentions("__main__|argparse")


def touches_models(text: str) -> bool:
    """Whether the code may make, load, switch, run, time or export a model."""
    return _has_any(_TOUCHES, text)


def manages_modes(text: str) -> bool:
    """Whether the code switches a mode, loads weights, trains or exports."""
    return _has_any(_MANAGES, text)


@lru_cache(maxsize=4096)
def switches_modes(text: str) -> bool:
    """Whether the code mentions `.train` or `.eval`, or assigns `.training`."""
    return _has_any(_SWITCHES, text)


@lru_cache(maxsize=4096)
def trains_or_evaluates(function: str) -> bool:
    """Whether a function's text trains, turns gradients off, or calls a `model` or `net`."""
    return _has_any(_RUNS, function)


@lru_cache(maxsize=4096)
def may_make_a_model(function: str) -> bool:
    """Whether a function may build or load a model, or else parse options or read a clock.

    If it cannot, and is given nothing that concerns a model, the interpreter does not step into it.
    """
    return re.search(_MAY_MAKE, function) is not None


def is_untrained_module(text: str) -> bool:
    """Whether this is a class that has a `forward` and asks for no pretrained weights.

    Building such a class is no mistake, and model zoos do it hundreds of times in a file.
    """
    return "def forward(" in text and not _has_any(_PRETRAINED, text)


@lru_cache(maxsize=4096)
def identifiers_in(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))


def _has_any(patterns: Iterable[str], text: str) -> bool:
    """Whether a pattern matches outside comments. They are stripped only after a first match."""
    code = None
    for pattern in patterns:
        if re.search(pattern, text):
            code = code or re.sub(_COMMENT_OR_DOCSTRING, "", text)
            if re.search(pattern, code):
                return True
    return False

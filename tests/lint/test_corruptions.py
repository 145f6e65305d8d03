"""Damaged scripts and notebooks end in a result or a clear error, never a traceback or a hang.

The environment variable BNFOLD_CORRUPTIONS sets how many are tried.
"""

import ast
import copy
import faulthandler
import json
import os
import random
import re

import pytest

from tests.lint.support import load_cases, notebook, run, write

COUNT = int(os.environ.get("BNFOLD_CORRUPTIONS", "100"))
CASES = list(load_cases().values())
SECONDS_FOR_A_HANG = 60


def damage_bytes(data, rng):
    """Delete, replace or repeat a stretch of the file."""
    start = rng.randrange(len(data))
    end = start + rng.choice([1, 1, 5, 50, len(data)])
    replacement = rng.choice([b"", rng.randbytes(rng.randint(1, 4)), data[start:end] * 3])
    return data[:start] + replacement + data[end:]


def replaceable_nodes(tree, kind):
    """Each node of this kind that is read, as the list or dict that holds it and its key there."""
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            continue
        for field, value in ast.iter_fields(node):
            slots = [(vars(node), field)]
            if isinstance(value, list):
                slots = [(value, index) for index in range(len(value))]
            for holder, key in slots:
                is_target = isinstance(getattr(holder[key], "ctx", None), ast.Store)
                if isinstance(holder[key], kind) and not is_target:
                    yield holder, key


def swap_syntax(text, rng):
    """Swap in code from this case and another. That usually parses, so it reaches the analysis."""
    tree = ast.parse(text)
    donor = ast.parse(rng.choice(CASES)["main.py"])
    for _ in range(rng.randint(1, 12)):
        kind = rng.choice([ast.expr, ast.expr, ast.stmt])
        slots = list(replaceable_nodes(tree, kind))
        if not slots:
            break
        holder, key = rng.choice(slots)
        parts = [node for node in ast.walk(rng.choice([tree, donor])) if isinstance(node, kind)]
        holder[key] = copy.deepcopy(rng.choice(parts))
    return ast.unparse(tree)


def damage_json(text, rng):
    """Give one field of a notebook or a cell a value of the wrong type."""
    document = json.loads(text)
    holder = rng.choice([document, rng.choice(document["cells"])])
    wrong_values = [None, 3, "\ud800", "\0", [], [None], {}, {"kernelspec": 1}]
    holder[rng.choice([*holder, "metadata"])] = rng.choice(wrong_values)
    return json.dumps(document)


def corrupt(text, as_notebook, rng):
    method = rng.choice(["syntax", "syntax", "bytes", "json" if as_notebook else "syntax"])
    if method == "syntax":
        text = swap_syntax(text, rng)
    if as_notebook:
        text = notebook("%matplotlib inline", *re.split(r"\n(?=def |class |for )", text))
    if method == "json":
        return damage_json(text, rng)
    if method == "bytes":
        return damage_bytes(text.encode(), rng)
    return text


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_corruption_ends_in_a_result_or_a_clear_error(here, seed):
    rng = random.Random(seed)
    files = dict(rng.choice(CASES))
    damaged = rng.choice(list(files))
    as_notebook = damaged == "main.py" and seed % 3 == 0
    files["main.ipynb" if as_notebook else damaged] = corrupt(files.pop(damaged), as_notebook, rng)
    for name, data in files.items():
        write(here, name, data)
    faulthandler.dump_traceback_later(SECONDS_FOR_A_HANG, exit=True, file=2)
    try:
        status, out, err = run("--strict", "--output-format", "json", *files)
    finally:
        faulthandler.cancel_dump_traceback_later()
    report = json.loads(out)
    assert status == (2 if report["errors"] else int(bool(report["findings"])))
    assert len(err.splitlines()) == len(report["errors"])
    assert all("; " in error["message"] for error in report["errors"])  # The fix follows the cause.
    assert all(found["path"] in files and found["line"] > 0 for found in report["findings"])

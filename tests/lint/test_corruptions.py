"""Damaged scripts and notebooks end in a result or a clear error. BNFOLD_CORRUPTIONS sets how many are tried."""

import ast
import copy
import faulthandler
import json
import os
import random
import re

import pytest

from tests.lint.support import load_cases, notebook, run, write

COUNT = int(os.environ.get("BNFOLD_CORRUPTIONS", "200"))
CASES = list(load_cases().values())
SECONDS_FOR_A_HANG = 60


def damage_bytes(data, rng):
    start = rng.randrange(len(data))
    end = start + rng.choice([1, 1, 5, 50, len(data)])
    return (
        data[:start]
        + rng.choice([b"", rng.randbytes(rng.randint(1, 4)), data[start:end] * 3])
        + data[end:]
    )


def swap_syntax(text, rng):
    """The result usually parses, so it reaches the analysis rather than only the reader."""
    tree, donor = ast.parse(text), ast.parse(rng.choice(CASES)["main.py"])
    for _ in range(rng.randint(1, 12)):
        kind = rng.choice([ast.expr, ast.expr, ast.stmt])
        slots = [
            (value, index) if isinstance(value, list) else (vars(node), field)
            for node in ast.walk(tree)
            if not isinstance(node, ast.JoinedStr)
            for field, value in ast.iter_fields(node)
            for index, item in enumerate(value if isinstance(value, list) else [value])
            if isinstance(item, kind) and not isinstance(getattr(item, "ctx", None), ast.Store)
        ]
        if not slots:
            break
        holder, key = rng.choice(slots)
        parts = [node for node in ast.walk(rng.choice([tree, donor])) if isinstance(node, kind)]
        holder[key] = copy.deepcopy(rng.choice(parts))
    return ast.unparse(tree)


def damage_json(text, rng):
    document = json.loads(text)
    holder = rng.choice([document, rng.choice(document["cells"])])
    holder[rng.choice([*holder, "metadata"])] = rng.choice(
        [None, 3, "\ud800", [], [None], {}, {"kernelspec": 1}]
    )
    return json.dumps(document)


def corrupt(text, as_notebook, rng):
    method = rng.choice(["syntax", "syntax", "bytes", "json" if as_notebook else "syntax"])
    text = swap_syntax(text, rng) if method == "syntax" else text
    text = (
        notebook("%matplotlib inline", *re.split(r"\n(?=def |class |for )", text))
        if as_notebook
        else text
    )
    text = damage_json(text, rng) if method == "json" else text
    return damage_bytes(text.encode(), rng) if method == "bytes" else text


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_corruption_ends_in_a_result_or_a_clear_error(here, seed):
    rng = random.Random(seed)
    files = {name: text.replace("#+ ", "# ") for name, text in rng.choice(CASES).items()}
    victim = rng.choice(list(files))
    as_notebook = victim == "main.py" and seed % 3 == 0
    files["main.ipynb" if as_notebook else victim] = corrupt(files.pop(victim), as_notebook, rng)
    for name, data in files.items():
        write(here, name, data)
    faulthandler.dump_traceback_later(SECONDS_FOR_A_HANG, exit=True, file=2)
    try:
        status, out, err = run("--output-format", "json")
    finally:
        faulthandler.cancel_dump_traceback_later()
    report = json.loads(out)
    failed = any(error["level"] == "error" for error in report["errors"])
    assert status == (2 if failed else int(bool(report["findings"])))
    assert len(err.splitlines()) == len(report["errors"])
    assert all("; " in error["message"] for error in report["errors"])  # The fix follows the cause.
    assert all(found["path"] in files and found["line"] > 0 for found in report["findings"])

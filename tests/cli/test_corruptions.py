"""BNFOLD_CORRUPTIONS=2000 pytest tests/cli/test_corruptions.py runs the long version."""

import os
import random
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cli.support import SAMPLE
from tests.onnx.builder import Builder, feed_for, run
from tests.onnx.fold.test_nesting import with_functions
from tests.onnx.random_graphs import RandomGraph

COUNT = int(os.environ.get("BNFOLD_CORRUPTIONS", 150))
ODD_NUMBERS = [0, 1, -1, 2, 3, 7, -9, 16, 255, 2**31 - 1]


def damage_bytes(model, rng):
    content = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(
            min(len(content), rng.choice([3000, len(content)]))
        )  # the nodes come first
        content[place : place + rng.choice([1, 1, 1, 0, 4])] = rng.randbytes(1)
    return content


def fields(message):
    for field, value in message.ListFields():
        yield message, field, value
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from fields(inner)


def damage_a_field(model, rng):
    """The file still parses, so these reach further."""
    found = list(fields(model))
    message, field, value = rng.choice(found)
    strings = [text for _, other, text in found if other is field]
    others = [text for item in strings for text in (item if field.is_repeated else [item])]
    new = rng.choice(others)
    if isinstance(new, float):
        new = rng.choice([0.0, -1.0, float("nan"), float("inf"), 1e30])
    elif isinstance(new, int) and not field.enum_type:
        new = rng.choice(ODD_NUMBERS)
    if field.is_repeated and (field.message_type or rng.random() < 0.3):
        del value[rng.randrange(len(value))]
    elif field.is_repeated:
        value[rng.randrange(len(value))] = new
    elif field.message_type or rng.random() < 0.3:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, new)
    return model.SerializeToString()


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_damaged_model_gives_a_right_result_or_a_clear_error(cli, seed):
    rng = random.Random(seed)
    sources = [
        lambda: onnx.load(SAMPLE),
        lambda: RandomGraph(seed).model,
        lambda: with_functions(Builder()),
    ]
    model = rng.choices(sources, [3, 3, 1])[0]()
    Path("in.onnx").write_bytes(rng.choices([damage_bytes, damage_a_field], [1, 2])[0](model, rng))
    done = cli("in.onnx", "out.onnx", "--no-bench")
    assert Path("out.onnx").exists() == (done.code == 0)
    if done.code == 2:
        done.assert_refused("")
    elif done.code == 1:
        assert "FAILED" in done.out or "training-mode" in done.out
    elif "Verification passed" in done.out:
        assert_still_the_same(onnx.load("in.onnx"), onnx.load("out.onnx"))
    else:
        assert len(onnx.load("in.onnx").graph.node) == len(onnx.load("out.onnx").graph.node)


def assert_still_the_same(damaged, folded):
    try:
        feed = feed_for(damaged, free=8)
        expected = run(damaged, feed)
    except Exception:  # the damage calls for sizes that only bnfold's search finds
        return
    for before, after in zip(expected, run(folded, feed), strict=True):
        np.testing.assert_allclose(
            after, before, atol=1e-3 * max(np.abs(before).max(initial=0), 1), rtol=0
        )

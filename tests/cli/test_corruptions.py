"""A damaged model gives a right result or one clear error.

BNFOLD_CORRUPTIONS=2000 pytest -s tests/cli/test_corruptions.py runs the long version.
"""

import os
import random
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

from tests.cli.support import SAMPLE
from tests.onnx.builder import Builder, feed_for, run
from tests.onnx.fold.test_nesting import with_functions
from tests.onnx.random_graphs import RandomGraph

COUNT = int(os.environ.get("BNFOLD_CORRUPTIONS", 150))
ODD_NUMBERS = [0, 1, -1, 2, 3, 7, -9, 16, 255, 2**31 - 1]


def damage_bytes(model, rng):
    content = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        end = min(len(content), rng.choice([3000, len(content)]))  # the nodes come first
        place = rng.randrange(end)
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


def damaged_file(seed):
    rng = random.Random(seed)
    sources = [
        lambda: onnx.load(SAMPLE),
        lambda: RandomGraph(seed).model,
        lambda: with_functions(Builder()),
    ]
    (source,) = rng.choices(sources, [3, 3, 1])
    (damage,) = rng.choices([damage_bytes, damage_a_field], [1, 2])
    return damage(source(), rng)


def check(cli):
    """Fold in.onnx, and say which way it went."""
    Path("out.onnx").unlink(missing_ok=True)
    done = cli("in.onnx", "-o", "out.onnx", "--no-bench", "--output-format", "json")
    assert Path("out.onnx").exists() == (done.code == 0)
    if done.code == 2:
        done.assert_refused("")
        return "refused"
    if done.code == 1:
        # The damage is in both models alike, so it is no excuse for a fold that fails its check.
        assert [finding["code"] for finding in done.json["findings"]][:1] == ["training-mode"]
        return "in training mode"
    damaged, folded = (onnx.load(name) for name in ("in.onnx", "out.onnx"))
    if done.json["verification"] is None:
        assert sorted(map(str, folded.graph.node)) == sorted(map(str, damaged.graph.node))
        assert folded.graph.initializer == damaged.graph.initializer
        return "unchanged"
    try:
        feed = feed_for(damaged, free=8)
        expected = run(damaged, feed)
    except Exception:  # the runtime's errors share no base class
        return "folded, but does not run"
    for before, after in zip(expected, run(folded, feed), strict=True):
        largest = np.abs(before[np.isfinite(before)]).max(initial=1)
        np.testing.assert_allclose(after, before, atol=1e-3 * largest, rtol=0)
    return "compared"


def test_a_damaged_model_gives_a_right_result_or_a_clear_error(cli, capsys):
    tally = Counter()
    for seed in range(COUNT):
        Path("in.onnx").write_bytes(damaged_file(seed))
        capsys.readouterr()  # what ONNX Runtime printed when this test ran the last file
        try:
            tally[check(cli)] += 1
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    print(dict(tally))
    # Neither refusing everything nor skipping every comparison may pass.
    assert tally["compared"] > COUNT / 8
    assert tally["refused"] > COUNT / 8

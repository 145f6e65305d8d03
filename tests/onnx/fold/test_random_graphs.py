"""A random graph computes the same after folding.

BNFOLD_RANDOM_GRAPHS=5000 pytest -s tests/onnx/fold/test_random_graphs.py runs the long version.
"""

import os
from collections import Counter

import numpy as np
import onnx
from hypothesis import given, settings
from hypothesis import strategies as st

import bnfold
from tests.onnx.builder import fold, kinds, run
from tests.onnx.random_graphs import RandomGraph

EXAMPLES = int(os.environ.get("BNFOLD_RANDOM_GRAPHS", 300))


def check(seed):
    graph = RandomGraph(seed)
    result = fold(graph.model, graph.feed)
    report = result.report
    assert kinds(result.model)["BatchNormalization"] == sum(
        kept.kind == "BatchNormalization" for kept in report.kept
    )
    assert (result.model.graph.input, result.model.graph.output) == (
        graph.model.graph.input,
        graph.model.graph.output,
    )
    assert_names_keep_their_values(graph.model, result.model, graph.feed)
    assert bnfold.fold(result.model, verify=False).model == result.model
    scales = [abs(output).max() for output in run(graph.model, graph.feed)]
    other_runs = sum(
        matches_if_it_runs(graph.model, result.model, feed, scales) for feed in graph.other_feeds
    )
    norms = report.batch_norms
    return Counter(
        graphs=1, batch_norms=norms.before, folded=norms.before - norms.after, other_runs=other_runs
    )


def matches_if_it_runs(before, after, feed, scales):
    """`scales` are the outputs' sizes in a full run. A size-1 run may be small by chance."""
    try:
        outputs, tensors = run(before, feed), run(with_outputs(before, inner_names(before)), feed)
    except Exception:  # the runtime's errors share no base class
        return False
    # An input shorter than a window leaves an empty tensor, whose mean ONNX does not define.
    if not all(tensor.size for tensor in tensors) or not all(
        np.isfinite(output).all() for output in outputs
    ):
        return False
    for expected, actual, scale in zip(outputs, run(after, feed), scales, strict=True):
        assert expected.shape == actual.shape
        assert abs(expected - actual).max() <= 1e-4 * max(abs(expected).max(), scale, 0.1)
    return True


def inner_names(model):
    return {name for node in model.graph.node for name in node.output} - {
        output.name for output in model.graph.output
    }


def with_outputs(model, names):
    extra = onnx.ModelProto(
        graph=onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in sorted(names)])
    )
    return onnx.ModelProto.FromString(model.SerializeToString() + extra.SerializeToString())


def assert_names_keep_their_values(before, after, feed):
    exposed = [
        with_outputs(model, inner_names(before) & inner_names(after)) for model in (before, after)
    ]
    for expected, actual in zip(*(run(model, feed) for model in exposed), strict=True):
        assert abs(expected - actual).max() <= 1e-4 * max(abs(expected).max(), 0.1)


def test_a_random_graph_computes_the_same_after_folding():
    tally = Counter()

    @settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, 2**32))
    def one(seed):
        tally.update(check(seed))

    one()
    print(dict(tally))
    assert tally["other_runs"] > tally["graphs"] / 2


def test_the_random_graphs_reach_every_kind_of_fold():
    reports = [
        bnfold.fold(RandomGraph(seed).model, verify=False).report for seed in range(200, 450)
    ]
    methods = {fold.method for report in reports for fold in report.folded}
    assert methods == {"backward", "forward", "split", "merge", "scale"}
    assert {kept.reason for report in reports for kept in report.kept} >= {
        "ill-conditioned",
        "negative-scale",
        "other-axis",
        "zero-padding",
    }

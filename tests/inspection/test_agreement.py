"""What `inspect` says that a fold would do is what a fold does."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

import bnfold
from tests.onnx.random_graphs import RandomGraph


def check(seed):
    model = RandomGraph(seed).model
    report, layers = bnfold.fold(model, verify=False).report, bnfold.inspect(model).layers
    batch_norms = [layer for layer in layers if layer.kind == "BatchNorm"]
    assert Counter(layer.action for layer in batch_norms) == Counter(
        fold=report.batch_norms.before - report.batch_norms.after, keep=report.batch_norms.after
    )
    assert Counter(layer.reason for layer in batch_norms if layer.reason) == Counter(
        kept.reason for kept in report.kept if kept.category == "batch-norm"
    )


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_on_random_graphs(seed):
    check(seed)

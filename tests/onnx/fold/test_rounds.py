"""One edit can allow another, and a second fold still finds nothing."""

import bnfold
from tests.onnx.builder import Builder, fold


def test_a_merge_that_only_the_folded_graph_allows_is_made_at_once():
    b = Builder((2, 2, "height", 2))
    y = b.Conv(b.x, b.dequantized(2, 2, 1, 1), b.normal(2))
    normed = b.bn(b.bn(y, 2), 2)
    result = fold(b.model(b.conv(b.Concat(y, b.Sub(normed, normed), axis=1), gives=2)))
    assert result.report.merged
    assert bnfold.fold(result.model, verify=False).model == result.model

"""Right folds of random graphs pass. For the long version, set BNFOLD_RANDOM_GRAPHS=20000."""

import os

import bnfold
from tests.onnx.random_graphs import RandomGraph

EXAMPLES = int(os.environ.get("BNFOLD_RANDOM_GRAPHS", 50))


def test_the_fold_of_a_random_graph_passes():
    refused = {}
    passed = 0
    for seed in range(EXAMPLES):
        try:
            report = bnfold.fold(RandomGraph(seed).model, bench=False).report
        except (bnfold.VerificationError, bnfold.CannotVerifyError) as error:
            refused[seed] = str(error)
        else:
            passed += bool(report.verification)
    assert not refused
    assert passed > EXAMPLES / 2

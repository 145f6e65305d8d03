"""Run an ONNX model on the user's data, for `bnfold inspect --inputs`.

ONNX Runtime also returns the input of each BatchNormalization. Its mean and variance, over all
batches, go into `norm.statistics.measured`. `inspect` later compares them with the norm's running
statistics, to see whether those suit the data.
"""

from collections.abc import Sequence

import numpy as np

from bnfold.core.arrays import Array
from bnfold.errors import InputError
from bnfold.inspection.norms import Norm, RunningStatistics
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.run.inputs import given_feeds
from bnfold.onnx.run.runtime import CannotRun, Session
from bnfold.options import RunOptions
from bnfold.verification.data import read_arrays

# Input elements in one batch. The inner tensors are about a hundred times larger.
_BATCH_ELEMENTS = 1 << 19


def measure(work: Workspace, norms: Sequence[Norm], running: RunOptions) -> None:
    """Measure the norms of the main graph. `work` holds the model as it was before any fold."""
    root = work.root  # the main graph, without the bodies of If, Loop and Scan
    input_of = {
        node.name: node.inputs[0] for node in root.nodes if node.kind == "BatchNormalization"
    }
    in_graph = [norm for norm in norms if norm.name in input_of]
    wanted = [(input_of[norm.name], norm.statistics) for norm in in_graph if norm.statistics]
    names = [name for name in root.inputs if name not in root.initializers]
    data = read_arrays(running.inputs, names)
    missing = [name for name in names if name not in data]
    if missing:
        raise InputError(
            f"the data lacks the input '{missing[0]}'. "
            "Save every input: numpy.savez(path, NAME=array)"
        )
    if not wanted:
        return
    try:
        exposed = list(dict.fromkeys(name for name, _ in wanted))
        session = Session(work.model, running.provider, expose=exposed)
        for feed in given_feeds(root, data, _BATCH_ELEMENTS):
            seen = session.run(feed)
            for name, stored in wanted:
                _add_batch(stored, seen[name])
    except CannotRun as error:
        raise InputError(
            f"ONNX Runtime cannot run the model on the data: {error}. Inspect without --inputs"
        ) from None


def _add_batch(stored: RunningStatistics, batch: Array) -> None:
    if not batch.size:
        return
    values = batch.reshape(len(batch), stored.mean.size, -1)
    with np.errstate(all="ignore"):
        mean = values.mean((0, 2), np.float64)
        variance = values.var((0, 2), np.float64)
    stored.measured.add(len(values), values.size // mean.size, mean, variance)

"""Measure what an ONNX model's BatchNorms see on the user's data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bnfold.core.arrays import Array
from bnfold.errors import InputError
from bnfold.inspection.norms import Norm, Stored
from bnfold.onnx.fold.workspace import Workspace
from bnfold.onnx.run.feeds import Feeds, Guess, batches
from bnfold.onnx.run.runtime import CannotRun, Session
from bnfold.options import RunOptions
from bnfold.verification.data import read_arrays

# Input elements in one batch. The inner tensors are about a hundred times larger.
_BATCH_ELEMENTS = 1 << 19


def measure(work: Workspace, norms: Sequence[Norm], running: RunOptions) -> None:
    """Fills in `measured` for the BatchNormalizations of the main graph."""
    root = work.root
    sources = {
        node.name: node.inputs[0] for node in root.nodes if node.kind == "BatchNormalization"
    }
    wanted = [
        (sources[norm.name], norm.stored) for norm in norms if norm.stored and norm.name in sources
    ]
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
        session = Session(
            work.model, running.provider, expose=list(dict.fromkeys(name for name, _ in wanted))
        )
        for batch in batches(root, data, _BATCH_ELEMENTS):
            seen = session.tensors(Feeds(root, replace(running, inputs=batch)).make(Guess(), 0))
            for name, stored in wanted:
                _add_batch(stored, seen[name])
    except CannotRun as error:
        raise InputError(
            f"ONNX Runtime cannot run the model on the data: {error}. Inspect without --inputs"
        ) from None


def _add_batch(stored: Stored, batch: Array) -> None:
    if not batch.size:
        return
    values = batch.reshape(len(batch), stored.mean.size, -1)
    with np.errstate(all="ignore"):
        mean = values.mean((0, 2), np.float64)
        variance = values.var((0, 2), np.float64)
    stored.measured.add(len(values), values.size // mean.size, mean, variance)

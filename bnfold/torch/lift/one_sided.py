"""Read the layers that absorb on one side only: an embedding's output, and a recurrent layer's input."""

import numpy as np

from bnfold.core.layer import BiasSlot, Form, Layer
from bnfold.core.ops import Opaque
from bnfold.core.reasons import Reason
from bnfold.torch.model.tensors import precision_of, to_numpy
from bnfold.torch.trace.calls import Call, Slot, Trace, slot_of

RECURRENT = frozenset(
    f"{kind}{cell}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")
)
LAYERS = RECURRENT | {"embedding"}


def slots(call: Call) -> tuple[list[Slot], list[Slot]]:
    """The weights and the biases that a fold edits, one for each direction. Both are empty unless all are stored."""
    named = call.named
    if (
        "params" in named
    ):  # each layer and direction has w_ih and w_hh, then perhaps b_ih, b_hh and a projection
        directions = 1 + named["bidirectional"]
        first_layer = named["params"][: len(named["params"]) // named["num_layers"]]
        weights, biases = (first_layer[start :: len(first_layer) // directions] for start in (0, 2))
        biases = biases if named["has_biases"] else []
    else:
        weights, biases = (
            [named.get("w_ih") or named["weight"]],
            list(filter(None, [named.get("b_ih")])),
        )
    found = [slot for slot in map(slot_of, weights + biases) if slot and not slot.is_volatile]
    return (
        (found[: len(weights)], found[len(weights) :])
        if len(found) == len(weights + biases)
        else ([], [])
    )


def read(call: Call, trace: Trace) -> Layer | Opaque:
    weights, biases = slots(call)
    if not weights:  # as with `max_norm`, which rewrites the table on every call
        return Opaque(Reason.DYNAMIC_WEIGHTS)
    first, is_table = weights[0].tensor, call.name == "embedding"
    precision = precision_of(first.dtype)
    if (
        precision is None
        or first.dim() != 2
        or not first.numel()
        or call.inputs[0] is not call.args[is_table]
    ):
        return Opaque()
    calls = list(weights[0].reaches)
    is_own = all(
        other.name == call.name and not other.is_hidden and slots(other) == slots(call)
        for other in calls
    )
    is_own &= all(
        slot.serves_only(calls) and slot.uses.count(call) == 1 for slot in weights + biases
    )
    if not is_own or (is_table and weights[0].name in trace.tied):
        return Opaque(Reason.SHARED)
    if is_table:
        return Layer(
            lambda: to_numpy(first),
            tuple(first.shape),
            None,
            precision,
            inputs_first=True,
            form=Form.TABLE,
        )
    return Layer(
        lambda: np.concatenate([to_numpy(slot.tensor) for slot in weights]),
        (len(weights) * len(first), first.shape[1]),
        np.concatenate([to_numpy(slot.tensor) for slot in biases], dtype=np.float64)
        if biases
        else None,
        precision,
        bias_slot=BiasSlot.FREE if biases else BiasSlot.NONE,
        form=Form.RECURRENT,
    )

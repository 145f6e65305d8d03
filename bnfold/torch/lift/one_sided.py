"""Read the layers that absorb on one side: an embedding's output, a recurrent layer's input."""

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
    """The weights and biases that a fold edits, one for each direction, if all are stored."""
    named = call.named
    if "params" in named:
        # Each layer and direction has w_ih and w_hh, then perhaps b_ih, b_hh and a projection.
        first_layer = named["params"][: len(named["params"]) // named["num_layers"]]
        per_direction = len(first_layer) // (1 + named["bidirectional"])
        weights = first_layer[::per_direction]
        biases = first_layer[2::per_direction] if named["has_biases"] else []
    else:
        weights = [named.get("w_ih") or named["weight"]]
        biases = list(filter(None, [named.get("b_ih")]))
    found = [slot for slot in map(slot_of, weights + biases) if slot and not slot.is_volatile]
    if len(found) < len(weights + biases):
        return [], []
    return found[: len(weights)], found[len(weights) :]


def read(call: Call, trace: Trace) -> Layer | Opaque:
    weights, biases = slots(call)
    if not weights:  # as with `max_norm`, which rewrites the table on every call
        return Opaque(Reason.DYNAMIC_WEIGHTS)
    first = weights[0].tensor
    is_table = call.name == "embedding"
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
    layer = Layer(
        lambda: np.concatenate([to_numpy(slot.tensor) for slot in weights]),
        (len(weights) * len(first), first.shape[1]),
        None,
        precision,
        bias_slot=BiasSlot.NONE,
        form=Form.RECURRENT,
    )
    if biases:
        layer.bias = np.concatenate([to_numpy(slot.tensor) for slot in biases], dtype=np.float64)
        layer.bias_slot = BiasSlot.FREE
    return layer

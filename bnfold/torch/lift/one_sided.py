"""Describe a traced embedding, LSTM, GRU or RNN as a `Layer` that a BatchNorm can fold into.

Unlike a Conv, each absorbs a scale and a shift on one side only. An embedding takes them at its
output, into every row of its table. A recurrent layer takes them at its input, into the first
layer's `w_ih` and `b_ih`. These tensors are edited where they are stored, so each must be a
parameter or buffer (a `Slot`) that nothing else uses. A `Call` is one recorded aten operator.
"""

import numpy as np

from bnfold.core.arrays import Array
from bnfold.core.layer import BiasSlot, Form, Layer
from bnfold.core.ops import Opaque
from bnfold.core.reasons import Reason
from bnfold.torch.model.tensors import precision_of, to_numpy
from bnfold.torch.trace.calls import Call, Slot, Trace, slot_of

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
LAYERS = frozenset({"embedding", *_RECURRENT, *(f"{kind}_cell" for kind in _RECURRENT)})


def edited_slots(call: Call) -> tuple[list[Slot], list[Slot]]:
    """The weights and the biases that a fold edits, one for each direction.

    Both lists are empty if one of these tensors is computed and not stored, or is volatile: the
    model writes to it, or code that the trace did not record may use it.
    """
    named = call.named
    if "params" in named:
        # Each layer and direction has w_ih and w_hh, then perhaps b_ih, b_hh and a projection.
        first_layer = named["params"][: len(named["params"]) // named["num_layers"]]
        per_direction = len(first_layer) // (1 + named["bidirectional"])
        weights = first_layer[::per_direction]
        biases = first_layer[2::per_direction] if named["has_biases"] else []
    else:  # it is a cell or an embedding
        weights = [named.get("w_ih") or named["weight"]]
        biases = list(filter(None, [named.get("b_ih")]))
    found = [slot for slot in map(slot_of, weights + biases) if slot and not slot.is_volatile]
    if len(found) < len(weights + biases):
        return [], []
    return found[: len(weights)], found[len(weights) :]


def read(call: Call, trace: Trace) -> Layer | Opaque:
    """The layer, with its directions stacked, or an `Opaque` op that says why it cannot change."""
    weights, biases = edited_slots(call)
    if not weights:  # as with `max_norm`, which rewrites the table on every call
        return Opaque(Reason.DYNAMIC_WEIGHTS)
    first = weights[0].tensor
    is_table = call.name == "embedding"
    x = call.named["indices"] if is_table else call.args[0]
    precision = precision_of(first.dtype)  # None unless it is a float type that can take a fold
    if precision is None or first.dim() != 2 or not first.numel() or x is not call.inputs[0]:
        return Opaque()

    # The edit reaches every call that reads the weight. So each must be this same layer, called
    # from Python and not TorchScript, and no tensor may be passed twice, say as w_ih and w_hh.
    # A table must not be `tied`, that is share its memory, as with a language model's head.
    calls = list(weights[0].dependent_calls)
    are_alike = all(
        other.name == call.name
        and not other.is_outside_python
        and edited_slots(other) == (weights, biases)
        for other in calls
    )
    is_own = all(
        slot.serves_only(calls) and slot.direct_calls.count(call) == 1 for slot in weights + biases
    )
    if not are_alike or not is_own or (is_table and weights[0].name in trace.tied):
        return Opaque(Reason.SHARED)

    shape = len(weights) * len(first), first.shape[1]
    layer = Layer(
        read_weight=lambda: _stacked(weights),
        weight_shape=shape,
        bias=None,
        precision=precision,
        inputs_first=is_table,  # a table is (rows, out), and w_ih is (out, in)
        form=Form.EMBEDDING if is_table else Form.RECURRENT,
    )
    if biases:
        layer.bias = _stacked(biases).astype(np.float64)
    elif not is_table:
        layer.bias_slot = BiasSlot.NONE  # an RNN without biases cannot get one
    return layer


def _stacked(parts: list[Slot]) -> Array:
    if len(parts) == 1:  # a table is large, so do not copy it
        return to_numpy(parts[0].tensor)
    return np.concatenate([to_numpy(slot.tensor) for slot in parts])

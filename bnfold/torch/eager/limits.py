"""What can be changed in a recorded module, and what the report calls its parts.

Lifting turns each recorded operator (`Call`) into a node for the planner. On the way it asks
`ModuleLimits` whether a layer can be edited and whether a norm can be removed. A no comes as the
`Reason` to report. Unlike a graph, a module has one set of tensors and one forward for all its
calls (`Frame`s), so these must all want the same change. A `Slot` is a parameter or buffer, and
a node's `source` lists its calls. `slot.serves_only(calls)` says that nothing else reads the slot.
The `BlockRule` knows the code paths that the examples did not take.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

from torch import nn

from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import BiasSlot
from bnfold.core.ops import Affine, Op, Opaque, Rewritable, Role
from bnfold.core.reasons import Reason
from bnfold.options import FoldOptions
from bnfold.torch.blocks.rule import BlockRule
from bnfold.torch.eager.new_forward import (
    ForwardWriter,
    NotExpressible,
    Replacements,
    replacing,
    with_bias,
)
from bnfold.torch.lift import affines, layers, one_sided
from bnfold.torch.lift.graph import NodeLabel
from bnfold.torch.lift.layers import Operands
from bnfold.torch.model.private import BatchNorm
from bnfold.torch.model.tensors import join, paths_around, unsaved_names
from bnfold.torch.modules import StandIn
from bnfold.torch.trace.calls import Call, Frame, Slot, slot_of, slots_of
from bnfold.torch.trace.record import Recording


def kept_modules(paths: Iterable[str], options: FoldOptions) -> set[str]:
    """The paths that `keep` protects: each module that a pattern names, and everything in it."""
    return {path for path in paths if options.keeps(*filter(None, paths_around(path)))}


def added_slot(call: Call) -> Slot | None:
    """The stored `b` of `x + b`."""
    is_plain_sum = call.name == "add" and call.named["alpha"] == 1 and len(call.constants) == 1
    return affines.vector_slot(call.constants[0]) if is_plain_sum else None


def is_batch_norm(op: Op) -> bool:
    if isinstance(op, Opaque):
        return op.is_batch_norm
    return isinstance(op, Affine) and op.role is Role.BATCH_NORM


class CallNames:
    """Names the recorded operators, and finds the same one in each call of its module."""

    def __init__(self, recording: Recording) -> None:
        self._modules = recording.modules
        self._positions: dict[Call, int] = {}
        """How many operators of the same name came before each in its frame."""
        self._counts: dict[Frame, Counter[str]] = defaultdict(Counter)
        for call in recording.trace.calls:
            counts = self._counts[call.frame]
            self._positions[call] = counts[call.name]
            counts[call.name] += 1

    def identify(self, calls: list[Call], is_norm: bool) -> NodeLabel:
        """The name, the kind and the owner of the node for these calls.

        A layer has its weight's name, and a module's main operator that of the module. Nodes with
        one owner must get the same edit: they read one weight, or are one line of a forward.
        """
        call = calls[0]
        path = call.frame.path
        kind = type(self._modules[path]).__name__ if path else call.name
        operands = layers.layer_operands(call)
        weight = layers.weight_slot(operands.weight) if operands else None
        if weight is not None:
            name = weight.name.removesuffix(".weight")
            return NodeLabel(name, kind if name == path else call.name, owner=weight)

        # This is the same for one operator of a forward in every call of its module.
        place = None if path is None else (path, call.name, self._positions[call], len(calls))
        count = self._counts[call.frame][call.name]
        is_embedding_or_rnn = call.name in one_sided.LAYERS
        has_weights = is_norm or operands is not None or is_embedding_or_rnn
        # The main operator is the only one of its name, or a norm that takes several operators.
        is_main = has_weights and (count == 1 or len(calls) > 1)
        if path and (is_main or len(call.frame.items) == 1):
            return NodeLabel(path, kind, owner=place)
        number = f"_{self._positions[call]}" if count > 1 else ""
        return NodeLabel(join(path or "", call.name + number), call.name, owner=place)

    def counterparts(self, calls: list[Call], frame: Frame) -> list[Call]:
        """The same operators in another call of the same module."""
        wanted = {(call.name, self._positions[call]) for call in calls}
        own = (item for item in frame.items if isinstance(item, Call))
        return [call for call in own if (call.name, self._positions[call]) in wanted]


class ModuleLimits(CallNames):
    """Answers the questions of `lift` for a module."""

    def __init__(
        self, rule: BlockRule, options: FoldOptions, without_bias: Container[Slot]
    ) -> None:
        """`without_bias` holds the weights of the layers that must not get a bias."""
        super().__init__(rule.recording)
        self.trace = rule.recording.trace
        self.writer = ForwardWriter(rule.recording, rule.uses)
        self._recording = rule.recording
        self._rule = rule
        self._options = options
        self._kept = kept_modules(rule.recording.all_modules, options)
        self._without_bias = without_bias
        self._unsaved = unsaved_names(self._modules)  # the buffers that no state dict holds
        self._norms: dict[object, Rewritable | Reason] = {}
        self._biases: dict[Slot, BiasSlot] = {}

    def is_kept(self, call: Call) -> bool:
        """Whether the `keep` option protects the call, its module or one of its tensors."""
        if not self._options.keep:
            return False
        if call.name in affines.NORMS and self._options.keeps(self.identify([call], True).name):
            return True
        holders = {slot.owner for slot in slots_of([call])}
        return not self._kept.isdisjoint({call.frame.path, *holders})

    def refusal(self, call: Call) -> Reason | None:
        """Refuse a call whose stored tensors other code paths may use in another way."""
        slots = slots_of([call])
        return None if self._rule.varying_slots.isdisjoint(slots) else Reason.OTHER_PATH

    def layer_access(self, call: Call, operands: Operands) -> BiasSlot | Reason:
        """Why the layer cannot be edited, or else what it takes to give it a bias, if it can."""
        weight = layers.weight_slot(operands.weight)
        bias = slot_of(operands.bias)
        if weight is None or (bias is None and operands.bias is not None):  # they are computed
            return Reason.DYNAMIC_WEIGHTS
        calls = list(weight.dependent_calls)
        wiring = _wiring(call)
        if any(_wiring(other) != wiring for other in calls):
            return Reason.SHARED
        for slot in filter(None, (weight, bias)):
            # New numbers in it must change these calls and nothing else.
            if not slot.serves_only(calls) or slot.name in self._recording.tied_to_embeddings:
                return Reason.SHARED
            if slot.name in self._unsaved:
                return Reason.UNSAVED
        if weight in self._without_bias:
            return BiasSlot.NONE
        if bias is not None:  # in the recorded copy, each Conv and Linear module has one
            return BiasSlot.FREE
        if weight not in self._biases:
            self._biases[weight] = self._new_bias(calls)
        return self._biases[weight]

    def _new_bias(self, calls: list[Call]) -> BiasSlot:
        """Whether a functional call without a bias can get one. Its module needs a new forward."""
        path = calls[0].frame.path
        if path is None or any(call.frame.path != path for call in calls):
            return BiasSlot.NONE
        try:  # a trial: only whether that forward can be written matters here
            self.writer.write(path, {call: with_bias(call, join(path, "bias")) for call in calls})
        except NotExpressible:
            return BiasSlot.NONE
        return BiasSlot.FREE if "bias" in calls[0].named else BiasSlot.NEEDS_ADD

    def affine_access(self, calls: list[Call], op: Affine) -> Rewritable | Reason:
        """Why these calls cannot be removed, or else which of their numbers can be rewritten."""
        is_whole_module = calls[0].frame.path and calls[0].frame.items == calls
        if op.role is not Role.BATCH_NORM and not is_whole_module:
            # Removing it would replace its module's class, which only a BatchNorm is worth.
            return Reason.OWN_CODE
        owner = self.identify(calls, is_norm=True).owner
        if owner not in self._norms:
            self._norms[owner] = self._norm_access(calls)
        return self._norms[owner]

    def _norm_access(self, calls: list[Call]) -> Rewritable | Reason:
        path = calls[0].frame.path
        if calls[0].is_in_place:  # its input's other readers would miss the write
            return Reason.INLINE
        if self._rule.is_suspended:  # the question is what an exported program would allow
            return Rewritable.SCALE_AND_SHIFT
        if path is None:  # it ran outside any module's forward
            return Reason.OWN_CODE
        is_patched = "forward" in vars(self._modules[path])
        if path and (path in self._recording.hooked or is_patched):
            return Reason.HOOK
        in_each_frame = [self.counterparts(calls, frame) for frame in self.trace.frames[path]]
        if any(_slots(same_calls) != _slots(calls) for same_calls in in_each_frame):
            # The module's calls run this norm with different stored tensors, or some do not run it.
            return Reason.SHARED if all(in_each_frame) else Reason.OWN_CODE
        # Try to write the forward. A clone in the norm's place makes all calls agree on that place.
        replacements: Replacements = {}
        for same_calls in in_each_frame:
            replacements |= replacing(same_calls, op="clone")
        try:
            self.writer.write(path, replacements)
        except NotExpressible:
            return Reason.OWN_CODE

        uses = [call for same_calls in in_each_frame for call in same_calls]
        # `own` are the tensors that only this norm computes with. Of those, the ones that no other
        # module's code even looks at are `removed` with it.
        own = [slot for slot in slots_of(calls) if slot.serves_only(uses)]
        removed = [slot for slot in own if all(frame.path == path for frame in slot.accessed_in)]
        if all(slot.name in self._unsaved for slot in removed):
            # A removed tensor is saved in a wrong shape, so that the unfolded class refuses folded
            # weights. That needs at least one that is a part of the state dict.
            return Reason.UNSAVED
        parts = {slot_of(calls[0].named.get(part)) for part in affines.NORM_PARTS}
        # If it stays, it can absorb another fold only with a γ, β, mean and variance of its own.
        holds_all = len(parts.intersection(own)) == len(affines.NORM_PARTS)
        return Rewritable.SCALE_AND_SHIFT if holds_all else Rewritable.NOTHING

    def allow_editing_added_biases(self, graph: Graph) -> None:
        """Let a fold edit the `b` of `x @ w + b`, as it would a layer's own bias."""
        found: dict[Slot, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if isinstance(node.op, Affine) and node.op.role is Role.PASSIVE:  # never removed
                slot = added_slot(node.source[0])
                if slot is not None and slot.tensor.numel() > 1:
                    found[slot].append(node)
        for slot, nodes in found.items():
            if slot.name in self._unsaved or not slot.serves_only([n.source[0] for n in nodes]):
                continue
            for node in nodes:
                assert isinstance(node.op, Affine)
                shape = node.source[0].constants[0].shape
                axis = shape.index(max(shape)) - len(shape)  # counted from the end
                channels = axis, max(shape)
                node.op = replace(node.op, rewritable=Rewritable.SHIFT, channels=channels)
                node.owner = slot

    def add_unseen_norms(self, graph: Graph) -> None:
        """Add a node for each norm that the trace does not show, so that the report lists it."""
        seen: set[str | None] = set()
        for node in graph.nodes:
            if is_batch_norm(node.op):
                seen.add(node.source[0].frame.path)
                seen.update(slot.owner for slot in slots_of(node.source))
        for path, module in self._recording.all_modules.items():
            is_norm = isinstance(module, BatchNorm) or join(path, "running_var") in self.trace.slots
            was_folded_before = isinstance(module, StandIn)
            if is_norm and path not in seen and not was_folded_before:
                op = Opaque(self._why_unseen(path, module), is_batch_norm=True)
                kind = type(module).__name__
                graph.add(Node(path, kind, op, inputs=[], outputs=[Value(path)], source=[]))

    def _why_unseen(self, path: str, module: nn.Module) -> Reason:
        if path in self._kept:
            return Reason.KEPT
        if not self.trace.frames.get(path):
            return Reason.NOT_RUN
        return Reason.QUANTIZED if ".quantized" in type(module).__module__ else Reason.NO_RULE


def _wiring(call: Call) -> tuple[object, ...] | None:
    """Which tensors a layer's call reads, and how. Calls share an edit only if this is equal."""
    operands = layers.layer_operands(call)
    if operands is None or call.is_outside_python or call.inputs != [operands.input]:
        return None
    layout = call.name, call.named.get("groups"), call.named.get("transposed")
    weight = layers.weight_slot(operands.weight), slot_of(operands.weight)
    return *layout, *weight, slot_of(operands.bias), operands.bias is None


def _slots(calls: list[Call]) -> list[frozenset[Slot]]:
    return [constant.slots for call in calls for constant in call.constants]

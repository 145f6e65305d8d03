"""What can be changed in a recorded module, and what its parts are called."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from bnfold.core.arrays import ZERO
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import BiasSlot
from bnfold.core.ops import Affine, Holds, Opaque, Role
from bnfold.core.reasons import Reason
from bnfold.options import FoldOptions
from bnfold.torch.apply.programs import Action, Writer, program_for, skip
from bnfold.torch.lift import edges, one_sided, weighted
from bnfold.torch.lift.graph import Identity
from bnfold.torch.lift.weighted import Operands
from bnfold.torch.model.private import BatchNorm
from bnfold.torch.model.tensors import join, paths_around
from bnfold.torch.trace.calls import Call, Frame, Slot, slot_of, slots_of
from bnfold.torch.trace.record import Recorder


def kept_modules(model: nn.Module, options: FoldOptions) -> set[str]:
    """The paths that `keep` protects: each module that a pattern names, and everything in it."""
    return {
        path
        for path, _ in model.named_modules()
        if options.keeps(*filter(None, paths_around(path)))
    }


def added_slot(call: Call) -> Slot | None:
    is_plain_sum = call.name == "add" and call.named["alpha"] == 1 and len(call.constants) == 1
    return weighted.vector_slot(call.constants[0]) if is_plain_sum else None


def replaced(calls: list[Call], module: str = "", **operator: Any) -> dict[Call, Action]:
    """Actions that run a module or an operator in place of a norm's calls. With neither, they hand its input on."""

    def write(writer: Writer) -> None:
        source, result = writer.place(calls[0].inputs[0]), calls[-1].outputs[0]
        if step := {"call": writer.relative(module)} if module else operator:
            writer.add(result, **step, args=[source])
        else:
            writer.places[result] = source["value"]

    return {**dict.fromkeys(calls, skip), calls[-1]: write}


def with_bias(call: Call, path: str, writer: Writer) -> None:
    """Write a layer's operator with the tensor at `path` as its bias."""
    step, result, bias = writer.step_for(call), call.outputs[0], {"tensor": writer.relative(path)}
    if "bias" in call.named:
        writer.add(result, **step | {"args": [*step["args"][:2], bias, *step["args"][3:]]})
    else:
        writer.add(result, **step)
        writer.add(result, op="add", args=[writer.place(result), bias])


class ModuleLimits:
    def __init__(self, recorder: Recorder, options: FoldOptions, kept: set[str]) -> None:
        self.recorder, self.trace, self.options, self.kept = recorder, recorder.trace, options, kept
        self._positions: dict[Call, int] = {}
        self._counts: dict[Frame, Counter[str]] = {}
        for call in recorder.trace.calls:
            counts = self._counts.setdefault(call.frame, Counter())
            self._positions[call] = counts[call.name]
            counts[call.name] += 1
        self._norms: dict[object, Holds | Reason] = {}
        self._biases: dict[Slot, BiasSlot] = {}

    def identify(self, calls: list[Call], is_norm: bool) -> Identity:
        call, path = calls[0], calls[0].frame.path
        kind = type(self.recorder.modules[path]).__name__ if path else call.name
        place = None if path is None else (path, call.name, self._positions[call], len(calls))
        operands = weighted.layer_operands(call)
        weight = weighted.weight_slot(operands.weight) if operands else None
        if weight is not None:
            name = weight.name.removesuffix(".weight")
            return Identity(name, kind if name == path else call.name, weight)
        count = self._counts[call.frame][call.name]
        is_main = (is_norm or operands is not None or call.name in one_sided.LAYERS) and (
            count == 1 or len(calls) > 1
        )
        if path and (is_main or len(call.frame.items) == 1):
            return Identity(path, kind, place)
        number = f"_{self._positions[call]}" if count > 1 else ""
        return Identity(join(path or "", call.name + number), call.name, place)

    def is_kept(self, call: Call) -> bool:
        if not self.options.keep:
            return False
        holders = {slot.name.rpartition(".")[0] for slot in slots_of([call])}
        by_name = call.name in weighted.NORMS and self.options.keeps(
            self.identify([call], is_norm=True).name
        )
        return by_name or not self.kept.isdisjoint({call.frame.path, *holders})

    def layer_access(self, call: Call, operands: Operands) -> BiasSlot | Reason:
        weight, bias = weighted.weight_slot(operands.weight), slot_of(operands.bias)
        if weight is None or (bias is None and operands.bias is not None):
            return Reason.DYNAMIC_WEIGHTS
        calls, wiring = list(weight.reaches), _wiring(call)
        if any(_wiring(other) != wiring for other in calls):
            return Reason.SHARED
        if not all(
            slot.serves_only(calls) and slot.name not in self.recorder.tied
            for slot in (weight, bias)
            if slot
        ):
            return Reason.SHARED
        if bias is not None:
            return BiasSlot.FREE
        if weight not in self._biases:
            self._biases[weight] = self._new_bias(calls)
        return self._biases[weight]

    def _new_bias(self, calls: list[Call]) -> BiasSlot:
        """Whether a functional call without a bias can get one. That needs a program for its module."""
        host = calls[0].frame.path
        if host is None or any(call.frame.path != host for call in calls):
            return BiasSlot.NONE
        actions = {call: partial(with_bias, call, join(host, "bias")) for call in calls}
        if program_for(self.recorder, host, actions) is None:
            return BiasSlot.NONE
        return BiasSlot.FREE if "bias" in calls[0].named else BiasSlot.OPERATOR

    def folds_arithmetic(self, calls: list[Call]) -> bool:
        """Only if the calls are all that their module does: one operator is not worth replacing a block's code."""
        return bool(calls[0].frame.path) and calls[0].frame.items == calls

    def affine_access(self, calls: list[Call], op: Affine) -> Holds | Reason:
        owner = self.identify(calls, is_norm=True).owner
        if owner not in self._norms:
            self._norms[owner] = self._norm_access(calls)
        return self._norms[owner]

    def _norm_access(self, calls: list[Call]) -> Holds | Reason:
        host = calls[0].frame.path
        if host is None or calls[0].writes:
            return Reason.INLINE
        if host and (host in self.recorder.hooked or host in self.recorder.wrapped):
            return Reason.HOOK
        sites = [self._counterparts(calls, frame) for frame in self.trace.frames[host]]
        if any(_slots(site) != _slots(calls) for site in sites):
            return Reason.SHARED if all(sites) else Reason.INLINE
        # Try the program with a copy in the norm's place. The copy is a step, so all calls must agree on where.
        actions = {
            call: action for site in sites for call, action in replaced(site, op="clone").items()
        }
        if program_for(self.recorder, host, actions) is None:
            return Reason.INLINE
        parts = [slot_of(calls[0].named.get(part)) for part in weighted.NORM_PARTS]
        uses = [site[0] for site in sites]
        is_own = all(slot is not None and slot.serves_only(uses) for slot in parts) and len(
            set(parts)
        ) == len(parts)
        return Holds.BOTH if is_own else Holds.NOTHING

    def _counterparts(self, calls: list[Call], frame: Frame) -> list[Call]:
        """The same operators in another call of the same module."""
        wanted = {(call.name, self._positions[call]) for call in calls}
        own = (item for item in frame.items if isinstance(item, Call))
        return [call for call in own if (call.name, self._positions[call]) in wanted]

    def open_added_biases(self, graph: Graph) -> None:
        """Lets a fold edit the `b` of `x @ w + b`, as it would a layer's own bias."""
        found: dict[Slot, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if (
                isinstance(node.op, Affine)
                and node.op.role is Role.PASSIVE
                and (slot := added_slot(node.source[0]))
            ):
                found[slot].append(node)
        for slot, nodes in found.items():
            if slot.tensor.numel() > 1 and slot.serves_only([node.source[0] for node in nodes]):
                for node in nodes:
                    assert isinstance(node.op, Affine)
                    shape = node.source[0].constants[0].shape
                    channels = shape.index(max(shape)) - len(shape), max(shape)
                    node.op, node.owner = (
                        replace(node.op, holds=Holds.SHIFT, channels=channels),
                        slot,
                    )

    def open_attention_vectors(self, graph: Graph) -> None:
        """Lets a fold that rescales `x` edit the `a` of `(x * a).sum(-1)`."""
        found: dict[Slot, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            is_free = len(node.source) == 1 and not self.is_kept(node.source[0])
            if is_free and (slot := edges.attention_slot(node.source[0], self.trace)):
                found[slot].append(node)
        for slot, nodes in found.items():
            if (
                slot.serves_only([node.source[0] for node in nodes])
                and slot.name not in self.recorder.tied
            ):
                op = Affine(
                    weighted.numbers(nodes[0].source[0].constants[0]),
                    ZERO,
                    Role.PASSIVE,
                    Holds.SCALE,
                )
                for node in nodes:
                    node.op, node.owner = op, slot

    def add_unseen_norms(self, graph: Graph) -> None:
        """Adds a node for each norm module that the trace does not show, so that the report says why it stays."""
        seen: set[str | None] = set()
        for node in graph.nodes:
            op = node.op
            if (
                op.is_batch_norm
                if isinstance(op, Opaque)
                else isinstance(op, Affine) and op.role is Role.BATCH_NORM
            ):
                seen.add(node.source[0].frame.path)
                seen.update(slot.name.rpartition(".")[0] for slot in slots_of(node.source))
        for path, module in self.recorder.held.items():
            has_statistics = join(path, "running_var") in self.trace.slots
            if path not in seen and (has_statistics or isinstance(module, BatchNorm)):
                op = Opaque(self._why_unseen(path, module), is_batch_norm=True)
                graph.add(Node(path, type(module).__name__, op, [], [Value(path)], []))

    def _why_unseen(self, path: str, module: nn.Module) -> Reason:
        if path in self.kept:
            return Reason.KEPT
        if not self.trace.frames.get(path):
            return Reason.NOT_RUN
        return Reason.QUANTIZED if ".quantized" in type(module).__module__ else Reason.NO_RULE


def _wiring(call: Call) -> tuple[object, ...] | None:
    """Which tensors a layer's call reads, and how. Two calls can share an edit only if this is equal."""
    operands = weighted.layer_operands(call)
    if operands is None or call.is_hidden or call.inputs != [operands.source]:
        return None
    layout = call.name, call.named.get("groups"), call.named.get("transposed")
    weight = weighted.weight_slot(operands.weight), slot_of(operands.weight)
    return *layout, *weight, slot_of(operands.bias), operands.bias is None


def _slots(calls: list[Call]) -> list[frozenset[Slot]]:
    return [constant.slots for call in calls for constant in call.constants]

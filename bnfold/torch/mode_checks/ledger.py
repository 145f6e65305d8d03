"""Follow each call of a model to the backward pass and the optimizer step that it leads to, or does not."""

import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.torch.mode_checks.layers import Layer
from bnfold.torch.mode_checks.places import Place, Places, is_new_export
from bnfold.torch.model.private import (
    COMPILED_MODULE,
    EXPORTED_MODULE,
    BatchNorm,
    next_node_number,
    node_number,
)
from bnfold.torch.model.training import UPDATES_STATISTICS
from bnfold.watch.record import (
    Exported,
    InTrainMode,
    Model,
    Record,
    Seen,
    Switch,
    TrainedInEvalMode,
)

_PATIENCE = 8
"""For how many backward passes a call waits for its gradient, or for the optimizer that updates its model."""
_MAX_WAITING = 10_000
_MAX_PLAYERS = 12
"""More models than this in one backward pass are the layers of one model, and no adversaries."""


@dataclass(eq=False)
class Call:
    """An outermost call of a module. It holds no tensor and no module, so that memory is freed when it would be."""

    place: Place
    root: Layer
    model: Model
    is_in_train_mode: bool
    has_grad: bool = field(default_factory=torch.is_grad_enabled)
    first_node: int = field(default_factory=next_node_number)
    end_node: int = 0
    active: list[tuple[Layer, str]] = field(default_factory=list)
    """The layers that ran in train mode, each with its effect."""
    dormant: list[tuple[Layer, bool]] = field(default_factory=list)
    """Those that ran in eval mode, and whether a gradient can pass through each."""
    leftover: tuple[Layer, Switch, "Call"] | None = None
    seen: InTrainMode | None = None
    backwards_before: int = 0
    has_gradient: bool = False


class Ledger:
    def __init__(self, places: Places) -> None:
        self.record, self._places = Record(), places
        self._seen: dict[tuple[object, ...], Any] = {}
        self._waiting: deque[Call] = deque(maxlen=_MAX_WAITING)
        self._before_step: deque[Call] = deque(maxlen=_MAX_WAITING)
        self._burst: dict[InTrainMode, weakref.ref[Tensor] | None] = {}
        self._weights: dict[InTrainMode, list[float]] = {}
        self._turns: dict[tuple[Model, Model], tuple[int, int]] = {}
        self._stepped: set[int] = set()
        self._backwards = self._rounds = 0

    def finish(
        self, call: Call, module: nn.Module, inputs: Iterable[Any], result: Any
    ) -> Seen | None:
        """Books a call that has returned. Gives the entry that it counts towards, if any."""
        if call.place.exporter:
            return self._export(call, module)
        call.end_node, call.backwards_before = next_node_number(), self._backwards
        builds_graph = call.has_grad and call.end_node > call.first_node
        if builds_graph:
            self._waiting.append(call)
        for layer, learns in call.dormant:
            if layer.first_use is None:
                layer.first_use = call
            elif learns and not layer.is_frozen and layer.switch and not layer.switch.training:
                is_evaluation = (
                    not layer.first_use.has_gradient and layer.first_use.place is not call.place
                )
                if call.leftover is None and (is_evaluation or not layer.first_use.has_grad):
                    call.leftover = layer, layer.switch, layer.first_use
        culprits = [
            (layer, effect)
            for layer, effect in call.active
            if not _is_switched_on_by_hand(layer, call)
        ]
        if (
            not culprits
            or call.has_gradient
            or _refreshes_statistics(culprits)
            or _is_only_losses(result)
        ):
            return None
        key = (call.place, call.has_grad, call.model.name)
        if key not in self._seen:
            layer, effect = culprits[0]
            entry = InTrainMode(
                call.place.stack,
                call.model,
                _describe(layer, module, effect),
                _switch_to_train(layer),
            )
            entry.is_random = any(effect != UPDATES_STATISTICS for _, effect in culprits)
            entry.builds_graph, entry.was_trained = (
                builds_graph,
                layer.was_trained or call.model.gradients > 0,
            )
            entry.began_before_training, entry.first_step = not self._backwards, self.record.steps
            self._add(key, entry)
        seen: InTrainMode = self._seen[key]
        call.seen = seen
        seen.calls, seen.last_burst = seen.calls + 1, seen.last_burst + 1
        given = next((value for value in inputs if type(value) is Tensor), None)
        previous = self._burst.get(seen)
        seen.repeats += given is not None and previous is not None and previous() is given
        if seen not in self._burst and not builds_graph and not call.model.gradients:
            self._look_at_weights(seen, module)
        self._burst[seen] = None if given is None else weakref.ref(given)
        return seen

    def _add(self, key: tuple[object, ...], entry: Seen) -> None:
        self._seen[key] = entry
        self.record.seen.append(entry)

    def _export(self, call: Call, module: nn.Module) -> Seen | None:
        if not call.active:
            return None
        layer, effect = call.active[0]
        switch, exporter = _switch_to_train(layer), call.place.exporter or ""
        is_asked_for = switch is not None and _by_exporter(switch, call)
        if is_asked_for or _is_switched_on_by_hand(layer, call) or not is_new_export():
            return None
        if (call.place,) not in self._seen:
            entry = Exported(
                call.place.stack,
                call.model,
                _describe(layer, module, effect),
                switch,
                exporter=exporter,
            )
            self._add((call.place,), entry)
        seen: Exported = self._seen[call.place,]
        seen.calls += 1
        return seen

    def _look_at_weights(self, seen: InTrainMode, module: nn.Module) -> None:
        """Compares values, as an update through `.data` leaves no other sign. That waits for a GPU, so it is rare."""
        if seen.weights_move or (seen.bursts > 4 and seen.bursts % 16):
            return
        weights = [
            p
            for p in module.parameters()
            if type(p) is nn.Parameter and p.device.type in ("cpu", "cuda")
        ]
        if weights and not (weights[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            chosen = (weights[index].detach() for index in {0, len(weights) // 2, len(weights) - 1})
            values = [value for weight in chosen for value in weight.flatten()[:64].tolist()]
            seen.weights_move = self._weights.setdefault(seen, values) != values

    def backward(self, outputs: Iterable[Any]) -> None:
        self._backwards += 1
        for seen in self._burst:
            seen.bursts, seen.last_burst, seen.last_step = seen.bursts + 1, 0, self.record.steps
            if seen.bursts == 1 and not seen.builds_graph:
                seen.next_backward = self._places.here().stack
        self._burst.clear()
        self.record.steps = (
            self._rounds or self._backwards
        )  # without an optimizer, each backward pass is a step
        if not self._waiting:
            return
        numbers, waiting, models = _node_numbers(outputs), list(self._waiting), dict[Model, None]()
        self._waiting.clear()
        for call in waiting:
            if bisect_left(numbers, call.first_node) < bisect_left(numbers, call.end_node):
                self._reached(call)
                models[call.model] = None
            elif self._is_recent(call):
                self._waiting.append(call)
        for model in models:
            model.gradients += 1
        players = [
            model for model in models if model.has_weights
        ]  # a loss module may be made anew in each step
        if len(players) <= _MAX_PLAYERS:
            for first, second in combinations(players, 2):
                self._take_turn(first, second)

    def _is_recent(self, call: Call) -> bool:
        return self._backwards - call.backwards_before < _PATIENCE

    def _reached(self, call: Call) -> None:
        call.has_gradient = True
        if call.seen:
            call.seen.with_gradient += 1
        for layer, _ in call.active:
            layer.was_trained = True
            if layer.switch:
                layer.switch.used_to_train = True
        for layer, _ in call.dormant:
            layer.is_frozen |= layer.first_use is call
        if call.leftover:
            self._before_step.append(call)
        if isinstance(call.root.module(), torch.jit.ScriptModule | torch.fx.GraphModule):
            # The graph was made to be trained, as for quantization.
            self.record.seen[:] = [
                seen for seen in self.record.seen if not isinstance(seen, Exported)
            ]

    def _take_turn(self, first: Model, second: Model) -> None:
        """A discriminator runs after its generator, and has backward passes of its own between those they share."""
        lead = second.gradients - first.gradients
        last_lead, turns = self._turns.get((first, second), (0, 0))
        turns += lead > last_lead
        self._turns[first, second] = lead, turns
        if turns > 1:
            first.is_adversarial = second.is_adversarial = True

    def step(self, optimizer: torch.optim.Optimizer) -> Seen | None:
        if not self._stepped or id(optimizer) in self._stepped:
            self._stepped.clear()
            self.record.steps = self._rounds = self._rounds + 1
        self._stepped.add(id(optimizer))
        if not self._before_step:
            return None
        updated = {
            id(parameter) for group in optimizer.param_groups for parameter in group["params"]
        }
        calls, seen = list(self._before_step), None
        self._before_step.clear()
        for call in calls:
            module = call.root.module()
            if (
                module is None
                or call.leftover is None
                or call.leftover[0].switch is not call.leftover[1]
            ):
                continue  # the mode was set again before this step, so the gradient was for something else
            if not call.model.has_weights or any(
                id(p) in updated and p.requires_grad for p in module.parameters()
            ):
                seen = self._trained_in_eval_mode(call, module, *call.leftover) or seen
            elif self._is_recent(call):
                self._before_step.append(call)
        return seen

    def _trained_in_eval_mode(
        self, call: Call, module: nn.Module, layer: Layer, switch: Switch, first_use: Call
    ) -> Seen | None:
        if layer.is_frozen or first_use.has_gradient:
            return None
        key = (call.place, call.model.name)
        if key not in self._seen:
            entry = TrainedInEvalMode(
                call.place.stack, call.model, _describe(layer, module, "was off"), switch
            )
            entry.first_use = first_use.place.stack
            entry.was_in_training = layer.was_trained and not call.is_in_train_mode
            self._add(key, entry)
        seen: TrainedInEvalMode = self._seen[key]
        seen.calls += 1
        return seen


def _node_numbers(outputs: Iterable[Any]) -> list[int]:
    """The numbers of the autograd nodes that a backward pass from these tensors or edges can reach."""
    starts = (output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs)
    pending = [node for node in starts if node is not None]
    found = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                pending.append(node)
    return sorted(map(node_number, found))


def _switch_to_train(layer: Layer) -> Switch | None:
    """None if the flag was assigned since, as Lightning does after a validation."""
    return layer.switch if layer.switch and layer.switch.training else None


def _by_exporter(switch: Switch, call: Call) -> bool:
    """Whether the exporter set the mode itself, as `torch.onnx.export(training=...)` does."""
    inside = [
        index for index, frame in enumerate(switch.stack) if frame.module.startswith("torch.onnx")
    ]
    callers = switch.stack[inside[-1] + 1 :] if inside else ()
    return bool(callers) and call.place.stack[-len(callers) :] == callers


def _is_switched_on_by_hand(layer: Layer, call: Call) -> bool:
    """Whether the layer was singled out for train mode, as for Monte Carlo dropout or test-time adaptation."""
    if layer.switch is None:
        return False
    return not call.is_in_train_mode or (
        layer.is_switched_alone and layer.switch.training and layer is call.root
    )


def _refreshes_statistics(active: list[tuple[Layer, str]]) -> bool:
    """Whether a BatchNorm is set to average over all batches, or to keep only the last one."""
    return any(
        isinstance(norm := layer.module(), BatchNorm) and norm.momentum in (None, 1)
        for layer, _ in active
    )


def _is_only_losses(result: Any) -> bool:
    """A detector gives its losses only in train mode, so that is how its validation loss is computed."""
    return (
        type(result) is dict
        and bool(result)
        and all(isinstance(key, str) and "loss" in key for key in result)
    )


def _describe(layer: Layer, root: nn.Module, effect: str) -> str:
    module = layer.module()
    path = next((path for path, inner in root.named_modules() if inner is module), "")
    path = ".".join(
        part for part in path.split(".") if part not in (COMPILED_MODULE, EXPORTED_MODULE)
    )
    if effect == "was off" and module is not None and layer.effect(module) == UPDATES_STATISTICS:
        effect = "kept its old statistics"
    kind = "a layer that is made in each call" if module is None else type(module).__name__
    return f"{kind} '{path}' {effect}" if path else f"{kind} {effect}"

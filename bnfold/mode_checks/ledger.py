"""Follow each call of a model to the backward pass and the optimizer step that it leads to.

Autograd numbers its nodes in order, so a call owns a range of numbers, and a backward pass reaches
the call if it reaches a node in that range. No tensor is kept, so memory is freed as usual.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import combinations
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bnfold.mode_checks import intent, private
from bnfold.mode_checks.layers import Call, Layer
from bnfold.torch.model.training import UPDATES_STATISTICS
from bnfold.watching import facts
from bnfold.watching.facts import InTrainMode, Model, Switch
from bnfold.watching.stacks import Stack

# A call waits this many backward passes for its gradient, or for the step that updates its model.
_PATIENCE = 8
_MAX_WAITING = 10_000
# More modules than this in one backward pass are the layers of one model, and no adversaries.
_MAX_ADVERSARIES = 12

EntryType = TypeVar("EntryType", bound=facts.Entry)


class Ledger:
    def __init__(self, run: facts.Run) -> None:
        self.run = run
        self._entries: dict[tuple[object, ...], Any] = {}
        self._awaiting_gradient: deque[Call] = deque(maxlen=_MAX_WAITING)
        self._awaiting_step: deque[tuple[Call, Layer, Switch | None]] = deque(maxlen=_MAX_WAITING)
        self._in_burst: set[InTrainMode] = set()
        self._weights: dict[InTrainMode, tuple[Layer, list[float]]] = {}
        self._turns: dict[tuple[Model, Model], tuple[int, int]] = defaultdict(lambda: (0, 0))
        self._stepped: set[int] = set()
        self._backward_passes = 0
        self._rounds = 0

    def _count(self, kind: type[EntryType], call: Call, layer: Layer, effect: str) -> EntryType:
        """Adds the call to the entry of its stack, which is made at the first call."""
        key = kind, call.stack, call.has_grad, call.model.name
        if key not in self._entries:
            switch = layer.switch
            if switch and switch.training == (kind is facts.TrainedInEvalMode):
                switch = None  # the flag was assigned since, as Lightning does after a validation
            description = layer.describe(call.root.module(), effect)
            new = kind(call.stack, call.model, description, switch, layer.was_trained)
            self._entries[key] = new
            self.run.entries.append(new)
        entry: EntryType = self._entries[key]
        entry.calls += 1
        return entry

    def on_return(self, call: Call, result: Any) -> facts.Entry | None:
        """Books a call that has returned, and gives the entry that it was added to, if any."""
        self.run.calls += 1
        call.step = self.run.optimizer_steps
        # The root counts too: in eval mode, a fused kernel may run in place of its layers.
        layers = call.root, *call.in_train_mode, *call.in_eval_mode
        call.switches = {layer.switch for layer in layers if layer.switch}
        for switch in call.switches:
            first = switch.first_call or call
            switch.first_call = first
            switch.is_kept |= first.stack is call.stack and first.step < call.step
        layer = self._first_layer_left_in_train_mode(call)
        if call.stack.exporter:
            if layer is None:
                return None
            exported = self._count(facts.Exported, call, layer, call.in_train_mode[layer])
            exported.calls = 1  # an exporter may run the model several times
            return exported

        call.end_node = private.next_node_number()
        call.backward_passes = self._backward_passes
        builds_graph = call.has_grad and call.end_node > call.first_node
        if builds_graph:
            self._awaiting_gradient.append(call)
        if layer is None or call.has_gradient or intent.needs_train_mode(call, result):
            return None

        entry = call.entry = self._count(InTrainMode, call, layer, call.in_train_mode[layer])
        if entry.calls == 1:
            entry.builds_graph = builds_graph
            entry.is_loaded = layer.is_loaded
            entry.began_on_purpose = call.stack.was_deliberate
            entry.first_step = self.run.steps
        entry.saw_redundant_train |= bool(layer.switch and layer.switch.is_redundant)
        entry.open_burst += 1
        entry.longest_burst = max(entry.longest_burst, entry.open_burst)
        # Reading the weights waits for a GPU, so it is done only now and then.
        if entry not in self._in_burst and (entry.bursts <= 4 or entry.bursts % 16 == 0):
            self._compare_weights(entry, call.root)
        self._in_burst.add(entry)
        return entry

    def _first_layer_left_in_train_mode(self, call: Call) -> Layer | None:
        """The first layer in train mode, other than those that were put in it for this call."""
        found = None
        for layer in call.in_train_mode:
            layer.last_call_in_training = call
            if found is None and not intent.chose_train_mode(layer, call):
                found = layer
        if call.in_train_mode and found is None:
            call.stack.was_deliberate = True
        return found

    def _compare_weights(self, entry: InTrainMode, root: Layer) -> None:
        """Compares values, because an update through `.data` leaves no other sign."""
        module = root.module()
        if module is None or entry.weights_change:
            return
        values = _sample_weights(module)
        if values:
            _, first_values = self._weights.setdefault(entry, (root, values))
            entry.weights_change = values != first_values

    def on_recomputation(self, call: Call) -> facts.Entry | None:
        """Books a call inside a backward pass. It is reported where its first run was."""
        self._mark_as_trained(call)  # its first run may have built no graph
        for layer, effect in call.in_train_mode.items():
            first = layer.last_call_in_training
            if effect != UPDATES_STATISTICS or getattr(layer.module(), "momentum", 1) == 0:
                continue
            if first and not first.was_recomputed:
                first.was_recomputed = True
                effect = "updates its running statistics twice in each step"
                return self._count(facts.Recomputed, first, layer, effect)
        return None

    def on_backward(self, outputs: Iterable[Any], stack: Stack, reaches_weights: bool) -> None:
        """`reaches_weights` is False for `autograd.grad`, which only returns its gradients."""
        self._backward_passes += 1
        self.run.backward_frames.update(stack.frames)
        for entry in self._in_burst:
            entry.bursts += 1
            entry.open_burst = 0
            entry.last_step = self.run.steps
        self._in_burst.clear()
        self.run.steps = self._rounds or self._backward_passes

        numbers = _node_numbers(outputs) if self._awaiting_gradient else []
        models: dict[Model, None] = {}
        for _ in range(len(self._awaiting_gradient)):
            call = self._awaiting_gradient.popleft()
            if bisect_left(numbers, call.first_node) < bisect_left(numbers, call.end_node):
                models[call.model] = None
                if call.entry and not call.has_gradient:
                    call.entry.with_gradient += 1
                call.has_gradient = True
                if reaches_weights:
                    self._on_training(call)
                    continue
            if self._is_recent(call):
                self._awaiting_gradient.append(call)
        for model in models:
            model.gradients += 1
        self._count_turns([model for model in models if model.has_weights])

    def _is_recent(self, call: Call) -> bool:
        return self._backward_passes - call.backward_passes < _PATIENCE

    def _mark_as_trained(self, call: Call) -> None:
        for layer in call.in_train_mode:
            layer.was_trained = True
            if layer.switch:
                layer.switch.led_to_training = layer.switch.stack.led_to_training = True

    def _on_training(self, call: Call) -> None:
        self._mark_as_trained(call)
        for switch in call.switches:
            if not switch.training and switch.first_call is call:
                switch.led_to_training = True
        left_in_eval_mode = None
        for layer, passes_gradient in call.in_eval_mode.items():
            layer.is_frozen |= intent.chose_eval_mode(layer, call)
            if passes_gradient and not layer.is_frozen:
                left_in_eval_mode = left_in_eval_mode or layer
        if left_in_eval_mode:
            self._awaiting_step.append((call, left_in_eval_mode, left_in_eval_mode.switch))
        if isinstance(call.root.module(), torch.jit.ScriptModule | torch.fx.GraphModule):
            # The graph was exported in order to be trained, as for quantization.
            self.run.entries = [e for e in self.run.entries if not isinstance(e, facts.Exported)]

    def _count_turns(self, models: list[Model]) -> None:
        """A discriminator runs after its generator, and also has backward passes of its own."""
        if len(models) > _MAX_ADVERSARIES:
            return
        for first, second in combinations(models, 2):
            lead = second.gradients - first.gradients
            last_lead, turns = self._turns[first, second]
            if lead > last_lead:
                turns += 1
            self._turns[first, second] = lead, turns
            if turns > 1:
                first.is_adversarial = second.is_adversarial = True

    def on_step(self, optimizer: torch.optim.Optimizer) -> facts.Entry | None:
        self.run.has_optimizer = True
        self.run.optimizer_steps += 1
        if not self._stepped or id(optimizer) in self._stepped:
            self._stepped.clear()
            self._rounds += 1
            self.run.steps = self._rounds
        self._stepped.add(id(optimizer))

        if not self._weights and not self._awaiting_step:
            return None
        groups = optimizer.param_groups
        updated = {id(p) for group in groups for p in group["params"] if p.requires_grad}
        for entry, (root, _) in list(self._weights.items()):
            if entry.weights_change or (entry.model.gradients and _is_updated(root, updated)):
                entry.weights_change = True
                del self._weights[entry]
        found = None
        for _ in range(len(self._awaiting_step)):
            call, layer, switch = self._awaiting_step.popleft()
            if layer.switch is not switch or layer.is_frozen:
                continue  # the mode was set again before this step, as after an adversarial attack
            if _is_updated(switch.target if switch else call.root, updated):
                found = self._count_training_in_eval_mode(call, layer)
            elif self._is_recent(call):
                self._awaiting_step.append((call, layer, switch))
        return found

    def _count_training_in_eval_mode(self, call: Call, layer: Layer) -> facts.Entry:
        effect = "was off" if layer.is_standard else "drew no random numbers"
        if isinstance(layer.module(), private.NormBase):
            effect = "kept its old statistics"
        entry = self._count(facts.TrainedInEvalMode, call, layer, effect)
        entry.is_repeated |= layer.switch is not entry.switch
        return entry

    def on_end(self) -> None:
        for entry, (root, _) in list(self._weights.items()):
            self._compare_weights(entry, root)
            if entry.with_gradient and entry.weights_change and not self.run.optimizer_steps:
                self.run.unwatched.add("training in eval mode without a torch.optim optimizer")


def _is_updated(layer: Layer, updated: set[int]) -> bool:
    module = layer.module()
    return module is not None and any(id(weight) in updated for weight in module.parameters())


def _sample_weights(module: nn.Module) -> list[float]:
    """A few values from the first, middle and last weight, preferring those that can be trained."""
    weights = [
        w for w in module.parameters() if type(w) is nn.Parameter and (w.is_cpu or w.is_cuda)
    ]
    weights = [weight for weight in weights if weight.requires_grad] or weights
    if not weights or (weights[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return []
    with private.unobserved():
        chosen = [weights[index].detach() for index in (0, len(weights) // 2, -1)]
        return [value for weight in chosen for value in weight.to_dense().flatten()[:64].tolist()]


def _node_numbers(outputs: Iterable[Any]) -> list[int]:
    """The sorted numbers of the autograd nodes that lead to these tensors or gradient edges."""
    starts = (output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs)
    pending = [node for node in starts if node is not None]
    found = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                pending.append(node)
    return sorted(map(private.node_number, found))

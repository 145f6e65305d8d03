"""The part of `watch` that runs inside the program: it sees modules run and modes change.

It tells the ledger of each outermost call, with the layers in it to which the mode matters, and of
each backward pass and optimizer step. Now and then it publishes the findings so far.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from bnfold.lint.config import Configs
from bnfold.mode_checks import hooks, private
from bnfold.mode_checks.effects import Probe
from bnfold.mode_checks.hooks import After
from bnfold.mode_checks.layers import Call, Layer, Layers, is_one_layer
from bnfold.mode_checks.ledger import Ledger
from bnfold.watching.facts import Entry, Run, Switch
from bnfold.watching.findings import take_snapshot
from bnfold.watching.reporting import Snapshot
from bnfold.watching.stacks import Stack, Stacks

_PUBLISH_SECONDS = 1.0
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _ThreadState(threading.local):
    call: Call | None = None
    probe: Probe | None = None
    switch: Switch | None = None
    is_paused = False
    """Whether the calls that run now are of no interest, or are accounted for in another way."""


class Watcher:
    def __init__(self, publish: Callable[[Snapshot], None], is_block: bool) -> None:
        self._publish = publish
        self._is_block = is_block
        self._layers = Layers()
        self._stacks = Stacks(nn.Module)
        self._thread = _ThreadState()
        self._configs = Configs(None, None)
        self._hooks = ExitStack()
        self.reset()

    def reset(self) -> None:
        """Starts with no facts. A forked process must not report its parent's calls again."""
        self._run = Run(self._is_block)
        self._ledger = Ledger(self._run)
        self._lock = threading.RLock()
        self.snapshot = Snapshot()
        self._published_at = 0.0
        self._fault: str | None = None
        self._explained_graphs = private.compiled_graphs()

    def start(self) -> None:
        observers: dict[hooks.Hook, hooks.Observer] = {
            hooks.MODULE_CALL: self._on_call,
            hooks.MODULE_CALL_IN_FX: self._on_call,
            hooks.TRAIN: self._on_train,
            hooks.LOAD_STATE_DICT: self._on_load,
            hooks.UNPICKLE: self._on_unpickle,
            hooks.NEW_OPTIMIZER: self._on_new_optimizer,
            hooks.BACKWARD: self._on_backward,
            hooks.EXPORT: self._on_export,
        }
        for hook, observer in observers.items():
            self._hooks.enter_context(hook.observed_by(partial(self._safely, observer)))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_step))

    def stop(self, has_failed: bool) -> None:
        self._hooks.close()
        self._run.has_ended = not has_failed
        if has_failed and self._is_block:
            self._run.has_optimizer = True  # one may have been made before the block
        self._safely(self._ledger.on_end)
        self._safely(self._publish_now)

    def _safely(self, action: Callable[..., After | None], *args: Any) -> Any:
        """A fault in the watcher ends the watching, and never the program."""
        if self._fault is not None:
            return None
        try:
            after = action(*args)
        except RecursionError:
            return None  # the program is about to get its own
        except Exception as error:
            if os.environ.get("BNFOLD_TRACEBACK"):
                raise
            self._fault = f"stopped early, after {error!r}; please report this to bnfold"
            self.snapshot.errors["the watcher"] = self._fault
            self._publish(self.snapshot)
            return None
        return after and partial(self._safely, after)

    def _publish_now(self) -> None:
        with self._lock:
            if private.compiled_graphs() > self._explained_graphs:
                self._run.unwatched.add("functions that torch.compile compiled")
            self.snapshot = take_snapshot(self._run, self._configs)
            self._publish(self.snapshot)
            self._published_at = time.monotonic()

    def _publish_if_due(self, entry: Entry | None) -> None:
        """Publishes at an entry's 1st, 2nd, 3rd, 4th, 8th... call, and otherwise once a second."""
        count = entry.calls if entry else 0
        is_due = count == 3 or count.bit_count() == 1
        if is_due or time.monotonic() - self._published_at > _PUBLISH_SECONDS:
            self._publish_now()

    def _on_call(self, args: Args, _kwargs: Kwargs, in_compiled_code: bool) -> After | None:
        module = args[0]
        thread = self._thread
        if thread.is_paused or not private.is_initialised(module):
            return None
        layer = self._layers.of(module)
        is_inspected = layer.count_call(module)
        if is_inspected and isinstance(module, torch.jit.ScriptModule):
            self._run.unwatched.add("TorchScript modules")
        hides_children = layer.hides_children or in_compiled_code
        if thread.call is None:
            return self._enter_model(self._stacks.current(), module, is_inspected, hides_children)
        if hides_children or layer.is_standard or layer.reads_mode or thread.probe:
            return self._enter_layer(thread.call, layer, module, is_inspected, hides_children)
        return None

    def _on_export(self, args: Args, kwargs: Kwargs, _in_compiled_code: bool) -> After | None:
        """A strict export only reads the model's code, so no layer is seen to run."""
        module = args[0] if args else kwargs.get("mod")
        if not kwargs.get("strict") or not isinstance(module, nn.Module) or self._thread.call:
            return None
        stack = self._stacks.current("torch.export.export")
        return self._enter_model(stack, module, is_inspected=False, hides_children=True)

    def _enter_model(
        self, stack: Stack, module: nn.Module, is_inspected: bool, hides_children: bool
    ) -> After:
        thread = self._thread
        is_recomputation = private.is_in_backward()
        if stack.is_ignored and not is_recomputation:
            thread.is_paused = True
            return lambda _result: setattr(thread, "is_paused", False)
        layer = self._layers.of(module)
        call = thread.call = Call(stack, layer, layer.as_model(module), module.training)
        # An autograd Function, such as reentrant checkpointing, takes its gradient out of sight.
        call.has_gradient = not call.has_grad and stack.is_inside("torch.autograd.function")
        graphs_before = private.compiled_graphs()
        leave_layer = self._enter_layer(call, layer, module, is_inspected, hides_children)

        def leave(result: Any) -> None:
            thread.call = None
            leave_layer(result)
            with self._lock:
                self._explained_graphs += private.compiled_graphs() - graphs_before
                if is_recomputation:  # checkpointing ends it with an exception, to save time
                    self._publish_if_due(self._ledger.on_recomputation(call))
                elif result is not hooks.FAILED:
                    self._publish_if_due(self._ledger.on_return(call, result))

        return leave

    def _enter_layer(
        self, call: Call, layer: Layer, module: nn.Module, is_inspected: bool, hides_children: bool
    ) -> After:
        thread = self._thread
        training = bool(module.training)
        outer_probe = thread.probe
        probe = None
        if hides_children:
            thread.is_paused = True
        elif is_inspected and layer.reads_mode and not layer.is_standard:
            probe = Probe(training)
        if probe or outer_probe:
            self._change_probe(probe)

        def leave(result: Any) -> None:
            if probe or outer_probe:
                self._change_probe(outer_probe)
            if probe:
                layer.probes[training] = probe
            if hides_children:
                thread.is_paused = False
                for inner in module.modules():
                    is_trainable = all(w.requires_grad for w in inner.parameters(recurse=False))
                    _note_layer(call, self._layers.of(inner), inner, is_trainable)
            elif training or not call.has_grad or call.stack.exporter:
                _note_layer(call, layer, module, passes_gradient=False)
            else:
                passes_gradient = not isinstance(result, Tensor) or result.requires_grad
                _note_layer(call, layer, module, passes_gradient)

        return leave

    def _change_probe(self, new: Probe | None) -> None:
        old = self._thread.probe
        self._thread.probe = new
        is_ours = sys.getprofile() is old  # the program may be running a profiler of its own
        if is_ours:
            sys.setprofile(None)
        if old:
            old.pause()
        if new:
            new.resume()
        if is_ours:
            sys.setprofile(new)

    def _on_train(self, args: Args, kwargs: Kwargs, _in_compiled_code: bool) -> After | None:
        module = args[0]
        training = args[1] if len(args) > 1 else kwargs.get("mode", True)
        if not isinstance(training, bool) or not private.is_initialised(module):
            return None
        layer = self._layers.of(module)
        outer = self._thread.switch
        if outer and outer.training == training:  # the parent is passing its mode down
            layer.set_mode(module, outer)
            return None
        stack = self._stacks.current()
        callers = [frame for frame in stack.frames if not frame.is_method("train", "eval")]
        switch = Switch(stack, training, next(iter(callers), None), layer, is_one_layer(module))
        layer.set_mode(module, switch)
        self._thread.switch = switch
        return lambda _result: setattr(self._thread, "switch", outer)

    def _on_load(self, args: Args, *_: Any) -> None:
        for module in args[0].modules():
            self._layers.of(module).is_loaded = True

    def _on_unpickle(self, args: Args, *_: Any) -> None:
        if self._stacks.current().is_inside("torch.serialization"):  # and not in `deepcopy`
            self._layers.of(args[0]).is_loaded = True

    def _on_new_optimizer(self, *_: Any) -> None:
        self._run.has_optimizer = True

    def _on_backward(self, args: Args, kwargs: Kwargs, _in_compiled_code: bool) -> None:
        if self._thread.call:  # the model takes a gradient inside its own call
            self._thread.call.has_gradient = True
        if not private.is_in_backward():
            with self._lock:
                reaches_weights = kwargs.get("accumulate_grad", True)
                self._ledger.on_backward(args[0], self._stacks.current(), reaches_weights)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._safely(self._on_step, optimizer)

    def _on_step(self, optimizer: torch.optim.Optimizer) -> None:
        with self._lock:
            self._publish_if_due(self._ledger.on_step(optimizer))


private.hide_from_compiler(Watcher._after_step)


def _note_layer(call: Call, layer: Layer, module: nn.Module, passes_gradient: bool) -> None:
    effect = layer.effect(module)
    if effect and module.training:
        call.in_train_mode[layer] = effect
    elif effect:
        call.in_eval_mode[layer] = passes_gradient

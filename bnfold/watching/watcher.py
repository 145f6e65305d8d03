"""The part of `bnfold watch` that runs inside the user's program, to catch train/eval mistakes.

It observes a few of PyTorch's functions, through `hooks`. An observer is called first. If it is a
generator (`Observing`), the function then runs at its `yield`, which gives the result or `FAILED`.

Each outermost module call becomes a `ModelCall`, with the layers in it to which the mode mattered.
PyTorch's own layers show that by their settings. For other modules that read `self.training`, a
`Probe` looks for dropout, norms and random numbers during a call. What is known of a module is kept
in its `ModuleRecord`. The `History` is told of the calls, of backward passes and of optimizer
steps, and collects `Candidate` mistakes. Now and then the findings are published, as a `Snapshot`.
"""

import os
import sys
import threading
import time
import weakref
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
from bnfold.mode_checks.hooks import Observing
from bnfold.watching.candidates import Candidate
from bnfold.watching.findings import add_findings
from bnfold.watching.history import History
from bnfold.watching.modes import ModeChange, ModelCall, ModuleRecord
from bnfold.watching.reporting import Snapshot
from bnfold.watching.stacks import Stack, Stacks

_PUBLISH_SECONDS = 1.0
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]


class _InProgress(threading.local):
    """What one thread is in the middle of."""

    call: ModelCall | None = None
    change: ModeChange | None = None
    probe: Probe | None = None
    is_paused = False  # the calls that run now are of no interest, or are accounted for otherwise


class Watcher:
    """Watches from its creation until `stop`, and hands each new snapshot to `publish`.

    `is_with_block` is True for `with bnfold.watch():`, and False when a whole program is watched.
    """

    def __init__(self, publish: Callable[[Snapshot], None], is_with_block: bool) -> None:
        self._publish = publish
        self._is_block = is_with_block
        self._records: dict[int, ModuleRecord] = {}  # by identity, as a module may define `__eq__`
        self._stacks = Stacks()
        self._thread = _InProgress()
        self._configs = Configs(select=None, ignore=None)  # the linter's settings
        self.reset()
        _WATCHERS.add(self)

        observers: dict[hooks.Hook, hooks.Observer] = {
            hooks.MODULE_CALL: self._on_call,
            hooks.MODULE_CALL_IN_FX: self._on_call,
            hooks.EXPORT: self._on_export,
            hooks.TRAIN: self._on_train,
            hooks.LOAD_STATE_DICT: self._on_load,
            hooks.UNPICKLE: self._on_unpickle,
            hooks.NEW_OPTIMIZER: self._on_new_optimizer,
            hooks.BACKWARD: self._on_backward,
        }
        self._hooks = ExitStack()
        for hook, observer in observers.items():
            self._hooks.enter_context(hook.observed_by(partial(self._safely, observer)))
        self._hooks.enter_context(register_optimizer_step_post_hook(self._after_step))

    def reset(self) -> None:
        """Start with no history. A forked process must not report its parent's calls again."""
        self._history = History(self._is_block)
        self._lock = threading.RLock()
        self.snapshot = Snapshot()
        self._published_at = 0.0
        self._has_given_up = False
        # The number of torch.compile's graphs that were made before now, or inside a model's call.
        # Any more come from a compiled function, which hides its calls. The report warns of those.
        self._accounted_graphs = private.compiled_graphs()

    def stop(self, has_failed: bool) -> None:
        self._hooks.close()
        next(self._safely(self._on_end, has_failed), None)  # `next` makes the generator run

    def _safely(self, observer: Callable[..., Observing | None], *args: Any) -> Observing:
        """Run an observer. A fault in it ends the watching, and never the program."""
        try:
            if not self._has_given_up:
                yield from observer(*args) or ()
        except RecursionError:
            pass  # the program is about to get its own
        except Exception as error:
            if os.environ.get("BNFOLD_TRACEBACK"):
                raise
            self._has_given_up = True
            problem = f"stopped early, after {error!r}; please report this to bnfold"
            self.snapshot.errors["the watcher"] = problem
            self._publish(self.snapshot)

    def _publish_if_due(self, candidate: Candidate | None) -> None:
        """Publish at a candidate's 1st, 2nd, 3rd, 4th, 8th... call, and otherwise once a second.

        The third call is included because three in a row can make a verdict certain.
        """
        count = candidate.calls if candidate else 0
        is_due = count == 3 or count.bit_count() == 1
        if is_due or time.monotonic() - self._published_at > _PUBLISH_SECONDS:
            self._publish_now()

    def _publish_now(self) -> None:
        history = self._history
        if self._has_given_up:
            return
        if private.compiled_graphs() > self._accounted_graphs:
            history.unwatched.add("functions that torch.compile compiled")
        snapshot = Snapshot(history.calls, history.optimizer_steps, sorted(history.unwatched))
        add_findings(snapshot, history.candidates.values(), self._configs)
        self.snapshot = snapshot
        self._publish(snapshot)
        self._published_at = time.monotonic()

    def _record_of(self, module: nn.Module) -> ModuleRecord:
        key = id(module)
        if key not in self._records:
            # Drop the record with the module. The callback's argument only serves as pop's default.
            forget = partial(self._records.pop, key)
            self._records[key] = ModuleRecord(module, weakref.ref(module, forget))
        return self._records[key]

    def _on_call(self, args: _Args, _kwargs: _Kwargs, in_compiled_code: bool) -> Observing | None:
        module = args[0]
        thread = self._thread
        if thread.is_paused or not private.is_initialised(module):
            return None
        record = self._record_of(module)
        is_examined = record.count_call(module)  # True at the 1st, 2nd, 4th... call in each mode
        if is_examined and isinstance(module, torch.jit.ScriptModule):
            self._history.unwatched.add("TorchScript modules")
        if record.hides_children or in_compiled_code:
            # Its submodules are compiled, or run on DataParallel's threads.
            observing = self._around_hidden_layers(module)
        elif record.is_torch_layer or record.needs_probe or thread.probe or thread.call is None:
            # The mode may matter to it, or its parent's probe must pause, or it is the whole model.
            observing = self._around_layer(record, module, is_examined and record.needs_probe)
        else:
            return None
        if thread.call is None:
            return self._around_model(self._stacks.current(), module, observing)
        return observing

    def _on_export(self, args: _Args, kwargs: _Kwargs, _in_compiled_code: bool) -> Observing | None:
        """A strict export only reads the model's code, so no layer is seen to run."""
        module = args[0] if args else kwargs.get("mod")
        if not kwargs.get("strict") or not isinstance(module, nn.Module) or self._thread.call:
            return None
        stack = self._stacks.current("torch.export.export")
        return self._around_model(stack, module, self._around_hidden_layers(module))

    def _around_model(self, stack: Stack, module: nn.Module, observing: Observing) -> Observing:
        """Observe an outermost call. `observing` sees the same call as that of a layer."""
        thread = self._thread
        is_recomputation = private.is_in_backward()  # activation checkpointing runs it again
        # A stack is ignored if a tool runs the model, as to draw or compile it.
        if stack.is_ignored and not is_recomputation:
            thread.is_paused = True
            yield
            thread.is_paused = False
            return
        call = thread.call = self._record_of(module).start_call(module, stack)
        graphs_before = private.compiled_graphs()
        try:
            result = yield from observing
        finally:
            thread.call = None
        with self._lock:
            self._accounted_graphs += private.compiled_graphs() - graphs_before
            if is_recomputation:  # it may have FAILED: checkpointing stops it early by an exception
                self._publish_if_due(self._history.on_recomputation(call))
            elif result is not hooks.FAILED:
                self._publish_if_due(self._history.on_return(call, result))

    def _around_layer(self, record: ModuleRecord, module: nn.Module, is_probed: bool) -> Observing:
        call = self._thread.call
        assert call is not None
        training = bool(module.training)
        probe = Probe(training) if is_probed else None
        result = yield from self._probing(probe)
        if probe:
            record.probes[training] = probe
        # A layer in eval mode is being trained only if a gradient can pass through it. None can in
        # a frozen backbone, or while the model is being exported.
        passes_gradient = False
        if not training and call.is_grad_enabled and not call.stack.exporter:
            passes_gradient = not isinstance(result, Tensor) or result.requires_grad
        call.add_layer(record, module, passes_gradient)
        return result

    def _around_hidden_layers(self, module: nn.Module) -> Observing:
        """The module's layers run out of sight, so take it that all of them ran."""
        call = self._thread.call
        assert call is not None
        self._thread.is_paused = True
        result = yield from self._probing(None)
        self._thread.is_paused = False
        for inner in module.modules():
            is_trainable = all(weight.requires_grad for weight in inner.parameters(recurse=False))
            call.add_layer(self._record_of(inner), inner, passes_gradient=is_trainable)
        return result

    def _probing(self, probe: Probe | None) -> Observing:
        """Let this probe, and not that of the module's parent, see what the module does."""
        outer = self._thread.probe
        if not probe and not outer:
            return (yield)
        self._thread.probe = probe
        Probe.hand_over(outer, probe)
        result = yield
        Probe.hand_over(probe, outer)
        self._thread.probe = outer
        return result

    def _on_train(self, args: _Args, kwargs: _Kwargs, _in_compiled_code: bool) -> Observing:
        module = args[0]
        training = args[1] if len(args) > 1 else kwargs.get("mode", True)
        if not isinstance(training, bool) or not private.is_initialised(module):
            return
        record = self._record_of(module)
        outer = self._thread.change
        if outer and outer.training == training:  # the parent is passing its mode down
            record.set_mode(module, outer)
            return
        change = self._thread.change = ModeChange(self._stacks.current(), training, record)
        record.set_mode(module, change)
        yield
        self._thread.change = outer

    def _on_load(self, args: _Args, *_: Any) -> None:
        """Note loaded weights, since a unit test is excused only for running an untrained model."""
        for module in args[0].modules():
            self._record_of(module).is_loaded = True

    def _on_unpickle(self, args: _Args, *_: Any) -> None:
        if self._stacks.current().is_inside("torch.serialization"):  # and not in `deepcopy`
            self._record_of(args[0]).is_loaded = True

    def _on_new_optimizer(self, *_: Any) -> None:
        self._history.progress.has_optimizer = True

    def _on_backward(self, args: _Args, kwargs: _Kwargs, _in_compiled_code: bool) -> None:
        if self._thread.call:  # the model takes a gradient inside its own call
            self._thread.call.got_gradient = True
        if not private.is_in_backward():
            with self._lock:
                reaches_weights = kwargs.get("accumulate_grad", True)  # False in `autograd.grad`
                self._history.on_backward(args[0], self._stacks.current(), reaches_weights)

    @private.hide_from_compiler
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            next(self._safely(self._on_step, optimizer), None)

    def _on_step(self, optimizer: torch.optim.Optimizer) -> None:
        with self._lock:
            self._publish_if_due(self._history.on_step(optimizer))

    def _on_end(self, has_failed: bool) -> None:
        with self._lock:
            self._history.on_end(has_failed)
            self._publish_now()


_WATCHERS: weakref.WeakSet[Watcher] = weakref.WeakSet()


def _reset_after_fork() -> None:
    for watcher in _WATCHERS:
        watcher.reset()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)

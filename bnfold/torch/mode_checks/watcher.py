"""The part of `bnfold watch` that runs inside the program: it sees modules run, modes change and gradients flow.

It wraps a few of PyTorch's functions. Global module hooks would be simpler, but `torch.compile` warns about them and
compiles other code, and they turn off fast paths.
"""

import atexit
import functools
import multiprocessing.util
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from bnfold.torch.mode_checks.layers import Layer, Layers, Probe
from bnfold.torch.mode_checks.ledger import Call, Ledger
from bnfold.torch.mode_checks.places import Place, Places
from bnfold.torch.model import private
from bnfold.watch.record import Seen, Switch

_SAVE_SECONDS = 1.0
_FAILED = object()
Leave = Callable[[Any], None]
"""Is given the wrapped function's result, or `_FAILED`."""


class _Thread(threading.local):
    call: Call | None = None
    probe: Probe | None = None
    switch: Switch | None = None
    is_blind = False
    """Whether the calls that run now are of no interest, or have been accounted for."""


class Watcher:
    def __init__(self, folder: Path) -> None:
        self._folder, self._layers, self._places, self._thread = (
            folder,
            Layers(),
            Places(folder),
            _Thread(),
        )
        self.begin()

    def begin(self) -> None:
        """Starts the record of this process. A forked one must not report its parent's calls again."""
        self._ledger, self._lock = Ledger(self._places), threading.RLock()
        self._name, self._saved_at = f"{time.time_ns()}-{os.getpid()}", 0.0

    def end(self) -> None:
        self._ledger.record.is_complete = True
        if self._saved_at:
            self._save()

    def _save(self) -> None:
        with self._lock:
            if not self._saved_at:  # a process of multiprocessing ends without running atexit
                multiprocessing.util.Finalize(None, self.end, exitpriority=0)
            self._saved_at = time.monotonic()
            self._ledger.record.save(self._folder, self._name)

    def _note(self, seen: Seen | None) -> None:
        """Saves now and then, so that a process which is killed still leaves its findings."""
        if seen and (
            not seen.calls & (seen.calls - 1) or time.monotonic() - self._saved_at > _SAVE_SECONDS
        ):
            self._save()

    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        """A fault of the watcher's ends the watching, and never the program."""
        if self._ledger.record.fault is None:
            try:
                return action(*args)
            except RecursionError:
                pass  # the program is about to get its own
            except Exception as error:
                if os.environ.get("BNFOLD_TRACEBACK"):
                    raise
                self._ledger.record.fault = repr(error)
                self._save()
        return None

    def on_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], in_compiled_code: bool
    ) -> Leave | None:
        thread, module = self._thread, args[0]
        if thread.is_blind or "_modules" not in vars(
            module
        ):  # the second is a module that was not initialised
            return None
        layer, call = self._layers.of(module), thread.call
        is_due = layer.is_due(module)
        is_sealed = layer.is_sealed or in_compiled_code
        if call is not None:
            if not (is_sealed or layer.is_standard or layer.reads_mode or thread.probe):
                return None
            return self._enter(call, layer, module, is_due, is_sealed)
        if private.is_in_backward():  # a checkpointed part runs again
            return self._look_away()
        return self._enter_model(
            self._places.here(), layer, (*args, *kwargs.values()), is_due, is_sealed
        )

    def on_export(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: bool) -> Leave | None:
        """A strict export only reads the model's code, so no layer is seen to run."""
        module = args[0] if args else kwargs.get("mod")
        if not kwargs.get("strict") or not isinstance(module, nn.Module) or self._thread.call:
            return None
        place = self._places.here("torch.export.export")
        return self._enter_model(
            place, self._layers.of(module), (module,), is_due=False, is_sealed=True
        )

    def _look_away(self) -> Leave:
        self._thread.is_blind = True
        return lambda _: setattr(self._thread, "is_blind", False)

    def _enter_model(
        self, place: Place, layer: Layer, args: tuple[Any, ...], is_due: bool, is_sealed: bool
    ) -> Leave:
        if place.is_ignored:
            return self._look_away()
        module = args[0]
        call = self._thread.call = Call(place, layer, layer.model(module), module.training)
        leave_layer = self._enter(call, layer, module, is_due, is_sealed)

        def leave(result: Any) -> None:
            self._thread.call = None
            leave_layer(result)
            if result is not _FAILED:
                with self._lock:
                    self._note(self._ledger.finish(call, module, args[1:], result))

        return leave

    def _enter(
        self, call: Call, layer: Layer, module: nn.Module, is_due: bool, is_sealed: bool
    ) -> Leave:
        thread, training = self._thread, bool(module.training)
        outer, probe = thread.probe, None
        if is_sealed:
            thread.is_blind = True
        elif is_due and layer.reads_mode and not layer.is_standard and sys.getprofile() is outer:
            probe = Probe(training)
        if probe is not outer:
            thread.probe = probe
            _hand_over(outer, probe)

        def leave(result: Any) -> None:
            if probe is not outer:
                thread.probe = outer
                _hand_over(probe, outer)
            if probe:
                layer.probed[training] = probe.effect
            if is_sealed:
                thread.is_blind = False
                for inner in module.modules():
                    learns = all(
                        parameter.requires_grad for parameter in inner.parameters(recurse=False)
                    )
                    _ran(call, self._layers.of(inner), inner, learns)
            elif training or not call.has_grad or call.place.exporter:
                _ran(call, layer, module, learns=False)
            else:
                _ran(
                    call,
                    layer,
                    module,
                    learns=not isinstance(result, Tensor) or result.requires_grad,
                )

        return leave

    def on_switch(self, args: tuple[Any, ...], kwargs: dict[str, Any], _: bool) -> Leave | None:
        thread, module = self._thread, args[0]
        training = args[1] if len(args) > 1 else kwargs.get("mode", True)
        if not isinstance(training, bool) or "_modules" not in vars(module):
            return None
        layer, outer = self._layers.of(module), thread.switch
        is_own = (
            outer is None or outer.training != training
        )  # the second is an `eval()` inside an overridden `train`
        switch = thread.switch = (
            Switch(self._places.here().stack, training) if outer is None or is_own else outer
        )
        is_alone = is_own and not private.children_of(module)
        if training:
            layer.is_frozen = False
        elif is_alone or (outer and is_own) or _was_frozen_at_setup(layer, module):
            layer.is_frozen = True
        layer.switch, layer.is_switched_alone, layer.first_use = switch, is_alone, None
        return (lambda _: setattr(thread, "switch", outer)) if is_own else None

    def on_backward(self, args: tuple[Any, ...], *_: Any) -> None:
        if call := self._thread.call:  # the model takes a gradient inside its own call
            call.has_gradient = True
        if not private.is_in_backward():
            with self._lock:
                self._ledger.backward(args[0])

    def on_step(self, optimizer: torch.optim.Optimizer) -> None:
        with self._lock:
            self._note(self._ledger.step(optimizer))


def _ran(call: Call, layer: Layer, module: nn.Module, learns: bool) -> None:
    if effect := layer.effect(module):
        if module.training:
            call.active.append((layer, effect))
        else:
            call.dormant.append((layer, learns))


def _hand_over(old: Probe | None, new: Probe | None) -> None:
    """Leaves alone a profiler that the program has started meanwhile."""
    if sys.getprofile() is old:
        sys.setprofile(new)


def _was_frozen_at_setup(layer: Layer, module: nn.Module) -> bool:
    """Whether an untrained layer was in eval mode before this `eval()`, by one that no evaluation followed."""
    if module.training or layer.was_trained or layer.first_use or layer.switch is None:
        return False
    return not any(frame.function.endswith("from_pretrained") for frame in layer.switch.stack)


def _wrap(
    owner: Any, name: str, enter: Callable[..., Leave | None], safely: Callable[..., Any]
) -> None:
    original, compiler_callback = getattr(owner, name), private.compiler_callback

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        leave, result = None, _FAILED
        try:
            leave = safely(enter, args, kwargs, compiler_callback() is not None)
            result = original(*args, **kwargs)
            return result
        except BaseException as error:
            # Take this frame out of the traceback. A bare `raise` does not put it back.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            if leave is not None:
                safely(leave, result)

    private.hide_from_compiler(watched, with_callees=False)
    setattr(owner, name, watched)


def install(folder: Path) -> None:
    """Watches this process from now on, and leaves its record in `folder`."""
    watcher = Watcher(folder)

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not is_dynamo_compiling():
            watcher.safely(watcher.on_step, optimizer)

    private.hide_from_compiler(Watcher.safely, with_callees=True)
    private.hide_from_compiler(after_step, with_callees=True)
    _wrap(nn.Module, "__call__", watcher.on_call, watcher.safely)
    _wrap(*private.MODULE_CALL_IN_FX, watcher.on_call, watcher.safely)
    _wrap(nn.Module, "train", watcher.on_switch, watcher.safely)
    _wrap(*private.RUN_BACKWARD, watcher.on_backward, watcher.safely)
    _wrap(torch.export, "export", watcher.on_export, watcher.safely)
    register_optimizer_step_post_hook(after_step)
    atexit.register(watcher.end)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=watcher.begin)

"""Follow the methods of a model, and collect what a fold must leave as it is.

The examples show one path through each `forward`. This file has the other paths explored, and
those of the other methods, by running them on symbols (`paths.py`). It answers two questions:

- Which *ports* vary from path to path? A port is a module's input or output, or a stored tensor
  (`ports.py`). A method that cannot be followed makes all that it names vary (`names.py`).
- May a module be replaced with one that repeats its recorded operators?

Modules are given by their paths, and a `Frame` is one recorded call of a module.
"""

import inspect
from collections.abc import Collection, Iterable

from torch import nn

from bnfold.torch.blocks import ports
from bnfold.torch.blocks.names import (
    LISTING_ALL,
    LISTING_CHILDREN,
    entry_methods,
    may_configure,
    names_from,
    names_parts_of,
    reachable,
    saves_or_loads,
)
from bnfold.torch.blocks.paths import Paths, explore
from bnfold.torch.blocks.ports import Port, Side
from bnfold.torch.blocks.sandbox import Attribute, ModelIndex
from bnfold.torch.blocks.symbols import Run
from bnfold.torch.model.private import children_of
from bnfold.torch.model.tensors import join, own_tensors, stored_tensors
from bnfold.torch.trace.calls import Frame
from bnfold.torch.trace.record import Recording

_RUNS_FOR_A_FOLD = 256
"""A forward in which a fold stands must have no more paths than this."""
_RUNS_OTHERWISE = 16


class Uses:
    """What the code of a model allows.

    Attributes:
        varying: The ports whose tensors no fold may change.
        not_followed: The modules whose forward was not explored. Nothing may change in their code.
    """

    def __init__(self, recording: Recording, foldable: set[str], blocks: set[str]) -> None:
        """`foldable` are the modules in whose code a fold can be. `blocks` hold several layers."""
        self.varying: set[Port] = set()
        self._foldable = foldable
        self._blocks = blocks
        self._recording = recording
        self._modules = recording.modules
        self._frames = recording.trace.frames
        self._index = _index_of(recording)
        self._explored: dict[tuple[str, str], Paths] = {}
        self._tested_classes: set[str] = set()
        self._class_names = {type(module).__name__ for module in self._modules.values()}

        custom = [path for path, module in self._modules.items() if not _is_stock(module)]
        methods = [(path, name) for path in custom for name in self._methods(path)]
        methods = [method for method in methods if self._may_reach_a_fold(*method)]
        self.not_followed = set(custom) - {path for path, name in methods if name == "forward"}

        # An attribute that one call sets can send the next one along another path.
        while True:
            found = set().union(*(self._open_attributes(*method) for method in methods))
            if found <= self._index.changing:
                break
            self._index.changing |= found
            self._explored.clear()

        runs = [run for method in methods for run in self._follow(*method)]
        called = {path for path, frames in self._frames.items() if frames}
        called.update(*(run.called for run in runs))
        # A wrapper that nothing calls only holds its layer, as a Sequential that serves as a list.
        in_use = called | blocks
        runs = [run for run in runs if run.path in in_use or run.method != "forward"]
        self.varying = ports.varying_ports(runs, self.varying, called)

    def has_one_path(self, path: str) -> bool:
        """Whether a forward runs the same operators on any input, and does nothing else."""
        if _is_stock(self._modules[path]):
            return True
        if not self._open_attributes(path, "forward") <= self._index.changing:
            return False
        paths = self._explore(path, "forward")
        is_whole = paths.has_every_combination and self._is_complete(path, "forward")
        return is_whole and ports.run_same_operators(paths.returning)

    def needs_class(self, path: str) -> bool:
        """Whether code tests a module's class, or it has other methods that run its parts."""
        module = self._modules[path]
        for method in self._methods(path)[1:]:
            if not names_parts_of(module, names_from(module, method)):
                continue
            if self._runs_of(path, method) or not self._is_complete(path, method):
                return True
        return path in self._tested_classes

    def _methods(self, path: str) -> list[str]:
        """A module's forward, and then the other methods that users may call."""
        kind: type = type(self._modules[path])
        others = {*self._recording.methods_called[path], *entry_methods(kind)} - {"forward"}
        return ["forward", *sorted(others)]

    def _may_reach_a_fold(self, path: str, method: str) -> bool:
        """Whether a method can do more with a block that holds a norm than call it whole."""
        module = self._modules[path]
        names = names_from(module, method)
        if path in self._foldable or names & LISTING_ALL:
            return True
        if method == "forward" and "isinstance" in names and names & self._class_names:
            return True  # a merge may replace a module of that class
        for part in reachable(module, names, not names.isdisjoint(LISTING_CHILDREN)):
            other = self._index.paths.get(id(part))
            is_layer = other not in self._blocks and bool(stored_tensors(part))
            if other in self._foldable and (is_layer or may_configure(names, part)):
                return True
        return False

    def _explore(self, path: str, method: str) -> Paths:
        if (path, method) not in self._explored:
            is_forward = method == "forward"
            seen = [frame.arguments for frame in self._frames.get(path, ()) if is_forward]
            budget = _RUNS_FOR_A_FOLD if is_forward and path in self._foldable else _RUNS_OTHERWISE
            module = self._modules[path]
            self._explored[path, method] = explore(self._index, module, method, seen, budget)
        return self._explored[path, method]

    def _open_attributes(self, path: str, method: str) -> set[Attribute]:
        """The attributes that, going by this method, may be different on a later call."""
        paths = self._explore(path, method)
        if method != "forward":  # a setter does not count: the model is taken as it is configured
            return paths.assigned if any(map(ports.runs_a_layer, paths.returning)) else set()

        # A layer that no path calls, such as a second adapter, may be one setting away.
        module = self._modules[path]
        names = names_from(module, method)
        called = self._called_by(path, method)
        in_use = {part for child in called for part in child.modules()}
        parts = reachable(module, names, called_whole=called)
        if not any(part not in in_use and own_tensors(part) for part in parts):
            return paths.assigned
        attributes = vars(module)
        settings = names.intersection(attributes) - vars(nn.Module()).keys()
        plain = [name for name in settings if not callable(attributes[name])]
        return paths.assigned | {(id(module), name) for name in plain}

    def _called_by(self, path: str, method: str) -> set[nn.Module]:
        """The modules that a method calls on any path, recorded or explored."""
        paths = self._explore(path, method)
        called = {child for run in paths.returning + paths.unfinished for child in run.called}
        if method == "forward":
            called.update(*map(_called_in, self._frames.get(path, ())))
        return {self._recording.all_modules[child] for child in called}

    def _runs_of(self, path: str, method: str) -> list[Run]:
        """The paths through a method that a fold must keep right."""
        runs = self._explore(path, method).returning
        if method != "forward":
            runs = list(filter(ports.runs_a_layer, runs))
        if "fuse" in method and "forward" in method:  # ultralytics' forward_fuse leaves norms out
            wholes = [set(run.called) for run in self._explore(path, "forward").returning]
            if all(any(set(run.called) < whole for whole in wholes) for run in runs):
                return []
        return runs

    def _is_complete(self, path: str, method: str) -> bool:
        """Whether the explored paths show all that a method does with layers."""
        paths = self._explore(path, method)
        if method != "forward":
            return not paths.unfinished or not self._may_run_layers(path, method)
        if paths.unfinished:
            return False
        possible = [set(run.called) for run in paths.returning]
        recorded = [_called_in(frame) for frame in self._frames.get(path, ())]
        if paths.has_every_combination:
            return all(called in possible for called in recorded)
        return set().union(*recorded) <= set().union(*possible)

    def _may_run_layers(self, path: str, method: str) -> bool:
        """Whether it is seen to do so, or has arguments that are not for saving or loading."""
        paths = self._explore(path, method)
        if any(map(ports.runs_a_layer, paths.returning + paths.unfinished)):
            return True
        module = self._modules[path]
        has_arguments = bool(inspect.signature(getattr(module, method)).parameters)
        return has_arguments and not saves_or_loads(module, method)

    def _follow(self, path: str, method: str) -> list[Run]:
        """A method's runs. What they may not show is added to the varying ports."""
        module = self._modules[path]
        names = names_from(module, method)
        paths = self._explore(path, method)
        runs = self._runs_of(path, method)
        is_forward = method == "forward"
        if is_forward or runs:
            self._tested_classes |= paths.tested_classes
        if is_forward and "running_var" in names:
            # TorchScript also compiles branches that never run, and needs the tensors they name.
            self._tested_classes.update(join(path, name) for name in children_of(module))

        is_complete = self._is_complete(path, method)
        if is_complete and (paths.has_every_combination or not is_forward):
            return runs
        called = self._called_by(path, method)
        self._protect(called)
        if is_forward:
            self._protect([module], own_tensors(module))
        if not is_complete:
            lists_children = bool(called) and not names.isdisjoint({*LISTING_CHILDREN, "getattr"})
            self._protect(reachable(module, names, lists_children, called), names)
            if called and not names.isdisjoint({"modules", "named_modules"}):
                self._protect(module.modules(), names)
            own = names.intersection(own_tensors(module))
            self.varying |= {(Side.STORED, join(path, name)) for name in own}
        return runs

    def _protect(self, modules: Iterable[nn.Module], tensors: Collection[str] = ()) -> None:
        """Let no fold change what these modules take and return, or these tensors of theirs."""
        for module in modules:
            path = self._index.paths.get(id(module))
            if path is not None:
                self.varying |= {(Side.INPUT, path), (Side.OUTPUT, path)}
                names = [name for name in own_tensors(module) if name in tensors]
                self.varying |= {(Side.STORED, join(path, name)) for name in names}


def _index_of(recording: Recording) -> ModelIndex:
    modules = recording.modules
    paths = {id(module): path for path, module in recording.all_modules.items()}
    paths |= {id(slot.tensor): name for name, slot in recording.trace.slots.items()}
    frames = recording.trace.frames
    returning_more = {path for path in frames if not all(f.returns_tensor for f in frames[path])}
    changing = {(id(modules[path]), name) for path, name in recording.changing_attributes}
    # A later eval() must not lead to a path that was never followed.
    changing |= {(id(module), "training") for module in modules.values() if module.training}
    return ModelIndex(paths, returning_more, changing)


def _is_stock(module: nn.Module) -> bool:
    """Whether it is one of PyTorch's own layers, which do the same on every call."""
    origin = type(module).__module__
    is_pytorchs = origin.startswith("torch.nn.") or origin == "bnfold.torch.modules"
    return is_pytorchs and not children_of(module) and "forward" not in vars(module)


def _called_in(frame: Frame) -> set[str]:
    return {item.path for item in frame.items if isinstance(item, Frame) and item.path is not None}

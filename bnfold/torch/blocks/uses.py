"""Follow the methods of a model, and collect what a fold must leave as it is.

The examples show one path through each `forward`. This file has the other paths explored, and
those of the other methods, by running them on symbols (`paths.py`). It answers two questions:

- Which *ports* vary from path to path? A port is a module's input or output, or a stored tensor
  (`ports.py`). A method that cannot be followed makes all that it names vary (`names.py`).
- May a module be replaced with one that repeats its recorded operators?

Modules are given by their paths. A `Run` is one explored path, and a `Frame` one recorded call. A
method's *names* are the attributes, globals and strings that its code mentions.
"""

import inspect
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import nn

from bnfold.torch.blocks import ports
from bnfold.torch.blocks.names import (
    LISTING_ALL,
    LISTING_CHILDREN,
    entry_methods,
    fusing_methods,
    may_configure,
    names_from,
    names_parts_of,
    reachable,
    saves_or_loads,
    with_getters,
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


@dataclass
class _Method:
    """One method of one module, with the paths that were found through it."""

    path: str
    name: str
    module: nn.Module
    recorded: list[set[str]]
    """For each recorded call, the submodules that it called."""
    paths: Paths

    @property
    def is_forward(self) -> bool:
        return self.name == "forward"

    @property
    def called(self) -> set[str]:
        """The submodules that it calls on any path, recorded or explored."""
        runs = self.paths.returning + self.paths.unfinished
        return set().union(*self.recorded, *(run.called for run in runs))

    @property
    def is_complete(self) -> bool:
        """Whether the explored paths show all that it does with layers."""
        if self.paths.unfinished:
            return not self.is_forward and not self._may_run_layers()
        possible = [set(run.called) for run in self.paths.returning]
        if self.paths.has_every_combination:
            return all(called in possible for called in self.recorded)
        return set().union(*self.recorded) <= set().union(*possible)

    def _may_run_layers(self) -> bool:
        """Whether it is seen to do so, or has arguments that are not for saving or loading."""
        if any(map(ports.runs_a_layer, self.paths.returning + self.paths.unfinished)):
            return True
        has_arguments = bool(inspect.signature(getattr(self.module, self.name)).parameters)
        return has_arguments and not saves_or_loads(self.module, self.name)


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
        self._modules = recording.all_modules
        self._index = _index_of(recording)
        self._explored: dict[tuple[str, str], _Method] = {}
        self._tested_classes: set[str] = set()
        self._class_names = {type(module).__name__ for module in self._modules.values()}

        custom = [path for path, module in recording.modules.items() if not _is_stock(module)]
        wanted = [(path, name) for path in custom for name in ("forward", *self._others(path))]
        wanted = [each for each in wanted if self._may_reach_a_fold(*each)]
        self.not_followed = set(custom) - {path for path, name in wanted if name == "forward"}

        # An attribute that one call sets can send the next one along another path. So such
        # attributes are read as symbols, and all is explored again, until no new one is found.
        while True:
            methods = [self._explore(*each) for each in wanted]
            found = set().union(*map(self._changing_attributes, methods))
            if found <= self._index.changing:
                break
            self._index.changing |= found
            self._explored.clear()

        runs = []
        for method in methods:
            runs += self._runs_to_keep(method)
            self._note_class_tests(method)
            self._protect_unseen(method)
        for run in runs:
            for path in ports.state_dicts_computed_with(run):
                tensors = stored_tensors(self._modules[path])
                self.varying |= {(Side.STORED, join(path, name)) for name in tensors}
        called = {path for path, frames in recording.trace.frames.items() if frames}
        called.update(*(run.called for run in runs))
        # A wrapper that nothing calls only holds its layer, as a Sequential that serves as a list.
        in_use = called | blocks
        runs = [run for run in runs if run.path in in_use or run.method != "forward"]
        self.varying = ports.varying_ports(runs, self.varying, called)

    def has_one_path(self, path: str) -> bool:
        """Whether a forward runs the same operators on any input, and does nothing else."""
        if _is_stock(self._modules[path]):
            return True
        forward = self._explore(path, "forward")
        if self._changing_attributes(forward) - self._index.changing:
            return False  # it was explored as if those attributes were constant
        is_whole = forward.is_complete and forward.paths.has_every_combination
        return is_whole and ports.run_same_operators(forward.paths.returning)

    def needs_class(self, path: str) -> bool:
        """Whether code tests a module's class, or it has other methods that run its parts."""
        module = self._modules[path]
        for name in self._others(path):
            if names_parts_of(module, names_from(module, name)):
                method = self._explore(path, name)
                if self._runs_to_keep(method) or not method.is_complete:
                    return True
        return path in self._tested_classes

    def _others(self, path: str) -> list[str]:
        """The methods besides forward that users may call."""
        module = self._modules[path]
        kind: type = type(module)
        entries = set(entry_methods(kind)).difference(fusing_methods(module))
        return sorted(entries.union(self._recording.methods_called[path]) - {"forward"})

    def _may_reach_a_fold(self, path: str, method: str) -> bool:
        """Whether a method can do more with a block that holds a norm than call it whole."""
        module = self._modules[path]
        names = names_from(module, method)
        routes = with_getters(module, names)
        if path in self._foldable or routes & LISTING_ALL:  # as `modules()` does
            return True
        if method == "forward" and "isinstance" in names and names & self._class_names:
            return True  # a merge may replace a module of that class
        parts = set(reachable(module, routes, bool(routes & {*LISTING_CHILDREN, "getattr"})))
        if method == "forward":  # it can get at whatever it was recorded to call, by any route
            for frame in self._recording.trace.frames.get(path, ()):
                for child in (self._modules[each] for each in _called_in(frame)):
                    parts.update([child], reachable(child, names))
        return self._touches_a_fold(parts, names)

    def _touches_a_fold(self, parts: Iterable[nn.Module], names: frozenset[str]) -> bool:
        """Whether one of them is a layer that can fold, or a block that these names look into."""
        for part in parts:
            other = self._index.paths.get(id(part))
            is_layer = other not in self._blocks and bool(stored_tensors(part))
            if other in self._foldable and (is_layer or may_configure(names, part)):
                return True
        return False

    def _explore(self, path: str, name: str) -> _Method:
        if (path, name) not in self._explored:
            is_forward = name == "forward"
            frames = self._recording.trace.frames.get(path, []) if is_forward else []
            budget = _RUNS_FOR_A_FOLD if is_forward and path in self._foldable else _RUNS_OTHERWISE
            module = self._modules[path]
            # save_pretrained and the like are long, and list modules only for their weights.
            is_brief = saves_or_loads(module, name)
            names = names_from(module, name)
            is_brief = is_brief and not self._touches_a_fold(reachable(module, names), names)
            seen = [frame.arguments for frame in frames]
            paths = explore(self._index, module, name, seen, budget, is_brief)
            recorded = list(map(_called_in, frames))
            self._explored[path, name] = _Method(path, name, module, recorded, paths)
        return self._explored[path, name]

    def _changing_attributes(self, method: _Method) -> set[Attribute]:
        """The attributes that, going by this method, may be different on a later call."""
        assigned = method.paths.assigned
        if not method.is_forward:  # a setter does not count: the model is taken as it is configured
            return assigned if any(map(ports.runs_a_layer, method.paths.returning)) else set()

        # A layer that no path calls, such as a second adapter, may be one setting away.
        names = names_from(method.module, method.name)
        called = {self._modules[path] for path in method.called}
        in_use = {part for child in called for part in child.modules()}
        parts = reachable(method.module, names, called_whole=called)
        if not any(part not in in_use and own_tensors(part) for part in parts):
            return assigned
        attributes = vars(method.module)
        settings = names.intersection(attributes) - vars(nn.Module()).keys()
        plain = [name for name in settings if not callable(attributes[name])]
        return assigned | {(id(method.module), name) for name in plain}

    def _runs_to_keep(self, method: _Method) -> list[Run]:
        """The paths through a method that a fold must keep right."""
        if method.is_forward:
            return method.paths.returning
        runs = list(filter(ports.runs_a_layer, method.paths.returning))
        if "fuse" in method.name and "forward" in method.name:
            # As ultralytics' forward_fuse, which is meant to be forward without the norms.
            forward = self._explore(method.path, "forward")
            wholes = [set(run.called) for run in forward.paths.returning]
            if all(any(set(run.called) < whole for whole in wholes) for run in runs):
                return []
        return runs

    def _note_class_tests(self, method: _Method) -> None:
        if method.is_forward or self._runs_to_keep(method):
            self._tested_classes |= method.paths.tested_classes
        if method.is_forward and "running_var" in names_from(method.module, method.name):
            # TorchScript also compiles branches that never run, and needs the tensors they name.
            children = children_of(method.module)
            self._tested_classes.update(join(method.path, name) for name in children)

    def _protect_unseen(self, method: _Method) -> None:
        """Protect whatever a method may touch on the paths that were not explored."""
        module = method.module
        called = {self._modules[path] for path in method.called}
        if method.is_forward and not (method.is_complete and method.paths.has_every_combination):
            self._protect(called)
            self._protect([module], own_tensors(module))
        if method.is_complete:
            return
        names = names_from(module, method.name)
        named = set(reachable(module, names, called_whole=called))
        self._protect(called | named, names)
        # Many methods list modules only to count or configure them, so a list alone is no sign.
        if (called or method.paths.looks_up_symbol) and names & {*LISTING_CHILDREN, "getattr"}:
            self._protect(reachable(module, names, all_children=True, called_whole=called), names)
        layers = {self._modules[path] for path in method.called - self._blocks - {method.path}}
        if (layers - named or method.paths.looks_up_symbol) and names & LISTING_ALL:
            self._protect(module.modules(), names)  # it has picked a layer from that list
        own = names.intersection(own_tensors(module))
        self.varying |= {(Side.STORED, join(method.path, name)) for name in own}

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

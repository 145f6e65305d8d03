"""Follow the methods of a model, and collect what a fold must leave as it is.

The examples show one path through each `forward`. This file has the other paths explored, and
those of the other methods, by running them on symbols (`paths.py`). It answers two questions:

- Which *ports* vary from path to path? A port is a module's input or output, or a stored tensor
  (`ports.py`). A method that cannot be followed makes all that it names vary (`names.py`).
- May a module be replaced with one that repeats its recorded operators?

A variable called `path` is a module's dotted name. One explored way through a method is a `Run`,
and one recorded call of a module is a `Frame`. A method's *names* are the attributes, globals and
strings that its code mentions. They bound which submodules it can reach. A *block* is a module
with two or more layers or norms.
"""

import inspect
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import nn

from bnfold.torch.blocks import ports
from bnfold.torch.blocks.names import (
    CHILD_ACCESSORS,
    DESCENDANT_ACCESSORS,
    bound_method,
    entry_methods,
    fusing_methods,
    may_configure,
    may_take_apart,
    mentions_part_of,
    names_in_method,
    reachable,
    saves_or_loads,
    with_getter_names,
)
from bnfold.torch.blocks.paths import Exploration, explore
from bnfold.torch.blocks.ports import Port, Side
from bnfold.torch.blocks.sandbox import Attribute, ModelIndex
from bnfold.torch.blocks.symbols import Run
from bnfold.torch.model.private import children_of
from bnfold.torch.model.tensors import join, own_tensors, stored_tensors
from bnfold.torch.trace.calls import Frame
from bnfold.torch.trace.record import Recording

_RUNS_FOR_A_FOLD = 256
"""How many runs may go into combining the branches of a forward that can hold a fold."""
_RUNS_OTHERWISE = 16


@dataclass
class _Method:
    """One method of one module, with the paths that were found through it."""

    path: str
    name: str
    module: nn.Module
    recorded: list[set[str]]
    """For each recorded call, the submodules that it called."""
    explored: Exploration
    """Its `returning` runs, and the `unfinished` ones, which may hide some of what it does."""

    @property
    def is_forward(self) -> bool:
        return self.name == "forward"

    @property
    def called(self) -> set[str]:
        """The submodules that it calls on any path, recorded or explored."""
        runs = self.explored.returning + self.explored.unfinished
        return set().union(*self.recorded, *(run.called_modules for run in runs))

    @property
    def is_complete(self) -> bool:
        """Whether the explored paths show all that it does with layers."""
        if self.explored.unfinished:
            return not self.is_forward and not self._may_run_layers()
        # What the examples really called must be among what the exploration found.
        possible = [set(run.called_modules) for run in self.explored.returning]
        if self.explored.has_every_combination:
            return all(called in possible for called in self.recorded)
        return set().union(*self.recorded) <= set().union(*possible)

    def _may_run_layers(self) -> bool:
        """Whether it is seen to do so, or has arguments that are not for saving or loading."""
        if any(map(ports.runs_a_layer, self.explored.returning + self.explored.unfinished)):
            return True
        has_arguments = bool(inspect.signature(bound_method(self.module, self.name)).parameters)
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

        custom = [path for path, module in recording.modules.items() if not _is_builtin(module)]
        # Each entry is a module's path and the name of one of its methods.
        wanted: list[tuple[str, str]] = []
        for path in custom:
            wanted += [(path, name) for name in ("forward", *self._other_methods(path))]
        wanted = [each for each in wanted if self._may_reach_a_fold(*each)]
        self.not_followed = set(custom) - {path for path, name in wanted if name == "forward"}

        # An attribute that one call sets can send the next one along another path. So such
        # attributes are read as symbols, and all is explored again, until no new one is found.
        while True:
            methods = [self._explore(*each) for each in wanted]
            found = set().union(*map(self._changing_attributes, methods))
            if found <= self._index.changing_attributes:
                break
            self._index.changing_attributes |= found
            self._explored.clear()

        runs = []
        for method in methods:
            runs += self._runs_to_keep(method)
            self._note_class_tests(method)
            self._protect_unseen(method)
        for run in runs:  # code that computes with a state dict may read any tensor in it
            for path in ports.state_dicts_computed_with(run):
                tensors = stored_tensors(self._modules[path])
                self.varying |= {(Side.STORED, join(path, name)) for name in tensors}
        called = {path for path, frames in recording.trace.frames.items() if frames}
        called.update(*(run.called_modules for run in runs))
        # Ignore the forward of a module that nothing calls and that is no block. It only holds its
        # layer, as a Sequential that serves as a list does.
        in_use = called | blocks
        runs = [run for run in runs if run.path in in_use or run.method != "forward"]
        self.varying = ports.varying_ports(runs, self.varying, called)

    def has_one_path(self, path: str) -> bool:
        """Whether a forward runs the same operators on any input, and does nothing else."""
        if _is_builtin(self._modules[path]):
            return True
        forward = self._explore(path, "forward")
        if self._changing_attributes(forward) - self._index.changing_attributes:
            return False  # it was explored as if those attributes were constant
        is_whole = forward.is_complete and forward.explored.has_every_combination
        return is_whole and ports.run_same_operators(forward.explored.returning)

    def needs_class(self, path: str) -> bool:
        """Whether code tests a module's class, or it has other methods that run its parts."""
        module = self._modules[path]
        for name in self._other_methods(path):
            if mentions_part_of(module, names_in_method(module, name)):
                method = self._explore(path, name)
                if self._runs_to_keep(method) or not method.is_complete:
                    return True
        return path in self._tested_classes

    def _other_methods(self, path: str) -> list[str]:
        """The methods besides forward that users may call."""
        module = self._modules[path]
        kind: type = type(module)
        entries = set(entry_methods(kind)).difference(fusing_methods(module))
        # An attribute can make a private method public, as in `self.embed = self._embed`.
        entries.update(
            name
            for name, value in vars(module).items()
            if inspect.ismethod(value) and value.__self__ is module
        )
        return sorted(entries.union(self._recording.methods_called[path]) - {"forward"})

    def _may_reach_a_fold(self, path: str, method: str) -> bool:
        """Whether a method can do more with a block that holds a norm than call it whole."""
        module = self._modules[path]
        if method != "forward":  # nothing shows what it calls, so it is always followed
            paths = (self._index.path_by_id.get(id(part)) for part in module.modules())
            return not self._foldable.isdisjoint(paths)
        names = names_in_method(module, method)
        routes = with_getter_names(module, names)
        if path in self._foldable or routes & CHILD_ACCESSORS:  # such as `children()`
            return True
        if "isinstance" in names and names & self._class_names:
            return True  # a merge may replace a module of that class
        parts = set(reachable(module, routes, all_children="getattr" in routes))
        # It can also get at whatever it was recorded to call, by any route.
        for frame in self._recording.trace.frames.get(path, ()):
            for child in (self._modules[each] for each in _called_in(frame)):
                parts.update([child], reachable(child, names))
        return self._touches_a_fold(parts, names)

    def _touches_a_fold(self, parts: Iterable[nn.Module], names: frozenset[str]) -> bool:
        """Whether a foldable part is a layer, or has a method or setting among these names."""
        for part in parts:
            other = self._index.path_by_id.get(id(part))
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
            names = names_in_method(module, name)
            is_brief = is_brief and not self._touches_a_fold(reachable(module, names), names)
            arguments = [frame.arguments for frame in frames]
            explored = explore(self._index, module, name, arguments, budget, is_brief)
            recorded = list(map(_called_in, frames))
            self._explored[path, name] = _Method(path, name, module, recorded, explored)
        return self._explored[path, name]

    def _changing_attributes(self, method: _Method) -> set[Attribute]:
        """The attributes that, going by this method, may be different on a later call."""
        assigned = method.explored.assigned
        if not method.is_forward:  # a setter does not count: the model is taken as it is configured
            runs = method.explored.returning + method.explored.unfinished
            return assigned if any(map(ports.runs_a_layer, runs)) else set()

        # If the forward can reach a layer that no path calls, such as a second LoRA adapter, some
        # setting may switch that on. Then every plain attribute that it reads counts as changing.
        names = names_in_method(method.module, method.name)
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
            return method.explored.returning
        runs = list(filter(ports.runs_a_layer, method.explored.returning))
        if "fuse" in method.name and "forward" in method.name:
            # Ultralytics' forward_fuse is meant to be forward without the norms. Such a method
            # need not keep its result, if it always calls fewer of the submodules than forward.
            forward = self._explore(method.path, "forward")
            in_forward = [set(run.called_modules) for run in forward.explored.returning]
            if all(any(set(run.called_modules) < each for each in in_forward) for run in runs):
                return []
        return runs

    def _note_class_tests(self, method: _Method) -> None:
        """Note the modules whose class the method depends on, so that they keep it."""
        if method.is_forward or self._runs_to_keep(method):
            self._tested_classes |= method.explored.tested_classes
        if method.is_forward and "running_var" in names_in_method(method.module, method.name):
            # TorchScript also compiles branches that never run, and needs the tensors they name.
            children = children_of(method.module)
            self._tested_classes.update(join(method.path, name) for name in children)

    def _protect_unseen(self, method: _Method) -> None:
        """Protect whatever a method may touch on the paths that were not explored."""
        module = method.module
        called = {self._modules[path] for path in method.called}
        if method.is_forward and not (method.is_complete and method.explored.has_every_combination):
            self._protect(called)
            self._protect([module], own_tensors(module))
        if self._runs_to_keep(method) or not method.is_complete:
            self._protect(method.explored.exposed)
        if method.is_complete:
            return
        names = names_in_method(module, method.name)
        # A container that is called here may be indexed on an unseen path, as in `self.body[:n]`.
        whole = {self._modules[path] for path in method.called if not may_take_apart(names, path)}
        named = set(reachable(module, names, called_whole=whole))
        self._protect(called | named, names)
        # Many methods list modules only to count or configure them. So listing counts only if the
        # method also calls a submodule, or looks one up by a key that could be any.
        may_run_any = method.is_forward or called or method.explored.looks_up_symbol
        if may_run_any and names & {*CHILD_ACCESSORS, "getattr"}:
            self._protect(reachable(module, names, all_children=True, called_whole=whole), names)
        layers = {self._modules[path] for path in method.called - self._blocks - {method.path}}
        if (layers - named or method.explored.looks_up_symbol) and names & DESCENDANT_ACCESSORS:
            self._protect(module.modules(), names)  # it has picked a layer from that list
        own = names.intersection(own_tensors(module))
        self.varying |= {(Side.STORED, join(method.path, name)) for name in own}

    def _protect(self, modules: Iterable[nn.Module], tensors: Collection[str] = ()) -> None:
        """Let no fold change what these modules take and return, or these tensors of theirs."""
        for module in modules:
            path = self._index.path_by_id.get(id(module))
            if path is not None:
                self.varying |= {(Side.INPUT, path), (Side.OUTPUT, path)}
                names = [name for name in own_tensors(module) if name in tensors]
                self.varying |= {(Side.STORED, join(path, name)) for name in names}


def _index_of(recording: Recording) -> ModelIndex:
    """What the exploration needs to know about the recorded model."""
    modules = recording.modules
    paths = {id(module): path for path, module in recording.all_modules.items()}
    paths |= {id(slot.tensor): name for name, slot in recording.trace.slots.items()}
    frames = recording.trace.frames
    returning_non_tensor = {
        path for path in frames if not all(f.returns_tensor for f in frames[path])
    }
    changing = {(id(modules[path]), name) for path, name in recording.changing_attributes}
    # A later eval() must not lead to a path that was never followed.
    changing |= {(id(module), "training") for module in modules.values() if module.training}
    return ModelIndex(
        path_by_id=paths,
        modules=recording.all_modules,
        returning_non_tensor=returning_non_tensor,
        changing_attributes=changing,
    )


def _is_builtin(module: nn.Module) -> bool:
    """Whether it is one of PyTorch's own layers, which do the same on every call."""
    origin = type(module).__module__
    is_pytorchs = origin.startswith("torch.nn.") or origin == "bnfold.torch.modules"
    return is_pytorchs and not children_of(module) and "forward" not in vars(module)


def _called_in(frame: Frame) -> set[str]:
    return {item.path for item in frame.items if isinstance(item, Frame) and item.path is not None}

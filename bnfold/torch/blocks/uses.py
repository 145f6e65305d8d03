"""Follow the methods of a model, and collect the ports that are not steady (see `ports.py`)."""

import inspect
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from itertools import chain

from torch import nn

from bnfold.torch.blocks import methods, ports
from bnfold.torch.blocks.explore import Paths, explore
from bnfold.torch.blocks.ports import Port, Side
from bnfold.torch.blocks.sandbox import ModelIndex
from bnfold.torch.blocks.symbols import Kind, Operation
from bnfold.torch.model.private import children_of
from bnfold.torch.model.tensors import join, own_tensors
from bnfold.torch.trace.calls import Frame
from bnfold.torch.trace.record import Recording

_RUNS_FOR_A_FOLD = 256
"""A forward in which a fold stands must have no more paths than this."""
_RUNS_OTHERWISE = 16
_LISTS_ALL_MODULES = frozenset({"modules", "named_modules", "get_submodule"})


class Uses:
    """What the code of a model allows. Modules are given by their paths.

    Attributes:
        unsteady: The ports whose tensors no fold may change.
        not_followed: The modules whose forward gets at nothing that can fold.
    """

    def __init__(
        self, recording: Recording, foldable: Container[str | None], blocks: set[str]
    ) -> None:
        """`foldable` holds the modules in whose code, or around whose tensors, a fold can be."""
        self.unsteady: set[Port] = set()
        self._foldable = foldable
        self._blocks = blocks
        self.not_followed: set[str] = set()
        self._recording = recording
        self._modules = recording.modules
        self._frames = frames = recording.trace.frames
        self._index = ModelIndex(
            {id(module): path for path, module in recording.all_modules.items()},
            {id(slot.tensor): name for name, slot in recording.trace.slots.items()},
            {path for path in frames if not all(frame.returns_tensor for frame in frames[path])},
            {(id(self._modules[path]), name) for path, name in recording.changing_attributes},
        )
        for module in self._modules.values():
            if module.training:  # a later eval() must not lead to a path that was never followed
                self._index.changing.add((id(module), "training"))
        self._explored: dict[tuple[str, str], Paths] = {}
        self._tested_classes: set[str] = set()
        self._runs: list[tuple[str, str, list[Operation]]] = []
        """Each path that computes something, with its module and its method."""

        self._targets = {
            module
            for path, module in self._modules.items()
            if path in foldable
            and path not in blocks
            and next(chain(module.parameters(), module.buffers()), None) is not None
        }
        """The layers and norms that a fold can change, and the wrappers around them."""
        self._class_names = {type(module).__name__ for module in self._modules.values()}
        for path, module in self._modules.items():
            if not _is_stock(module):
                self._follow_module(path)
        self._compare_fingerprints()

    def _follow_module(self, path: str) -> None:
        # Other methods come first, since they may set what forward reads.
        holds_fold = path in self._foldable
        for method in self._other_methods(path):
            names = methods.names_from(self._modules[path], method)
            may_run_block = holds_fold and not _saves_or_loads(method, names)
            if may_run_block or self._may_reach_a_fold(path, method):
                self._follow_method(path, method)
        if holds_fold:
            self._open_settings_of_idle_layers(path)
            self._follow_forward(path)
        elif self._may_reach_a_fold(path, "forward"):
            self._follow_forward(path)
        else:
            self.not_followed.add(path)

    def _open_settings_of_idle_layers(self, path: str) -> None:
        """A layer that no path calls, such as a second adapter, may be one setting away."""
        module = self._modules[path]
        names = methods.names_from(module, "forward")
        runs = self._explore(path, "forward").returning
        called = self._recorded_children(path).union(*map(ports.called_modules, runs))
        running = {self._recording.all_modules[other] for other in called}
        in_use = {part for child in running for part in child.modules()}
        parts = methods.reachable(module, names, called_whole=running)
        if any(part not in in_use and own_tensors(part) for part in parts):
            attributes = vars(module)
            settings = names.intersection(attributes) - vars(nn.Module()).keys()
            plain = [name for name in settings if not callable(attributes[name])]
            self._add_changing({(id(module), name) for name in plain})

    def _add_changing(self, attributes: set[tuple[int, str]]) -> bool:
        """Read these attributes as symbols from now on. Returns whether any is new."""
        new = attributes - self._index.changing
        self._index.changing |= new
        for owner, _ in new:
            self._explored.pop((self._index.module_paths.get(owner, ""), "forward"), None)
        return bool(new)

    def is_straight(self, path: str) -> bool:
        """Whether a forward runs the same operators on any input, and does nothing else."""
        if _is_stock(self._modules[path]):
            return True
        self._open_settings_of_idle_layers(path)
        paths = self._explore(path, "forward")
        is_whole = paths.has_every_combination and self._is_complete(path, paths)
        return is_whole and ports.is_straight(paths.returning)

    def needs_class(self, path: str) -> bool:
        """Whether code tests a module's class, or it has other methods that run its parts."""
        module = self._modules[path]
        for method in self._other_methods(path):
            names = methods.names_from(module, method)
            if list(methods.reachable(module, names)) or methods.mentions_tensors(names, module):
                paths = self._explore(path, method)
                if self._computing_runs(path, method) or self._may_compute(path, method, paths):
                    return True
        return path in self._tested_classes

    def _other_methods(self, path: str) -> list[str]:
        called = self._recording.methods_called[path] - {"forward"}
        return sorted(called.union(methods.entry_methods(self._modules[path])))

    def _may_reach_a_fold(self, path: str, method: str) -> bool:
        module = self._modules[path]
        names = methods.names_from(module, method)
        if method == "forward" and "isinstance" in names and names & self._class_names:
            return True  # a merge may replace a module of that class
        if _saves_or_loads(method, names):  # it lists modules only for their weights
            names -= methods.LISTS_CHILDREN | _LISTS_ALL_MODULES
        if not names.isdisjoint(_LISTS_ALL_MODULES):
            return True
        lists_children = not names.isdisjoint(methods.LISTS_CHILDREN)
        reached = list(methods.reachable(module, names, lists_children))
        if method == "forward":
            reached += [self._recording.all_modules[each] for each in self._recorded_children(path)]
        inner = (part for part in reached if self._path_of(part) in self._foldable)
        if any(methods.may_configure(names, part) for part in inner):
            return True
        return not self._targets.isdisjoint(reached)

    def _path_of(self, module: nn.Module) -> str | None:
        return self._index.module_paths.get(id(module))

    def _explore(self, path: str, method: str) -> Paths:
        if (path, method) not in self._explored:
            module = self._modules[path]
            is_forward = method == "forward"
            frames = self._frames.get(path, []) if is_forward else []
            budget = _RUNS_FOR_A_FOLD if is_forward and path in self._foldable else _RUNS_OTHERWISE
            paths = explore(self._index, module, method, frames, budget)
            if is_forward or any(map(ports.computes, paths.returning)):
                if self._add_changing(paths.effects.assigned):  # the next call may read these
                    paths = explore(self._index, module, method, frames, budget)
                self._tested_classes |= paths.effects.class_tests
            self._explored[path, method] = paths
        return self._explored[path, method]

    def _follow_forward(self, path: str) -> None:
        module = self._modules[path]
        paths = self._explore(path, "forward")
        self._runs += [(path, "forward", run) for run in paths.returning]
        if "running_var" in methods.names_from(module, "forward"):
            # TorchScript also compiles branches that never run, and needs the tensors they name.
            self._tested_classes.update(join(path, name) for name in children_of(module))
        is_complete = self._is_complete(path, paths)
        if not is_complete:
            self._protect_all_named(path, "forward")
        if not is_complete or not paths.has_every_combination:
            called = self._recorded_children(path).union(
                *map(ports.called_modules, paths.returning)
            )
            self._add_ports([path, *called])
            self._add_tensors(path, own_tensors(module))

    def _is_complete(self, path: str, paths: Paths) -> bool:
        """Whether all paths ended, and the recorded ones are among them."""
        possible = [ports.called_modules(run) for run in paths.returning]
        if paths.unfinished:
            return False
        if paths.has_every_combination:
            return all(_called_in(frame) in possible for frame in self._frames.get(path, []))
        return self._recorded_children(path) <= set().union(*possible)

    def _recorded_children(self, path: str) -> set[str]:
        return set().union(*map(_called_in, self._frames.get(path, [])))

    def _follow_method(self, path: str, method: str) -> None:
        self._runs += [(path, method, run) for run in self._computing_runs(path, method)]
        if self._may_compute(path, method, self._explore(path, method)):
            self._protect_all_named(path, method)

    def _computing_runs(self, path: str, method: str) -> list[list[Operation]]:
        runs = list(filter(ports.computes, self._explore(path, method).returning))
        is_named_so = "fuse" in method and "forward" in method
        if is_named_so and ports.is_part_of(runs, self._explore(path, "forward").returning):
            return []  # as ultralytics' forward_fuse, which is meant to leave the norm out
        return runs

    def _may_compute(self, path: str, method: str, paths: Paths) -> bool:
        """Whether a method could not be followed, and may be one that takes data or runs layers."""
        if not paths.unfinished:
            return False
        if any(map(ports.computes, paths.returning + paths.unfinished)):
            return True
        module = self._modules[path]
        if _saves_or_loads(method, methods.names_from(module, method)):
            return False
        return bool(inspect.signature(getattr(module, method)).parameters)

    def _protect_all_named(self, path: str, method: str) -> None:
        """A method that cannot be followed may do anything with what it names."""
        module = self._modules[path]
        names = methods.names_from(module, method)
        paths = self._explore(path, method)
        called = set().union(*map(ports.called_modules, paths.returning + paths.unfinished))
        if method == "forward":
            called |= self._recorded_children(path)
        whole = {self._recording.all_modules[other] for other in called}
        runs_layers = method == "forward" or bool(called)
        lists_children = runs_layers and not names.isdisjoint({*methods.LISTS_CHILDREN, "getattr"})
        self._add_tensors(path, names.intersection(own_tensors(module)))
        for part in methods.reachable(module, names, lists_children, whole):
            other = self._path_of(part)
            if other is not None:
                self._add_ports([other])
                self._add_tensors(other, names.intersection(own_tensors(part)))

    def _add_ports(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.unsteady |= {(Side.INPUT, path), (Side.OUTPUT, path)}

    def _add_tensors(self, path: str, names: Iterable[str]) -> None:
        self.unsteady |= {(Side.STORED, join(path, name)) for name in names}

    def _compare_fingerprints(self) -> None:
        called = {path for path, frames in self._frames.items() if frames}
        called.update(*(ports.called_modules(run) for _, _, run in self._runs))
        # A wrapper that nothing calls only holds its layer, as a Sequential that serves as a list.
        in_use = called | self._blocks
        runs = [each for each in self._runs if each[0] in in_use or each[1] != "forward"]
        for path, method, run in runs:
            self.unsteady.update(ports.exposed_ports(path, method, run))
            for operand in (operand for operation in run for operand in operation.operands):
                owner = operand.name.rpartition(".")[0]
                if operand.kind is Kind.MODULE:  # other code may call it, or go through its items
                    self._add_ports([operand.name, *self._items_of(operand.name)])
                elif operand.kind is Kind.STORED and owner != path and owner in called:
                    self.unsteady.add((Side.STORED, operand.name))

        found: dict[tuple[Port, bool], set[Hashable]] = defaultdict(set)
        for path, method, run in runs:
            for place, fingerprint in ports.fingerprints(path, method, run, self.unsteady).items():
                found[place].add(frozenset(fingerprint))
        self.unsteady.update(port for (port, _), prints in found.items() if len(prints) > 1)

    def _items_of(self, path: str) -> list[str]:
        module = self._recording.all_modules[path]
        names = children_of(module) if isinstance(module, methods.CONTAINERS) else ()
        return [join(path, name) for name in names]


def _is_stock(module: nn.Module) -> bool:
    """Whether it is one of PyTorch's own layers, which do the same on every call."""
    origin = type(module).__module__
    is_pytorchs = origin.startswith("torch.nn.") or origin == "bnfold.torch.modules"
    return is_pytorchs and not children_of(module) and "forward" not in vars(module)


def _saves_or_loads(method: str, names: frozenset[str]) -> bool:
    """Whether a method with these names in its code handles weights, as `save_pretrained` does."""
    return method != "forward" and not names.isdisjoint({"state_dict", "load_state_dict"})


def _called_in(frame: Frame) -> set[str]:
    return {item.path for item in frame.items if isinstance(item, Frame) and item.path is not None}

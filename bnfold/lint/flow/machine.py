"""The interpreter's state, and how it splits and joins at branches."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable

from bnfold.lint.flow.modes import NO_GUARDS, Guards, Mode, Modes, Setting
from bnfold.lint.flow.operations import either
from bnfold.lint.flow.project import Project
from bnfold.lint.flow.trace import Forward, Loop, Trace
from bnfold.lint.flow.values import Call, Class, Function, Scope, Tags, Thing, Value
from bnfold.lint.source import Site

# Past these, calls count as unseen code and loops run once, so any file takes time in proportion to its length.
MAX_CALL_DEPTH = 12
MAX_STATEMENTS_PER_ENTRY = 5_000
MAX_STATEMENTS_PER_FILE = 30_000
MAX_IMPORTED_FILES = 24
MAX_IMPORTED_DEPTH = 3  # Calls in a row that are in other files. Constructors of layers go deeper.
MAX_IMPORTED_STATEMENTS = 600  # For each call from the checked file into another.
# In an outline, and late in a file, a function that neither trains nor evaluates gets far fewer.
MAX_HURRIED_STATEMENTS = 40
MAX_UNHURRIED_STATEMENTS = 1_500


class Path:
    """The state at the end of one path through a block."""

    def __init__(self, names: dict[str, Value], modes: Modes) -> None:
        self.names = names
        self.modes = modes


class Frame:
    def __init__(
        self, scope: Scope, function: Function | None = None, caller: Site | None = None
    ) -> None:
        self.scope = scope
        self.function = function
        self.caller = caller
        self.results: list[Value] = []
        self.exits: list[Modes] = []
        self.yielded: list[Value] = []
        self.modes_at_yield: Modes | None = None
        self.breaks: list[Path] = []
        self.continues: list[Path] = []
        self.defined: list[Function | Class] = []
        self.since_clock: list[Forward] | None = None


class Machine(ABC):
    def __init__(self, project: Project, scope: Scope, outline: bool) -> None:
        self.project = project
        self.outline = outline  # Leave out the insides of layers and of imported modules.
        self.frames = [Frame(scope)]
        self.modules: dict[str, Scope] = {}
        self.trace = Trace()
        self.modes = Modes({})
        self.guards: Guards = NO_GUARDS
        self.alive = True
        self.grad_off = False
        self.loops: tuple[Loop, ...] = ()
        self.building: list[Thing] = []  # Objects whose `__init__` is running.
        self.born: list[Thing] = []
        self.awaiting_step: list[Forward] = []
        self.discarded: ast.expr | None = None
        self.visited: set[ast.AST] = set()
        self.inert: set[ast.AST] = set()  # Functions that, given no model, were seen to touch none.
        self.summaries: dict[
            Hashable, Callable[[Tags], Value]
        ] = {}  # For imported ones that touched none.
        self.instances: dict[Class, Thing] = {}
        self.written_under: dict[tuple[Thing, str], Guards] = {}
        self.option_defaults: dict[str, object] = {}
        self.changeable_options: set[str] = set()
        self.steps = 0
        self.left_file_at = 0  # The step at which the checked file last called into another.
        self.left_file_by: Site | None = None
        self.step_limit = MAX_STATEMENTS_PER_ENTRY
        self._settings: dict[tuple[ast.AST, Mode, Thing], Setting] = {}

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Value: ...

    @abstractmethod
    def run(self, body: list[ast.stmt]) -> None: ...

    @abstractmethod
    def call(self, callee: Value, call: Call) -> Value: ...

    @property
    def scope(self) -> Scope:
        return self.frames[-1].scope

    @property
    def tired(self) -> bool:
        return self.steps > self.step_limit

    @property
    def activity(self) -> tuple[object, ...]:
        """Changes whenever anything happens that a rule could care about."""
        trace = self.trace
        return (
            self.modes,
            len(trace.forwards),
            len(trace.exports),
            trace.backward_passes,
            trace.other_effects,
        )

    @property
    def stack(self) -> list[tuple[Function, Site | None]]:
        return [(frame.function, frame.caller) for frame in self.frames if frame.function]

    @property
    def module_being_built(self) -> Thing | None:
        return self.building[-1] if self.building and self.building[-1].is_module else None

    @property
    def imported_depth(self) -> int:
        return sum(frame.scope.source is not self.frames[0].scope.source for frame in self.frames)

    def site(self, node: ast.expr | ast.stmt) -> Site:
        return Site(self.frames[-1].scope.source, node)

    def renew_budget(self) -> None:
        self.step_limit = min(self.steps + MAX_STATEMENTS_PER_ENTRY, MAX_STATEMENTS_PER_FILE)

    def set_mode(self, model: Thing, mode: Mode, site: Site) -> Setting:
        # One setting per place, so that a loop's state stops changing.
        setting = self._settings.setdefault((site.node, mode, model), Setting(mode, site))
        setting.repeated_in = self.loops[-1].node if self.loops else None
        self.modes = self.modes.switch(model, setting)
        return setting

    def snapshot(self) -> Path | None:
        return Path(dict(self.scope.names), self.modes) if self.alive else None

    def resume(self, paths: list[Path | None]) -> None:
        """Go on from any one of `paths`."""
        live = [path for path in paths if path]
        self.alive = bool(live)
        if live:
            self.scope.names, self.modes = live[0].names, live[0].modes
        for path in live[1:]:
            self._join_names(path.names)
            self.modes = self.modes.join(path.modes)

    def branch(
        self, condition: tuple[str, bool], taken: Callable[[], object], other: Callable[[], object]
    ) -> tuple[list[Thing], list[Thing]]:
        """Run both sides from one state and join them. `condition` holds in `taken`. Returns what each side made."""
        text, outcome = condition
        start = Path(self.scope.names, self.modes)
        first, first_born = self._side(start, (text, outcome), taken)
        second, second_born = self._side(start, (text, not outcome), other)
        if not (first and second):
            self.resume([first, second])
            return first_born, second_born
        self._join_names(first.names)
        if first.modes is not second.modes:
            sides = [(first.modes, set(first_born)), (second.modes, set(second_born))]
            (true, true_born), (false, false_born) = sides if outcome else reversed(sides)
            self.modes = true.join(false, text, (true_born, false_born))
        return first_born, second_born

    def _side(
        self, start: Path, guard: tuple[str, bool], run: Callable[[], object]
    ) -> tuple[Path | None, list[Thing]]:
        guards, born, passes = self.guards, len(self.born), self.trace.backward_passes
        self.guards = guards | {guard}
        self.scope.names, self.modes, self.alive = (
            dict(start.names),
            start.modes.assuming(guard),
            True,
        )
        run()
        self.guards = guards
        if self.trace.backward_passes > passes:
            self.mark_optional(start.modes)
        return Path(self.scope.names, self.modes) if self.alive else None, self.born[born:]

    def mark_optional(self, before: Modes) -> None:
        for model in self.modes.changed_since(before):
            for setting in self.modes.of(model):
                setting.optional = setting.served_inference

    def _join_names(self, others: dict[str, Value]) -> None:
        names = self.scope.names
        for name, value in others.items():
            if names.setdefault(name, value) is not value:
                names[name] = either([names[name], value])

"""The interpreter's state, and how it splits and joins at a branch.

Only local variables and the mode table are kept for each path. Objects and their attributes are
shared by all paths. The other files of this package hold the rules for each kind of syntax.
"""

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable

from bnfold.lint.flow.modes import NO_GUARDS, Guard, Guards, Mode, ModeTable, Switch
from bnfold.lint.flow.operations import join
from bnfold.lint.flow.trace import Forward, Loop, Stack, Trace
from bnfold.lint.flow.values import CallSite, Class, Function, Object, Scope, Tags, Value
from bnfold.lint.project import Project
from bnfold.lint.source import Site

# Past these, calls are opaque and loops run once, so time grows in proportion to a file's length.
_MAX_STATEMENTS_PER_ENTRY_POINT = 5_000
_MAX_STATEMENTS_PER_FILE = 30_000

Action = Callable[[], object]


class PathState:
    """The state at the end of one path through a block."""

    def __init__(self, names: dict[str, Value], table: ModeTable) -> None:
        self.names = names
        self.table = table


class Frame:
    """One running call, or the top level of a file."""

    def __init__(
        self, scope: Scope, function: Function | None = None, caller: Site | None = None
    ) -> None:
        self.scope = scope
        self.function = function
        self.caller = caller
        self.returned: list[Value] = []
        self.tables_at_return: list[ModeTable] = []
        self.yielded: list[Value] = []
        self.table_at_yield: ModeTable | None = None
        self.breaks: list[PathState | None] = []
        self.continues: list[PathState | None] = []
        self.defined: list[Function | Class] = []
        self.forwards_since_clock: list[Forward] | None = None  # None until a clock is read.


class Interpreter(ABC):
    """The state of one pass over one file."""

    def __init__(self, project: Project, scope: Scope, is_quick: bool) -> None:
        self.project = project
        self.source = scope.source  # The file that is being checked.
        self.is_quick = is_quick
        self.trace = Trace()

        # Where the program is.
        self.frames = [Frame(scope)]
        self.table = ModeTable({})
        self.guards: Guards = NO_GUARDS
        self.reachable = True
        self.no_grad = False
        self.loops: tuple[Loop, ...] = ()
        self.constructing: list[Object] = []  # The objects whose `__init__` is running.
        self.discarded: ast.expr | None = None  # The last expression that was a whole statement.

        # What it has done.
        self.files = {scope.source.path: scope}
        self.allocated: list[Object] = []
        self.instances: dict[Class, Object] = {}  # The latest of each class.
        self.visited: set[ast.AST] = set()
        self.awaiting_step: list[Forward] = []  # Backpropagated since the last optimizer step.
        self.guards_of_write: dict[tuple[Object, str], Guards] = {}
        self.options: dict[str, tuple[object, bool]] = {}  # The default, and whether it is fixed.
        self.side_effects = 0  # Loads, stores of a model, optimizer steps and clock readings.
        self._switches: dict[tuple[ast.AST, Mode, Object], Switch] = {}

        # The budget, and shortcuts for functions that were seen to touch no model.
        self.statements = 0
        self.statement_limit = _MAX_STATEMENTS_PER_ENTRY_POINT
        self.call_into_import: Site | None = None  # The latest call that left the checked file.
        self.statements_before_import = 0
        self.irrelevant: set[ast.AST] = set()
        self.summaries: dict[Hashable, Callable[[Tags], Value]] = {}

    # These three are abstract only so that the files which implement them can call each other.

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Value: ...

    @abstractmethod
    def run(self, body: list[ast.stmt]) -> None: ...

    @abstractmethod
    def call(self, callee: Value, call: CallSite) -> Value: ...

    @property
    def scope(self) -> Scope:
        return self.frames[-1].scope

    @property
    def stack(self) -> Stack:
        return [(frame.function, frame.caller) for frame in self.frames if frame.function]

    @property
    def module_being_built(self) -> Object | None:
        if self.constructing and self.constructing[-1].is_module:
            return self.constructing[-1]
        return None

    @property
    def over_budget(self) -> bool:
        return self.statements > self.statement_limit

    def start_entry_point(self) -> None:
        limit = self.statements + _MAX_STATEMENTS_PER_ENTRY_POINT
        self.statement_limit = min(limit, _MAX_STATEMENTS_PER_FILE)
        self.reachable = True
        self.awaiting_step = []

    def site(self, node: ast.expr | ast.stmt) -> Site:
        return Site(self.frames[-1].scope.source, node)

    def evaluate_in(self, scope: Scope, node: ast.expr) -> Value:
        self.frames.append(Frame(scope))
        value = self.evaluate(node)
        self.frames.pop()
        return value

    def allocated_since(self, count: int) -> frozenset[Object]:
        return frozenset(self.allocated[count:])

    def set_mode(self, model: Object, mode: Mode, site: Site) -> Switch:
        # One switch for each place, so that a loop's table stops changing.
        switch = self._switches.setdefault((site.node, mode, model), Switch(mode, site))
        switch.loop = self.loops[-1].node if self.loops else None
        self.table = self.table.switch(model, switch)
        return switch

    def mark_skippable(self, before: ModeTable) -> None:
        """A training run since `before` may not happen, so neither may its last `eval()`."""
        for model in self.table.changed_since(before):
            for switch in self.table.switches(model):
                switch.skippable = switch.ran_inference

    def snapshot(self) -> PathState | None:
        """A copy of the current path's state, or None if that path has ended."""
        return PathState(dict(self.scope.names), self.table) if self.reachable else None

    def restore(self, names: dict[str, Value], table: ModeTable) -> None:
        self.scope.names = dict(names)
        self.table = table
        self.reachable = True

    def merge(self, paths: list[PathState | None]) -> None:
        """Go on from the join of `paths`."""
        live = [path for path in paths if path]
        self.reachable = bool(live)
        if live:
            self.scope.names = live[0].names
            self.table = live[0].table
        for path in live[1:]:
            self._join_names(path.names)
            self.table = self.table.join(path.table)

    def branch(self, guard: Guard, body: Action, orelse: Action) -> list[frozenset[Object]]:
        """Run both sides of an `if` from one state and join them. Return what each allocated."""
        start = PathState(self.scope.names, self.table)
        first, new_in_first = self._run_side(start, guard, body)
        second, new_in_second = self._run_side(start, (guard[0], not guard[1]), orelse)
        if first and second:
            self._join_names(first.names)
            self.table = first.table.join(second.table, guard, new_in_first, new_in_second)
        else:
            self.merge([first, second])
        return [new_in_first, new_in_second]

    def _run_side(
        self, start: PathState, guard: Guard, run: Action
    ) -> tuple[PathState | None, frozenset[Object]]:
        outer_guards = self.guards
        allocated = len(self.allocated)
        backward_passes = self.trace.backward_passes
        self.guards = outer_guards | {guard}
        self.restore(start.names, start.table.assuming(guard))
        run()
        self.guards = outer_guards
        if self.trace.backward_passes > backward_passes:
            self.mark_skippable(start.table)
        end = PathState(self.scope.names, self.table) if self.reachable else None
        return end, self.allocated_since(allocated)

    def _join_names(self, others: dict[str, Value]) -> None:
        names = self.scope.names
        for name, value in others.items():
            if names.setdefault(name, value) is not value:
                names[name] = join([names[name], value])

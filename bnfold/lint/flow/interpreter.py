"""The state of the linter's abstract interpreter, and how it splits and joins at a branch.

The linter follows a program without running it, to learn which mode each model is in when it is
called. The other files of this package act on this state, and fill the `trace` with events, such as
forward calls, in which the lint rules then look for mistakes.

A *switch* is a call of `train()` or `eval()`. Each path through the code has its own variables and
its own mode table, which lists the switches that may be in force for each model. A `Guard` is the
text of a condition with its outcome, and the table holds the guards under which a switch was made.
An `Object` is a value of unknown type, such as a model. All paths share objects and attributes.
"""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bnfold.lint.flow import trace
from bnfold.lint.flow.modes import (
    MAYBE_SWITCHED,
    NO_GUARDS,
    Guard,
    Mode,
    ModeTable,
    Switch,
    opposite,
)
from bnfold.lint.flow.trace import Forward, Loop, Trace
from bnfold.lint.flow.values import CallSite, Class, Function, Object, Scope, Value, one_of
from bnfold.lint.project import Project
from bnfold.lint.source import Site

# Past this, calls are not followed and loops run once, so time grows in step with a file's length.
_MAX_STATEMENTS_PER_FILE = 30_000

Action = Callable[[], object]
PathState = tuple[dict[str, Value], ModeTable]  # The variables and modes at the end of one path.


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
        # The paths that have left the innermost loop's body early.
        self.breaks: list[PathState] = []
        self.continues: list[PathState] = []
        # The trace's length at the last `time()` here. Calls from then to the next one are timed.
        self.events_before_clock: int | None = None


class Interpreter(ABC):
    """One pass over one file. A quick pass finds each model's mode, but not all of its layers."""

    def __init__(self, project: Project, scope: Scope, is_quick: bool) -> None:
        self.project = project
        self.source = scope.source  # The file that is being checked.
        self.is_quick = is_quick
        self.trace = Trace(scope.source)

        # Where the program is.
        self.frames = [Frame(scope)]
        self.mode_table = ModeTable({})
        self.guards = NO_GUARDS  # The conditions of the branches around this point.
        self.reachable = True
        self.no_grad = False
        self.loops: tuple[Loop, ...] = ()
        self.constructing: list[Object] = []  # The objects whose `__init__` is running.
        # The last expression that was a whole statement. A call that is this node drops its result.
        self.expression_statement: ast.expr | None = None

        # What it has done.
        self.files = {scope.source.path: scope}  # The globals of each file that has been read.
        self.defined: list[Function | Class] = []  # In the checked file, and perhaps never called.
        self.already_run: set[ast.AST] = set()  # Functions and classes.
        self.allocated: list[Object] = []  # The objects that calls have made, oldest first.
        self.instances: dict[Class, Object] = {}  # The latest of each class.
        self.awaiting_step: list[Forward] = []  # Backpropagated since the last optimizer step.
        self.options = Object()  # What `parse_args()` returns.
        # For each imported metric or loss that has run, whether it gave only plain numbers.
        self.only_returns_numbers: dict[object, bool] = {}
        self.statements_run = 0
        self._statement_limit = _MAX_STATEMENTS_PER_FILE
        self._switches: dict[tuple[ast.AST, Mode, Object], Switch] = {}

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
    def module_being_built(self) -> Object | None:
        if self.constructing and self.constructing[-1].is_module:
            return self.constructing[-1]
        return None

    @property
    def over_budget(self) -> bool:
        return self.statements_run > self._statement_limit

    @contextmanager
    def budget(self, statements: int) -> Iterator[None]:
        """Let a block spend at most this many of the statements that are left."""
        outer = self._statement_limit
        self._statement_limit = min(outer, self.statements_run + statements)
        yield
        self._statement_limit = outer

    def site(self, node: ast.expr | ast.stmt) -> Site:
        return Site(self.scope.source, node)

    def evaluate_in(self, scope: Scope, node: ast.expr) -> Value:
        self.frames.append(Frame(scope))
        value = self.evaluate(node)
        self.frames.pop()
        return value

    def allocate(self, created_at: Site) -> Object:
        obj = Object()
        obj.created_at = created_at
        self.allocated.append(obj)
        return obj

    def record(
        self, kind: type[trace.Kind], site: Site, model: Object, model_syntax: ast.expr
    ) -> trace.Kind:
        """Add an event to the trace. `model_syntax` is the model as the code spells it."""
        event = kind(self.trace, site, model, model_syntax)
        event.switches = self.mode_table.switches(model)
        event.functions = [frame.function for frame in self.frames if frame.function]
        event.callers = [frame.caller for frame in self.frames if frame.caller]
        event.loops = self.loops
        self.trace.events.append(event)
        return event

    def set_mode(self, model: Object, mode: Mode, site: Site) -> Switch:
        # A line reuses its `Switch`, so that the table reaches a fixed point when a loop is rerun.
        switch = self._switches.setdefault((site.node, mode, model), Switch(mode, site))
        switch.loop = self.loops[-1].node if self.loops else None
        self.mode_table = self.mode_table.assign(model, {switch: NO_GUARDS})
        return switch

    def forget_modes(self, models: list[Object]) -> None:
        """Code that was not followed may have switched these models, so their mode is unknown."""
        for model in models:
            self.mode_table = self.mode_table.assign(model, MAYBE_SWITCHED)

    def end_path(self) -> list[PathState]:
        """Stop here, and return the current path unless it has already ended."""
        paths = [(self.scope.names, self.mode_table)] if self.reachable else []
        self.reachable = False
        return paths

    def merge(
        self, paths: list[PathState], guard: Guard | None = None, since: int | None = None
    ) -> None:
        """Go on from the join of `paths`.

        `guard` holds on the first path and not on the second. `since` is how many objects had been
        allocated when the paths parted, so each later one exists on only one of them.
        """
        self.reachable = bool(paths)
        if not paths:
            return
        first_names, self.mode_table = paths[0]
        names = self.scope.names = dict(first_names)
        new = [] if since is None else self.allocated[since:]
        for other_names, table in paths[1:]:
            self.mode_table = self.mode_table.join(table, guard, new)
            if other_names == names:
                continue
            for name, value in other_names.items():
                if names.setdefault(name, value) is not value:
                    names[name] = one_of([names[name], value])

    def branch(self, guard: Guard, body: Action, orelse: Action) -> list[list[Object]]:
        """Run both sides of an `if` from one state and join them. Return what each allocated."""
        start = self.end_path()
        outer_guards = self.guards
        counts = [len(self.allocated)]  # Before the `if`, and then after each side.
        ends = []
        for holds, run in ((guard, body), (opposite(guard), orelse)):
            self.merge(start)
            self.guards = outer_guards | {holds}
            # An earlier `if` on the same test may have made switches that cannot hold on this side.
            self.mode_table = self.mode_table.without_switches_under(opposite(holds))
            run()
            ends += self.end_path()
            counts.append(len(self.allocated))
        self.guards = outer_guards
        self.merge(ends, guard, counts[0])
        return [self.allocated[counts[0] : counts[1]], self.allocated[counts[1] :]]

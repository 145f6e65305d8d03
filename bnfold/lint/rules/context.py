"""The circumstances of one forward call, which BNF001 and its exceptions both ask about."""

import ast
from functools import cached_property

from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.trace import Forward, Trace
from bnfold.lint.naming import EVALUATION, HELD_OUT, TRAINING, Words, last_name, words, words_in


class Context:
    """A forward call that is in train mode, or in a mode that nothing in view has set."""

    def __init__(self, event: Forward, trace: Trace) -> None:
        self.event = event
        self.trace = trace
        self.root = event.model.root
        self.label = words(last_name(event.subject)) | words(self.root.name)  # The model's names.
        self.train_calls = [switch for switch in event.switches if switch.mode is Mode.TRAIN]
        self.mode_is_unset = event.modes == {Mode.UNSET}
        self.training_steps = trace.training_steps(self.root)
        self.is_trained = bool(self.training_steps) or self.root.learns
        self.in_training_loop = any(loop.trains for loop in event.loops)

    @cached_property
    def purpose(self) -> Words:
        """The words in the names of the running functions, and of the innermost one's class."""
        functions = self.event.functions
        names = [function.name for function in functions]
        if functions and functions[-1].owner:
            names.append(functions[-1].owner.name)
        return frozenset().union(*map(words, names))

    @cached_property
    def is_evaluation(self) -> bool:
        """Whether the name of a running function, or of the data, says so."""
        event = self.event
        for function in event.functions:
            if words(function.name) & EVALUATION and not words(function.name) & TRAINING:
                return True
        data: list[ast.AST] = [loop.over for loop in event.loops]
        for site in (event.site, *event.callers[-2:]):
            if isinstance(site.node, ast.Call):
                data += [*site.node.args, *site.node.keywords]
        return event.held_out or bool(words_in(*data) & HELD_OUT)

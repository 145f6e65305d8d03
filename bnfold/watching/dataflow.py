"""Follow a model's result through the source code, to learn what the program does with it.

`bnfold watch` asks this before it reports a call that ran in the wrong mode. At run time these two
calls look alike: each is made under `no_grad`, just before a backward pass.

    print(criterion(model(x_val), y_val))        an evaluation, which needs eval mode
    loss = criterion(model(x), teacher(x))       a target, which is part of the training step

The source tells them apart. Each function on the stack is read from top to bottom, while a set
holds the variables that depend on the result. A result that is returned, or stored in an object,
is followed into the caller. Tracking the tensor itself would change which kernels PyTorch runs.

A `Stack` is the `Frame`s of a model's call, innermost first. Each knows its `call` in the source.
"""

import ast
from collections.abc import Iterable
from enum import Flag, auto
from functools import lru_cache
from itertools import dropwhile

from bnfold.watching.stacks import Frame, Stack

_ABOUT_SHAPE = {"shape", "size", "numel", "nelement", "dim", "ndim", "dtype", "device", "keys"}
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Use(Flag):
    """What a program does with a model's result. Several can hold at once.

    DISCARDED or SHAPE alone suggests a dry run, and TRAINING a target. Each can excuse train mode.
    """

    DISCARDED = auto()
    SHAPE = auto()  # its shape, type or length is read
    VALUES = auto()  # its numbers are used or stored
    TRAINING = auto()  # it may reach a backward pass


@lru_cache(maxsize=4096)
def uses_of_result(stack: Stack, backward_frames: frozenset[Frame]) -> Use:
    """What becomes of the result of the innermost call.

    `backward_frames` are the calls under which a backward pass has run, such as `step(loss)`.
    """
    try:
        return _follow(stack, backward_frames)
    except RecursionError:  # an expression is too deep to follow, so anything may happen
        return Use.VALUES | Use.TRAINING


def _follow(stack: Stack, backward_frames: frozenset[Frame]) -> Use:
    uses = Use(0)
    followed = None  # the function of the last frame, which the next frame has called
    in_comprehension = False
    # Skip `forward` methods and PyTorch's own frames, to start at the line that uses the model.
    for frame in dropwhile(lambda frame: frame.is_forward_or_torch, stack.frames):
        was_in_comprehension = in_comprehension
        in_comprehension = frame.function.endswith(_COMPREHENSIONS)
        if was_in_comprehension:
            continue  # a comprehension has a frame of its own, but is part of this function
        if frame.call is None or frame.file.source is None:
            return uses | Use.VALUES | Use.TRAINING  # without source, anything may happen
        backward_calls = {other.call for other in backward_frames if other.file is frame.file}
        function = _enclosing_function(frame.file.source.tree, frame.call)
        followed = _Function(function, frame.call, backward_calls, callee=followed)
        uses |= followed.uses
        reaches_caller = followed.returns_result or followed.stored_in
        if isinstance(function, ast.Module) or not reaches_caller:
            break
    return uses


def _enclosing_function(tree: ast.Module, call: ast.Call) -> ast.AST:
    found: ast.AST = tree
    for node in ast.walk(tree):  # outer functions come first
        if isinstance(node, _FUNCTIONS) and node.lineno <= call.lineno and call in ast.walk(node):
            found = node
    return found


def _variable_of(node: ast.AST) -> set[str]:
    """The `a` of `a.b[0].c()`, if the expression starts with a variable."""
    match node:
        case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.Call(func=inner):
            return _variable_of(inner)
        case ast.Name():
            return {node.id}
    return set()


class _Function:
    """Follows the result of `call` through one function.

    `backward_calls` are the calls that were seen to run a backward pass. `callee` is the function
    that `call` called, as already followed, or None if that is the model itself.
    """

    def __init__(
        self,
        function: ast.AST,
        call: ast.Call,
        backward_calls: set[ast.Call | None],
        callee: "_Function | None",
    ) -> None:
        self._call = call
        self._backward_calls = backward_calls
        self._callee = callee
        self._dependent: set[str] = set()  # the variables whose values depend on the result
        # True under an `if` that tests the result, as in `if loss > limit: hard.append(sample)`.
        self._is_chosen_by_result = False
        self.stored_in: set[str] = set()
        """The variables whose objects now hold the result, as after `buffer.append(result)`."""
        self.returns_result = False
        self.uses = Use(0)
        if isinstance(function, ast.Lambda):
            self.returns_result = self._depends(function.body)
        else:
            self._run(ast.iter_child_nodes(function))

    def _run(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            self._run_one(node)

    def _run_one(self, node: ast.AST) -> None:
        match node:
            # `model(x)` or `_ = model(x)`, as a whole statement
            case ast.Expr(value=self._call) | ast.Assign([ast.Name("_")], self._call) if (
                self._callee is None
            ):
                self.uses |= Use.DISCARDED
            case ast.Expr(ast.Call(ast.Attribute(receiver)) as call):  # buffer.append(result)
                if self._depends(call) or self._is_chosen_by_result:
                    self._store_in(_variable_of(receiver))
            case ast.Assign(targets, value):
                depends = self._depends(value)
                for target in targets:
                    self._assign(target, depends)
            case ast.AugAssign(target, _, value) | ast.AnnAssign(target, _, ast.expr() as value):
                if self._depends(value):
                    self._assign(target, True)
            case ast.Return(ast.expr() as value) | ast.Expr(ast.Yield(ast.expr() as value)):
                self.returns_result |= self._depends(value)
            case ast.If(test, body, orelse):
                was_chosen = self._is_chosen_by_result
                if self._depends(test):
                    self.uses |= Use.VALUES
                    self._is_chosen_by_result = True
                # Follow each branch from the same start, and join what they leave.
                before = set(self._dependent)
                self._run(body)
                after_body = self._dependent
                self._dependent = before
                self._run(orelse)
                self._dependent |= after_body
                self._is_chosen_by_result = was_chosen
            case ast.For(target, items, body) | ast.While(items as target, body):
                for _ in range(2):  # the second round sees what the first one left behind
                    self._assign(target, self._depends(items))
                    self._run(body)
                self._run(node.orelse)
            case ast.FunctionDef(name):  # a closure, as for `optimizer.step(closure)`
                if any(self._dependent & _variable_of(part) for part in ast.walk(node)):
                    self._dependent.add(name)
            case ast.expr():
                if self._depends(node):
                    self.uses |= Use.VALUES
            case _ if not isinstance(node, ast.ClassDef | ast.AsyncFunctionDef):
                self._run(ast.iter_child_nodes(node))

    def _assign(self, target: ast.AST, depends: bool) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self._assign(element, depends)
        elif isinstance(target, ast.Name):
            self._dependent.discard(target.id)
            if depends:
                self._dependent.add(target.id)
        elif depends:
            self._store_in(_variable_of(target))

    def _store_in(self, variables: set[str]) -> None:
        self.uses |= Use.VALUES
        self._dependent |= variables
        self.stored_in |= variables

    def _depends(self, node: ast.AST) -> bool:
        """Whether the expression depends on the result's values. It also notes the uses in it."""
        match node:
            case ast.Name(name):
                return name in self._dependent
            case ast.Call(ast.Name("len" | "type" | "isinstance"), [value, *_]):
                return self._read_shape(value)
            case ast.Attribute(value, attribute) if attribute in _ABOUT_SHAPE:
                return self._read_shape(value)
            case ast.comprehension(target, items):
                self._assign(target, self._depends(items))
                return False
        # In reverse, so that a comprehension's variable is set before it is read.
        parts = [self._depends(part) for part in reversed(list(ast.iter_child_nodes(node)))]
        if isinstance(node, ast.Call) and self._trains_with_result(node, any(parts)):
            self.uses |= Use.VALUES | Use.TRAINING
        if node is not self._call:
            return any(parts)
        if self._callee is None:
            return True
        # A result that the callee stored on its `self` is in the `a` of our call `a.f()`. Any other
        # name may be a global that both functions share.
        for name in self._callee.stored_in:
            self._store_in(_variable_of(self._call) if name == "self" else {name})
        return self._callee.returns_result

    def _read_shape(self, value: ast.AST) -> bool:
        """Note a use of the shape. Return False, as a shape does not depend on the values."""
        if self._depends(value):
            self.uses |= Use.SHAPE
        return False

    def _trains_with_result(self, call: ast.Call, is_given_result: bool) -> bool:
        is_named_backward = getattr(call.func, "attr", None) == "backward"
        if call not in self._backward_calls and not is_named_backward:
            return False
        if isinstance(call.func, ast.Name) and not call.args and not call.keywords:
            # A bare `train_step()` must take its data from a global, such as a replay buffer.
            return bool(self.stored_in)
        return is_given_result

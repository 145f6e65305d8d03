"""The risk of calling a module: how surely it runs a layer that depends on train or eval mode.

A `Risk` is NONE, UNKNOWN (the layers are not known), POSSIBLE or CERTAIN, in rising order. It
decides whether the linter ignores a call in the wrong mode, offers it as a guess, or reports it.

The linter's interpreter runs a module's `__init__`, which gives an `Object` with `children`,
`attributes` and the `risk` of its own code. Its `cls` is set if the linted project defines its
class. `forward` is not run. It is searched for uses of `self.x`, and the conditions around each are
tested against the attributes. A `Constant` is certain, and a `Default` may be changed by a user:

    def forward(self, x):
        if self.use_dropout:      # If this is False by default,
            x = self.dropout(x)   # then the `call_chance` of this child is only POSSIBLE.
"""

import ast
import re
from functools import lru_cache

from bnfold.lint.flow.modes import MAYBE_EVAL, Mode, ModeTable
from bnfold.lint.flow.values import (
    ANY_ITEM,
    Class,
    Constant,
    ConstantOrDefault,
    Function,
    Object,
    Risk,
    Value,
    alternatives,
    and_or,
    compare,
    objects_in,
)
from bnfold.lint.naming import last_name, words
from bnfold.lint.source import Site

Conditions = tuple[tuple[ast.expr, bool], ...]  # Tests, each with the outcome that it must have.
Occurrence = tuple[ast.AST, ast.AST, Conditions]  # A node, its parent, and when it runs.

_PLAIN_BASES = ("Module", "PreTrainedModel", "Mixin", "ABC", "object")
_REACHES_ALL_CHILDREN = r"self\.(?:named_|_)?(?:children|modules)\b|__getattr__"
_NOISE_OR_STATISTICS = r"rand|bernoulli|normal|uniform|sample|[dD]rop|noise|batch_norm|running_mean"
_TRUNK = r"features|backbone|body|encoder|blocks|base_model|layer\d|bn\d"


def riskiest(table: ModeTable, model: Object) -> tuple[Risk, Object]:
    """The risk of calling a model, and the module in it that has this risk.

    A child that was put in eval mode on its own is harmless, and is left out. That does not hold
    if the whole model may be in eval mode, where the question is whether training is harmed.
    """
    skip_eval = Mode.EVAL not in table.modes(model)
    worst = (Risk.NONE, model)
    pending = [(model, Risk.CERTAIN)]
    seen = set()
    while pending:
        module, limit = pending.pop()  # `limit` is the lowest call chance on the way down.
        if limit is Risk.NONE or module in seen:
            continue
        seen.add(module)
        if skip_eval and module is not model and table.modes(module) & MAYBE_EVAL:
            continue
        pending += [(child, min(limit, child.call_chance)) for child in reversed(module.children)]
        # An item of `net.children()` (named ANY_ITEM), or `resnet.layer1` of a library's model, has
        # no `created_at`, since the linter never saw it built. It takes the risk of the whole.
        whole = module.parent
        if whole and whole.created_at and not module.created_at:
            is_trunk = whole.architecture and re.fullmatch(_TRUNK, module.name)
            if is_trunk or module.name == ANY_ITEM:
                pending.append((whole, limit))
                continue
        risk = min(module.risk, limit)
        if risk is Risk.CERTAIN and not module.cls:
            return risk, module  # A library's layer. It makes a plainer message than a class does.
        if risk > worst[0]:
            worst = (risk, module)
    return worst


def analyze_forward(model: Object, cls: Class) -> None:
    """Set how surely a new module calls each child, and raise its risk if it reads the mode."""
    # First follow `self.x` from `forward`, through the class's methods and those of its bases.
    methods = [method for known in cls.mro for method in known.methods.values()]
    names = {method.name for method in methods} - {"__init__", "train", "eval"}
    is_plain = "forward" in names and all(b.endswith(_PLAIN_BASES) for b in cls.external_bases)
    # With a library's base class, any method may be called, and so may any child.
    reaches_all = not is_plain
    pending = ["__call__", "forward"] if is_plain else sorted(names)
    reached = dict.fromkeys(pending, Risk.CERTAIN)  # How surely each attribute is used.
    while pending:
        name = pending.pop()
        for method in [one for one in methods if one.name == name] + _stored_methods(model, name):
            reaches_all |= re.search(_REACHES_ALL_CHILDREN, method.text) is not None
            for node, parent, conditions in _uses_of_self(method.node):
                if not isinstance(node, ast.Attribute):
                    reaches_all = True  # `run_layers(self, x)` may call any child.
                    continue
                is_setting = isinstance(_setting(model, node), ConstantOrDefault)
                if is_setting or reached.get(node.attr) is Risk.CERTAIN or node.attr == "__init__":
                    continue
                chance = min(reached[name], chance_of(model, conditions))
                if node.attr == "training":
                    _note_read_of_mode(model, method, node, parent, chance)
                elif chance > reached.get(node.attr, Risk.NONE):
                    reached[node.attr] = chance
                    pending.append(node.attr)

    # Then give each child the chance of the likeliest attribute that holds it.
    call_chance: dict[Object, Risk] = {}
    for name, value in model.attributes.items():
        chance = Risk.CERTAIN if reaches_all else reached.get(name, Risk.NONE)
        held = [obj for obj in objects_in([value]) if obj.is_module and obj is not model]
        while held:  # The layers in a `Sequential` are children of the model as well.
            module = held.pop()
            if module not in call_chance or call_chance[module] < chance:
                call_chance[module] = chance
                held += module.children
    for child in model.children:
        child.call_chance = call_chance.get(child, child.call_chance)


def _stored_methods(model: Object, name: str) -> list[Function]:
    """The functions behind an attribute such as `self.step = self._fast_step`."""
    values = alternatives(model.attributes[name]) if name in model.attributes else []
    callees = [getattr(value, "callee", value) for value in values]  # A bound method wraps one.
    return [callee for callee in callees if isinstance(callee, Function)]


def _note_read_of_mode(
    model: Object, method: Function, read: ast.expr, parent: ast.AST, chance: Risk
) -> None:
    """Raise a module's risk for a read of `self.training` that happens with this `chance`."""
    source = method.scope.source
    # Saving the flag, or choosing activation checkpointing by it, does not change the result.
    if isinstance(parent, ast.Assign) or "checkpoint" in source.lines[read.lineno - 1]:
        return
    layer = "the code under `self.training`"
    rates = []
    match parent:
        case ast.IfExp(orelse=ast.Constant(value=other)) if not other:
            rates = [parent.body]  # `self.rate if self.training else 0`
        case ast.Call() if re.search("drop|norm|rrelu", last_name(parent)):
            layer = f"`{last_name(parent)}`"
            if "drop" in layer:  # `dropout(x, self.rate, self.training)`
                named = [k for k in parent.keywords if words(k.arg or "") & {"p", "prob", "rate"}]
                rates = [keyword.value for keyword in named] or parent.args[1:2]
    rate_is_not_zero = tuple((rate, True) for rate in rates)
    chance = min(chance, chance_of(model, rate_is_not_zero))
    # `return (out, aux) if self.training else out` changes no values. So the read is certain to
    # matter only in a method that mentions noise or statistics.
    if not re.search(_NOISE_OR_STATISTICS, method.text):
        chance = min(chance, Risk.POSSIBLE)
    if chance > model.risk:
        model.risk = chance
        model.layer_text = [f"{layer} at ", Site(source, read)]


def chance_of(model: Object, conditions: Conditions) -> Risk:
    """NONE if a condition is sure to fail, POSSIBLE if one fails by default, else CERTAIN."""
    chance = Risk.CERTAIN
    for test, wanted in conditions:
        value = _setting(model, test)
        if isinstance(value, ConstantOrDefault) and bool(value.value) != wanted:
            chance = min(chance, Risk.NONE if isinstance(value, Constant) else Risk.POSSIBLE)
    return chance


def _setting(model: Object, node: ast.expr) -> Value:
    """The value of a test, as far as it reads only the module's attributes."""
    match node:
        case ast.Constant():
            return Constant(node.value)
        case ast.Name(id="self"):
            return model
        case ast.Attribute() if node.attr != "training":
            owner = _setting(model, node.value)
            if isinstance(owner, Object) and node.attr in owner.attributes:
                return owner.attributes[node.attr]
        case ast.UnaryOp(op=ast.Not()):
            value = _setting(model, node.operand)
            if isinstance(value, ConstantOrDefault):
                return type(value)(not value.value)
        case ast.Compare(left, [op], [right]):
            return compare(op, _setting(model, left), _setting(model, right)) or Object()
        case ast.BoolOp():
            return and_or(node.op, [_setting(model, operand) for operand in node.values])
    return Object()


@lru_cache(maxsize=4096)
def _uses_of_self(method: ast.AST) -> list[Occurrence]:
    """The reads of `self.x` and `super().x`, and the places where `self` is passed on."""
    uses: list[Occurrence] = []
    for occurrence in nodes_with_conditions(method):
        match occurrence:
            case ast.Attribute(ast.Name("self") | ast.Call(ast.Name("super")), _, ast.Load()), _, _:
                uses.append(occurrence)
            case ast.Name("self"), parent, _ if not isinstance(parent, ast.Attribute):
                uses.append(occurrence)
    return uses


@lru_cache(maxsize=64)
def nodes_with_conditions(function: ast.AST) -> list[Occurrence]:
    """Each expression and statement in a function's body, with the conditions for it to matter."""
    found: list[Occurrence] = []

    def visit(node: object, parent: ast.AST, conditions: Conditions) -> None:
        if isinstance(node, list):
            for item in node:
                visit(item, parent, conditions)
                if isinstance(item, ast.Return):
                    break
                if isinstance(item, ast.If) and isinstance(item.body[-1], (ast.Return, ast.Raise)):
                    # What follows `if test: return` runs only if the test fails.
                    conditions = (*conditions, (item.test, False))
        elif isinstance(node, (ast.If, ast.IfExp)):
            visit(node.test, node, conditions)
            visit(node.body, node, (*conditions, (node.test, True)))
            visit(node.orelse, node, (*conditions, (node.test, False)))
        elif isinstance(node, ast.BoolOp):  # An operand matters only if no other one decides.
            is_and = isinstance(node.op, ast.And)
            for operand in node.values:
                others = [(other, is_and) for other in node.values if other is not operand]
                visit(operand, node, (*conditions, *others))
        elif isinstance(node, ast.keyword):
            visit(node.value, parent, conditions)  # The parent of `x` in `f(key=x)` is the call.
        elif isinstance(node, (ast.Name, ast.Constant)):
            found.append((node, parent, conditions))
        elif isinstance(node, ast.AST) and not isinstance(node, (ast.Assert, ast.expr_context)):
            found.append((node, parent, conditions))
            for field in node._fields:
                visit(getattr(node, field), node, conditions)

    visit(getattr(function, "body", []), function, ())
    return found

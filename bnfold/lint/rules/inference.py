"""BNF001: a forward call runs in train mode, and is no part of training.

A file's trace says which calls may be in train mode, and which reach `backward()`. What remains is
to tell a forgotten `eval()` from the good reasons for such a call, which `_is_mistake` does.

An `event` is one forward call, with what became of its result. The result `escapes` if it is
returned or stored with its gradient, `feeds_loss` even as a detached target, and `became_numbers`
through `item()`, `argmax()` or the like. `risk` is how surely a layer that depends on the mode
runs. `train_calls` are the `train()` calls in force, and `functions` those that are running,
outermost first. The names in capitals from `naming` are sets of words.

`event.model` is the callee, and `root` the whole model of which it is a part. A model has a `cls`
if the linted project defines its class. `own_load_site` is where weights were loaded into it, and
`load_site` also counts a load into a model around it. An entry point is a function that nothing in
view calls. The mode of a model that it is given is "not set here".

`event.modes` holds every mode that the model may have, and a call is let off if one of them may be
eval mode (MAYBE_EVAL). A mistake that has a doubt is a `guess`, which only `--strict` reports.
"""

import ast
from collections.abc import Iterator

from bnfold.lint import naming
from bnfold.lint.flow.classes import STANDARD_BASES
from bnfold.lint.flow.modes import MAYBE_EVAL, Mode
from bnfold.lint.flow.trace import Forward, ModeChange, Trace
from bnfold.lint.flow.values import ANY_ITEM, Object, Risk
from bnfold.lint.naming import last_name, word_set, words, words_in
from bnfold.lint.rules import deliberate
from bnfold.lint.rules.mistake import (
    Mistake,
    callers_doubt,
    cause_of_train_mode,
    model_name,
    with_evidence,
)

_READS_GRADIENTS = r"\.grad\b|backward_hook\(|register_hook\("
_UPDATES_WEIGHTS = r"(?im)^[^#\n]*(?:optim|\.step\(|lr\b|learning_?rate|\btrain\w*\()"
_MOVING_AVERAGE = word_set("ema momentum target k key")  # As in MoCo's `encoder_k`.
_SCORES_A_SPLIT = naming.HELD_OUT | word_set("validate evaluate evaluation accuracy")


def check(trace: Trace) -> Iterator[Mistake]:
    """Yield one mistake for each missing `eval()`, and prefer a certain one to a guess."""
    found: dict[object, Mistake] = {}
    # A discarded result is often a warm-up, so the other calls are the better places to report.
    calls = sorted(trace.of(Forward), key=lambda call: call.result_discarded and not call.timed)
    for event in calls:
        if event.risk is Risk.NONE or event.modes & MAYBE_EVAL:
            continue
        if event.backpropagated and not _is_attribution(event):
            continue
        key = _report_key(event)
        if (key not in found or found[key].guess) and _is_mistake(event):
            mistake = _mistake(event)
            if key not in found or not mistake.guess:
                found[key] = mistake
    yield from found.values()


def is_part_of_training(event: Forward) -> bool:
    """Whether a call belongs to a training step, whatever its model's layers turn out to be."""
    if event.feeds_loss and (event.root.updated_by_optimizer or event.train_calls):
        return True
    # `Adam([image])`, as in style transfer, trains the input and not the model.
    optimizes_input = isinstance(event.input, Object) and event.input.updated_by_optimizer
    return event.backpropagated and event.trace.optimizers > 0 and not optimizes_input


def _is_attribution(event: Forward) -> bool:
    """Whether `net(x).max().backward()` serves a saliency map or an attack on loaded weights."""
    if is_part_of_training(event) or not event.model.load_site:
        return False
    if event.trace.optimizers:
        return True  # It is not training, so an optimizer updates the input.
    # Without an optimizer, the script must read gradients and show no sign of updating weights.
    outermost = [*event.callers, event.site][0].source
    if outermost.mentions(_UPDATES_WEIGHTS) or event.site.source.mentions(r"\.step\("):
        return False
    return outermost.mentions(_READS_GRADIENTS) or event.site.source.mentions(_READS_GRADIENTS)


def _report_key(event: Forward) -> object:
    """Calls with the same key get one finding, since one `eval()` would mend them all."""
    if not event.is_trained:
        return event.root
    for function in event.functions:
        if words(function.name) & naming.EVALUATION:
            return event.root, function.node  # `validate()` and `test()` each need their own.
    return event.root, event.in_training_loop


def _is_mistake(event: Forward) -> bool:
    """Whether a call in train mode lacks an `eval()`. The first test that applies decides."""
    if _checks_a_rewrite(event):
        return True
    if not _is_model(event) or deliberate.is_deliberate(event):
        return False
    if event.backpropagated:  # Only saliency maps and attacks get this far.
        return not _is_a_modules_own_method(event)
    if event.feeds_loss:
        return _is_frozen_teacher(event)
    if train_mode_is_restored(event):
        return True
    if _may_be_trained_out_of_view(event) or _is_a_modules_own_method(event):
        return False
    if event.is_trained:
        return not deliberate.serves_training(event)
    return _runs_for_its_results(event)


def _checks_a_rewrite(event: Forward) -> bool:
    """Whether the call tests a rewrite of the model, such as a fusion, which needs eval mode.

    In `a = net(x); net.conv = fuse(net.conv, net.bn); allclose(a, net(x))`, a child is replaced
    between the two calls. The other call may also go to a second model that is in eval mode.
    """
    other = event.compared_with
    if other is None or event.modes != {Mode.TRAIN_BY_DEFAULT}:
        return False
    if event.is_trained or event.root.is_leaf_layer or event.feeds_loss:
        return False
    if other.root is event.root:
        return other.child_edits_before != event.child_edits_before
    return other.modes == {Mode.EVAL}


def _is_model(event: Forward) -> bool:
    """Whether the callee is a model, and not a loss, a single layer or some other callable."""
    model = event.model
    root = event.root
    may_be_a_loss = event.risk is Risk.UNKNOWN and event.name_words & naming.LOSS_OR_TRANSFORM
    if root.is_leaf_layer or may_be_a_loss:  # `nn.Dropout()(x)`, or `criterion(out, y)`.
        return False
    # In `class Mine(library.Trainer)`, a `self.model` that nothing in view made may come from the
    # base class, which then sets its mode too.
    holder = root.parent.cls if root.parent else None
    bases = holder.external_bases if holder else []
    has_library_base = any(not base.startswith(STANDARD_BASES) for base in bases)
    if has_library_base and event.mode_not_set_here and root.created_at is None:
        return False
    if model is not root and model not in root.children and not model.is_module:
        # It is an attribute or item of a model, so only its name can tell. `net.encoder` counts,
        # and so does `net[0]`, whose name is ANY_ITEM. `net.tokenizer` does not.
        return naming.is_model_name(model.name) or model.name in (ANY_ITEM, "features")
    if root.is_module:
        return True
    # Nothing shows that it is a module, so two hints must agree, as in `net = make().cuda()`.
    # `may_be_model` mostly goes by its name, and `enclosing_pickle` says that `torch.load` made it.
    is_unpickled = model.enclosing_pickle is not None
    if root.moved_to_device or root.load_site:
        return root.may_be_model or is_unpickled
    return root.may_be_model and (is_unpickled or bool(event.name_words & naming.WHOLE_MODEL))


def _is_a_modules_own_method(event: Forward) -> bool:
    """`self(x)` in a module's method. Its user chooses the mode, unless it trains itself."""
    root = event.root
    is_self = bool(root.cls and root.given_to_entry_point)
    return is_self and event.mode_not_set_here and not root.updated_by_optimizer


def _is_frozen_teacher(event: Forward) -> bool:
    """Whether loaded weights that nothing updates make the targets: `soft = teacher(x)`."""
    root = event.root
    if not root.own_load_site or root.given_to_entry_point or event.train_calls:
        return False
    # A target network or a mean teacher follows the student, and is often left in train mode.
    if event.is_trained or root.is_copy or event.name_words & _MOVING_AVERAGE:
        return False
    has_layers = event.risk >= Risk.POSSIBLE or "teacher" in event.name_words
    return has_layers and (event.no_grad or event.became_numbers)


def train_mode_is_restored(event: Forward) -> bool:
    """Whether `train()` follows an inference, which shows that an `eval()` was meant before it.

    An example is `accuracy = score(net(x))` under `no_grad`, with `net.train()` on the next line.
    """
    is_inference = event.result_used and (event.no_grad or event.became_numbers)
    if not is_inference or event.fed_to_adversary:
        return False
    for later in event.next_events:
        if later.earlier_backward_passes > event.earlier_backward_passes:
            break  # Training has gone on, so a later `train()` is not about this call.
        if not (isinstance(later, ModeChange) and later.train_calls):
            continue
        # It must stand below the call, in the same function, or else in the same top-level loop.
        is_nearby = later.functions[-1:] == event.functions[-1:]
        if not event.functions:
            is_nearby &= bool(event.loops) and later.loops[:1] == event.loops[:1]
        is_below = later.site.node.lineno > event.site.node.lineno
        if is_nearby and is_below and later.model in event.model.ancestry():
            return True
    return False


def _may_be_trained_out_of_view(event: Forward) -> bool:
    """Whether the result keeps its gradient, and goes to unread code that may call `backward()`."""
    if event.no_grad or event.named_as_evaluation:
        return False
    is_named_for_training = event.function_words & naming.TRAINING
    has_training = event.trace.optimizers or event.trace.backward_passes or is_named_for_training
    if not (event.escapes and event.functions):
        # No caller gets the result. Only unread code could train on it: `library.step(net(x))`.
        may_be_a_step = event.is_trained or not event.became_numbers
        return bool(event.passed_to_opaque_code and has_training and may_be_a_step)
    # From here on the result is returned or stored, as in `def run(net, x): return net(x)`.
    if event.is_trained or (event.train_calls and is_named_for_training):
        return True
    if event.function_words & naming.SERVING or event.became_numbers:
        return False  # `def detect(x): return net(x)`
    if has_training or event.function_words & naming.LOSS_OR_TRANSFORM:
        return True
    # A class that builds and loads `self.net`, and whose method returns `self.net(x)`, predicts.
    holder = event.functions[0].owner
    root = event.root
    is_predictor = holder and holder is not root.cls and root.created_at and root.own_load_site
    return not is_predictor


def _runs_for_its_results(event: Forward) -> bool:
    """Whether a call to a model that nothing in view trains is real inference, and so a mistake."""
    root = event.root
    # It runs in another model's training loop, or is a copy such as `target = deepcopy(net)`.
    if not event.named_as_evaluation and (event.in_training_loop or root.is_copy):
        return _is_frozen_teacher(event)
    if event.model.load_site:
        return True  # `net.load_state_dict(weights)`, then `net(x)`.
    if event.model.enclosing_pickle:
        return not event.trace.pickles_in_eval_mode  # `torch.load` restores the saved mode.
    if event.train_calls:  # After an explicit `net.train()`, it takes clear signs of inference.
        is_inference = event.named_as_evaluation or (event.no_grad and event.became_numbers)
        return is_inference and not event.dummy_input
    if event.timed and root.from_constructor and not event.trace.optimizers:
        return root.is_module or root.moved_to_device  # A benchmark: `start = time(); net(x)`.
    if event.mode_not_set_here:
        return _is_whole_evaluation(event)
    # `Net()(x)` with untrained weights is often only a demonstration, so its layer must be in view.
    is_inference = event.no_grad or event.named_as_evaluation
    return is_inference and event.risk >= Risk.POSSIBLE and not event.dummy_input


def _is_whole_evaluation(event: Forward) -> bool:
    """Whether this is like `def evaluate(model, loader)`, which does all but set the mode."""
    if not (event.functions and event.root.given_to_entry_point) or event.root.parent:
        return False
    name = words(event.functions[0].name)
    if not name & naming.EVALUATION or name & naming.TRAINING:
        return False
    if words_in(*(loop.iterable for loop in event.loops)) & (naming.DATA | naming.HELD_OUT):
        return event.no_grad or event.became_numbers
    # `def test(model, x, y)` may be a helper for one batch, whose caller sets the mode. It counts
    # only if it has a loop, or if the file also trains and so may pass the whole test set.
    is_more_than_a_batch = event.loops or event.trace.backward_passes
    return bool(is_more_than_a_batch and event.no_grad and name & _SCORES_A_SPLIT)


def _doubt(event: Forward) -> str:
    """Why this may be no mistake after all, or ""."""
    has_weights = event.model.load_site or event.is_trained
    is_fresh = not has_weights and event.modes == {Mode.TRAIN_BY_DEFAULT}
    if event.timed and not event.loops and is_fresh:
        return "one timed call may be only a smoke test"
    arguments = getattr(event.site.node, "args", [])
    takes_variables = arguments and all(isinstance(argument, ast.Name) for argument in arguments)
    repeats = takes_variables and deliberate.repeats_one_input(event)
    if repeats and event.site.node in ast.walk(event.loops[-1].node):
        return "the repeated calls may be Monte Carlo sampling"  # `[net(x) for _ in range(9)]`
    if event.is_trained and not (event.result_used or event.timed or event.named_as_evaluation):
        return "its result is not used, so it may be a dry run"
    plain_calls = ("forward", "__call__", "map", last_name(event.model_syntax))
    if event.result_discarded and not event.timed and last_name(event.site.node) not in plain_calls:
        return "its result is not used, so that method may run no layers"  # `net.generate(path)`
    if deliberate.train_mode_is_an_option(event):
        return "a caller may ask for train mode on purpose"
    # Whatever mode a caller sets, it cannot suit both a function's training and its evaluation.
    steps = [step for step in event.training_steps if step is not event]
    also_trains = any(step.functions[:1] == event.functions[:1] for step in steps)
    if also_trains or train_mode_is_restored(event):
        return ""
    return callers_doubt(event)


def _mistake(event: Forward) -> Mistake:
    name = model_name(event)
    verb = "may run" if event.mode_not_set_here else "runs"
    claim = f"`{name}` {verb} inference in train mode"
    fix = f"call `{name}.eval()` first"
    if event.in_training_loop and event.root.updated_by_optimizer:
        fix += " and `train()` afterwards"
    cause = event.cause or cause_of_train_mode(event)
    mistake = with_evidence("BNF001", event, claim, cause, fix, _doubt(event))
    # Name the function through which the model passes to or from other files. Its callers are read
    # later, and may clear the mistake by setting the mode.
    if event.root.returned_by_entry_point:
        mistake.depends_on_callers_of = event.root.returned_by_entry_point
    elif event.mode_not_set_here and not event.is_trained and not train_mode_is_restored(event):
        mistake.depends_on_callers_of = event.root.given_to_entry_point
    return mistake

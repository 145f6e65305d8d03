"""BNF001: a forward call runs in train mode, and is no part of training.

The trace says which calls may be in train mode, and which reach `backward()`. What remains is to
tell a forgotten `eval()` from the good reasons for such a call. `_is_mistake` asks in order.

An `event` is one forward call, with what became of its result: it is `read_out` if it was turned
into numbers, and `escapes` if it was returned or stored with its gradient. Its `risk` is how surely
a layer that depends on the mode runs. `root` is the whole model of which the callee is a part. It
`learns` if an optimizer updates it, and is the `argument_of` a function that nothing in view calls.
`label` holds the words in the model's names, and `purpose` those in the names of the running
functions. `Mode.INITIAL` is the train mode of a module that was just built, whereas `mode_is_unset`
says that the model came from elsewhere and nothing in view has set its mode.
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
    for event in sorted(trace.of(Forward), key=lambda event: event.discarded and not event.timed):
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
    if event.feeds_loss and (event.root.learns or event.train_calls):
        return True
    optimizes_input = isinstance(event.input, Object) and event.input.learns
    return event.backpropagated and event.trace.optimizers > 0 and not optimizes_input


def _is_attribution(event: Forward) -> bool:
    """Whether a backward pass serves a saliency map or an attack on a pretrained model."""
    if is_part_of_training(event) or not event.model.weights_from:
        return False
    if event.trace.optimizers:
        return True  # They update the input.
    outermost = [*event.callers, event.site][0].source
    if outermost.mentions(_UPDATES_WEIGHTS) or event.site.source.mentions(r"\.step\("):
        return False
    return outermost.mentions(_READS_GRADIENTS) or event.site.source.mentions(_READS_GRADIENTS)


def _report_key(event: Forward) -> object:
    """One finding for each `eval()` that is needed: a trained model needs one at each use."""
    if not event.is_trained:
        return event.root
    for function in event.functions:
        if words(function.name) & naming.EVALUATION:
            return event.root, function.node
    return event.root, event.in_training_loop


def _is_mistake(event: Forward) -> bool:
    if _checks_a_rewrite(event):
        return True
    if not _is_model(event) or deliberate.is_deliberate(event):
        return False
    if event.backpropagated:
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

    Its result is then compared with that after a child was replaced, or of a model in eval mode.
    """
    other = event.compared_with
    if other is None or event.modes != {Mode.INITIAL}:
        return False
    if event.is_trained or event.root.is_layer or event.feeds_loss:
        return False
    if other.root is event.root:
        return other.earlier_edits != event.earlier_edits
    return other.modes == {Mode.EVAL}


def _is_model(event: Forward) -> bool:
    """Whether the callee is a model, and not a loss, a single layer or some other callable."""
    model = event.model
    root = event.root
    if root.is_layer or (event.risk is Risk.UNKNOWN and event.label & naming.LOSS_OR_TRANSFORM):
        return False
    holder = root.parent.cls if root.parent else None
    has_unread_base = holder and not all(
        b.startswith(STANDARD_BASES) for b in holder.external_bases
    )
    if has_unread_base and event.mode_is_unset and root.origin is None:
        return False  # That base class made it, and may have set its mode too.
    if model is not root and model not in root.children and not model.is_module:
        # It is some attribute or item of a model, so only its name can tell.
        return naming.is_model_name(model.name) or model.name in (ANY_ITEM, "features")
    if root.is_module:
        return True
    if root.moved or root.weights_from:  # It got a `to()` or `cuda()`, or a checkpoint.
        return root.may_be_model or model.pickle is not None
    return root.may_be_model and bool(model.pickle or event.label & naming.WHOLE_MODEL)


def _is_a_modules_own_method(event: Forward) -> bool:
    """`self(x)` in a module's method. Its user chooses the mode, unless it trains itself."""
    root = event.root
    return bool(root.cls and root.argument_of) and event.mode_is_unset and not root.learns


def _is_frozen_teacher(event: Forward) -> bool:
    """Whether loaded weights that nothing updates make the targets for another model."""
    root = event.root
    if not root.loaded_at or root.argument_of or event.train_calls:
        return False
    if event.is_trained or root.is_copy or event.label & _MOVING_AVERAGE:
        return False
    has_layers = event.risk >= Risk.POSSIBLE or "teacher" in event.label
    return has_layers and (event.no_grad or event.read_out)


def train_mode_is_restored(event: Forward) -> bool:
    """Whether `train()` follows an inference, which shows that an `eval()` was meant before it."""
    if not (event.used and (event.no_grad or event.read_out)) or event.fed_to_adversary:
        return False
    for later in event.following:
        if later.earlier_backward_passes > event.earlier_backward_passes:
            break
        if not (isinstance(later, ModeChange) and later.train_calls):
            continue
        is_nearby = later.functions[-1:] == event.functions[-1:]
        if not event.functions:
            is_nearby &= bool(event.loops) and later.loops[:1] == event.loops[:1]
        is_below = later.site.node.lineno > event.site.node.lineno
        if is_nearby and is_below and later.model in event.model.ancestry():
            return True
    return False


def _may_be_trained_out_of_view(event: Forward) -> bool:
    """Whether the result keeps its gradient and goes where a `backward()` could be hidden."""
    if event.no_grad or event.is_evaluation:
        return False
    is_named_for_training = event.purpose & naming.TRAINING
    has_training = event.trace.optimizers or event.trace.backward_passes or is_named_for_training
    if not (event.escapes and event.functions):
        is_kept = event.is_trained or not event.read_out
        return bool(event.passed_to_unread_code and has_training and is_kept)
    if event.is_trained or (event.train_calls and is_named_for_training):
        return True
    if event.purpose & naming.SERVING or event.read_out:
        return False
    # A class that builds and loads a model in order to call it is a predictor, unless it is a loss.
    owner = event.functions[0].owner
    root = event.root
    is_predictor = owner and owner is not root.cls and root.origin and root.loaded_at
    return bool(has_training or event.purpose & naming.LOSS_OR_TRANSFORM or not is_predictor)


def _runs_for_its_results(event: Forward) -> bool:
    """The verdict for a model that nothing in view trains."""
    root = event.root
    if not event.is_evaluation and (event.in_training_loop or root.is_copy):
        return _is_frozen_teacher(event)
    if event.model.weights_from:
        return True
    if event.model.pickle:
        return not event.trace.pickles_in_eval_mode
    if event.train_calls:
        is_inference = event.is_evaluation or (event.no_grad and event.read_out)
        return is_inference and not event.synthetic_input
    if event.timed and root.constructed and not event.trace.optimizers:
        return root.is_module or root.moved  # A benchmark.
    if event.mode_is_unset:
        return _is_whole_evaluation(event)
    is_inference = event.no_grad or event.is_evaluation
    return is_inference and event.risk >= Risk.POSSIBLE and not event.synthetic_input


def _is_whole_evaluation(event: Forward) -> bool:
    """Whether a function is given a model, and does all of an evaluation except set the mode."""
    if not (event.functions and event.root.argument_of) or event.root.parent:
        return False
    name = words(event.functions[0].name)
    if not name & naming.EVALUATION or name & naming.TRAINING:
        return False
    if words_in(*(loop.over for loop in event.loops)) & (naming.DATA | naming.HELD_OUT):
        return event.no_grad or event.read_out
    is_whole_job = event.loops or event.trace.backward_passes
    return bool(is_whole_job and event.no_grad and name & _SCORES_A_SPLIT)


def _doubt(event: Forward) -> str:
    """Why this may be no mistake after all, or ""."""
    has_weights = event.model.weights_from or event.is_trained
    if event.timed and not event.loops and not has_weights and event.modes == {Mode.INITIAL}:
        return "one timed call may be only a smoke test"
    arguments = getattr(event.site.node, "args", [])
    takes_variables = arguments and all(isinstance(argument, ast.Name) for argument in arguments)
    repeats = takes_variables and deliberate.repeats_one_input(event)
    if repeats and event.site.node in ast.walk(event.loops[-1].node):
        return "the repeated calls may be Monte Carlo sampling"
    if event.is_trained and not (event.used or event.timed or event.is_evaluation):
        return "its result is not used, so it may be a dry run"
    plain_calls = ("forward", "__call__", "map", last_name(event.subject))
    if event.discarded and not event.timed and last_name(event.site.node) not in plain_calls:
        return "its result is not used, so that method may run no layers"
    if deliberate.train_mode_is_an_option(event):
        return "a caller may ask for train mode on purpose"
    # Whatever mode a caller sets, it cannot suit both a function's training and its evaluation.
    steps = [step for step in event.training_steps if step is not event]
    also_trains = any(step.functions[:1] == event.functions[:1] for step in steps)
    return "" if also_trains or train_mode_is_restored(event) else callers_doubt(event)


def _mistake(event: Forward) -> Mistake:
    name = model_name(event)
    verb = "may run" if event.mode_is_unset else "runs"
    claim = f"`{name}` {verb} inference in train mode"
    fix = f"call `{name}.eval()` first"
    if event.in_training_loop and event.root.learns:
        fix += " and `train()` afterwards"
    cause = event.cause or cause_of_train_mode(event)
    mistake = with_evidence("BNF001", event, claim, cause, fix, _doubt(event))
    mistake.passed_to = event.root.returned_by
    if event.mode_is_unset and not event.is_trained and not train_mode_is_restored(event):
        mistake.passed_to = mistake.passed_to or event.root.argument_of
    return mistake

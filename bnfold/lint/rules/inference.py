"""BNF001: a forward call runs in train mode, and is no part of training.

The trace says which calls may be in train mode, and which reach `backward()`. What remains is to
tell a forgotten `eval()` from the good reasons for such a call. `_is_mistake` asks in order.

An `event` is one forward call, with what became of its result: it is `read_out` if it was turned
into numbers, and `escapes` if it was returned or stored with its gradient. Its `risk` is how surely
a layer that depends on the mode runs. `root` is the whole model of which the callee is a part. It
`learns` if an optimizer updates it, and is the `argument_of` a function that nothing in view calls.
`context.label` holds the words in the model's names, and `context.purpose` those in the names of
the running functions. `Mode.INITIAL` is the train mode of a module that was just built, whereas
`mode_is_unset` says that the model came from elsewhere and nothing in view has set its mode.
"""

import ast
from collections.abc import Iterator

from bnfold.lint import naming
from bnfold.lint.flow.classes import STANDARD_BASES
from bnfold.lint.flow.modes import MAYBE_EVAL, Mode
from bnfold.lint.flow.trace import Forward, Trace
from bnfold.lint.flow.values import ANY_ITEM, Object, Risk
from bnfold.lint.naming import last_name, word_set, words, words_in
from bnfold.lint.rules import deliberate, evidence
from bnfold.lint.rules.context import Context
from bnfold.lint.rules.mistake import Mistake
from bnfold.lint.rules.validation import evaluates_a_trained_model

_READS_GRADIENTS = r"\.grad\b|backward_hook\(|register_hook\("
_UPDATES_WEIGHTS = r"(?im)^[^#\n]*(?:optim|\.step\(|lr\b|learning_?rate|\btrain\w*\()"
_MOVING_AVERAGE = word_set("ema momentum target k key")  # As in MoCo's `encoder_k`.
_SCORES_A_SPLIT = naming.HELD_OUT | word_set("validate evaluate evaluation accuracy")


def check(trace: Trace) -> Iterator[Mistake]:
    """Yield one mistake for each missing `eval()`, and prefer a certain one to a guess."""
    found: dict[object, Mistake] = {}
    # A discarded result is often a warm-up, so the other calls are the better places to report.
    for event in sorted(trace.forwards, key=lambda event: event.discarded and not event.timed):
        if event.superseded or event.risk is Risk.NONE or event.modes & MAYBE_EVAL:
            continue
        if event.backpropagated and not _is_attribution(event, trace):
            continue
        context = Context(event, trace)
        key = _report_key(context)
        if (key not in found or found[key].guess) and _is_mistake(context):
            mistake = _mistake(context)
            if key not in found or not mistake.guess:
                found[key] = mistake
    yield from found.values()


def is_part_of_training(event: Forward, trace: Trace) -> bool:
    """Whether a call belongs to a training step, whatever its model's layers turn out to be."""
    if event.feeds_loss and (event.model.root.learns or Mode.TRAIN in event.modes):
        return True
    optimizes_input = isinstance(event.input, Object) and event.input.learns
    return event.backpropagated and trace.optimizers > 0 and not optimizes_input


def _is_attribution(event: Forward, trace: Trace) -> bool:
    """Whether a backward pass serves a saliency map or an attack on a pretrained model."""
    if is_part_of_training(event, trace) or not event.model.weights_from:
        return False
    if trace.optimizers:
        return True  # They update the input.
    sources = {event.site.source, *(site.source for site in event.callers[:1])}
    outermost = [*event.callers, event.site][0].source
    if outermost.mentions(_UPDATES_WEIGHTS) or event.site.source.mentions(r"\.step\("):
        return False
    return any(source.mentions(_READS_GRADIENTS) for source in sources)


def _report_key(context: Context) -> object:
    """One finding for each `eval()` that is needed: a trained model needs one at each use."""
    if not context.is_trained:
        return context.root
    for function in context.event.functions:
        if words(function.name) & naming.EVALUATION:
            return context.root, function.node
    return context.root, context.in_training_loop


def _is_mistake(context: Context) -> bool:
    event = context.event
    if _checks_a_rewrite(context):
        return True
    if not _is_model(context) or deliberate.is_deliberate(context) or _is_probe(context):
        return False
    if event.backpropagated:
        return not _is_a_modules_own_method(context)
    if event.feeds_loss:
        return _is_frozen_teacher(context)
    if _train_mode_is_restored(event):
        return True
    if _may_be_trained_out_of_view(context) or _is_a_modules_own_method(context):
        return False
    if context.is_trained:
        return evaluates_a_trained_model(context)
    return _runs_for_its_results(context)


def _checks_a_rewrite(context: Context) -> bool:
    """Whether the call tests a rewrite of the model, such as a fusion, which needs eval mode.

    Its result is then compared with that after a child was replaced, or of a model in eval mode.
    """
    event = context.event
    other = event.compared_with
    if other is None or event.modes != {Mode.INITIAL}:
        return False
    if context.is_trained or context.root.is_layer or event.feeds_loss:
        return False
    if other.model.root is context.root:
        return other.earlier_edits != event.earlier_edits
    return other.modes == {Mode.EVAL}


def _is_model(context: Context) -> bool:
    """Whether the callee is a model, and not a loss, a single layer or some other callable."""
    model = context.event.model
    root = context.root
    if root.is_layer:
        return False
    if context.event.risk is Risk.UNKNOWN and context.label & naming.LOSS_OR_TRANSFORM:
        return False
    holder = root.parent.cls if root.parent else None
    bases = holder.external_bases if holder else []
    has_opaque_base = not all(base.startswith(STANDARD_BASES) for base in bases)
    if has_opaque_base and context.mode_is_unset and root.origin is None:
        return False  # An opaque base class made it, and may have set its mode too.
    if model is not root and model not in root.children and not model.is_module:
        # It is some attribute or item of a model, so only its name can tell.
        return naming.is_model_name(model.name) or model.name in (ANY_ITEM, "features")
    if root.is_module:
        return True
    if root.moved or root.weights_from:  # It got a `to()` or `cuda()`, or a checkpoint.
        return root.may_be_model or model.pickle is not None
    return root.may_be_model and bool(model.pickle or context.label & naming.WHOLE_MODEL)


def _is_probe(context: Context) -> bool:
    """Whether nobody needs the result: the call only checks a shape, or warms up."""
    event = context.event
    if event.used or (event.timed and not context.train_calls):
        return False
    return event.shape_read or event.synthetic_input or (event.discarded and context.is_trained)


def _is_a_modules_own_method(context: Context) -> bool:
    """`self(x)` in a module's method. Its user chooses the mode, unless it trains itself."""
    root = context.root
    return bool(root.cls and root.argument_of) and context.mode_is_unset and not root.learns


def _is_frozen_teacher(context: Context) -> bool:
    """Whether loaded weights that nothing updates make the targets for another model."""
    event = context.event
    root = context.root
    if not root.loaded_at or root.argument_of or context.train_calls:
        return False
    if context.is_trained or root.is_copy or context.label & _MOVING_AVERAGE:
        return False
    has_layers = event.risk >= Risk.POSSIBLE or "teacher" in context.label
    return has_layers and (event.no_grad or event.read_out)


def _train_mode_is_restored(event: Forward) -> bool:
    """Whether `train()` follows an inference, which shows that an `eval()` was meant before it."""
    is_inference = event.used and (event.no_grad or event.read_out)
    return event.train_follows and is_inference and not event.fed_to_adversary


def _may_be_trained_out_of_view(context: Context) -> bool:
    """Whether the result keeps its gradient and goes where a `backward()` could be hidden."""
    event = context.event
    trace = context.trace
    if event.no_grad or context.is_evaluation:
        return False
    has_training = trace.optimizers or trace.backward_passes or context.purpose & naming.TRAINING
    if not (event.escapes and event.functions):
        is_kept = context.is_trained or not event.read_out
        return bool(event.passed_to_opaque_code and has_training and is_kept)
    if context.is_trained or (context.train_calls and context.purpose & naming.TRAINING):
        return True
    if context.purpose & naming.SERVING or event.read_out:
        return False
    # A class that builds and loads a model in order to call it is a predictor, unless it is a loss.
    owner = event.functions[0].owner
    is_predictor = owner and owner is not context.root.cls and context.root.origin
    is_loss = context.purpose & naming.LOSS_OR_TRANSFORM
    return bool(has_training or is_loss or not (is_predictor and context.root.loaded_at))


def _runs_for_its_results(context: Context) -> bool:
    """The verdict for a model that nothing in view trains."""
    event = context.event
    root = context.root
    if not context.is_evaluation and context.in_training_loop:
        return _is_frozen_teacher(context)
    if not context.is_evaluation and root.is_copy:
        return False
    if event.model.weights_from:
        return True
    if event.model.pickle:
        return not context.trace.saved_in_eval
    if context.train_calls:
        is_inference = context.is_evaluation or (event.no_grad and event.read_out)
        return is_inference and not event.synthetic_input
    if event.timed and root.constructed and not context.trace.optimizers:
        return root.is_module or root.moved  # A benchmark.
    if context.mode_is_unset:
        return _is_whole_evaluation(context)
    is_inference = event.no_grad or context.is_evaluation
    return is_inference and event.risk >= Risk.POSSIBLE and not event.synthetic_input


def _is_whole_evaluation(context: Context) -> bool:
    """Whether a function is given a model, and does all of an evaluation except set the mode."""
    event = context.event
    if not (event.functions and context.root.argument_of) or context.root.parent:
        return False
    name = words(event.functions[0].name)
    if not name & naming.EVALUATION or name & naming.TRAINING:
        return False
    if words_in(*(loop.over for loop in event.loops)) & (naming.DATA | naming.HELD_OUT):
        return event.no_grad or event.read_out
    is_whole_job = event.loops or context.trace.backward_passes
    return bool(is_whole_job and event.no_grad and name & _SCORES_A_SPLIT)


def _doubt(context: Context) -> str:
    """Why this may be no mistake after all, or ""."""
    event = context.event
    has_weights = event.model.weights_from or context.is_trained
    if event.timed and not event.loops and not has_weights and event.modes == {Mode.INITIAL}:
        return "one timed call may be only a smoke test"
    if not event.timed and _is_called_on_variables_in_a_loop(event):
        return "the repeated calls may be Monte Carlo sampling"
    if context.is_trained and not (event.used or event.timed or context.is_evaluation):
        return "its result is not used, so it may be a dry run"
    plain_calls = ("forward", "__call__", "map", last_name(event.subject))
    is_opaque_method = last_name(event.site.node) not in plain_calls
    if event.discarded and not event.timed and is_opaque_method:
        return "its result is not used, so that method may run no layers"
    if deliberate.train_mode_is_an_option(context):
        return "a caller may ask for train mode on purpose"
    # Whatever mode a caller sets, it cannot suit both a function's training and its evaluation.
    steps = [step for step in context.training_steps if step is not event]
    also_trains = any(step.functions[:1] == event.functions[:1] for step in steps)
    if also_trains or _train_mode_is_restored(event):
        return ""
    return evidence.callers_doubt(event)


def _is_called_on_variables_in_a_loop(event: Forward) -> bool:
    """`net(x)`, right inside a loop that never changes `x`."""
    arguments = getattr(event.site.node, "args", [])
    if not arguments or not all(isinstance(argument, ast.Name) for argument in arguments):
        return False
    return deliberate.repeats_one_input(event) and event.site.node in ast.walk(event.loops[-1].node)


def _mistake(context: Context) -> Mistake:
    event = context.event
    name = evidence.model_name(event)
    verb = "may run" if context.mode_is_unset else "runs"
    claim = f"`{name}` {verb} inference in train mode"
    fix = f"call `{name}.eval()` first"
    if context.in_training_loop and context.root.learns:
        fix += " and `train()` afterwards"
    cause = evidence.cause_of_train_mode(event)
    mistake = evidence.with_evidence("BNF001", event, claim, cause, fix, _doubt(context))
    if context.mode_is_unset and not context.is_trained and not _train_mode_is_restored(event):
        evidence.blame_callers(mistake, context.root.argument_of)
    evidence.blame_callers(mistake, context.root.returned_by)
    return mistake

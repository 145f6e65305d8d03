"""Tell a mistake from a deliberate use of a mode, by what the program did and never by its names.

The ledger has already left out the calls whose mode was set just for them. A verdict is *likely*
while the rest of the run could still excuse the calls, and then it is reported only at the end.
"""

from enum import Enum, auto

from bnfold.watching.dataflow import Use
from bnfold.watching.facts import Entry, Exported, InTrainMode, Run, TrainedInEvalMode

_STEPS_UNTIL_CERTAIN = 32
# A call that is made in this share of the steps, or more, may be part of the training step.
_SHARE_OF_STEPS = 0.3
# A teacher may see two views of a batch in one step. More calls in a row are a loop over data.
_SHORTEST_LOOP = 3
# A graph that this many calls have added to, in a program with no optimizer, is not for training.
_LONGEST_GRAPH = 128


class Verdict(Enum):
    FINE = auto()
    LIKELY = auto()
    CERTAIN = auto()


def judge(entry: Entry, run: Run) -> Verdict:
    if isinstance(entry, InTrainMode):
        return _judge_train_mode(entry, run)
    if isinstance(entry, TrainedInEvalMode):
        return _judge_eval_mode(entry, run)
    # An exported graph may yet be trained, and then the ledger removes the entry.
    return Verdict.LIKELY if isinstance(entry, Exported) else Verdict.CERTAIN


def _judge_train_mode(entry: InTrainMode, run: Run) -> Verdict:
    if _is_new_model_under_test(entry, run) or _is_transform_in_loader_worker(entry):
        return Verdict.FINE
    if entry.with_gradient:
        is_idle = _never_learns(entry) and not entry.began_on_purpose
        is_mistake = is_idle or _also_validates(entry)
        return Verdict.LIKELY if is_mistake and run.has_ended else Verdict.FINE
    if entry.builds_graph and run.has_optimizer and not entry.bursts and not run.has_ended:
        # Its backward pass may be about to start, unless this loop is apart from the training.
        is_loop_after_training = run.steps > 0 and entry.calls >= _SHORTEST_LOOP
        if not is_loop_after_training or Use.TRAINING in run.uses_of_result(entry.stack):
            return Verdict.FINE

    uses = run.uses_of_result(entry.stack)
    if _is_dry_run(entry, uses, run):
        return Verdict.FINE
    if Use.TRAINING in uses and _is_made_for_each_step(entry, run):
        # Targets, pseudo-labels or fakes are fine, unless they come from a frozen teacher.
        return Verdict.LIKELY if entry.bursts > 2 and _never_learns(entry) else Verdict.FINE
    if _is_gan_sample(entry):
        return Verdict.FINE
    return Verdict.CERTAIN if _is_settled(entry, uses, run) else Verdict.LIKELY


def _is_new_model_under_test(entry: InTrainMode, run: Run) -> bool:
    """Unit tests run models with random weights, only to show that they work."""
    if run.is_block or entry.is_loaded or entry.was_trained:
        return False
    return entry.stack.is_inside("_pytest.", "unittest.")


def _is_transform_in_loader_worker(entry: InTrainMode) -> bool:
    """A data loader's worker augments samples for training that happens in another process."""
    return not entry.model.has_weights and entry.stack.is_inside("torch.utils.data._utils.worker")


def _never_learns(entry: InTrainMode) -> bool:
    """Whether the weights stay as they are, as for a frozen teacher or a saliency map."""
    is_part_of_a_model = entry.stack.frames[0].is_method("forward")
    return entry.weights_change is False and not is_part_of_a_model


def _also_validates(entry: InTrainMode) -> bool:
    """Whether one line serves training and validation, as opposed to skipping a step at times."""
    without_gradient = entry.calls - entry.with_gradient
    return 1 < entry.open_burst < without_gradient and without_gradient >= entry.calls / 10


def _is_dry_run(entry: InTrainMode, uses: Use, run: Run) -> bool:
    """Whether the model runs for a shape or a side effect, as in a warm-up or a summary."""
    if uses == Use.SHAPE or any(frame.is_method("__init__") for frame in entry.stack.frames):
        return True
    is_trained_here = entry.model.gradients > 0
    if uses == Use.DISCARDED:
        return is_trained_here or (entry.calls < _SHORTEST_LOOP and not run.is_block)
    return entry.calls == 1 and is_trained_here and not entry.was_trained


def _is_made_for_each_step(entry: InTrainMode, run: Run) -> bool:
    if not entry.bursts:
        return False
    if run.has_ended and entry.open_burst and entry.first_step:
        return False  # it follows each step, and prepares none
    if entry.bursts == 1:
        return run.steps - entry.first_step <= 1
    return entry.bursts - 1 >= _SHARE_OF_STEPS * (entry.last_step - entry.first_step)


def _is_gan_sample(entry: InTrainMode) -> bool:
    """GANs draw a batch of samples in train mode by custom.

    A program that keeps calling `train()` does not follow that custom: it lacks the `eval()`.
    """
    is_one_batch = entry.longest_burst < _SHORTEST_LOOP
    return entry.model.is_adversarial and is_one_batch and not entry.saw_redundant_train


def _is_settled(entry: InTrainMode, uses: Use, run: Run) -> bool:
    """Whether the rest of the run can no longer show that the calls prepare for training."""
    if uses == Use.DISCARDED:
        return False
    if run.steps - entry.first_step >= _STEPS_UNTIL_CERTAIN:
        return True
    if Use.TRAINING in uses:
        return False
    if entry.builds_graph:
        return entry.longest_burst >= _LONGEST_GRAPH and not run.has_optimizer
    # Until the first backward pass, we do not know which of the program's functions train.
    return entry.longest_burst >= _SHORTEST_LOOP and (run.steps > 0 or not run.has_optimizer)


def _judge_eval_mode(entry: TrainedInEvalMode, run: Run) -> Verdict:
    """A program may choose eval mode once and for all, as some do for a policy network."""
    if entry.was_trained or entry.switch is None or not entry.switch.is_own:
        return Verdict.CERTAIN
    if entry.switch.is_kept or run.uses_of_result(entry.switch.first_call.stack) == Use.SHAPE:
        return Verdict.FINE
    return Verdict.CERTAIN if entry.is_repeated else Verdict.LIKELY

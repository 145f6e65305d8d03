"""Verify one ONNX model against another, change by change.

`regions` finds where the two graphs differ, and `judge` checks each region on its own. So no error
adds up with depth, or hides behind a dead ReLU or in a branch that is not taken, and the rest of
the model need not be one that ONNX Runtime can run. `whole` runs the whole models once.
"""

from dataclasses import replace

from bnfold.onnx.model.owned import Model
from bnfold.onnx.run.feeds import INPUT_HINT
from bnfold.onnx.verify.cutouts import Runner
from bnfold.onnx.verify.examples import Examples, Noise
from bnfold.onnx.verify.graph import Graph, graphs_of
from bnfold.onnx.verify.interface import interface_difference
from bnfold.onnx.verify.judge import RegionCheck, Unchecked
from bnfold.onnx.verify.regions import find_regions
from bnfold.onnx.verify.trials import Trials
from bnfold.onnx.verify.whole import Whole, largest_error, run_whole
from bnfold.options import RunOptions
from bnfold.report.types import Verification
from bnfold.verification.verdict import Compared, conclude

_LARGE_REGION = 12
_ADVICE = (
    "Give real data with --inputs or try another --provider. "
    "Or fold with --no-verify, and check the result in your own runtime"
)


def compare(
    first: Model, second: Model, options: RunOptions, is_fold: bool = False
) -> Verification:
    """Check that `second` computes what `first` does.

    A fold must run wherever its source does. Another model may need other sizes or another
    provider, so for it that is no failure.

    Raises:
        InputError: If the options do not fit the models.
    """
    graphs = graphs_of(first, second)
    problem = interface_difference(graphs[0].root, graphs[1].root)
    if problem:
        return Verification(verdict="failed", message=problem)
    whole = run_whole(graphs, (first, second), options)
    regions, unchecked = _check_regions(graphs, whole, options)
    if whole.second_fails and not is_fold:
        unchecked.append(f"the second model does not run: {whole.second_fails}. {INPUT_HINT}")
    result = conclude(regions, whole.run, unchecked, whole.notes)
    if result and whole.second_fails:
        message = f"the original runs and the folded model does not: {whole.second_fails}"
        return replace(result, verdict="failed", message=message, worst=None)
    if result and whole.overflows:
        # The regions ran in float32, so only the whole run can see float16 overflow.
        return conclude(regions, replace(whole.run, outputs=whole.overflows, must_agree=True))
    return result


def _check_regions(
    graphs: tuple[Graph, Graph], whole: Whole, options: RunOptions
) -> tuple[list[Compared], list[str]]:
    """The regions' outputs up to the first that fails, and why any region was not checked."""
    regions = find_regions(*graphs)
    runners = [Runner(graph, options.provider) for graph in graphs]
    noise = Noise(options.seed)
    examples = Examples(runners[0], regions, whole.samples, noise)
    has_own_tolerance = options.rtol is not None or options.atol is not None
    trials = Trials(examples, noise, ordinary_only=has_own_tolerance)
    model_outputs = {graphs[0].find(graphs[0].root, name) for name in graphs[0].root.outputs}
    compared: list[Compared] = []
    unchecked = []
    for region in regions:
        name = region.name
        try:
            differences = RegionCheck(region, runners, options).run(trials)
        except Unchecked as why:
            unchecked.append(f"the change at '{name}' could not be checked: {why}. {_ADVICE}")
            continue
        for tensor, difference in zip(region.first.outputs, differences, strict=True):
            compared.append(Compared(tensor.name, difference, name, tensor in model_outputs))
        if any(difference.problem for difference in differences):
            size = len(region.first.nodes)
            if size > _LARGE_REGION:
                whole.notes.append(
                    f"The fault may be in any of {size:,} nodes around '{name}', "
                    "since the models share no tensor name between them."
                )
            break
    return compared, unchecked


def output_movement(first: Model, second: Model, options: RunOptions) -> float | None:
    """The largest difference between two models' outputs, as a share of their largest value."""
    whole = run_whole(graphs_of(first, second), (first, second), options)
    return largest_error(whole.run.outputs)

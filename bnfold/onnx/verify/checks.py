"""Verify one ONNX model against another, change by change. This is where verification starts.

1. The models must have the same inputs and outputs.
2. `run_whole` runs both from end to end, for the figure in the report and for realistic inputs.
3. `Matching` compares the graphs, and `find_regions` cuts out the *regions* in which they differ.
4. `RegionCheck` runs each region of both models on the same noise, and compares the channels.
   `RegionInputs` makes that noise, and a `Runner` opens ONNX Runtime sessions for one model.
5. `conclude` gives the verdict.

Since each region runs alone, no error adds up with depth, or hides behind a dead ReLU or in a
branch that is not taken. And ONNX Runtime need not be able to run the rest of the model.

A `Graph` is a model with its tensors linked and typed, and its `root` is the index (`Scope`) of the
main graph. A `Difference` is the error of one tensor, with a `problem` if that is too large.
"""

from collections.abc import Sequence
from dataclasses import replace

from bnfold.onnx.model.owned import Model
from bnfold.onnx.model.scope import Scope
from bnfold.onnx.model.shapes import tensor_type
from bnfold.onnx.run.feeds import INPUT_HINT
from bnfold.onnx.run.runtime import CannotRun
from bnfold.onnx.verify.graph import Graph, graphs_of
from bnfold.onnx.verify.region_check import RegionCheck, Unchecked
from bnfold.onnx.verify.region_inputs import RegionInputs
from bnfold.onnx.verify.regions import Matching, find_regions
from bnfold.onnx.verify.submodel import Runner
from bnfold.onnx.verify.whole import OnnxRun, run_whole
from bnfold.options import RunOptions
from bnfold.report.types import Verification
from bnfold.verification.difference import Difference, largest_error
from bnfold.verification.verdict import conclude

_LARGE_REGION_NODES = 12
_ADVICE = (
    "Give real data with --inputs or try another --provider. "
    "Or fold with --no-verify, and check the result in your own runtime"
)


def compare(
    first: Model, second: Model, options: RunOptions, is_fold: bool = False
) -> Verification:
    """Check that `second` computes what `first` does. Raises `InputError` for unfit options.

    `is_fold` says that bnfold made `second` from `first`, and matters if only `first` runs. Then
    bnfold's model fails. Any other may just need other sizes or another provider, so its verdict
    is could-not-check.
    """
    graphs = graphs_of(first, second)
    problem = interface_difference(graphs[0].root, graphs[1].root)
    if problem:
        return Verification(verdict="failed", message=problem)
    whole = run_whole(graphs, (first, second), options)
    differences, why_unchecked = _check_regions(graphs, whole, options)
    second_error = whole.second_error  # set if the first model runs whole and the second does not
    if second_error and not is_fold and not why_unchecked:
        why_unchecked = f"the second model does not run: {second_error}. {INPUT_HINT}"
    result = conclude(differences, whole, why_unchecked)
    if second_error and result.verdict == "passed":
        message = f"the original runs and the folded model does not: {second_error}"
        return replace(result, verdict="failed", message=message, worst=None)
    return result


def output_movement(first: Model, second: Model, options: RunOptions) -> float | None:
    """The largest difference between two models' outputs, as a share of their largest value."""
    return largest_error(run_whole(graphs_of(first, second), (first, second), options).outputs)


def interface_difference(first: Scope, second: Scope) -> str | None:
    """The first difference in the names, order or types of two main graphs' inputs and outputs."""
    first_inputs = _input_types(first)
    second_inputs = _input_types(second)
    if first_inputs.keys() != second_inputs.keys():
        return f"the models have different inputs: {list(first_inputs)} and {list(second_inputs)}"
    both_outputs = f"{first.outputs} and {second.outputs}"
    if set(first.outputs) != set(second.outputs):
        return f"the models have different outputs: {both_outputs}"
    if first.outputs != second.outputs:
        return f"the models give their outputs in another order: {both_outputs}"
    for name, dtype in first_inputs.items():
        if dtype != second_inputs[name]:
            return f"the input '{name}' has another type in each model"
    for name in first.outputs:
        types = {first.type_of(name).dtype, second.type_of(name).dtype}
        if len(types) > 1 and all(types):  # zero stands for a type that is not known
            return f"the output '{name}' has another type in each model"
    return None


def _input_types(root: Scope) -> dict[str, int]:
    fed = [value for value in root.graph.input if value.name not in root.initializers]
    return {value.name: tensor_type(value.type).dtype for value in fed}


def _check_regions(
    graphs: Sequence[Graph], whole: OnnxRun, options: RunOptions
) -> tuple[list[Difference], str | None]:
    """Compare the regions' outputs up to the first that fails. Also say why any went unchecked."""
    matching = Matching(*graphs)
    regions = find_regions(matching)
    runners = [Runner(graph, options.provider) for graph in graphs]
    inputs = RegionInputs(runners[0], regions, whole, options)
    model_outputs = set(graphs[0].root.outputs)
    found = []
    unchecked = {}  # the reasons, by the name of a node
    for region in regions:
        try:
            differences = RegionCheck(region, runners, options).run(inputs)
        except CannotRun as error:
            unchecked[region.name] = f"ONNX Runtime cannot run it ({error})"
            continue
        except Unchecked as why:
            unchecked[region.name] = str(why)
            continue
        for each in differences:
            found.append(replace(each, region=region.name, is_output=each.name in model_outputs))
        if any(each.problem for each in differences):
            size = len(region.first.nodes)
            if size > _LARGE_REGION_NODES:
                whole.notes += (
                    f"The fault may be in any of {size:,} nodes around '{region.name}', "
                    "since the models share no tensor name between them.",
                )
            break
    for node in matching.unpaired_ifs():  # changed Ifs whose arms could not be made regions
        unchecked[node.name] = (
            "the arms of this If give other names in each model, "
            "so the arm that was not taken has nothing to be compared with"
        )
    if not unchecked:
        return found, None
    name = next(iter(unchecked))
    return found, f"the change at '{name}' could not be checked: {unchecked[name]}. {_ADVICE}"

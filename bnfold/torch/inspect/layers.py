"""Describe a PyTorch model's norms as `Norm`s, the neutral records that `bnfold inspect` judges.

There are three sources:

- A `Trace`, the aten operators that an example ran, shows norm operators and written-out norms.
- The modules' classes and buffers show the norms that did not run, or all if there is no example.
- A fold's `Plan` shows the frozen BatchNorms that run as plain arithmetic, or in a subgraph.

In a trace, a `Call` is one operator, a `Slot` is a parameter or buffer, and a `Constant` is a slot
or a tensor that is computed from slots alone. A `Step` is a call in framework-neutral terms, for
the recognition of norms, and a `Node` is one or more calls, for the plan. The `source` of either
leads back to its calls.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from bnfold.core.arrays import Array
from bnfold.core.graph import Node
from bnfold.core.ops import Role
from bnfold.core.plan import Fold, Kept, Plan
from bnfold.core.steps import Step
from bnfold.inspection.norms import Norm, RunningStatistics, averaged_axes
from bnfold.inspection.recognition import find_norms
from bnfold.report.types import NormKind
from bnfold.torch.lift import affines
from bnfold.torch.lift.graph import NodeLabel
from bnfold.torch.lift.steps import NORMS, read_steps
from bnfold.torch.model.operators import uses_batch_statistics
from bnfold.torch.model.private import InstanceNorm, NormBase, buffers_of
from bnfold.torch.model.tensors import to_numpy
from bnfold.torch.trace.calls import Call, Constant, Trace, rank, slots_of

# Each class's kind, and the rank of its batched input if that is fixed. The first match counts.
_CLASSES: dict[type, tuple[NormKind, int | None]] = {
    nn.BatchNorm2d: ("BatchNorm", 4),
    nn.BatchNorm3d: ("BatchNorm", 5),
    nn.InstanceNorm1d: ("InstanceNorm", 3),
    nn.InstanceNorm2d: ("InstanceNorm", 4),
    nn.InstanceNorm3d: ("InstanceNorm", 5),
    InstanceNorm: ("InstanceNorm", None),
    NormBase: ("BatchNorm", None),
    nn.GroupNorm: ("GroupNorm", None),
    nn.LayerNorm: ("LayerNorm", None),
    nn.RMSNorm: ("RMSNorm", None),
}
_USUAL_EPSILON = 1e-5


def traced_norms(
    trace: Trace, identify: Callable[[list[Call], bool], NodeLabel]
) -> dict[Norm, str]:
    """Each norm that ran, once, with its module's path.

    `identify` gives the names that a fold's report uses, so that the two lists can be matched.
    """
    steps = read_steps(trace)
    paths = {}
    for step in steps.all:
        if step.source:
            is_norm = "_norm" in step.source.name
            step.name = identify([step.source], is_norm).name
            paths[step.name] = step.source.frame.path or ""  # of the module that made the call
    by_name = {norm.name: norm for norm in find_norms(steps, partial(_read_operator, trace))}
    found = {norm: paths[name] for name, norm in by_name.items()}

    # The only norm of a module without submodules takes its name, and keeps the old as an alias.
    norms_in_module = Counter(found.values())
    parents = {path.rpartition(".")[0] for path in paths.values()} | {""}
    for norm, path in found.items():
        if norms_in_module[path] == 1 and path not in parents:
            norm.aliases.insert(0, norm.name)
            norm.name = path
    return found


def _read_operator(trace: Trace, step: Step) -> Norm | None:
    """Describe a step of the trace, if it is a norm operator such as aten.batch_norm."""
    call = step.source
    if call is None or call.name not in NORMS:
        return None
    named = call.named
    norm_input = call.inputs[0]
    norm = Norm(name=step.name, kind=NORMS[call.name], spelling=call.name, input=norm_input)
    has_statistics = named.get("running_var") is not None
    norm.frozen = has_statistics and not uses_batch_statistics(call.name, named)
    norm.groups = named.get("num_groups", named.get("group"))

    # PyTorch decomposes an InstanceNorm into a BatchNorm on `x.view(1, N * C, ...)`.
    producer = norm_input.maker
    is_one_sample = rank(norm_input.shape) > 2 and norm_input.shape[0] == 1
    is_per_sample = norm.kind == "BatchNorm" and not has_statistics and is_one_sample
    if is_per_sample and producer is not None and producer.name == "view":
        norm.kind = "InstanceNorm"
        norm.input = producer.inputs[0]
    norm.axes = _axes(norm.kind, rank(norm_input.shape), named.get("normalized_shape"))

    affine = _constants(call, "weight", "bias")
    norm.parameters = [constant.numbers() for constant in affine]
    slots = {slot for constant in affine for slot in constant.slots}
    # A dummy bias is the zeros that the tracer puts where a layer has no bias.
    norm.trainable = sum(slot.tensor.numel() for slot in slots if not slot.is_dummy_bias)

    running = _constants(call, "running_mean", "running_var")
    if len(running) == 2:
        mean, variance = map(Constant.numbers, running)
        path = running[0].slot.name if running[0].slot else ""  # a computed mean has no path
        counter = trace.slots.get(path.removesuffix("running_mean") + "num_batches_tracked")
        norm.stored = mean.size + variance.size
        norm.statistics = RunningStatistics(
            mean=mean,
            variance=variance,
            epsilon=affines.epsilon_of(call),
            momentum=named.get("momentum"),
            set_in_pytorch=True,
            batches=int(counter.tensor) if path and counter else None,
            mean_path=path,
        )
    return norm


def _constants(call: Call, *names: str) -> list[Constant]:
    return [call.named[name] for name in names if isinstance(call.named.get(name), Constant)]


def _axes(kind: NormKind, input_rank: int | None, normalized_shape: Any) -> tuple[int, ...] | None:
    if kind in ("LayerNorm", "RMSNorm"):
        return averaged_axes(kind, input_rank, -len(normalized_shape))
    return averaged_axes(kind, input_rank)


def declared_norms(model: nn.Module) -> dict[str, Norm]:
    """The norm modules by path: PyTorch's own, and whatever holds a running mean and variance."""
    found = {path: _read_module(path, module) for path, module in model.named_modules()}
    return {path: norm for path, norm in found.items() if norm}


def _read_module(path: str, module: Any) -> Norm | None:
    statistics = _running_statistics(module)
    known = next((row for cls, row in _CLASSES.items() if isinstance(module, cls)), None)
    if known is None and statistics is None:
        return None
    kind, input_rank = known or ("BatchNorm", None)
    norm = Norm(path or type(module).__name__, kind, spelling=type(module).__name__)
    norm.axes = _axes(kind, input_rank, getattr(module, "normalized_shape", None))
    norm.groups = module.num_groups if kind == "GroupNorm" else None
    norm.is_arithmetic = known is None  # such as torchvision's FrozenBatchNorm2d
    if statistics:
        norm.statistics = statistics
        norm.frozen = kind == "BatchNorm" or getattr(module, "track_running_stats", False)
        norm.stored = statistics.mean.size + statistics.variance.size
    for name, array in _arrays(module, "weight", "bias").items():
        norm.parameters.append(array)
        if name in buffers_of(module):  # as in a frozen BatchNorm
            norm.stored += array.size
        else:
            norm.trainable += array.size
    return norm


def _arrays(module: nn.Module, *names: str) -> dict[str, Array]:
    """Those of the named attributes that are tensors, in float64."""
    found = {name: getattr(module, name, None) for name in names}
    return {k: to_numpy(x).astype(np.float64) for k, x in found.items() if isinstance(x, Tensor)}


def _running_statistics(module: Any) -> RunningStatistics | None:
    arrays = _arrays(module, "running_mean", "running_var")
    if len(arrays) < 2:
        return None
    mean, variance = arrays.values()
    if mean.shape != variance.shape or not mean.size:
        return None
    epsilon = float(getattr(module, "eps", _USUAL_EPSILON))
    statistics = RunningStatistics(mean.ravel(), variance.ravel(), epsilon)
    if isinstance(module, NormBase):  # other classes may count momentum the other way round
        statistics.momentum = module.momentum
        statistics.set_in_pytorch = True
        if module.num_batches_tracked is not None:
            statistics.batches = int(module.num_batches_tracked)
    return statistics


def add_planned_norms(norms: list[Norm], plan: Plan) -> None:
    """Add the BatchNorms that only the plan knows, and the axes of those in plain arithmetic."""
    listed = {name: norm for norm in norms for name in (norm.name, *norm.aliases)}
    entries: list[Fold | Kept] = [*plan.folds, *plan.kept]
    # An entry has one node for each time that its module is called, and the first will do.
    for node in [entry.calls[0] for entry in entries if entry.role is Role.BATCH_NORM]:
        if node.name not in listed:
            listed[node.name] = _read_node(node)
            norms.append(listed[node.name])
        norm = listed[node.name]
        if norm.is_arithmetic and node.source:
            norm.axes = averaged_axes(norm.kind, rank(node.inputs[0].shape), _channel_axis(node))


def _read_node(node: Node) -> Norm:
    """Describe a BatchNorm that only the plan knows. One in a subgraph has no recorded calls."""
    if not node.source:
        return Norm(node.name, "BatchNorm", spelling=node.kind, frozen=True)
    norm = Norm(node.name, "BatchNorm", frozen=True, is_arithmetic=True)
    tensors = {slot.tensor for slot in slots_of(node.source)}
    norm.trainable = sum(tensor.numel() for tensor in tensors if isinstance(tensor, nn.Parameter))
    norm.stored = sum(tensor.numel() for tensor in tensors) - norm.trainable
    return norm


def _channel_axis(node: Node) -> int:
    """Axis 1 for a norm operator. In plain arithmetic, the axis along which the constants vary."""
    if "_norm" in node.source[0].name:
        return 1
    shapes = (constant.shape for call in node.source for constant in call.constants)
    varying = (axis for shape in shapes for axis, size in enumerate(shape, -len(shape)) if size > 1)
    return next(varying, 1)

"""Plan the folds of a module: record, lift and plan, once more if a shared layer is in the way."""

from collections.abc import Sequence

from torch import nn

from bnfold.core.planner import plan_folds
from bnfold.core.reasons import Reason
from bnfold.options import FoldOptions
from bnfold.torch.apply.merging import MergeFilter
from bnfold.torch.eager import modes
from bnfold.torch.eager.limits import ModuleLimits
from bnfold.torch.eager.recording import record
from bnfold.torch.lift import weighted
from bnfold.torch.lift.graph import lift
from bnfold.torch.lift.norm_affine import count_norms, split_norms
from bnfold.torch.model.copies import copy_model, separate
from bnfold.torch.model.examples import Example
from bnfold.torch.model.private import children_of
from bnfold.torch.model.tensors import join, paths_around
from bnfold.torch.trace.scratch import LAYERS


class Planned:
    def __init__(
        self,
        model: nn.Module,
        original: nn.Module,
        examples: Sequence[Example],
        options: FoldOptions,
        kept: set[str],
    ) -> None:
        self.recorder, self.examples, self.variants = record(model, original, examples)
        self.warnings = modes.refuse_training_calls(self.recorder, kept)
        limits = ModuleLimits(self.recorder, options, kept)
        self.graph = graph = lift(limits)
        self.layers = len(
            {
                node.owner
                for node in graph.nodes
                if node.source and weighted.layer_operands(node.source[0])
            }
        )
        self.other_norms = count_norms(limits)
        self.neutral = split_norms(graph, limits) if options.norm_affine else {}
        limits.open_added_biases(graph)
        limits.open_attention_vectors(graph)
        limits.add_unseen_norms(graph)
        self.plan = plan_folds(graph, options.for_planner(MergeFilter(self.recorder)))
        self.separated: list[str] = []
        """The places that were given their own copy of a layer before the model was recorded."""
        self.copied: list[str] = []
        """The first place of each such layer."""


def plan_module(
    model: nn.Module,
    original: nn.Module,
    examples: Sequence[Example],
    options: FoldOptions,
    kept: set[str],
) -> Planned:
    """A layer that several modules hold is copied for each only if more norms then go, since copies take memory."""
    first = Planned(model, original, examples, options, kept)
    blockers = (blocked for norm in first.plan.kept for blocked in norm.blockers.values())
    places = _other_places(
        model, {blocked.name for blocked in blockers if blocked.reason is Reason.SHARED}
    )
    paths = [path for others in places.values() for path in others]
    if not paths or any(options.keeps(*filter(None, paths_around(path))) for path in paths):
        return first
    twin = copy_model(model)
    separate(twin, paths)
    second = Planned(twin, original, examples, options, kept)
    second.separated, second.copied = paths, list(places)
    return second if len(second.plan.kept) < len(first.plan.kept) else first


def _other_places(model: nn.Module, names: set[str]) -> dict[str, list[str]]:
    """For each layer with one of these paths, the other places that hold it."""
    modules = dict(model.named_modules())
    layers = {
        module: path
        for path, module in modules.items()
        if path in names and isinstance(module, LAYERS)
    }
    found: dict[str, list[str]] = {}
    for path, parent in modules.items():
        for name, child in children_of(parent).items():
            if child in layers and join(path, name) != layers[child]:
                found.setdefault(layers[child], []).append(join(path, name))
    return found

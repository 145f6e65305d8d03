"""The block rule. A *block* is a module that holds two or more layers or norms.

1. Every block takes and returns what it did, for any arguments and sizes, through any of its
   methods, or it raises. So the tensors that enter or leave a block must keep their values, as
   must those that other paths through its code may use otherwise (`uses.py`).
2. The last layers take no fold from before them, because people cut heads off.
3. A layer that took a fold returns what layer and norm did together, and the norm does nothing.
4. Weights never cross silently between a folded and an unfolded model (`state_dicts.py`).

This file marks the tensors in a recording of the examples, so that the planner finds only folds
that keep 1 and 2. An `Activation` is one such tensor, and a mark holds the `Reason` to report. With
`pinned_for_folds`, no fold changes it. With `pinned`, no merge of layers reaches past it either.
A `Call` is one recorded operator, a `Frame` one call of a module, and a `Slot` a parameter or
buffer. Modules go by their dotted paths, where "" is the model itself.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from torch import nn

from bnfold.core.reasons import Reason
from bnfold.torch.blocks.ports import Side
from bnfold.torch.blocks.uses import Uses
from bnfold.torch.lift import layers, one_sided
from bnfold.torch.model.private import NormBase
from bnfold.torch.model.tensors import own_tensors, paths_around
from bnfold.torch.trace.calls import Activation, Call, Frame, Slot
from bnfold.torch.trace.record import Recording
from bnfold.torch.trace.scratch import LAYERS

_OTHER_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
MODULE_ONLY_REASONS = (
    Reason.OTHER_PATH,
    Reason.UNSAVED,
    Reason.OWN_CODE,
    Reason.BLOCK,
    Reason.LAST_LAYER,
)
"""The reasons that hold for a module alone, and not for its exported program."""


class BlockRule:
    """Applies the rule to a recording."""

    def __init__(self, recording: Recording, with_other_norms: bool) -> None:
        """`with_other_norms` says whether the γ and β of a LayerNorm or the like may fold."""
        self.recording = recording
        self._trace = recording.trace
        self._modules = recording.all_modules
        self._weighted = [path for path, module in self._modules.items() if _is_weighted(module)]
        self.blocks = _find_blocks(self._modules, set(self._weighted))
        self.uses = Uses(recording, self._where_folds_can_be(with_other_norms), self.blocks)
        self.is_suspended = False
        self.varying_slots: set[Slot] = set()
        """The stored tensors that other paths may use otherwise."""

        _pin_for_folds(self._inputs_of_last_layers(), Reason.LAST_LAYER)
        for path in self.blocks - {""}:
            for frame in self._trace.frames.get(path, ()):
                _pin_for_folds(_values_of([frame]), Reason.BLOCK)
                for value in frame.inputs:
                    if len(value.users) > 1:  # a merge of branches takes in nothing before them
                        value.pinned = value.pinned or Reason.BLOCK
        # The code of these modules was not explored, so all that they compute or call is marked.
        for path in self.uses.not_followed:
            for frame in self._trace.frames.get(path, ()):
                _pin_for_folds(_values_of([frame, *frame.items]), Reason.OTHER_PATH)
        self._mark_varying_ports()

    def block_around(self, path: str) -> str:
        """The smallest block that is or holds this module, or else the model itself."""
        around = [outer for outer in paths_around(path) if outer in self.blocks]
        return around[-1] if around else ""

    def suspend(self) -> None:
        """Remove the marks, to see what an exported program would fold."""
        for value in self._trace.activations:
            value.pinned_for_folds = None
            if value.pinned is Reason.BLOCK:
                value.pinned = None
        for slot in self.varying_slots:
            slot.is_volatile = False
        self.varying_slots = set()
        self._trace.has_exact_sizes = True  # a program accepts only the example's sizes
        self.is_suspended = True

    def _where_folds_can_be(self, with_other_norms: bool) -> set[str]:
        """The smallest block around each norm, and the modules in it outside any inner block."""
        if with_other_norms:
            return set(self._modules)
        norms = {path for path in self._weighted if _is_norm(self._modules[path])}
        norms = {path for path in norms if not isinstance(self._modules[path], _OTHER_NORMS)}
        # A BatchNorm may also be a function, or arithmetic with the square root of a constant.
        for call in self._trace.calls:
            has_square_root = any(constant.has_square_root for constant in call.constants)
            if has_square_root or call.named.get("running_var") is not None:
                norms.add(call.frame.path or "")
        blocks = set(map(self.block_around, norms))
        return {path for path in self._modules if self.block_around(path) in blocks}

    def _inputs_of_last_layers(self) -> Iterator[Activation]:
        """A layer is a last one if no other lies between it and a result of the model."""
        # Walk back from the model's results, which the recording has pinned as its boundary.
        pending = [value for value in self._trace.activations if value.pinned is Reason.BOUNDARY]
        seen = set(pending)
        for value in pending:  # the list grows as it is walked
            call = value.maker  # the operator that gave it
            if call is None:
                continue
            is_embedding_or_rnn = call.name in one_sided.LAYERS
            if layers.layer_operands(call) or is_embedding_or_rnn:
                yield from self._inputs_of_layer(call)
            else:
                pending += [source for source in call.inputs if source not in seen]
                seen.update(call.inputs)

    def _inputs_of_layer(self, call: Call) -> Iterator[Activation]:
        """Its own inputs, and those of the modules that wrap it, which people replace as well."""
        yield from call.inputs
        for frame in call.frame.lineage():  # its module, and then those around that
            if not frame.path or frame.path in self.blocks:
                break
            yield from frame.inputs

    def _mark_varying_ports(self) -> None:
        """Mark each module input, module output or stored tensor that code paths treat unalike."""
        for side, name in self.uses.varying:
            slot = self._trace.slots.get(name)
            if side is Side.STORED and slot is not None and not slot.is_volatile:
                slot.is_volatile = True  # no fold edits or relies on such a tensor
                self.varying_slots.add(slot)
            for frame in self._trace.frames.get(name, ()):
                _mark_varying(frame.inputs if side is Side.INPUT else frame.outputs)
        for frames in self._trace.frames.values():
            for frame in frames:
                # The search for other paths sees neither the tensors inside a list argument, nor
                # where a number goes that Python has read from a tensor, as with `item()`.
                if len(frame.inputs) > frame.count_tensor_arguments():
                    _mark_varying(frame.inputs)
                if frame.reads_values:
                    calls = [item for item in frame.items if isinstance(item, Call)]
                    _mark_varying(_values_of(calls))


def _mark_varying(values: Iterable[Activation]) -> None:
    """Mark the values that another path may make, use or overwrite in another way."""
    for value in values:
        value.pinned_for_folds = value.pinned_for_folds or Reason.OTHER_PATH
        value.varies_with_path = True
        value.memory.may_be_written = True


def _pin_for_folds(values: Iterable[Activation], reason: Reason) -> None:
    for value in values:
        value.pinned_for_folds = value.pinned_for_folds or reason


def _values_of(items: Iterable[Call | Frame]) -> list[Activation]:
    return [value for item in items for value in (*item.inputs, *item.outputs)]


def _is_norm(module: nn.Module) -> bool:
    """Whether it has statistics, or a scale for each channel."""
    if isinstance(module, (*LAYERS, nn.PReLU)):
        return False
    tensors = own_tensors(module)
    has_scale = "weight" in tensors and tensors["weight"].squeeze().dim() == 1
    return has_scale or "running_var" in tensors or isinstance(module, (NormBase, *_OTHER_NORMS))


def _is_weighted(module: nn.Module) -> bool:
    """Whether it is a layer or a norm."""
    if isinstance(module, (*LAYERS, nn.RNNBase, nn.RNNCellBase)) or _is_norm(module):
        return True
    return "weight" in own_tensors(module) and not isinstance(module, nn.PReLU)


def _find_blocks(modules: Mapping[str, nn.Module], weighted_paths: set[str]) -> set[str]:
    """The modules with two or more layers or norms. A shared layer counts in each holder."""
    weighted = {modules[path] for path in weighted_paths}
    blocks = set()
    for path, module in modules.items():
        parts = (part for part in module.modules() if part in weighted)
        if len(list(islice(parts, 2))) == 2:
            blocks.add(path)
    return blocks

"""Apply a plan to a draft of the exported program."""

from collections.abc import Mapping

import torch
from torch import Tensor, fx

from bnfold.core.arrays import Array, along, to_vector
from bnfold.core.graph import Node
from bnfold.core.layer import Form, Layer
from bnfold.core.ops import Affine, Holds, Role
from bnfold.core.plan import Kept, Plan
from bnfold.options import Leftover
from bnfold.torch.apply import leftover, numbers
from bnfold.torch.apply.aliasing import needed_copies
from bnfold.torch.exported.draft import Draft
from bnfold.torch.exported.merges import convolve, write_merge
from bnfold.torch.exported.nodes import arguments, holder, nodes_read
from bnfold.torch.forwards import FORMATS
from bnfold.torch.lift import weighted
from bnfold.torch.lift.norm_affine import Fills
from bnfold.torch.model.tensors import join
from bnfold.torch.trace.calls import Call, Trace

aten = torch.ops.aten


class DraftRewrite:
    """Makes the plan's edits when it is created. `rewritten` then lists the respelled BatchNorms.

    Args:
        draft: The copy of the program to edit.
        trace: The program's run, from which the plan's graph was lifted.
        plan: The changes to make.
        form: How to write the BatchNorms that stay.
        neutral: What to store in the γ and β of a norm that stays, once they are folded.
    """

    def __init__(
        self, draft: Draft, trace: Trace, plan: Plan, form: Leftover, neutral: Mapping[Node, Fills]
    ) -> None:
        self.draft = draft
        self.trace = trace
        for merge in plan.merges:
            write_merge(draft, trace, merge)
        self._remove([node for node in plan.removed if node not in neutral])
        by_owner = {node.owner: neutral[node] for node in plan.removed if node in neutral}
        for fills in by_owner.values():
            self._overwrite(numbers.filled(fills))
        self.rewritten: list[Kept] = []
        if form != "keep":
            self.rewritten = [kept for kept in plan.kept if self._respell(kept, form)]
        respelled = {kept.calls[0] for kept in self.rewritten}
        for node in plan.edited:
            if isinstance(node.op, Layer):
                self._edit_layer(node, node.op)
            elif isinstance(node.op, Affine) and node not in respelled:
                self._edit_affine(node, node.op)

    def _node(self, call: Call) -> fx.Node:
        return self.draft.originals[call.source.name]

    def _input(self, node: Node) -> fx.Node:
        """The node from which the first of a node's calls now reads its input."""
        read = next(nodes_read(node.source, node.source[0].inputs[0]))
        return self.draft.current(read.name)

    def _like(self, node: Node) -> tuple[torch.dtype, Tensor]:
        """The type of a node's new tensors, and a tensor with their device and memory format."""
        dtype = self.trace.facts[node.inputs[0]].dtype
        for call in node.source:
            if call.constants:
                return dtype, numbers.stored_tensor(call)
        return dtype, node.source[0].source.meta["val"]

    def _overwrite(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.draft.overwrite(name, tensor)

    def _edit_layer(self, node: Node, layer: Layer) -> None:
        call = node.source[0]
        if layer.form is not Form.PRODUCT:
            self._overwrite(numbers.one_sided_slots(layer, call))
            return
        if layer.rescaled:
            self._set_weight(call, numbers.layer_weight(layer, *self._like(node)))
        if numbers.has_idle_dilation(call):
            ones = [1] * (len(layer.weight_shape) - 2)
            self.draft.set_argument(self._node(call), "dilation", ones)
        self._set_bias(call, numbers.layer_bias(layer, *self._like(node)))

    def _set_weight(self, call: Call, tensor: Tensor) -> None:
        draft = self.draft
        _, key, _ = weighted.operand_names(call)
        target = self._node(call)
        old_name = draft.stored_name(arguments(call.source)[key].name)
        new_name = join(holder(call.named[key]), "weight")
        if old_name is None and call.name in ("mm", "addmm"):
            # Back ends look for a Linear's own weight, permuted.
            stored = draft.store(new_name, tensor.T.contiguous())
            weight = draft.add(target, aten.permute.default, stored, [1, 0])
        else:
            weight = draft.store(old_name or new_name, tensor)
        draft.set_argument(target, key, weight)

    def _set_bias(self, call: Call, tensor: Tensor | None) -> None:
        draft = self.draft
        source_key, weight_key, key = weighted.operand_names(call)
        target = self._node(call)
        old = arguments(call.source).get(key)
        if tensor is None:
            if old is not None:  # an InstanceNorm has cancelled it
                draft.set_argument(target, key, None)
            return
        old_name = old and draft.stored_name(old.name)
        bias = draft.store(old_name or join(holder(call.named[weight_key]), "bias"), tensor)
        if key:
            draft.set_argument(target, key, bias)
            return
        # A plain product takes no bias, so it becomes another operator.
        source = arguments(target)[source_key]
        weight = arguments(target)[weight_key]
        if call.name == "mm":
            new = draft.add(target, aten.addmm.default, bias, source, weight)
        else:
            transposed = draft.add(target, aten.permute.default, weight, [1, 0])
            new = draft.add(target, aten.linear.default, source, transposed, bias)
        draft.substitute(target, new)

    def _edit_affine(self, node: Node, op: Affine) -> None:
        if op.operators is not None:
            scale = op.scale if op.holds is Holds.BOTH else None
            self._replace(node.source, self._multiply_add(node, scale, op.shift))
            return
        call = node.source[0]
        for part, tensor in numbers.norm_parts(op, call).items():
            stored = self.draft.store(call.named[part].slot.name, tensor)
            self.draft.set_argument(self._node(call), part, stored)

    def _multiply_add(self, node: Node, scale: Array | None, shift: Array) -> fx.Node:
        result = self._input(node)
        last = self._node(node.source[-1])
        if scale is not None:
            factor = self._store(node, "scale", scale)
            result = self.draft.add(last, aten.mul.Tensor, result, factor)
        return self.draft.add(last, aten.add.Tensor, result, self._store(node, "shift", shift))

    def _store(self, node: Node, name: str, array: Array) -> fx.Node | float:
        """Store a new scale or shift, in the module that holds the node's old constants."""
        constants = [constant for call in node.source for constant in call.constants]
        if not constants and not array.ndim:
            return float(array)
        owner = holder(constants[0]) if constants else node.name
        return self.draft.store(join(owner, name), numbers.as_tensor(array, *self._like(node)))

    def _remove(self, norms: list[Node]) -> None:
        copies = needed_copies(self.trace, [node.source for node in norms])
        for node in norms:
            result = self._input(node)
            if node.source[0] in copies:
                layout = FORMATS[copies[node.source[0]]]
                last = self._node(node.source[-1])
                result = self.draft.add(last, aten.clone.default, result, memory_format=layout)
            self._replace(node.source, result)

    def _replace(self, calls: list[Call], result: fx.Node) -> None:
        for call in calls[:-1]:
            self.draft.discard(self._node(call))
        self.draft.substitute(self._node(calls[-1]), result)

    def _respell(self, kept: Kept, form: Leftover) -> bool:
        """Write a BatchNorm that stays with other operators, if its dtype allows that."""
        node = kept.calls[0]
        spec = leftover.module_spec(kept, form, self.trace)
        if spec is None or kept.role is not Role.BATCH_NORM:
            return False
        op = node.op
        assert isinstance(op, Affine) and op.channels is not None
        axis, channels = op.channels
        scale = to_vector(op.scale, channels)
        shift = to_vector(op.shift, channels)
        if spec["type"] == "affine":
            result = self._multiply_add(node, along(scale, axis), along(shift, axis))
        else:
            weight = self._store(node, "scale", scale.reshape(channels, 1, *spec["kernel"]))
            bias = self._store(node, "shift", shift)
            last = self._node(node.source[-1])
            result = convolve(self.draft, last, spec, self._input(node), weight, bias)
        self._replace(node.source, result)
        return True

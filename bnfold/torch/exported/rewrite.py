"""Apply a plan to a draft of the exported program."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx

from bnfold.core.arrays import Array, along, to_vector
from bnfold.core.graph import Node, Value
from bnfold.core.layer import Form, Layer
from bnfold.core.ops import Affine, Holds, Role, Sum
from bnfold.core.plan import Kept, Merge, Plan
from bnfold.options import Leftover
from bnfold.torch.apply import leftover, numbers
from bnfold.torch.apply.aliasing import needed_copies
from bnfold.torch.apply.merging import calls_of, layer_spec
from bnfold.torch.exported.draft import Draft, Maker
from bnfold.torch.exported.limits import holder
from bnfold.torch.exported.nodes import arguments, nodes_read
from bnfold.torch.forwards import FORMATS
from bnfold.torch.lift import one_sided, weighted
from bnfold.torch.lift.norm_affine import Fills
from bnfold.torch.model.tensors import join
from bnfold.torch.trace.calls import Call, Trace

aten = torch.ops.aten


class DraftRewrite:
    def __init__(
        self, draft: Draft, trace: Trace, plan: Plan, form: Leftover, neutral: Mapping[Node, Fills]
    ) -> None:
        """`neutral` holds what to store in the γ and β of a norm that stays, once they are folded."""
        self.draft, self.trace = draft, trace
        for merge in plan.merges:
            self._merge(merge)
        self._remove([node for node in plan.removed if node not in neutral])
        for fills in {
            node.owner: neutral[node] for node in plan.removed if node in neutral
        }.values():
            for slot in fills:
                draft.overwrite(
                    slot.name, partial(_one_of, partial(numbers.filled, fills), slot.name)
                )
        self.rewritten = [
            kept for kept in plan.kept if form != "keep" and self._respell(kept, form)
        ]
        respelled = {kept.calls[0] for kept in self.rewritten}
        for node in plan.edited:
            if node not in respelled:
                (self._edit_layer if isinstance(node.op, Layer) else self._edit_norm)(node)

    def _node(self, call: Call) -> fx.Node:
        return self.draft.originals[call.source.name]

    def _operand(self, calls: list[Call], value: Value) -> fx.Node:
        """The node from which one of these calls now reads the value."""
        return self.draft.current(next(nodes_read(calls, value)).name)

    def _maker(self, node: Node, make: Any, *args: Any) -> Maker:
        dtype = self.trace.facts[node.inputs[0]].dtype
        call = next((call for call in node.source if call.constants), None)
        template = numbers.stored_tensor(call) if call else node.source[0].source.meta["val"]
        return lambda exact: make(*args, torch.float64 if exact else dtype, template)

    def _edit_layer(self, node: Node) -> None:
        op, call = node.op, node.source[0]
        assert isinstance(op, Layer)
        if op.form is not Form.PRODUCT:
            tensors = partial(numbers.one_sided_slots, op, call)
            for slot in chain(*one_sided.slots(call)):
                self.draft.overwrite(slot.name, partial(_one_of, tensors, slot.name))
            return
        source_key, weight_key, bias_key = weighted.operand_names(call)
        target, owner = self._node(call), holder(call.named[weight_key])
        old = arguments(call.source)
        weight, bias = arguments(target)[weight_key], None
        if op.rescaled:
            make, name = (
                self._maker(node, numbers.layer_weight, op),
                self.draft.stored_name(old[weight_key].name),
            )
            if name is None and call.name in (
                "mm",
                "addmm",
            ):  # back ends look for a Linear's own weight, permuted
                stored = self.draft.store(
                    join(owner, "weight"), lambda exact: make(exact).T.contiguous()
                )
                weight = self.draft.add(target, aten.permute.default, stored, [1, 0])
            else:
                weight = self.draft.store(name or join(owner, "weight"), make)
            self.draft.set_argument(target, weight_key, weight)
        if numbers.has_idle_dilation(call):
            self.draft.set_argument(target, "dilation", [1] * (len(op.weight_shape) - 2))
        if op.has_bias:
            name = self.draft.stored_name(getattr(old.get(bias_key), "name", ""))
            bias = self.draft.store(
                name or join(owner, "bias"), self._maker(node, numbers.layer_bias, op)
            )
        if bias_key and (
            bias is not None or old[bias_key] is not None
        ):  # an InstanceNorm may have cancelled it
            self.draft.set_argument(target, bias_key, bias)
        elif bias is not None and call.name == "mm":
            source = arguments(target)[source_key]
            self.draft.substitute(
                target, self.draft.add(target, aten.addmm.default, bias, source, weight)
            )
        elif bias is not None:
            source, weight = (
                arguments(target)[source_key],
                self.draft.add(target, aten.permute.default, weight, [1, 0]),
            )
            self.draft.substitute(
                target, self.draft.add(target, aten.linear.default, source, weight, bias)
            )

    def _edit_norm(self, node: Node) -> None:
        op, call = node.op, node.source[0]
        assert isinstance(op, Affine)
        if op.operators is not None:
            self._replace(
                node.source,
                self._multiply_add(node, op.scale if op.holds is Holds.BOTH else None, op.shift),
            )
            return
        make = partial(numbers.norm_parts, op, call)
        for part in make(False):
            stored = self.draft.store(call.named[part].slot.name, partial(_one_of, make, part))
            self.draft.set_argument(self._node(call), part, stored)

    def _multiply_add(self, node: Node, scale: Array | None, shift: Array) -> fx.Node:
        result, last = (
            self._operand(node.source, node.source[0].inputs[0]),
            self._node(node.source[-1]),
        )
        if scale is not None:
            result = self.draft.add(
                last, aten.mul.Tensor, result, self._store(node, "scale", scale)
            )
        return self.draft.add(last, aten.add.Tensor, result, self._store(node, "shift", shift))

    def _store(self, node: Node, name: str, array: Array) -> fx.Node | float:
        """Stores a new scale or shift, in the module that holds the node's old constants."""
        constants = [constant for call in node.source for constant in call.constants]
        if not constants and not array.ndim:
            return float(array)
        owner = holder(constants[0]) if constants else node.name
        return self.draft.store(join(owner, name), self._maker(node, numbers.as_tensor, array))

    def _remove(self, norms: list[Node]) -> None:
        copies = needed_copies(self.trace, [node.source for node in norms])
        for node in norms:
            result = self._operand(node.source, node.source[0].inputs[0])
            if layout := copies.get(node.source[0]):
                last = self._node(node.source[-1])
                result = self.draft.add(
                    last, aten.clone.default, result, memory_format=FORMATS[layout]
                )
            self._replace(node.source, result)

    def _replace(self, calls: list[Call], result: fx.Node) -> None:
        for call in calls[:-1]:
            self.draft.discard(self._node(call))
        self.draft.substitute(self._node(calls[-1]), result)

    def _merge(self, merge: Merge) -> None:
        layer, op, calls = (
            merge.layer,
            merge.layer.op,
            sorted(calls_of(merge.replaced), key=lambda call: call.time),
        )
        assert isinstance(op, Layer) and op.window is not None
        # The layer runs where its input was first read, since the input may be overwritten later.
        first = self._node(next(call for call in calls if layer.inputs[0] in call.inputs))
        source, last = self._operand(calls, layer.inputs[0]), self._node(calls[-1])
        owner = holder(weighted.layer_operands(layer.source[0]).weight)  # type: ignore[union-attr]
        weight = self.draft.store(
            join(owner, "weight"), self._maker(layer, numbers.layer_weight, op)
        )
        bias = (
            self.draft.store(join(owner, "bias"), self._maker(layer, numbers.layer_bias, op))
            if op.has_bias
            else None
        )
        if op.window.strides:
            result = self._convolve(first, layer_spec(op), source, weight, bias)
        elif layer.source[0].name in ("linear", "matmul"):
            result = self.draft.add(first, aten.linear.default, source, weight, bias)
        else:
            operands = source, self.draft.add(first, aten.permute.default, weight, [1, 0])
            result = self.draft.add(
                first, *((aten.addmm.default, bias) if bias else (aten.mm.default,)), *operands
            )
        if merge.remainder is not None:
            assert isinstance(merge.remainder.op, Sum)
            for value, sign in zip(
                merge.remainder.inputs[1:], merge.remainder.op.weights[1:], strict=True
            ):
                other = self._operand(calls, value)
                result = self.draft.add(
                    last, aten.add.Tensor if sign > 0 else aten.sub.Tensor, result, other
                )
                memory = self.trace.facts[value].memory
                memory.last_read = max(memory.last_read, calls[-1].time)
        self._replace(calls, result)

    def _convolve(self, before: fx.Node, spec: Mapping[str, Any], *operands: Any) -> fx.Node:
        """Add a convolution of the input, weight and bias in `operands`, spelled as the rest of the graph is."""
        args, spatial = (
            [*operands, spec["stride"], spec["padding"], spec["dilation"]],
            len(spec["kernel"]),
        )
        if self.draft.source.dialect == "TRAINING":
            return self.draft.add(
                before, getattr(aten, f"conv{spatial}d").default, *args, spec["groups"]
            )
        return self.draft.add(
            before, aten.convolution.default, *args, False, [0] * spatial, spec["groups"]
        )

    def _respell(self, kept: Kept, form: Leftover) -> bool:
        """Write a BatchNorm that stays with other operators, if its dtype allows that."""
        node, spec = kept.calls[0], leftover.module_spec(kept, form, self.trace)
        op = node.op
        if spec is None or kept.role is not Role.BATCH_NORM:
            return False
        assert isinstance(op, Affine) and op.channels is not None
        axis, channels = op.channels
        scale, shift = to_vector(op.scale, channels), to_vector(op.shift, channels)
        if spec["type"] == "affine":
            result = self._multiply_add(node, along(scale, axis), along(shift, axis))
        else:
            source, last = (
                self._operand(node.source, node.source[0].inputs[0]),
                self._node(node.source[-1]),
            )
            weight = self._store(node, "scale", scale.reshape(channels, 1, *spec["kernel"]))
            result = self._convolve(last, spec, source, weight, self._store(node, "shift", shift))
        self._replace(node.source, result)
        return True


def _one_of(make: Callable[[bool], Mapping[str, Tensor]], name: str, exact: bool) -> Tensor:
    return make(exact)[name]

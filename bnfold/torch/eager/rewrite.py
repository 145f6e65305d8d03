"""Turn a plan into a `Recipe`, the changes to a module's structure, and into new tensors.

The `Plan` speaks of `Node`s in the planner's graph. Each node's `source` lists the recorded
operators (`Call`s) that it stands for, and a `Slot` is a parameter or buffer. By kind of node:

    merged       the module around the branches gets a child `merged`, and a new forward
    removed      the module that ran the norm gets a forward without it
    respelled    a BatchNorm that stays gets a child that does its work, and a new forward
    edited       a layer or norm that absorbed a fold gets new tensors

Then the modules and tensors that nothing uses any more are dropped. A norm's `calls` are its
nodes, one for each time that it ran, and a `Frame` is one call of a module.
"""

from collections import defaultdict
from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from bnfold.core.arrays import to_vector
from bnfold.core.graph import Node
from bnfold.core.layer import Form, Layer
from bnfold.core.ops import Affine, Rewritable
from bnfold.core.plan import Kept, Merge, Plan
from bnfold.options import Leftover
from bnfold.torch.apply import numbers
from bnfold.torch.apply.aliasing import needed_copies
from bnfold.torch.apply.new_layers import layer_spec, leftover_spec
from bnfold.torch.eager import merging
from bnfold.torch.eager.limits import added_slot
from bnfold.torch.eager.new_forward import (
    ForwardWriter,
    Replacements,
    adds_nothing,
    replacing,
    with_bias,
)
from bnfold.torch.eager.recipe import Recipe
from bnfold.torch.lift import layers
from bnfold.torch.lift.norm_affine import Fills
from bnfold.torch.model.tensors import join, paths_around
from bnfold.torch.trace.calls import Activation, Call, slot_of, slots_of

_PLAIN_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class ModuleRewrite:
    """The changes to a module that a plan asks for.

    Attributes:
        recipe: The changes to its structure.
        tensors: The new and the edited tensors, by path.
        respelled: The norms that stay, and that `leftover` wrote with other operators.
    """

    def __init__(
        self, writer: ForwardWriter, plan: Plan, leftover: Leftover, fills: Mapping[Node, Fills]
    ) -> None:
        """`fills` holds what to store in the γ and β of a LayerNorm or the like, once folded."""
        self.recipe = Recipe()
        self.tensors: dict[str, Tensor] = {}
        self.respelled: list[Kept] = []
        self._modules = writer.recording.modules
        self._trace = writer.recording.trace
        self._replacements: Replacements = {}
        self._hosts: dict[str, str] = {}
        """For each module that a merge takes apart, the one whose new forward has its steps."""

        for merge in plan.merges:
            self._merge(merge)
        # A LayerNorm or the like keeps running, with neutral numbers in its γ and β.
        self._remove([node for node in plan.removed if node not in fills])
        for kept in plan.kept:
            spec = leftover_spec(kept, leftover)
            if spec is not None:
                self._respell(kept, spec)
        gone = set(self._replacements)  # not those that only get a bias, which are added below

        for node in plan.removed:
            self.tensors.update(numbers.filled(fills.get(node, {})))
        # The nodes of one owner are the calls of one layer or norm, and all have the same numbers.
        edited = {node.owner: node for node in plan.edited if node.source[0] not in gone}
        for node in edited.values():
            self._edit(node)
        self.recipe.edited = [name for name in self.tensors if name in self._trace.slots]

        by_module: dict[str, Replacements] = defaultdict(dict)
        for call, steps in self._replacements.items():
            path = call.frame.path or ""
            by_module[self._hosts.get(path, path)][call] = steps
        for path, replacements in by_module.items():
            self.recipe.forwards[path] = writer.write(path, replacements)
        touched = self._drop_unused(gone)
        # If a parametrization such as weight_norm computes a touched module's weights, the folded
        # model must store them as plain tensors ("bake" them).
        self.recipe.baked = sorted(touched & writer.recording.baked)

    def is_still_called(self, path: str) -> bool:
        """Whether the folded model calls this module wherever the original did."""
        if self._hosts.get(path, path) != path:  # a merge took it apart
            return False
        # With several callers, a merge in one of them may have dropped just that call.
        callers = {frame.parent.path for frame in self._trace.frames.get(path, ()) if frame.parent}
        return bool(callers) and (len(callers) == 1 or callers.isdisjoint(self._hosts))

    def count_operators(self, call: Call) -> int:
        """How many operators the folded model runs in place of a recorded one."""
        if call not in self._replacements:
            is_rewritten = call.frame.path in self._hosts or call.frame.path in self.recipe.forwards
            return 0 if is_rewritten and adds_nothing(call) else 1
        steps = [step for step in self._replacements[call] if step.module or step.op]
        added = [self.recipe.added[step.module]["type"] for step in steps if step.module]
        return len(steps) + added.count("affine")  # an "affine" is two: a product and a sum

    def _add_member(self, host: str, stem: str, spec: dict[str, Any]) -> str:
        """Add a module or parameter under a name that is free, and return its path."""
        for number in count():
            name = f"{stem}_{number}" if number else stem
            if not hasattr(self._modules[host], name) and join(host, name) not in self.recipe.added:
                break
        self.recipe.added[join(host, name)] = spec
        return join(host, name)

    def _merge(self, merge: Merge) -> None:
        host = merging.host_of(merge).path
        assert host is not None and isinstance(merge.layer.op, Layer)
        path = self._add_member(host, "merged", layer_spec(merge.layer.op))
        self._replacements |= merging.merge_replacements(merge, path)
        self._store_layer(merge.layer, f"{path}.weight", f"{path}.bias")
        self._hosts.update(dict.fromkeys(merging.opened_modules(merge), host))
        for each in merge.at_each_call:
            # The sum's other operands are now read later, at the end of the merge. Note that time,
            # since `_remove` must know whether an in-place write comes before a tensor's last read.
            end = each.replaced[-1].source[-1].time
            for value in each.final_sum.inputs[1:] if each.final_sum else []:
                assert isinstance(value, Activation)
                value.memory.last_read = max(value.memory.last_read, end)

    def _remove(self, norms: list[Node]) -> None:
        """A norm becomes a copy where a later view or in-place write needs a tensor of its own."""
        copies = needed_copies(self._trace, [node.source for node in norms])
        layouts = defaultdict(list)  # all calls of a module must get the same steps
        for node in norms:
            if node.source[0] in copies:
                layouts[node.owner].append(copies[node.source[0]])
        for node in norms:
            explicit = [each for each in layouts[node.owner] if each != torch.preserve_format]
            if explicit:
                self._replacements |= replacing(node.source, op="clone", memory_format=explicit[0])
            elif layouts[node.owner]:
                self._replacements |= replacing(node.source, op="clone")
            else:
                self._replacements |= replacing(node.source)

    def _respell(self, kept: Kept, spec: dict[str, Any]) -> None:
        """Replace a BatchNorm that stays by the depthwise Conv or scale and shift in `spec`."""
        calls = kept.calls[0].source
        path = self._add_member(calls[0].frame.path, spec["type"], spec)
        for node in kept.calls:
            self._replacements |= replacing(node.source, module=path)
        assert kept.affine is not None
        scale = to_vector(kept.affine.scale, spec["outputs"])
        shift = to_vector(kept.affine.shift, spec["outputs"])
        if spec["type"] == "conv":
            scale = scale.reshape(-1, 1, *spec["kernel"])
        template = numbers.stored_tensor(next(call for call in calls if call.constants))
        dtype = calls[0].inputs[0].dtype
        self.tensors[f"{path}.weight"] = numbers.as_tensor(scale, dtype, template)
        self.tensors[f"{path}.bias"] = numbers.as_tensor(shift, dtype, template)
        self.respelled.append(kept)

    def _edit(self, node: Node) -> None:
        op = node.op
        call = node.source[0]
        if isinstance(op, Layer) and op.form is Form.CONV_OR_LINEAR:
            self._edit_layer(node, op, call)
        elif isinstance(op, Layer):  # an embedding or a recurrent layer
            self.tensors.update(numbers.one_sided_slots(op, call))
        elif isinstance(op, Affine) and op.rewritable is Rewritable.SHIFT:  # the b of x + b
            slot = added_slot(call)
            assert slot is not None
            self.tensors[slot.name] = numbers.as_vector(op.shift, slot)
        elif isinstance(op, Affine):
            for part, tensor in numbers.norm_parts(op, call).items():
                self.tensors[call.named[part].slot.name] = tensor

    def _edit_layer(self, node: Node, op: Layer, call: Call) -> None:
        operands = layers.layer_operands(call)
        assert operands is not None
        weight = layers.weight_slot(operands.weight)
        assert weight is not None
        bias = slot_of(operands.bias)
        path = call.frame.path or ""

        bias_name = bias.name if bias else None
        if bias is None and op.has_bias:  # a functional call, which had no place for one
            bias_name = self._add_member(path, "folded_bias", {"type": "parameter"})
            self._replacements |= {use: with_bias(use, bias_name) for use in weight.dependent_calls}
        elif bias and not bias.is_dummy_bias and not op.has_bias:
            # The layer had a real bias, which the plan removed since an InstanceNorm cancels it.
            if type(self._modules[bias.owner]) in _PLAIN_CONVOLUTIONS:
                self.recipe.dropped.append(bias.name)
            else:  # other code may not expect None
                self.tensors.update(numbers.filled({bias: 0.0}))
        if numbers.has_idle_dilation(call) and type(self._modules[path]) in _PLAIN_CONVOLUTIONS:
            self.recipe.undilated.append(path)

        self._store_layer(node, weight.name if op.weight_changes else None, bias_name)
        if op.weight_changes and operands.weight.slot is None:  # the call reads it transposed
            self.tensors[weight.name] = self.tensors[weight.name].t().contiguous()

    def _store_layer(self, node: Node, weight_name: str | None, bias_name: str | None) -> None:
        assert isinstance(node.op, Layer)
        dtype = node.source[0].inputs[0].dtype
        template = numbers.stored_tensor(node.source[0])
        if weight_name:
            self.tensors[weight_name] = numbers.layer_weight(node.op, dtype, template)
        bias = numbers.layer_bias(node.op, dtype, template)
        if bias_name and bias is not None:
            self.tensors[bias_name] = bias

    def _drop_unused(self, gone: set[Call]) -> set[str]:
        """Drop the modules and tensors that only the calls in `gone` used.

        Returns the modules with a tensor that is edited, dropped or named in a new forward.
        """
        recipe = self.recipe
        trace = self._trace
        rewritten = {*self._hosts, *recipe.forwards}
        remaining = [call for call in trace.calls if call not in gone]
        needed = set(slots_of(remaining))
        for slot in trace.slots.values():  # code that stays may read it, if only for its dtype
            if any(frame.path not in rewritten for frame in slot.accessed_in):
                needed.add(slot)

        # Of the modules that a merge took apart, drop the outermost ones with no part in use.
        running = set(recipe.forwards)
        for host, forward in recipe.forwards.items():
            running.update(join(host, step["call"]) for step in forward["steps"] if "call" in step)
        used = {slot.owner for slot in needed} | {call.frame.path or "" for call in remaining}
        used = {outer for path in (*used, *running, *recipe.added) for outer in paths_around(path)}
        unused = self._hosts.keys() - used
        recipe.dropped += sorted(p for p in unused if unused.isdisjoint(paths_around(p)[:-1]))
        # The others only hold parts for the new forward, and must not run their old one.
        holders = self._hosts.keys() - unused - running
        recipe.emptied = sorted(filter(self._runs_only_in_its_host, holders))

        # Drop the tensors of removed norms and merged layers, unless their module goes whole.
        spent = {slot.name for slot in slots_of(gone) - needed}
        counters = {name.replace("running_var", "num_batches_tracked") for name in spent}
        spent |= counters & trace.slots.keys()
        recipe.dropped += sorted(name for name in spent if unused.isdisjoint(paths_around(name)))

        named = slots_of(call for call in remaining if call.frame.path in rewritten)
        touched = (*recipe.edited, *recipe.dropped, *(slot.name for slot in named))
        return {name.rpartition(".")[0] for name in touched}

    def _runs_only_in_its_host(self, path: str) -> bool:
        lineages = ([outer.path for outer in frame.lineage()] for frame in self._trace.frames[path])
        return all(self._hosts[path] in paths for paths in lineages)

"""Turn a plan into a recipe for the recorded module, and the tensors that go with it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import count

from torch import Tensor, nn

from bnfold.core.arrays import to_vector
from bnfold.core.graph import Node
from bnfold.core.layer import Form, Layer
from bnfold.core.ops import Affine, Holds
from bnfold.core.plan import Kept, Merge, Plan
from bnfold.options import Leftover
from bnfold.torch.apply import leftover, numbers
from bnfold.torch.apply.aliasing import needed_copies
from bnfold.torch.apply.merging import layer_spec
from bnfold.torch.eager import merging
from bnfold.torch.eager.limits import added_slot, replaced, with_bias
from bnfold.torch.eager.programs import Action, Programs, adds_nothing
from bnfold.torch.eager.recipe import Recipe
from bnfold.torch.lift import layers
from bnfold.torch.lift.norm_affine import Fills
from bnfold.torch.model.tensors import join, paths_around
from bnfold.torch.trace.calls import Activation, Call, slot_of, slots_of


class ModuleRewrite:
    """The changes to a module that a plan asks for.

    Attributes:
        recipe: The changes to its structure.
        tensors: The new and the edited tensors, by path.
        respelled: The norms that stay, and that `leftover` wrote with other operators.
        saved: How many operators the fold saves, counted at the calls that it replaces.
    """

    def __init__(
        self, programs: Programs, plan: Plan, form: Leftover, neutral: Mapping[Node, Fills]
    ) -> None:
        """`neutral` holds what to store in the γ and β of a norm that stays, once folded."""
        self.recipe = Recipe()
        self.tensors: dict[str, Tensor] = {}
        self.respelled: list[Kept] = []
        self.saved: Counter[Call] = Counter()
        self._programs = programs
        self._modules = programs.recording.modules
        self._trace = programs.recording.trace
        self._actions: dict[str, dict[Call, Action]] = defaultdict(dict)
        self._opened: dict[str, str] = {}
        """For each module that a merge takes apart, the host that it becomes a part of."""

        for merge in plan.merges:
            self._merge(merge)
        self._remove([node for node in plan.removed if node not in neutral])
        for kept in plan.kept:
            if form != "keep" and kept.calls[0] not in neutral:
                self._respell(kept, form)
        gone = {call for actions in self._actions.values() for call in actions}
        self.saved.update(gone)

        for node in plan.removed:
            if node in neutral:
                self.tensors.update(numbers.filled(neutral[node]))
        edited = {node.owner: node for node in plan.edited if node.source[0] not in gone}
        for node in edited.values():
            self._edit(node)
        self.recipe.edited = [name for name in self.tensors if name in self._trace.slots]

        self._write_programs()
        self._drop_unused(gone)

    def is_still_called(self, path: str) -> bool:
        """Whether the folded model calls this module wherever the original did."""
        if self._opened.get(path, path) != path:
            return False
        callers = {frame.parent.path for frame in self._trace.frames.get(path, ()) if frame.parent}
        return bool(callers) and (len(callers) == 1 or callers.isdisjoint(self._opened))

    def _edit(self, node: Node) -> None:
        op = node.op
        call = node.source[0]
        if isinstance(op, Layer) and op.form is Form.PRODUCT:
            self._edit_layer(node, op, call)
        elif isinstance(op, Layer):
            self.tensors.update(numbers.one_sided_slots(op, call))
        elif isinstance(op, Affine) and op.holds is Holds.SHIFT:
            slot = added_slot(call)
            assert slot is not None
            self.tensors.update(numbers.added_bias(op, slot))
        elif isinstance(op, Affine):
            self.tensors.update(numbers.norm_slots(op, call))

    def _edit_layer(self, node: Node, op: Layer, call: Call) -> None:
        operands = layers.layer_operands(call)
        assert operands is not None
        weight = layers.weight_slot(operands.weight)
        assert weight is not None
        bias = slot_of(operands.bias)
        host = call.frame.path or ""

        bias_name = bias.name if bias else None
        if bias is None and op.has_bias:
            bias_name = self._add_member(host, "folded_bias", {"type": "parameter"})
            for use in weight.reaches:
                self._actions[host][use] = partial(with_bias, use, bias_name)
                self.saved[use] -= "bias" not in call.named  # it needs an addition of its own
        elif bias and not bias.is_placeholder and not op.has_bias:  # an InstanceNorm cancels it
            if type(self._modules[bias.owner]) in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
                self.recipe.dropped.append(bias.name)
            else:  # other code may not expect None
                self.tensors.update(numbers.filled({bias: 0.0}))
        if numbers.has_idle_dilation(call) and type(self._modules[host]) in (
            nn.Conv1d,
            nn.Conv2d,
            nn.Conv3d,
        ):
            self.recipe.undilated.append(host)

        self._store_layer(node, weight.name if op.rescaled else None, bias_name)
        if op.rescaled and operands.weight.slot is None:  # the call reads it transposed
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

    def _add_member(self, host: str, stem: str, spec: dict[str, object]) -> str:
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
        self._actions[host].update(merging.merge_actions(merge, path.rpartition(".")[2]))
        self._store_layer(merge.layer, f"{path}.weight", f"{path}.bias")
        self._opened.update(dict.fromkeys(merging.opened_modules(merge), host))
        for site in merge.sites:
            others = site.remainder.inputs[1:] if site.remainder else []
            self.saved[site.layer.source[0]] -= 1 + len(others)
            for value in others:  # it is now read where the sum ends
                assert isinstance(value, Activation)
                memory = value.memory
                memory.last_read = max(memory.last_read, site.replaced[-1].source[-1].time)

    def _remove(self, norms: list[Node]) -> None:
        copies = needed_copies(self._trace, [node.source for node in norms])
        formats: dict[object, str] = {}
        for node in norms:  # all calls of a module must get the same steps
            is_open = formats.get(node.owner, "preserve_format") == "preserve_format"
            if node.source[0] in copies and is_open:
                formats[node.owner] = copies[node.source[0]]
        for node in norms:
            actions = self._actions[node.source[0].frame.path]
            if node.owner not in formats:
                actions.update(replaced(node.source))
                continue
            kwargs = {}
            if formats[node.owner] != "preserve_format":
                kwargs["memory_format"] = {"format": formats[node.owner]}
            actions.update(replaced(node.source, op="clone", kwargs=kwargs))
            self.saved[node.source[0]] -= 1

    def _respell(self, kept: Kept, form: Leftover) -> None:
        spec = leftover.module_spec(kept, form)
        if spec is None:
            return
        node = kept.calls[0]
        assert isinstance(node.op, Affine)
        host = node.source[0].frame.path
        path = self._add_member(host, spec["type"], spec)
        is_convolution = spec["type"] == "conv"
        for site in kept.calls:
            self._actions[host].update(replaced(site.source, path))
            self.saved[site.source[0]] -= 1 if is_convolution else 2

        channels = spec["outputs"]
        scale = to_vector(node.op.scale, channels)
        if is_convolution:
            scale = scale.reshape(channels, 1, *spec["kernel"])
        dtype = node.source[0].inputs[0].dtype
        template = numbers.stored_tensor(next(call for call in node.source if call.constants))
        self.tensors[f"{path}.weight"] = numbers.as_tensor(scale, dtype, template)
        shift = to_vector(node.op.shift, channels)
        self.tensors[f"{path}.bias"] = numbers.as_tensor(shift, dtype, template)
        self.respelled.append(kept)

    def _write_programs(self) -> None:
        for path, host in self._opened.items():
            if path != host and path in self._actions:
                self._actions[host].update(self._actions.pop(path))
        for host, actions in self._actions.items():
            self.recipe.forwards[host] = self._programs.write(host, actions)

    def _drop_unused(self, gone: set[Call]) -> None:
        """Drop the modules and tensors that only the calls in `gone` used."""
        recipe = self.recipe
        trace = self._trace
        rewritten = {*self._opened, *recipe.forwards}
        remaining = [call for call in trace.calls if call not in gone]
        in_programs = [call for call in remaining if call.frame.path in rewritten]
        self.saved.update(filter(adds_nothing, in_programs))
        needed = set(slots_of(remaining))
        for slot in trace.slots.values():
            if any(frame.path not in rewritten for frame in slot.seen_in):
                needed.add(slot)

        called: set[str] = set()
        for host, program in recipe.forwards.items():
            called.update(join(host, step["call"]) for step in program["steps"] if "call" in step)
        used = {slot.owner for slot in needed} | {call.frame.path or "" for call in remaining}
        used |= {*recipe.forwards, *recipe.added, *called}
        used = {outer for path in used for outer in paths_around(path)}
        unused = self._opened.keys() - used
        for path in sorted(unused):
            if unused.isdisjoint(paths_around(path)[:-1]):
                recipe.dropped.append(path)
        left = self._opened.keys() - {*unused, *recipe.forwards, *called}
        recipe.emptied = sorted(filter(self._runs_only_in_its_host, left))

        spent = {slot.name for slot in slots_of(gone) - needed}
        counters = {name.replace("running_var", "num_batches_tracked") for name in spent}
        spent |= counters & trace.slots.keys()
        spent = {name for name in spent if unused.isdisjoint(paths_around(name))}
        recipe.dropped += sorted(spent)

        # A tensor that is edited, dropped or named in a program must be a stored one.
        stored = {*recipe.edited, *recipe.dropped, *(slot.name for slot in slots_of(in_programs))}
        owners = {name.rpartition(".")[0] for name in stored}
        recipe.baked = sorted(owners & self._programs.recording.baked)

    def _runs_only_in_its_host(self, path: str) -> bool:
        lineages = ([outer.path for outer in frame.lineage()] for frame in self._trace.frames[path])
        return all(self._opened[path] in paths for paths in lineages)

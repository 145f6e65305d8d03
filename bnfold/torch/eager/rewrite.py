"""Turn a plan into a recipe for the recorded module, and the tensors that go with it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from itertools import count

import torch
from torch import Tensor, nn

from bnfold.core.arrays import to_vector
from bnfold.core.graph import Node, Value
from bnfold.core.layer import Form, Layer
from bnfold.core.ops import Affine, Holds
from bnfold.core.plan import Kept, Merge, Plan
from bnfold.options import Leftover
from bnfold.torch.apply import leftover, merging, numbers
from bnfold.torch.apply.aliasing import needed_copies, round_trip
from bnfold.torch.apply.programs import Action, adds_nothing, is_inside, program_for
from bnfold.torch.eager.identities import add_identities
from bnfold.torch.eager.limits import added_slot, replaced, with_bias
from bnfold.torch.eager.recipe import CONVOLUTIONS, Recipe
from bnfold.torch.lift import weighted
from bnfold.torch.lift.norm_affine import Fills
from bnfold.torch.model.tensors import join, unsaved_names
from bnfold.torch.trace.calls import Call, slot_of, slots_of
from bnfold.torch.trace.record import Recorder

Tensors = dict[str, Tensor | None]
Maker = Callable[[bool], Mapping[str, Tensor | None]]


class ModuleRewrite:
    def __init__(
        self, recorder: Recorder, plan: Plan, form: Leftover, neutral: Mapping[Node, Fills]
    ) -> None:
        """`neutral` holds what to store in the γ and β of a norm that stays, once they are folded."""
        self.recorder, self.trace = recorder, recorder.trace
        self.recipe = Recipe()
        self.opened: dict[str, str] = {}
        """For each module whose forward was taken apart, the module whose program it is now part of."""
        self.saved: Counter[Call] = Counter()
        """How many operators the fold saves, counted at the calls that it replaces."""
        self._actions: dict[str, dict[Call, Action]] = defaultdict(dict)
        self._makers: list[Maker] = []
        for merge in plan.merges:
            self._merge(merge)
        self._remove([node for node in plan.removed if node not in neutral])
        self.rewritten = [
            kept for kept in plan.kept if form != "keep" and self._respell(kept, form, neutral)
        ]
        gone = {call for actions in self._actions.values() for call in actions}
        self.saved.update(gone)
        for fills in {
            node.owner: neutral[node] for node in plan.removed if node in neutral
        }.values():
            self._makers.append(partial(numbers.filled, fills))
            self.recipe.baked += [slot.name.rpartition(".")[0] for slot in fills]
        for node in {
            node.owner: node for node in plan.edited if node.source[0] not in gone
        }.values():
            self._edit(node)
        self._write_programs()
        self._drop_unused(gone)
        add_identities(self.recipe, self.trace, plan, unsaved_names(recorder.modules))
        rewritten = {*self.opened, *self.recipe.programs}
        self.saved.update(
            c
            for c in self.trace.calls
            if adds_nothing(c) and c.frame.path in rewritten and c not in gone
        )

    def tensors(self, exact: bool = False) -> dict[str, Tensor]:
        made = (item for maker in self._makers for item in maker(exact).items())
        return {name: tensor for name, tensor in made if tensor is not None}

    def is_replaced_by_operator(self, path: str) -> bool:
        """Whether a program has replaced a caller of this module, and may no longer call the module."""
        callers = {frame.parent.path for frame in self.trace.frames[path] if frame.parent}
        hosts = {self.opened.get(caller or "", caller or "") for caller in callers} & set(
            self.recipe.programs
        )
        return bool(hosts) and (path not in self._called(hosts) or len(callers) > 1)

    def _called(self, hosts: Iterable[str]) -> set[str]:
        return {
            join(host, step.get("call", ""))
            for host in hosts
            for step in self.recipe.programs[host]["steps"]
        }

    def _runs_in_its_host_only(self, path: str) -> bool:
        return all(
            self.opened[path] in (outer.path for outer in frame.lineage())
            for frame in self.trace.frames[path]
        )

    def _dtype(self, value: Value, exact: bool) -> torch.dtype:
        return torch.float64 if exact else self.trace.facts[value].dtype

    def _edit(self, node: Node) -> None:
        op, call = node.op, node.source[0]
        self.recipe.baked += [slot.name.rpartition(".")[0] for slot in slots_of([call])]
        if isinstance(op, Layer) and op.form is not Form.PRODUCT:
            self._makers.append(partial(numbers.one_sided_slots, op, call))
        elif isinstance(op, Layer):
            self._edit_layer(node, op, call)
        elif isinstance(op, Affine) and op.holds is Holds.SCALE:
            self._makers.append(partial(numbers.factor, op, call))
        elif isinstance(op, Affine):
            slot = added_slot(call) if op.holds is Holds.SHIFT else None
            self._makers.append(
                partial(numbers.added_bias, op, slot)
                if slot
                else partial(numbers.norm_slots, op, call)
            )

    def _edit_layer(self, node: Node, op: Layer, call: Call) -> None:
        operands = weighted.layer_operands(call)
        assert operands is not None
        weight = weighted.weight_slot(operands.weight)
        assert weight is not None
        bias, host = slot_of(operands.bias), call.frame.path or ""
        name = bias.name if bias else None
        if bias is None and op.has_bias:
            name = join(host, self._add_child(host, "folded_bias", {"type": "parameter"}))
            self._actions[host].update(
                {use: partial(with_bias, use, name) for use in weight.reaches}
            )
            self.saved.subtract([] if "bias" in call.named else list(weight.reaches))
        elif bias and not bias.is_placeholder and not op.has_bias:  # an InstanceNorm cancels it
            owner = self.recorder.modules[bias.name.rpartition(".")[0]]
            if type(owner).__module__ == nn.Conv2d.__module__:
                self.recipe.dropped.append(bias.name)
            else:  # store zeros, since other code may not expect None
                self._makers.append(partial(numbers.filled, {bias: 0.0}))
        if (
            numbers.has_idle_dilation(call)
            and type(self.recorder.modules[host]) in CONVOLUTIONS.values()
        ):
            self.recipe.undilated.append(host)
        is_transposed = operands.weight.slot is None
        self._makers.append(
            partial(self._layer, node, weight.name if op.rescaled else None, name, is_transposed)
        )

    def _layer(
        self, node: Node, weight: str | None, bias: str | None, is_transposed: bool, exact: bool
    ) -> Tensors:
        assert isinstance(node.op, Layer)
        where = self._dtype(node.inputs[0], exact), numbers.stored_tensor(node.source[0])
        made: Tensors = {bias: numbers.layer_bias(node.op, *where)} if bias else {}
        if weight:
            tensor = numbers.layer_weight(node.op, *where)
            made[weight] = tensor.t().contiguous() if is_transposed else tensor
        return made

    def _add_child(self, host: str, stem: str, spec: dict[str, object]) -> str:
        names = (f"{stem}_{number}" if number else stem for number in count())
        module, added = self.recorder.modules[host], self.recipe.added
        name = next(
            name for name in names if not hasattr(module, name) and join(host, name) not in added
        )
        added[join(host, name)] = spec
        return name

    def _merge(self, merge: Merge) -> None:
        host = merging.host_of(merge).path
        assert host is not None and isinstance(merge.layer.op, Layer)
        name = self._add_child(host, "merged", merging.layer_spec(merge.layer.op))
        self._actions[host].update(merging.merge_actions(merge, name))
        self._makers.append(
            partial(
                self._layer,
                merge.layer,
                f"{join(host, name)}.weight",
                f"{join(host, name)}.bias",
                False,
            )
        )
        self.opened |= dict.fromkeys(merging.opened_modules(merge), host)
        for site in merge.sites:
            self.saved[site.layer.source[0]] -= len(site.remainder.inputs) if site.remainder else 1
            for value in (
                site.remainder.inputs[1:] if site.remainder else []
            ):  # now read where the sum ends
                memory = self.trace.facts[value].memory
                memory.last_read = max(memory.last_read, site.replaced[-1].source[-1].time)

    def _remove(self, norms: list[Node]) -> None:
        copies = needed_copies(self.trace, [node.source for node in norms])
        layouts: dict[object, str] = {}
        by_owner: dict[object, list[Node]] = defaultdict(list)
        for node in norms:
            by_owner[node.owner].append(node)
            if (
                node.source[0] in copies
                and layouts.get(node.owner, "preserve_format") == "preserve_format"
            ):
                layouts[node.owner] = copies[node.source[0]]
        for node in norms:
            layout = layouts.get(node.owner)
            clone: dict[str, object] = (
                {} if layout == "preserve_format" else {"memory_format": {"format": layout}}
            )
            actions = (
                replaced(node.source, op="clone", kwargs=clone) if layout else replaced(node.source)
            )
            self._actions[node.source[0].frame.path].update(actions)
            self.saved[node.source[0]] -= layout is not None
        for owner, sites in by_owner.items():
            if owner not in layouts:
                self._drop_round_trip(sites)

    def _drop_round_trip(self, sites: list[Node]) -> None:
        """Drops the reshapes around a removed norm, if their wrapper module is then left with a single step."""
        inner, actions = sites[0].source[0].frame.path, dict[Call, Action]()
        for site in sites:
            trip = round_trip(self.trace, site.source)
            if trip is None or site.source[0].frame.parent is not trip[0].frame:
                return
            actions |= replaced([trip[0], *site.source, trip[1]])
        hosts = {site.source[0].frame.parent.path for site in sites}
        host = hosts.pop()
        if hosts or not host or not {host, inner}.isdisjoint(self.opened) or host in self._actions:
            return
        program = program_for(self.recorder, host, actions)
        if (
            program is not None
            and len(program["steps"]) == 1
            and len(self._actions[inner]) == len(merging.calls_of(sites))
        ):
            del self._actions[inner]
            self._actions[host] = actions
            self.opened |= {host: host, inner: host}

    def _respell(self, kept: Kept, form: Leftover, other_norms: Container[Node]) -> bool:
        node, spec = kept.calls[0], leftover.module_spec(kept, form, self.trace)
        if spec is None or node in other_norms:
            return False
        host = node.source[0].frame.path
        name = self._add_child(host, spec["type"], spec)
        for site in kept.calls:
            self._actions[host].update(replaced(site.source, join(host, name)))
        self.saved.subtract(
            {site.source[0]: 1 if spec["type"] == "conv" else 2 for site in kept.calls}
        )
        shape = (
            (spec["outputs"], 1, *spec["kernel"]) if spec["type"] == "conv" else (spec["outputs"],)
        )
        self._makers.append(partial(self._scale_and_shift, node, join(host, name), shape))
        return True

    def _scale_and_shift(
        self, node: Node, path: str, shape: tuple[int, ...], exact: bool
    ) -> Tensors:
        assert isinstance(node.op, Affine)
        where = (
            self._dtype(node.inputs[0], exact),
            numbers.stored_tensor(next(c for c in node.source if c.constants)),
        )
        return {
            f"{path}.weight": numbers.as_tensor(
                to_vector(node.op.scale, shape[0]).reshape(shape), *where
            ),
            f"{path}.bias": numbers.as_tensor(to_vector(node.op.shift, shape[0]), *where),
        }

    def _write_programs(self) -> None:
        for path, host in self.opened.items():
            if path != host and path in self._actions:
                self._actions[host].update(self._actions.pop(path))
        for host, actions in self._actions.items():
            program = program_for(self.recorder, host, actions)
            assert program is not None, f"each change to '{host}' could be written alone"
            self.recipe.programs[host] = program

    def _drop_unused(self, gone: set[Call]) -> None:
        needed = slots_of([call for call in self.trace.calls if call not in gone])
        rewritten = {*self.opened, *self.recipe.programs}
        needed |= {
            slot
            for slot in self.trace.slots.values()
            if any(f.path not in rewritten for f in slot.seen_in)
        }
        used = {slot.name.rpartition(".")[0] for slot in needed}
        used |= {
            path
            for path, frames in self.trace.frames.items()
            if any(set(f.calls()) - gone for f in frames)
        }
        used |= {*self.recipe.programs, *self.recipe.added, *self._called(self.recipe.programs)}
        empty = [
            path
            for path in sorted(self.opened)
            if not any(is_inside(other, path) for other in used)
        ]
        modules = [
            path
            for path in empty
            if not any(path != other and is_inside(path, other) for other in empty)
        ]
        spent = {slot.name for slot in slots_of(gone) - needed}
        spent |= {name.replace("running_var", "num_batches_tracked") for name in spent} & set(
            self.trace.slots
        )
        tensors = [
            name for name in sorted(spent) if not any(is_inside(name, path) for path in modules)
        ]
        self.recipe.dropped += modules + tensors
        left = self.opened.keys() - {
            *empty,
            *self.recipe.programs,
            *self._called(self.recipe.programs),
        }
        self.recipe.emptied = sorted(filter(self._runs_in_its_host_only, left))
        self.recipe.baked += [name.rpartition(".")[0] for name in tensors]
        # A program that names a layer's tensors needs them stored, as they were when it was recorded.
        named = slots_of(
            [call for call in self.trace.calls if call.frame.path in rewritten and call not in gone]
        )
        self.recipe.baked += [slot.name.rpartition(".")[0] for slot in named]
        self.recipe.baked = sorted(set(self.recipe.baked) & self.recorder.baked)

"""An exported program's graph, signature and tensors, edited together. The source is only read."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument

from bnfold.torch.exported.nodes import name_of
from bnfold.torch.model.copies import copy_model
from bnfold.torch.model.operators import DROPOUTS
from bnfold.torch.model.private import (
    detect_fake_mode,
    enable_python_dispatcher,
    guards_of,
    signature_of,
)

_ORIGIN = ("nn_module_stack", "stack_trace", "source_fn_stack", "custom")


class Draft:
    """A copy of a program's graph to edit. `finish` makes a new program of it."""

    def __init__(self, source: ExportedProgram) -> None:
        self.source = source
        self.graph = fx.Graph()
        self.originals: dict[str, fx.Node] = {}
        """The copies of the source's nodes, by name."""
        for node in source.graph.nodes:
            twin = self.graph.node_copy(node, lambda other: self.originals[other.name])
            twin.name = node.name  # fx would rename `input`, which the signature names
            self.originals[node.name] = twin
        placeholders = self.graph.find_nodes(op="placeholder")
        self.inputs = dict(
            zip(placeholders, copy.deepcopy(source.graph_signature.input_specs), strict=True)
        )
        self.outputs = copy.deepcopy(source.graph_signature.output_specs)
        self._calls = copy.deepcopy(source.module_call_graph)
        self._added: dict[fx.Node, Tensor] = {}
        self._added_by_name: dict[str, list[fx.Node]] = defaultdict(list)
        self._successors: dict[fx.Node, fx.Node] = {}
        self._spent: list[fx.Node] = []
        self._discarded: set[fx.Node] = set()
        self._buffers = set(source.graph_signature.buffers)
        self._trains = any(parameter.requires_grad for parameter in source.parameters())
        self._fake_mode = detect_fake_mode([node.meta.get("val") for node in self.graph.nodes])

    @property
    def signature_arguments(self) -> list[Any]:
        """The signature's references to nodes: the outputs, and those of preserved module calls."""
        signatures = [entry.signature for entry in self._calls if entry.signature]
        return [spec.arg for spec in self.outputs] + [
            arg for s in signatures for arg in (*s.inputs, *s.outputs)
        ]

    def current(self, name: str) -> fx.Node:
        """The node that now gives the result of the source's node of this name."""
        node = self.originals[name]
        while node in self._successors:
            node = self._successors[node]
        return node

    def stored_name(self, name: str) -> str | None:
        """The tensor's name, if the source's node is a parameter, buffer or constant."""
        node = self.originals.get(name)
        return self.inputs[node].target if node in self.inputs else None

    def store(self, name: str, tensor: Tensor) -> fx.Node:
        """Add a tensor, or reuse an equal one of this name. An old one keeps its other readers."""
        for node in self._added_by_name[name]:
            other = self._added[node]
            if other.dtype is tensor.dtype and torch.equal(other, tensor):
                return node
        is_buffer = name in self._buffers
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            node = self.graph.placeholder(("b_" if is_buffer else "p_") + name.replace(".", "_"))
        node.target = node.name
        argument = TensorArgument(node.name)
        if is_buffer:
            self.inputs[node] = InputSpec(InputKind.BUFFER, argument, name, persistent=True)
        else:
            tensor = nn.Parameter(tensor, self._trains)
            self.inputs[node] = InputSpec(InputKind.PARAMETER, argument, name)
        node.meta["val"] = tensor
        if self._fake_mode:
            node.meta["val"] = self._fake_mode.from_tensor(tensor, static_shapes=True)
        self._added[node] = tensor
        self._added_by_name[name].append(node)
        return node

    def overwrite(self, name: str, tensor: Tensor) -> None:
        """Replaces a stored tensor for all of its readers."""
        old = next(
            node
            for node, spec in self.inputs.items()
            if spec.target == name and node not in self._added
        )
        old.replace_all_uses_with(self.store(name, tensor))
        self._spent.append(old)

    def add(self, before: fx.Node, func: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Adds an operator ahead of `before`, as part of the same module."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(func, args, kwargs)
        node.meta = {key: before.meta[key] for key in _ORIGIN if key in before.meta}
        node.meta["torch_fn"] = node.name, f"OpOverload.{func.__name__}"
        values, options = fx.node.map_arg((args, kwargs), lambda other: other.meta["val"])
        with self._on_fake_tensors():
            node.meta["val"] = func(*values, **options)
        return node

    @contextmanager
    def _on_fake_tensors(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._fake_mode:
                stack.enter_context(self._fake_mode)
                stack.enter_context(enable_python_dispatcher())
            if self._fake_mode and self._fake_mode.shape_env:
                # It is shared with the source, so no guard may be added.
                stack.enter_context(self._fake_mode.shape_env.suppress_guards())
            yield

    def in_layout_of(self, old: fx.Node, new: fx.Node) -> fx.Node:
        """`new`, or a copy of it in the memory format of `old`, which a later view may rely on."""
        for layout in torch.contiguous_format, torch.channels_last, torch.channels_last_3d:
            with self._on_fake_tensors():
                had_it = old.meta["val"].is_contiguous(memory_format=layout)
                has_it = new.meta["val"].is_contiguous(memory_format=layout)
            if had_it and has_it:
                break
            if had_it:
                return self.add(old, torch.ops.aten.clone.default, new, memory_format=layout)
        return new

    def set_argument(self, node: fx.Node, name: str, item: Any) -> None:
        self._spent += node.all_input_nodes
        position = [argument.name for argument in signature_of(node.target).arguments].index(name)
        if position < len(node.args):
            node.update_arg(position, item)
        elif position == len(node.args) and not node.kwargs:
            node.args = (*node.args, item)
        else:
            node.update_kwarg(name, item)

    def substitute(self, old: fx.Node, new: fx.Node) -> None:
        """Makes the readers of the first result of `old` read `new`, and discards `old`."""
        is_tuple = isinstance(old.meta["val"], tuple | list)
        for result in [user for user in old.users if user.args[1] == 0] if is_tuple else [old]:
            result.replace_all_uses_with(new)
            self._successors[result] = new
            for argument in self.signature_arguments:
                if argument.name == result.name:
                    argument.name = new.name
        self.discard(old)

    def discard(self, node: fx.Node) -> None:
        """Mark the node for removal, with whatever only it needs. Its users must go too."""
        self._spent += [
            node,
            *(user for user in node.users if isinstance(node.meta.get("val"), tuple | list)),
        ]
        self._discarded.add(node)

    def finish(self) -> ExportedProgram:
        self._sweep()
        state: dict[str, Any] = dict(self.source.state_dict)
        constants: dict[str, Any] = dict(self.source.constants)
        for name in self._gone():
            state.pop(name, None)
            constants.pop(name, None)
        holder = nn.Module()
        vars(holder)["tensors"] = state, constants
        state, constants = vars(copy_model(holder))["tensors"]
        for node, tensor in self._added.items():
            if node in self.inputs:
                names = (
                    f"{self.inputs[node].target}{f'_{number}' if number else ''}"
                    for number in count()
                )
                name = next(name for name in names if name not in state and name not in constants)
                self.inputs[node] = replace(self.inputs[node], target=name)
                state[name] = tensor
        exported = ExportedProgram(
            self.source.graph_module,
            self.graph,
            ExportGraphSignature(self._ordered_inputs(), self.outputs),
            state,
            dict(self.source.range_constraints),
            self._calls,
            self.source.example_inputs,
            constants,
            verifiers=self.source.verifiers,
        )
        # A graph that came from a file cannot derive its guards again.
        guards_of(exported)[:] = guards_of(self.source)
        return exported

    def _sweep(self) -> None:
        """Remove the nodes that the edits left unused. The source's own dead code stays."""
        spent = set(self._spent)
        named = {argument.name for argument in self.signature_arguments}
        for node in list(self.graph.nodes)[::-1]:
            only_checked = all(name_of(user) == "_assert_tensor_metadata" for user in node.users)
            if node in spent and only_checked and node.name not in named and self._may_go(node):
                spent.update(node.all_input_nodes)
                for dead in (*node.users, node):
                    self.graph.erase_node(dead)
                self.inputs.pop(node, None)
        gone = self._gone()
        for node in [
            node
            for node, spec in self.inputs.items()
            if spec.target in gone and node not in self._added
        ]:
            self.graph.erase_node(node)
            del self.inputs[node]

    def _may_go(self, node: fx.Node) -> bool:
        if node.op == "placeholder":
            written = {spec.target for spec in self.outputs}
            return (
                self.inputs[node].kind is not InputKind.USER_INPUT
                and self.inputs[node].target not in written
            )
        return node in self._discarded or name_of(node) in DROPOUTS or not node.is_impure()

    def _gone(self) -> set[str]:
        """The source's tensors that were swept away, and the batch counts that belonged to them."""
        old = {spec.target: node for node, spec in self.inputs.items() if node not in self._added}
        gone = {
            spec.target for spec in self.source.graph_signature.input_specs if spec.target
        } - set(old)
        statistics = gone - {
            self.inputs[node].target for node in self._added if node in self.inputs
        }
        counts = {name.replace("running_var", "num_batches_tracked") for name in statistics}
        return gone | {name for name in counts if name not in old or not old[name].users}

    def _ordered_inputs(self) -> list[InputSpec]:
        """Sorts the inputs as torch.export does, and returns their specs."""
        rank = {
            InputKind.TOKEN: 0,
            InputKind.PARAMETER: 1,
            InputKind.BUFFER: 2,
            InputKind.USER_INPUT: 4,
        }
        nodes = sorted(self.inputs, key=lambda node: rank.get(self.inputs[node].kind, 3))
        first_other = next(node for node in self.graph.nodes if node.op != "placeholder")
        for node in nodes:
            first_other.prepend(node)
        return [self.inputs[node] for node in nodes]

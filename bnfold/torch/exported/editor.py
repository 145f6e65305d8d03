"""Edit a copy of an exported program, to fold its BatchNorms or to put it in eval mode.

An `ExportedProgram` has three parts that must agree: an fx graph whose placeholders include the
weights, a signature with a spec for each placeholder and output, and the tensors. `ProgramEditor`
keeps them in step. The original is only read:

    editor = ProgramEditor(program)
    editor.set_argument(conv, "weight", editor.store("conv.weight", new_weight))
    editor.replace(batch_norm, conv)        # both are nodes of editor.graph
    folded = editor.finish()                # without the norm's nodes and tensors
"""

import copy
from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec, TensorArgument

from bnfold.torch.exported.nodes import METADATA_CHECK, arguments, name_of
from bnfold.torch.model.copies import copy_model
from bnfold.torch.model.operators import DROPOUTS
from bnfold.torch.model.private import detect_fake_mode, enable_python_dispatcher, guards_of
from bnfold.torch.model.running import quiet

# The metadata that says where a node came from, which a new node takes over from its neighbour.
_ORIGIN = ("nn_module_stack", "stack_trace", "source_fn_stack", "custom")
# The order in which a program lists its placeholders.
_INPUT_ORDER = {InputKind.TOKEN: 0, InputKind.PARAMETER: 1, InputKind.BUFFER: 2}
_INPUT_ORDER |= {InputKind.CONSTANT_TENSOR: 3, InputKind.CUSTOM_OBJ: 3, InputKind.USER_INPUT: 4}


class ProgramEditor:
    """Holds the copy until `finish` makes a new program of it.

    Attributes:
        graph: The copy of the graph. Its nodes have the names of the original's.
        inputs: The spec of each placeholder. Its `target` names the stored tensor, if it is one.
    """

    def __init__(self, original: ExportedProgram) -> None:
        self.original = original
        self.graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in original.graph.nodes:
            copies[node] = self.graph.node_copy(node, copies.__getitem__)
            copies[node].name = node.name  # fx would rename `input`, which the signature names
        signature = copy.deepcopy(original.graph_signature)
        placeholders = self.graph.find_nodes(op="placeholder")
        self.inputs = dict(zip(placeholders, signature.input_specs, strict=True))
        self._outputs = signature.output_specs
        with quiet():  # PyTorch warns that it copies a deprecated class of its own
            self._module_calls = copy.deepcopy(original.module_call_graph)
        self._added: dict[fx.Node, Tensor] = {}
        self._replacements: dict[fx.Node, fx.Node] = {}
        self._discarded: set[fx.Node] = set()
        self._unused_in_original = set(filter(_is_unused, self.graph.nodes))
        self._buffers = set(signature.buffers)
        self._requires_grad = any(parameter.requires_grad for parameter in original.parameters())
        self._fake_mode: Any = detect_fake_mode([node.meta.get("val") for node in copies])

    def stored_name(self, node: fx.Node | None) -> str | None:
        """The tensor's name, if the node is a parameter, buffer or constant."""
        return self.inputs[node].target if node in self.inputs else None

    def store(self, name: str, tensor: Tensor) -> fx.Node:
        """Add a tensor and return its placeholder, or that of an equal one added under this name.

        An old tensor of that name stays while it has readers. The new name then gets a number.
        """
        for node, other in self._added.items():
            is_namesake = self.inputs[node].target == name and other.dtype is tensor.dtype
            if is_namesake and torch.equal(other, tensor):
                return node
        is_buffer = name in self._buffers
        with self.graph.inserting_before():
            node = self.graph.placeholder(("b_" if is_buffer else "p_") + name.replace(".", "_"))
        node.target = node.name
        argument = TensorArgument(node.name)
        if is_buffer:
            self.inputs[node] = InputSpec(InputKind.BUFFER, argument, name, persistent=True)
        else:
            tensor = nn.Parameter(tensor, self._requires_grad)
            self.inputs[node] = InputSpec(InputKind.PARAMETER, argument, name)
        node.meta["val"] = self._fake_mode.from_tensor(tensor, static_shapes=True)
        self._added[node] = tensor
        return node

    def overwrite(self, name: str, tensor: Tensor) -> None:
        """Replace a stored tensor for all of its readers."""
        old = next(node for node, spec in self.inputs.items() if spec.target == name)
        old.replace_all_uses_with(self.store(name, tensor))

    def add(self, before: fx.Node, func: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Add an operator ahead of `before`, as part of the same module."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(func, args, kwargs)
        node.meta = {key: before.meta[key] for key in _ORIGIN if key in before.meta}
        node.meta["torch_fn"] = node.name, f"OpOverload.{func.__name__}"
        fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), lambda other: other.meta["val"])
        with self._on_fake_tensors():
            node.meta["val"] = func(*fake_args, **fake_kwargs)
        return node

    @contextmanager
    def _on_fake_tensors(self) -> Iterator[None]:
        # The symbolic sizes are shared with the original, so no guard on them may be added.
        sizes = self._fake_mode.shape_env
        with self._fake_mode, enable_python_dispatcher(), sizes.suppress_guards():
            yield

    def in_layout_of(self, old: fx.Node, new: fx.Node) -> fx.Node:
        """Return `new`, cloned into the memory format of `old` if it has another.

        A later `view` may work only in that format.
        """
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
        """Set an operator's argument by its name in the schema, by position where that can be."""
        position = list(arguments(node)).index(name)
        if position < len(node.args):
            node.update_arg(position, item)
        elif position == len(node.args) and not node.kwargs:
            node.args = (*node.args, item)
        else:
            node.update_kwarg(name, item)

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """Make the readers of the first result of `old` read `new`, and discard `old`."""
        results = [old]
        if isinstance(old.meta["val"], tuple | list):  # each of its users is a getitem
            results = [user for user in old.users if user.args[1] == 0]
        for result in results:
            result.replace_all_uses_with(new)
            self._replacements[result] = new
        self.discard(old)

    def current(self, node: fx.Node) -> fx.Node:
        """The node itself, or the one that has replaced it."""
        while node in self._replacements:
            node = self._replacements[node]
        return node

    def discard(self, node: fx.Node) -> None:
        """Let the node go once nothing reads it, even if it writes in place."""
        self._discarded.add(node)
        if isinstance(node.meta.get("val"), tuple | list):
            self._discarded.update(node.users)  # these take its results apart

    def remove_outputs(self, buffers: Container[str | None]) -> None:
        """Remove the outputs by which a decomposed graph writes to these buffers."""
        output: Any = self.graph.output_node()
        stays = [spec.target not in buffers for spec in self._outputs]
        output.args = (tuple(compress(output.args[0], stays)),)
        self._outputs = list(compress(self._outputs, stays))

    def finish(self) -> ExportedProgram:
        """Remove what the edits left unused, and build the new program."""
        # The signature names the outputs, and the tensors around each preserved module call.
        signatures = [entry.signature for entry in self._module_calls if entry.signature]
        named = [spec.arg for spec in self._outputs]
        named += [arg for each in signatures for arg in (*each.inputs, *each.outputs)]
        new_names = {old.name: self.current(old).name for old in self._replacements}
        for argument in named:
            argument.name = new_names.get(argument.name, argument.name)
        self._remove_unused({argument.name for argument in named})
        state, constants = self._tensors()

        placeholders = sorted(self.inputs, key=lambda node: _INPUT_ORDER[self.inputs[node].kind])
        first_operator = next(node for node in self.graph.nodes if node.op != "placeholder")
        for node in placeholders:
            first_operator.prepend(node)
        exported = ExportedProgram(
            self.original.graph_module,
            self.graph,
            ExportGraphSignature([self.inputs[node] for node in placeholders], self._outputs),
            state,
            dict(self.original.range_constraints),
            self._module_calls,
            self.original.example_inputs,
            constants,
            verifiers=self.original.verifiers,
        )
        # A graph that came from a file cannot derive its guards again.
        guards_of(exported)[:] = guards_of(self.original)
        return exported

    def _remove_unused(self, named: set[str]) -> None:
        """Remove what nothing reads any more, except the nodes whose names are in `named`.

        Unlike fx's own pass, this removes weights too, and leaves the original's dead code.
        """
        # A user's input has no target, and a buffer that the graph writes is an output's target.
        needed = {None, *(spec.target for spec in self._outputs)}
        for node in list(self.graph.nodes)[::-1]:
            if node in self._discarded:
                may_go = True
            elif node in self._unused_in_original:
                may_go = False
            elif node in self.inputs:
                may_go = self.inputs[node].target not in needed
            else:  # fx can count a dropout as impure, since it may draw random numbers
                may_go = name_of(node) in DROPOUTS or not node.is_impure()
            if may_go and _is_unused(node) and node.name not in named:
                self._erase(node)

    def _erase(self, node: fx.Node) -> None:
        for dead in (*node.users, node):  # only metadata checks can still be among its users
            self.graph.erase_node(dead)
        self.inputs.pop(node, None)
        self._added.pop(node, None)

    def _tensors(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The new state dict and constants: copies of the old tensors that stay, and the new."""
        old = {spec.target: node for node, spec in self.inputs.items() if node not in self._added}
        gone = {spec.target for spec in self.original.graph_signature.input_specs} - old.keys()
        # Where a BatchNorm's running_var is gone and not replaced, its count of batches goes too.
        for name in gone - {spec.target for spec in self.inputs.values()}:
            counter = str(name).replace("running_var", "num_batches_tracked")
            if counter in old and not old[counter].users:
                self._erase(old.pop(counter))
            if counter not in old:
                gone.add(counter)

        # Copy both dicts in one go, as parts of a module, so that tied tensors stay tied.
        holder: Any = nn.Module()
        holder.tensors = [
            {name: item for name, item in stored.items() if name not in gone}
            for stored in (self.original.state_dict, self.original.constants)
        ]
        state, constants = vars(copy_model(holder))["tensors"]
        for node, tensor in self._added.items():  # each gets the first free one of w, w_1, w_2...
            spec = self.inputs[node]
            names = (f"{spec.target}_{number}" if number else spec.target for number in count())
            spec.target = next(
                name for name in names if name not in state and name not in constants
            )
            state[spec.target] = tensor
        return state, constants


def _is_unused(node: fx.Node) -> bool:
    """Whether nothing reads the node but the assertions that torch.export puts beside casts."""
    return all(name_of(user) == METADATA_CHECK for user in node.users)

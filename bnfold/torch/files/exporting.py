"""Write a folded model through PyTorch's exporters, as .pt2 or .onnx.

`export` turns a module into an `ExportedProgram`, on its `Example` (the arguments of one call).
`write` converts that, runs the result through the caller's check, and only then puts the file in
place. A file holds neither the values of the user's example nor their source code.
"""

import copy
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from bnfold.errors import InputError, needs_extra
from bnfold.files import (
    SCRATCH_PREFIX,
    check_writable,
    copy_permissions,
    numbered,
    replacing,
    writing,
)
from bnfold.torch.files.given_inputs import made_up_like
from bnfold.torch.model.copies import copy_model
from bnfold.torch.model.examples import Example
from bnfold.torch.model.failures import described, failing_as
from bnfold.torch.model.private import pytree, tree_map_only
from bnfold.torch.model.running import quiet

MAX_INLINE_BYTES = 1536 << 20
"""Larger weights go in a data file of their own, since protobuf stops at 2 GiB."""

Check = Callable[[nn.Module], None]
"""Gets the converted model as a module, and raises if its outputs are not the original's."""


def export(model: nn.Module, example: Example, path: Path) -> ExportedProgram:
    """Export a copy of the model, with the example's shapes fixed."""
    check_writable(path)
    if example.method != "forward":
        problem = "exporting needs an example call of forward"
        raise InputError(f"cannot write {path}: {problem}. Give one as args")
    # Each argument gets its own tensor. torch.export would take the two of `(x, x)` for one.
    given = example.cloned()
    args, kwargs = tree_map_only(Tensor, Tensor.clone, (given.args, dict(given.kwargs)))
    with failing_quietly("torch.export", path), torch.no_grad():
        return torch.export.export(copy_model(model), args, kwargs)


def write(exported: ExportedProgram, path: Path, check: Check) -> None:
    """Write a program in the format that the path's suffix names, whole or not at all."""
    check_writable(path)
    WRITERS[path.suffix.lower()](exported, path, check)


def _write_pt2(exported: ExportedProgram, path: Path, check: Check) -> None:
    # The user's example may be private data. Other tools need its shapes, so it gets new values.
    public = copy.copy(exported)
    if exported.example_inputs:
        public.example_inputs = tree_map_only(Tensor, made_up_like, exported.example_inputs)
    # Write to memory first: torch's zip writer ends the whole process when the disk is full.
    buffer = io.BytesIO()
    with failing_quietly("torch.export.save", path), _without_source_lines(exported):
        torch.export.save(public, buffer)
        buffer.seek(0)
        written = torch.export.load(buffer).module()
    check(written)
    with replacing(path) as staged:  # a temporary file, which becomes `path` if all goes well
        staged.write_bytes(buffer.getbuffer())


@contextmanager
def _without_source_lines(exported: ExportedProgram) -> Iterator[None]:
    """Take out the metadata that quotes the user's paths, code and variables, and put it back."""
    graphs = [part for part in exported.graph_module.modules() if isinstance(part, fx.GraphModule)]
    metas = [node.meta for part in graphs for node in part.graph.nodes]
    quoting = ("stack_trace", "from_node")
    taken = [{key: meta.pop(key) for key in quoting if key in meta} for meta in metas]
    try:
        yield
    finally:
        for meta, entries in zip(metas, taken, strict=True):
            meta.update(entries)


def _write_onnx(exported: ExportedProgram, path: Path, check: Check) -> None:
    with needs_extra("torch", "exporting to ONNX"):
        import onnxscript  # noqa: F401 (torch.onnx.export would ask for it less clearly)
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    with failing_quietly("torch.onnx.export", path):
        converted = torch.onnx.export(exported, verbose=False)
    assert converted is not None
    ClearMetadataAndDocStringPass()(converted.model)  # the metadata quotes the user's code
    check(_OnnxRunner(converted, exported))
    _save_onnx(converted.model, path)


class _OnnxRunner(nn.Module):
    """Runs an ONNX model, and returns its outputs in the structure that the program gives them."""

    def __init__(self, converted: torch.onnx.ONNXProgram, exported: ExportedProgram) -> None:
        super().__init__()
        self._converted = converted
        self._call_spec = exported.call_spec
        names = set(exported.graph_signature.user_outputs)
        results = exported.graph.output_node().all_input_nodes
        self._fake_outputs = {node.name: node.meta["val"] for node in results if node.name in names}
        self._outputs = exported.graph_signature.user_outputs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # `in_spec` describes (args, kwargs). This gives the keywords in the graph's input order.
        keywords = self._call_spec.in_spec.child(1).context
        in_order = {name: kwargs[name] for name in keywords}
        tensors = [leaf for leaf in pytree.tree_leaves((args, in_order)) if torch.is_tensor(leaf)]
        try:
            arrays = self._converted(*tensors)
        except Exception:  # ONNX Runtime has no kernel for some types, such as a float64 Conv
            arrays = self._converted.call_reference(*tensors)
        wanted = [name for name in self._outputs if name is not None]
        results = iter(arrays[len(arrays) - len(wanted) :])  # updated buffers come first
        leaves = [self._next_leaf(name, results) for name in self._outputs]
        return pytree.tree_unflatten(leaves, self._call_spec.out_spec)

    def _next_leaf(self, name: Any, results: Iterator[Tensor]) -> Any:
        """The next output as PyTorch has it. ONNX has no None, Python number or complex tensor."""
        if name is None:
            return None
        result = next(results)
        fake = self._fake_outputs.get(name)
        if not isinstance(fake, Tensor):
            return result.item()
        return torch.view_as_complex(result) if fake.is_complex() else result


def _save_onnx(model: Any, path: Path) -> None:
    """Save an `onnx_ir.Model` in a scratch folder, and move its files into place together."""
    import onnx_ir

    weights = [value.const_value for value in model.graph.initializers.values()]
    is_large = sum(weight.nbytes for weight in weights if weight is not None) > MAX_INLINE_BYTES
    scratch = TemporaryDirectory(".partial", SCRATCH_PREFIX, path.parent)
    # `files` is a transaction: if the block fails, its moves are undone.
    with writing(path) as files, scratch as folder:
        targets = {"model": path}
        data_name = None
        if is_large:
            # The data file gets an unused name, so that an earlier model here never reads it.
            # The lock keeps another bnfold from choosing that name too.
            files.lock_folder(path)
            data = next(name for name in numbered(path, "data") if not os.path.lexists(name))
            data_name = data.name
            targets = {data_name: data} | targets  # the data is in place before the model is
            files.data_files.append(data)
        onnx_ir.save(model, Path(folder, "model"), format="protobuf", external_data=data_name)
        for name, target in targets.items():
            staged = files.unused_name(path)
            copy_permissions(path, Path(folder, name))
            os.replace(Path(folder, name), staged)
            files.move(staged, target)


WRITERS = {".pt2": _write_pt2, ".onnx": _write_onnx}


def cannot_write(path: Path, problem: str) -> InputError:
    return InputError(f"cannot write {path}: {problem}. Choose another format")


@contextmanager
def failing_quietly(tool: str, path: Path) -> Iterator[None]:
    """Silence one of PyTorch's exporters, and turn its errors into an `InputError`."""

    def explain(error: Exception) -> InputError:
        cause = described(error.__cause__ or error)[:200]
        return cannot_write(path, f"{tool} fails on this model ({cause})")

    chatter = io.StringIO()  # a failed export prints the graph so far
    with (
        failing_as(explain),
        quiet(),
        redirect_stdout(chatter),
        redirect_stderr(chatter),
        torch.inference_mode(False),
        torch.random.fork_rng([]),
    ):
        yield

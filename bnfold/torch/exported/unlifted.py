"""Fold what `ExportedProgram.module()` returns, which PyTorch calls an unlifted module.

Such a module is one graph of operators, with no layers to edit. So it is exported again, folded as
a program, and handed back as that program's module.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram, ShapesCollection

from bnfold.errors import InputError
from bnfold.options import FoldOptions
from bnfold.torch.exported.folding import FoldedExported
from bnfold.torch.exported.running import as_module
from bnfold.torch.files import exporting
from bnfold.torch.model.examples import Example
from bnfold.torch.model.private import ADDED_BY_UNLIFTING, input_layout_of, pytree


def is_unlifted(model: nn.Module) -> bool:
    """Whether it came from `module()`, and calls no submodule but PyTorch's own input check.

    A submodule that the user added would be lost in a new export, so such a model does not count.
    """
    if not isinstance(model, fx.GraphModule) or not hasattr(model, "range_constraints"):
        return False
    return all(
        node.target in ADDED_BY_UNLIFTING for node in model.graph.find_nodes(op="call_module")
    )


def exported_again(model: Any, example: Example) -> ExportedProgram | None:
    """A program that takes the same sizes as the module. None if PyTorch cannot export it so."""
    inputs = [node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")]
    if any(like is None or isinstance(like, torch.SymInt | torch.SymFloat) for like in inputs):
        return None  # no stand-in can be made for such an input
    sizes: Any = ShapesCollection()  # type: ignore[no-untyped-call]

    def stand_in(like: Any) -> Any:
        """Zeros of the first export's sizes, with the same axes marked as dynamic in `sizes`.

        The user's example will not do, since an export fixes any axis whose size is 1.
        """
        if not isinstance(like, Tensor):
            return like
        shape = [size.node.hint if isinstance(size, torch.SymInt) else size for size in like.shape]
        tensor = torch.zeros(shape, dtype=like.dtype, device=like.device)
        sizes[tensor] = {
            axis: Dim.AUTO for axis, size in enumerate(like.shape) if isinstance(size, torch.SymInt)
        }
        return tensor

    with suppress(InputError), exporting.failing_quietly("torch.export", Path()):
        args, kwargs = pytree.tree_unflatten(list(map(stand_in, inputs)), input_layout_of(model))
        program = torch.export.export(model, args, kwargs, dynamic_shapes=sizes)
        given = example.cloned()
        program.example_inputs = given.args, dict(given.kwargs)
        return program
    return None


class FoldedUnlifted(FoldedExported):
    """A folded program whose `model` is a module again."""

    def __init__(
        self, exported: ExportedProgram, examples: Sequence[Example], options: FoldOptions
    ) -> None:
        super().__init__(exported, examples, options)
        self.model = as_module(self.program)

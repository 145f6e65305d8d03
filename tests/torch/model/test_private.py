"""PyTorch's private names: only model/private.py spells them out, and this release still has each of them.

The file is read, not imported, so that a name that has moved fails as a test that bears its name.
"""

import ast
import pkgutil
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

ADAPTER = Path(__file__).parents[3] / "bnfold" / "torch"
PRIVATE = ADAPTER / "model" / "private.py"
PICKLED = ADAPTER / "modules.py"  # pickles name it, so it imports little from bnfold
WATCHERS = ADAPTER.parent / "mode_checks" / "private.py"
PYTHONS_OWN = {"sys._getframe", "step._replace"}


def is_private(name):
    return any(re.fullmatch(r"_[A-Za-z]\w*", part) for part in name.split("."))


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (
                ".".join(filter(None, (getattr(node, "module", ""), alias.name)))
                for alias in node.names
            )


def private_names(path):
    """Dotted names with a private part, as imported from torch or read from anything but `self`."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    found = {name for name in imports(tree) if name.startswith("torch.") and is_private(name)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            name = ast.unparse(node)
            if (
                is_private(name if re.fullmatch(r"torch[\w.]+", name) else node.attr)
                and name != f"self.{node.attr}"
            ):
                found.add(name)
    return found - PYTHONS_OWN


def private_attributes():
    """Those that private.py reads from an object or overrides, as an attribute, a string or a method."""
    tree = ast.parse(PRIVATE.read_text(encoding="utf-8"))
    found = {
        name.rpartition(".")[2] for name in private_names(PRIVATE) if not name.startswith("torch.")
    }
    found |= {
        node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    found |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    return {name for name in found if name.isidentifier() and is_private(name)}


@cache
def exported():
    return torch.export.export(nn.Linear(2, 2), (torch.ones(1, 2),))


def root_as_exported():
    """The outermost module that torch.export calls."""
    called = []
    with nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: called.append(module)
    ):
        torch.export.export(nn.Linear(2, 2), (torch.ones(1, 2),))
    return called[0]


OWNERS = {
    **dict.fromkeys(
        ("_parameters", "_buffers", "_modules", "_load_state_dict_pre_hooks"), nn.Module
    ),
    "_non_persistent_buffers_set": nn.Module,
    **dict.fromkeys(("_forward_hooks", "_forward_pre_hooks"), nn.Module),
    **dict.fromkeys(
        ("_state_dict", "_constants", "_guards_code", "_get_flat_args_with_check"), exported
    ),
    **dict.fromkeys(("_in_spec", "_out_spec", "_guards_fn"), lambda: exported().module()),
    "_tensor_name": lambda: prune.Identity.apply(nn.Linear(2, 2), "weight"),
    "_schema": lambda: torch.ops.aten.relu.default,
    "_orig_mod": lambda: torch.compile(nn.Identity(), backend="eager"),
    "_metadata": lambda: nn.Module().state_dict(),
    **dict.fromkeys(("_FrameAction", "_FrameExecStrategy"), lambda: torch._C._dynamo.eval_frame),
    "_compiled_call_impl": nn.Module,
    "_torchdynamo_orig_callable": lambda: torch.compile(lambda x: x, backend="eager"),
    "_engine_run_backward": lambda: torch.autograd,
    "_orig_module_call": lambda: torch.fx._symbolic_trace,
    "_sequence_nr": lambda: torch.ones(1, requires_grad=True).exp().grad_fn,
    "_export_root": root_as_exported,
    "_should_skip_dynamo": lambda: torch.utils._python_dispatch.TorchDispatchMode,
}
DOTTED = {
    name for path in (PRIVATE, PICKLED) for name in private_names(path) if name.startswith("torch.")
}


def moved(name):
    return f"PyTorch {torch.__version__} no longer has {name}. Find its new place, and mend {PRIVATE.name}"


@pytest.mark.parametrize("name", sorted({*DOTTED, "torch._dynamo"}))
def test_torch_still_has_the_name(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(moved(name), pytrace=False)


@pytest.mark.parametrize("name", sorted(private_attributes() | OWNERS.keys()))
def test_its_objects_still_have_the_attribute(name):
    assert name in OWNERS, f"add an object that has {name} to OWNERS"
    assert name in private_attributes(), f"{PRIVATE.name} no longer uses {name}"
    assert hasattr(OWNERS[name](), name), moved(name)


def test_no_other_file_reaches_for_a_private_name():
    others = set(ADAPTER.parent.rglob("*.py")) - {PRIVATE, PICKLED, WATCHERS}
    found = {(path, name) for path in others for name in private_names(path)}
    strays = [
        f"{path.name}: {name}"
        for path, name in found
        if ADAPTER in path.parents or name.startswith("torch.")
    ]
    assert not strays, f"move these to {PRIVATE.name}"


def test_each_way_to_reach_for_one_is_seen(tmp_path):
    code = "import torch._a\nfrom torch.nn import _B\nfrom torch._c import d\ntorch._e.f\nm._g\nself.m._h\nself._own"
    (tmp_path / "code.py").write_text(code)
    seen = {"torch._a", "torch.nn._B", "torch._c.d", "torch._e", "torch._e.f", "m._g", "self.m._h"}
    assert private_names(tmp_path / "code.py") == seen


@pytest.mark.parametrize("stem", ["modules", "former", "forwards"])
def test_a_folded_model_needs_none_of_the_folding_code(stem):
    names = imports(ast.parse(PICKLED.with_stem(stem).read_text(encoding="utf-8")))
    allowed = "bnfold.errors.", "bnfold.torch.former.", "bnfold.torch.forwards."
    assert not [name for name in names if "bnfold" in name and not name.startswith(allowed)]

"""Decide whether a .pt2 file is plain data, before PyTorch opens it.

Opening such a file can run code in several ways. PyTorch unpickles weights, constants and example
inputs, loads compiled libraries, calls `eval` on size expressions, imports the modules that a
pytree spec names, and follows dotted names from attribute to attribute. To run the program, it
pastes names and guards into Python source, and calls whatever the nodes name.

So every part of the file must have a form that is known to be harmless. Anything else raises
`RunsCode`, and the user must pass --trust-pickle.
"""

import ast
import io
import json
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bnfold.torch.files.archive_names import find_reserved_name, is_plain_source
from bnfold.torch.model.private import OpOverload, has_kernel, pytree, tree_leaves

_ENTRY = re.compile(
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)|extra/.*"
    r"|models/model\.json|data/sample_inputs/model\.pt"
    r"|data/weights/(weight_\d+|model_weights_config\.json)"
    r"|data/constants/(tensor_\d+|model_constants_config\.json)"
)
# Text without quotes, brackets or line ends, which cannot break out of a string literal.
_TEXT = r"[\w .:+/-]*"

# The fields of model.json that need a check of their own. These must be identifiers:
_NAME_FIELDS = ("name", "as_name", "forward_arg_names")
# These hold a dict whose keys the file chooses, so a key in them is no field of the schema:
_MAPPING_FIELDS = (
    "_values",
    "range_constraints",
    "as_string_to_argument",
    "treespec_namedtuple_fields",
)
# These must be numbers. The loader checks no types, and sympy would evaluate a string:
_NUMBER_FIELDS = ("as_int", "as_ints", "as_int_lists", "as_bool", "as_bools", "min_val", "max_val")
# These are paths that the loader follows from the root module:
_TENSOR_NAME_FIELDS = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name")

# What a node may call.
_HIGHER_ORDER = (
    "cond|while_loop|map_impl|scan|associative_scan|wrap_with_set_grad_enabled|wrap_with_autocast"
)
_ARITHMETIC = (
    "getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs"
    "|eq|ne|lt|le|gt|ge|and_|or_|not_|lshift|rshift"
)
_SIZE_FUNCTIONS = r"math\.(ceil|floor|trunc|sqrt)|torch\._?sym_(int|float|ite|max|min|not|sqrt|sum)"
_PLAIN_TARGET = re.compile(
    rf"torch\.ops\.higher_order\.({_HIGHER_ORDER})|_operator\.({_ARITHMETIC})|{_SIZE_FUNCTIONS}"
)
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed|torchvision(?=\.(nms|(ps_)?roi_|deform_conv2d)))"
    r"\.(?!from_file\.)\w+\.\w+"
)

# What a size expression and a guard may call.
_SYMPY = re.compile(
    r"Integer|Rational|Add|Mul|Pow|Max|Min|Abs|floor|ceiling|Piecewise|ExprCondPair|And|Or|Not"
    r"|Equality|Unequality|(Strict)?(Less|Greater)Than|(Floor|Clean|Ceil|FloatTrue|IntTrue)Div"
    r"|(Python)?Mod|ModularIndexing|Where|[LR]Shift"
    r"|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|PowByNatural|FloatPow|Identity"
    r"|IsNonOverlappingAndDenseIndicator|OpaqueUnaryFn_sqrt"
)
_GUARD_FUNCTIONS = re.compile(rf"min|max|abs|round|int|float|{_SIZE_FUNCTIONS}")


class RunsCode(Exception):
    """The file could run code. The message names the part of it that could."""


def audit(reader: Any) -> None:
    """Raise `RunsCode` unless the archive is plain data.

    `reader` is PyTorch's own, so that the audit sees the same bytes as the loader will.
    """
    for name in reader.get_file_names():
        _require(_ENTRY.fullmatch(name), "the entry", name)
    tensors = set()
    for kind in "weights", "constants":
        config = json.loads(reader.read_bytes(f"data/{kind}/model_{kind}_config.json"))["config"]
        for name, payload in config.items():
            _require(not payload["use_pickle"], "a pickle for", name)
            is_tensor = re.fullmatch(r"(weight|tensor)_\d+", payload["path_name"])
            _require(is_tensor, "a pickle for", name)
            _check_string("", name)
            tensors.add(name)
    _check_example(reader.read_bytes("data/sample_inputs/model.pt"))

    exported = json.loads(reader.read_string("models/model.json"))
    _check_json(exported)
    graph_module = exported["graph_module"]
    for spec in graph_module["signature"]["input_specs"]:
        for part in spec.values():
            tensors.update(part[field] for field in _TENSOR_NAME_FIELDS if field in part)
    name = find_reserved_name(tensors, set(_subgraph_names(graph_module["graph"])))
    if name:
        raise RunsCode(f"the name {name[:80]!r}")
    for entry in graph_module["module_call_graph"]:
        _check_keywords(entry.get("signature"))


def _subgraph_names(item: Any) -> Iterator[str]:
    if isinstance(item, dict):
        if "graph" in item and isinstance(item.get("name"), str):
            yield item["name"]
        item = list(item.values())
    if isinstance(item, list):
        for part in item:
            yield from _subgraph_names(part)


def _check_keywords(signature: dict[str, Any] | None) -> None:
    """Check the keywords, which PyTorch pastes into `def forward(...)` if it has no other names."""
    if signature and not signature.get("forward_arg_names"):
        for keywords in json.loads(signature["in_spec"])[1]["children_spec"][1:2]:
            if keywords["type"] == "builtins.dict":
                for key in json.loads(keywords["context"]):
                    _check_string("name", str(key))


def _check_example(data: bytes) -> None:
    """Check that the example loads with `weights_only`, or else PyTorch unpickles it in full."""
    try:
        example = torch.load(io.BytesIO(data), weights_only=True) if data else ()
    except pickle.UnpicklingError:
        raise RunsCode("example inputs that are pickled objects") from None
    for path, _ in pytree.tree_flatten_with_path(example)[0]:
        name = pytree.keystr(path)
        _require(re.fullmatch(rf"(\[-?\d+\]|\['{_TEXT}'\])*", name), "the input name", name)


def _check_json(item: Any, field: str = "", in_node: bool = False) -> None:
    """Check every string in a part of model.json, by the `field` that it stands in."""
    if isinstance(item, dict) and field.endswith(_MAPPING_FIELDS):
        _check_json(list(item.values()), "", in_node)
    elif isinstance(item, dict):
        for key, part in item.items():
            if key == "metadata":
                _check_sources(part.get("source_fn_stack"))
            elif key != "torch_version":
                _check_json(part, key, key == "nodes" or (in_node and key != "graph"))
    elif isinstance(item, list):
        for part in item:
            _check_json(part, field, in_node)
    elif field in ("in_spec", "out_spec"):
        _check_tree_spec(json.loads(item)[1])
    elif in_node and field in ("as_string", "as_strings"):
        pass  # an operator's string argument enters the source through repr
    elif isinstance(item, str):
        _check_string(field, item)


def _check_sources(stack: str | None) -> None:
    """Check a node's `source_fn_stack`, the only metadata whose names the loader looks up."""
    if stack:
        for entry in stack.split(";"):
            name = entry.partition(",")[2]
            _require(is_plain_source(name), "a source_fn_stack that leads to", name)


def _check_tree_spec(spec: dict[str, Any]) -> None:
    """Check how the arguments or results nest. A dict's context is its keys, as a JSON list."""
    context = spec["context"]
    if not isinstance(context, str | None):  # a defaultdict's context names a module
        _refuse_object(context)
    if spec["type"] != "collections.namedtuple" and context is not None:
        for leaf in tree_leaves(json.loads(context, object_hook=_refuse_object)):
            _check_string("", str(leaf))
    for child in spec["children_spec"]:
        _check_tree_spec(child)


def _refuse_object(_item: object) -> None:
    raise RunsCode("an argument layout that imports a module")


def _check_string(field: str, text: str) -> None:
    if field in ("target", "as_operator"):
        _require(_PLAIN_TARGET.fullmatch(text) or _is_tensor_operator(text), "a call of", text)
    elif field in _NUMBER_FIELDS:
        raise RunsCode(f"the text {text[:80]!r} in place of a number")
    elif field == "expr_str":
        _require(_parses_as(_is_size_expression, text), "the size expression", text)
    elif field == "guards_code":
        _require(_parses_as(_is_guard, text), "the guard", text)
    else:
        pattern = r"\w*" if field in _NAME_FIELDS else _TEXT
        has_dunder = re.search(r"(^|\.)__\w+__($|\.)", text)
        _require(re.fullmatch(pattern, text) and not has_dunder, "the name", text)


def _require(is_harmless: object, what: str, text: str) -> None:
    if not is_harmless:
        raise RunsCode(f"{what} {text[:80]!r}")


def _is_tensor_operator(target: str) -> bool:
    """Whether it is a dispatcher operator, and no TorchScript builtin such as aten.save."""
    if not _OPERATOR.fullmatch(target):
        return False
    namespace, name, overload = target.split(".")[2:]
    found = getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)
    if found is None:  # the loader will say that it is not registered
        return True
    return isinstance(found, OpOverload) and has_kernel(found.name())  # type: ignore[no-untyped-call]


def _parses_as(is_allowed: Callable[[ast.expr], bool], text: str) -> bool:
    """Whether the text is an allowed expression, and safe to paste between double quotes."""
    if re.search(r"[\"\\#\n\r]", text):
        return False
    try:
        return is_allowed(ast.parse(text, mode="eval").body)
    except SyntaxError:
        return False


def _is_size_expression(node: ast.expr) -> bool:
    """Whether it is sympy arithmetic. Only Symbol and Float get a string: others evaluate one."""
    match node:
        case ast.Call(ast.Name("Symbol" | "Float" as kind), [ast.Constant(str(text))], options):
            pattern = r"[a-z]+\d+" if kind == "Symbol" else r"[\d.e+-]+"
            has_plain_options = all(option.arg and _is_number(option.value) for option in options)
            return has_plain_options and re.fullmatch(pattern, text) is not None
        case ast.Call(ast.Name(name), args, []):
            return _SYMPY.fullmatch(name) is not None and all(map(_is_size_expression, args))
        case ast.Name("true" | "false" | "oo" | "int_oo"):
            return True
    return _is_number(node)


def _is_number(node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp):
        node = node.operand
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def _is_guard(node: ast.expr) -> bool:
    """Whether it is arithmetic on the sizes of inputs, such as `L['x'].size()[2] % 2 == 0`."""
    match node:
        case ast.Name("L" | "inf"):
            return True
        case ast.Subscript(owner, ast.Constant(key)):
            return re.fullmatch(_TEXT, str(key)) is not None and _is_guard(owner)
        case ast.Call(ast.Attribute(owner, "size" | "stride" | "storage_offset"), [], []):
            return _is_guard(owner)
        case ast.Call(function, args, []):
            is_listed = _GUARD_FUNCTIONS.fullmatch(ast.unparse(function)) is not None
            return is_listed and all(map(_is_guard, args))
        case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp():
            operands = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            return all(map(_is_guard, operands))
    return _is_number(node)

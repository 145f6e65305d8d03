"""Decide whether a .pt2 file is plain data, before PyTorch opens it.

Opening one can unpickle weights, constants and example inputs, load compiled libraries, `eval` size expressions and
import the modules that an argument layout names. It follows dotted names from attribute to attribute. Running it
pastes its names and guards into Python source, and calls whatever its nodes name. So each part must have a form that
is known to be harmless.
"""

import ast
import io
import json
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from bnfold.torch.files.archive_names import is_plain_source, stray_member
from bnfold.torch.model.private import OpOverload, has_kernel, pytree, tree_leaves

_ENTRY = re.compile(
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)|extra/.*|models/model\.json"
    r"|data/sample_inputs/model\.pt|data/weights/(weight_\d+|model_weights_config\.json)"
    r"|data/constants/(tensor_\d+|model_constants_config\.json)"
)
_TEXT = r"[\w .:+/-]*"
"""Text without quotes, brackets or line ends, which cannot break out of a string literal."""
_NAME_FIELDS = ("name", "as_name", "forward_arg_names")
_MAPPING_FIELDS = (
    "_values",
    "range_constraints",
    "as_string_to_argument",
    "treespec_namedtuple_fields",
)
"""Fields that hold a dict whose keys the file chooses, so that a key is no field of the schema."""
_NUMBER_FIELDS = ("as_int", "as_ints", "as_int_lists", "as_bool", "as_bools", "min_val", "max_val")
"""Fields that must hold numbers. The loader checks no types, and sympy would evaluate a string there."""
_TENSOR_NAME_FIELDS = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name")

_HIGHER_ORDER = (
    "cond|while_loop|map_impl|scan|associative_scan|wrap_with_set_grad_enabled|wrap_with_autocast"
)
_ARITHMETIC = "getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge|and_|or_|not_|lshift|rshift"
_SIZE_FUNCTIONS = r"math\.(ceil|floor|trunc|sqrt)|torch\._?sym_(int|float|ite|max|min|not|sqrt|sum)"
_PLAIN_TARGET = re.compile(
    rf"torch\.ops\.higher_order\.({_HIGHER_ORDER})|_operator\.({_ARITHMETIC})|{_SIZE_FUNCTIONS}"
)
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims|quantized_decomposed|torchvision(?=\.(nms|(ps_)?roi_|deform_conv2d)))\.(?!from_file\.)\w+\.\w+"
)
_SYMPY = re.compile(
    r"Integer|Rational|Add|Mul|Pow|Max|Min|Abs|floor|ceiling|Piecewise|ExprCondPair|And|Or|Not|Equality|Unequality"
    r"|(Strict)?(Less|Greater)Than|(Floor|Clean|Ceil|FloatTrue|IntTrue)Div|(Python)?Mod|ModularIndexing|Where|[LR]Shift"
    r"|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|PowByNatural|FloatPow|Identity"
    r"|IsNonOverlappingAndDenseIndicator|OpaqueUnaryFn_sqrt"
)
_GUARD_FUNCTIONS = re.compile(rf"min|max|abs|round|int|float|{_SIZE_FUNCTIONS}")


class RunsCode(Exception):
    """The file could run code. The message names the part of it that could."""


def audit(reader: Any) -> None:
    """Raises `RunsCode` unless the archive is plain data. `reader` is PyTorch's, so both see the same bytes."""
    for name in reader.get_file_names():
        if not _ENTRY.fullmatch(name):
            raise RunsCode(f"the entry {name[:80]!r}")
    tensors = set()
    for kind in "weights", "constants":
        for name, payload in json.loads(reader.read_bytes(f"data/{kind}/model_{kind}_config.json"))[
            "config"
        ].items():
            if payload["use_pickle"] or not re.fullmatch(
                r"(weight|tensor)_\d+", payload["path_name"]
            ):
                raise RunsCode(f"a pickle for {name[:80]!r}")
            _check_string("", name)
            tensors.add(name)
    _check_example(reader.read_bytes("data/sample_inputs/model.pt"))
    exported = json.loads(reader.read_string("models/model.json"))
    _check(exported)
    graph_module = exported["graph_module"]
    for spec in graph_module["signature"]["input_specs"]:
        tensors |= {
            part[field] for part in spec.values() for field in _TENSOR_NAME_FIELDS if field in part
        }
    if stray := stray_member(tensors, set(_subgraph_names(graph_module["graph"]))):
        raise RunsCode(f"the name {stray[:80]!r}")
    for entry in graph_module["module_call_graph"]:
        _check_keywords(entry.get("signature"))


def _subgraph_names(item: Any) -> Iterator[str]:
    if isinstance(item, dict):
        if "graph" in item and isinstance(item.get("name"), str):
            yield item["name"]
        item = list(item.values())
    for part in item if isinstance(item, list) else ():
        yield from _subgraph_names(part)


def _check_keywords(signature: dict[str, Any] | None) -> None:
    """Checks the keyword names, which PyTorch pastes into `def forward(...)` if the signature has no names."""
    if signature and not signature.get("forward_arg_names"):
        for keywords in json.loads(signature["in_spec"])[1]["children_spec"][1:2]:
            if keywords["type"] == "builtins.dict":
                for key in json.loads(keywords["context"]):
                    _check_string("name", str(key))


def _check_example(data: bytes) -> None:
    """Checks that the example loads safely. Where that fails in any way, PyTorch would unpickle it in full."""
    try:
        example = torch.load(io.BytesIO(data), weights_only=True) if data else ()
    except pickle.UnpicklingError:
        raise RunsCode("example inputs that are pickled objects") from None
    for path, _ in pytree.tree_flatten_with_path(example)[0]:
        _require(
            re.fullmatch(rf"(\[-?\d+\]|\['{_TEXT}'\])*", pytree.keystr(path)),
            "the input name",
            pytree.keystr(path),
        )


def _check(item: Any, field: str = "", in_node: bool = False) -> None:
    if isinstance(item, dict) and field.endswith(_MAPPING_FIELDS):
        _check(list(item.values()), "", in_node)
    elif isinstance(item, dict):
        for key, part in item.items():
            if key == "metadata":
                _check_sources(part.get("source_fn_stack"))
            elif key != "torch_version":
                _check(part, key, key == "nodes" or (in_node and key != "graph"))
    elif isinstance(item, list):
        for part in item:
            _check(part, field, in_node)
    elif field in ("in_spec", "out_spec"):
        _check_layout(json.loads(item)[1])
    elif isinstance(item, str) and not (
        in_node and field in ("as_string", "as_strings")
    ):  # those go through repr
        _check_string(field, item)


def _check_sources(stack: str | None) -> None:
    """Checks a node's `source_fn_stack`, the only metadata whose names the loader looks up."""
    for entry in stack.split(";") if stack else ():
        name = entry.partition(",")[2]
        _require(is_plain_source(name), "a source_fn_stack that leads to", name)


def _check_layout(layout: dict[str, Any]) -> None:
    """Checks the description of how arguments or results nest. A dict's context is its keys, as a JSON list."""
    context = layout["context"]
    if not isinstance(context, str | None):  # a defaultdict's
        _refuse_object(context)
    if layout["type"] != "collections.namedtuple" and context is not None:
        for leaf in tree_leaves(json.loads(context, object_hook=_refuse_object)):
            _check_string("", str(leaf))
    for child in layout["children_spec"]:
        _check_layout(child)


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
        _require(
            re.fullmatch(pattern, text) and not re.search(r"(^|\.)__\w+__($|\.)", text),
            "the name",
            text,
        )


def _require(is_harmless: object, what: str, text: str) -> None:
    if not is_harmless:
        raise RunsCode(f"{what} {text[:80]!r}")


def _is_tensor_operator(target: str) -> bool:
    """Whether the target is a dispatcher operator. TorchScript's builtins, such as aten.save, look alike."""
    if not _OPERATOR.fullmatch(target):
        return False
    namespace, name, overload = target.split(".")[2:]
    found = getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)
    if found is None:  # the loader will say that it is not registered
        return True
    return isinstance(found, OpOverload) and has_kernel(found.name())  # type: ignore[no-untyped-call]


def _parses_as(is_allowed: Callable[[ast.expr], bool], text: str) -> bool:
    try:
        return re.fullmatch(r"[^\"\\#\n\r]*", text) is not None and is_allowed(
            ast.parse(text, mode="eval").body
        )
    except SyntaxError:
        return False


def _is_size_expression(node: ast.expr) -> bool:
    """Whether it is plain size arithmetic. Only Symbol and Float may take a string: others would evaluate it."""
    match node:
        case ast.Call(ast.Name("Symbol" | "Float" as kind), [ast.Constant(str(text))], options):
            plain = all(option.arg and _is_number(option.value) for option in options)
            return (
                plain
                and re.fullmatch(r"[a-z]+\d+" if kind == "Symbol" else r"[\d.e+-]+", text)
                is not None
            )
        case ast.Call(ast.Name(name), args, []):
            return _SYMPY.fullmatch(name) is not None and all(map(_is_size_expression, args))
        case ast.Name("true" | "false" | "oo" | "int_oo"):
            return True
    return _is_number(node)


def _is_number(node: ast.expr) -> bool:
    node = node.operand if isinstance(node, ast.UnaryOp) else node
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def _is_guard(node: ast.expr) -> bool:
    match node:
        case ast.Name("L" | "inf"):
            return True
        case ast.Subscript(owner, ast.Constant(key)):
            return re.fullmatch(_TEXT, str(key)) is not None and _is_guard(owner)
        case ast.Call(ast.Attribute(owner, "size" | "stride" | "storage_offset"), [], []):
            return _is_guard(owner)
        case ast.Call(function, args, []):
            return _GUARD_FUNCTIONS.fullmatch(ast.unparse(function)) is not None and all(
                map(_is_guard, args)
            )
        case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp():
            return all(
                _is_guard(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)
            )
    return _is_number(node)

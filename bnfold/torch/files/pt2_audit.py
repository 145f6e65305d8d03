"""Decide whether a .pt2 file is plain data, before PyTorch opens it.

Such a file is a zip archive of tensors, example inputs and a graph in JSON. PyTorch trusts it. It
unpickles entries, loads compiled libraries, evaluates size expressions, imports the modules that
the arguments' layout names, and follows dotted names from attribute to attribute. To run the
program, it pastes names and guards into Python source, and calls whatever the nodes name.

So every entry, and every string in the graph, must have a form that is listed here as harmless.
Anything else raises `RunsCode`, and the user must pass --trust-pickle.
"""

import ast
import io
import json
import math
import operator
import pickle
import re
from collections.abc import Callable, Collection, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import fx, nn

from bnfold.torch.model import private
from bnfold.torch.model.private import OperatorBase, OpOverload, OpOverloadPacket, pytree

# The entries that the archive may hold.
_ENTRY = (
    r"archive_format|archive_version|byteorder|\.data/(version|serialization_id)|extra/.*"
    r"|models/model\.json|data/sample_inputs/model\.pt"
    r"|data/weights/(weight_\d+|model_weights_config\.json)"
    r"|data/constants/(tensor_\d+|model_constants_config\.json)"
)
# Text without quotes, brackets or line ends, which cannot break out of a string literal.
_TEXT = r"[\w .:+/-]*"
_SUBSCRIPT = rf"\[(-?\d+|'{_TEXT}')\]"

# What a node may call.
_SIZE_FUNCTION = r"math\.(ceil|floor|trunc|sqrt)|torch\._?sym_(int|float|ite|max|min|not|sqrt|sum)"
_FUNCTION = (
    r"torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|associative_scan"
    r"|wrap_with_set_grad_enabled|wrap_with_autocast)"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs"
    rf"|eq|ne|lt|le|gt|ge|and_|or_|not_|lshift|rshift)|{_SIZE_FUNCTION}"
)
# Of torchvision, only the detection operators are allowed. `from_file` would open a file.
_OPERATOR = (
    r"torch\.ops\.(aten|prims|quantized_decomposed|torchvision(?=\.(nms|(ps_)?roi_|deform_conv2d)))"
    r"\.(?!from_file\.)\w+\.\w+"
)

# What a size expression may call. It looks like `Add(Symbol('s7', integer=True), Integer(-1))`.
_SYMPY_FUNCTION = (
    r"Integer|Rational|Add|Mul|Pow|Max|Min|Abs|floor|ceiling|Piecewise|ExprCondPair|And|Or|Not"
    r"|Equality|Unequality|(Strict)?(Less|Greater)Than|(Floor|Clean|Ceil|FloatTrue|IntTrue)Div"
    r"|(Python)?Mod|ModularIndexing|Where|[LR]Shift|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat"
    r"|RoundDecimal|PowByNatural|FloatPow|Identity|IsNonOverlappingAndDenseIndicator"
    r"|OpaqueUnaryFn_sqrt"
)
# What a guard may call. It looks like `L['x'].size()[2] % 2 == 0`.
_GUARD_FUNCTION = rf"min|max|abs|round|int|float|{_SIZE_FUNCTION}"

# The fields of the graph that hold a dict whose keys the file chooses.
_MAPPINGS = ("_values", "range_constraints", "as_string_to_argument", "treespec_namedtuple_fields")
# The fields that hold a tensor's path, which PyTorch follows from the root module.
_TENSOR_PATHS = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name")
# The modules in which PyTorch looks up a dotted name. It picks one with `startswith`, so it looks
# for "torchvision.x" in `torch` too.
_ROOTS = {"torch.nn": torch.nn, "torch": torch, "_operator": operator, "math": math}


class RunsCode(Exception):
    """The file could run code. The message names the part of it that could."""


def audit(reader: Any) -> None:
    """Raise `RunsCode` unless the archive is plain data.

    `reader` is PyTorch's `PT2ArchiveReader`, so that the audit sees the same bytes as the loader.
    """
    for name in reader.get_file_names():
        _require(re.fullmatch(_ENTRY, name), "the entry", name)
    _check_example(reader.read_bytes("data/sample_inputs/model.pt"))

    strings = set(_strings(json.loads(reader.read_string("models/model.json"))))
    for kind in "weights", "constants":
        config = json.loads(reader.read_string(f"data/{kind}/model_{kind}_config.json"))["config"]
        for name, stored in config.items():
            is_tensor = re.fullmatch(r"(weight|tensor)_\d+", stored["path_name"])
            _require(is_tensor and not stored["use_pickle"], "a pickle for", name)
            strings.add(("parameter_name", name))
    for field, text in sorted(strings):
        _require(_is_harmless(field, text), f"the {field[:40]}", text)

    tensors = {text for field, text in strings if field in _TENSOR_PATHS}
    subgraphs = {text for field, text in strings if field == "subgraph"}
    _check_paths(tensors, leaves=tensors | subgraphs)


def _require(is_harmless: object, what: str, text: str) -> None:
    if not is_harmless:
        raise RunsCode(f"{what} {text[:80]!r}")


def _check_example(data: bytes) -> None:
    """Check that the example loads with `weights_only`, or else PyTorch unpickles it in full."""
    try:
        example = torch.load(io.BytesIO(data), weights_only=True) if data else ()
    except pickle.UnpicklingError:
        raise RunsCode("example inputs that are pickled objects") from None
    for path, _ in pytree.tree_flatten_with_path(example)[0]:
        name = pytree.keystr(path)
        _require(re.fullmatch(f"({_SUBSCRIPT})*", name), "the input name", name)


def _strings(item: Any, field: str = "", in_node: bool = False) -> Iterator[tuple[str, str]]:
    """Each string of the graph that PyTorch may act on, with the name of its field.

    `item` is the JSON value of `field`. `in_node` says that it is part of an operator's node.
    """
    if isinstance(item, str):
        # An operator's string argument may be any text, since PyTorch quotes it with repr.
        is_quoted = in_node and field in ("as_string", "as_strings")
        if not is_quoted and field != "torch_version":
            yield field, item
    elif isinstance(item, list):
        for part in item:
            yield from _strings(part, field, in_node)
    elif isinstance(item, dict) and field.endswith(_MAPPINGS):
        # These keys must not pass for field names, or the file could choose a lenient rule.
        yield from _strings(list(item.values()), "string", in_node)
    elif (
        isinstance(item, dict) and field == "metadata"
    ):  # PyTorch resolves names only in this entry
        yield from _strings(item.get("source_fn_stack"), "source_fn_stack")
    elif isinstance(item, dict):
        if field == "as_graph":
            yield "subgraph", item["name"]
        for key, part in item.items():
            is_part_in_node = key == "nodes" or (in_node and key != "graph")  # a subgraph is not
            yield from _strings(part, key, is_part_in_node)


def _is_harmless(field: str, text: str) -> object:
    """Whether the text has a form that is allowed in this field."""
    match field:
        case "target" | "as_operator":
            return re.fullmatch(_FUNCTION, text) or _is_tensor_operator(text)
        case "expr_str":
            return _parses_as(_is_size_expression, text)
        case "guards_code":
            return _parses_as(_is_guard, text)
        case "source_fn_stack":  # "name,function;name,function"
            return all(_is_plain_source(entry.partition(",")[2]) for entry in text.split(";"))
        case "in_spec" | "out_spec":  # [version, layout]
            layout = json.loads(text)[1]
            has_plain_keywords = field == "out_spec" or _has_plain_keywords(layout)
            return has_plain_keywords and _is_plain_layout(layout)
        case "as_int" | "as_ints" | "as_int_lists" | "as_bool" | "as_bools" | "min_val" | "max_val":
            return False  # these must be numbers, but PyTorch would let sympy evaluate a string
        case "subgraph":  # it becomes an attribute, and the final number keeps it off built-in ones
            return re.fullmatch(r"\w+_\d+", text)
        case "name" | "as_name" | "forward_arg_names":  # one word, and none like `__class__`
            return re.fullmatch(r"(?!__\w+__$)\w*", text)
    # Any other field takes plain text, in which no dotted part is like `__class__`.
    return re.fullmatch(_TEXT, text) and not re.search(r"(^|\.)__\w+__($|\.)", text)


def _parses_as(is_allowed: Callable[[ast.expr], bool], text: str) -> bool:
    """Whether the text is an allowed expression, and safe to paste between double quotes."""
    if re.search(r"[\"\\#\n\r]", text):
        return False
    try:
        return is_allowed(ast.parse(text, mode="eval").body)
    except SyntaxError:  # pasted between other code, it might still parse
        return False


def _is_size_expression(node: ast.expr) -> bool:
    """Whether it is sympy arithmetic. Only Symbol and Float get a string: others evaluate one."""
    match node:
        case ast.Call(ast.Name("Symbol" | "Float" as kind), [ast.Constant(str(text))], options):
            pattern = r"[a-z]+\d+" if kind == "Symbol" else r"[\d.e+-]+"
            has_plain_options = all(option.arg and _is_number(option.value) for option in options)
            return has_plain_options and re.fullmatch(pattern, text) is not None
        case ast.Call(ast.Name(name), args, []):
            is_listed = re.fullmatch(_SYMPY_FUNCTION, name) is not None
            return is_listed and all(map(_is_size_expression, args))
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
            is_listed = re.fullmatch(_GUARD_FUNCTION, ast.unparse(function)) is not None
            return is_listed and all(map(_is_guard, args))
        case ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.Compare() | ast.IfExp():
            operands = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
            return all(map(_is_guard, operands))
    return _is_number(node)


def _is_tensor_operator(target: str) -> bool:
    """Whether it is an operator with a kernel, and no TorchScript builtin such as aten.save."""
    if not re.fullmatch(_OPERATOR, target):
        return False
    try:
        found = operator.attrgetter(target.removeprefix("torch."))(torch)
    except AttributeError:
        return True  # the loader will say that it is not registered
    return isinstance(found, OpOverload) and private.has_kernel(found.name())  # type: ignore[no-untyped-call]


def _is_plain_source(name: str) -> bool:
    """Whether a dotted name leads to a class or function of PyTorch, or else nowhere."""
    root = next((root for root in _ROOTS if name.startswith(root)), None)
    if root is None:
        return not name.startswith("#")  # PyTorch hands such a name to an extension's own loader
    found: Any = _ROOTS[root]
    for part in name.split(".")[root.count(".") + 1 :]:
        if not _is_safe_to_read(found, part):
            return False
        if not hasattr(found, part):
            return True
        found = getattr(found, part)
    functions = FunctionType | BuiltinFunctionType | OperatorBase | OpOverloadPacket
    return found is _ROOTS[root] or isinstance(found, type | functions)


def _is_safe_to_read(owner: Any, attribute: str) -> bool:
    """Whether `getattr` stays inside PyTorch, and runs no property and no lazy import."""
    if owner is torch:
        return attribute not in private.MADE_ON_DEMAND
    if type(owner) is ModuleType:
        is_lazy = "__getattr__" in vars(owner) and attribute not in vars(owner)
        return not is_lazy and owner.__name__.partition(".")[0] in ("torch", "operator", "math")
    if isinstance(owner, OpOverloadPacket) and attribute in list(owner):  # the overloads' names
        return True
    if isinstance(owner, OpOverloadPacket | FunctionType):
        return not hasattr(owner, attribute)  # then the name leads nowhere
    return isinstance(owner, ModuleType) and type(owner).__module__ == "torch._ops"


def _is_plain_layout(layout: dict[str, Any]) -> bool:
    """Whether arguments or results nest in containers whose keys are plain text or numbers."""
    context = layout["context"]  # a dict's keys as a JSON list, or a namedtuple's registered name
    if context is not None and layout["type"] != "collections.namedtuple":
        if not isinstance(context, str) or "{" in context:
            return False  # an enum or a defaultdict, whose module PyTorch would import
        keys = pytree.tree_leaves(json.loads(context))
        if not all(_is_harmless("key", str(key)) for key in keys):
            return False
    return all(map(_is_plain_layout, layout["children_spec"]))


def _has_plain_keywords(layout: dict[str, Any]) -> bool:
    """Whether the keywords of (args, kwargs) can be pasted into `def forward(...)`."""
    keywords = []
    for kwargs in layout["children_spec"][1:2]:
        if kwargs["type"] == "builtins.dict":
            keywords = json.loads(kwargs["context"])
    return all(_is_harmless("name", str(keyword)) for keyword in keywords)


def _check_paths(tensors: Collection[str], leaves: Collection[str]) -> None:
    """Refuse a tensor's dotted path unless each part before the last can only be a submodule.

    So no such part may be a built-in attribute of a module, or a tensor or subgraph (`leaves`).
    """
    of_modules = set(dir(nn.Module()))
    of_root = {*dir(fx.GraphModule(nn.Module(), fx.Graph())), *private.ADDED_BY_UNLIFTING}
    for path in tensors:
        owners = path.split(".")[:-1]
        for depth, owner in enumerate(owners):
            is_attribute = owner in (of_modules if depth else of_root)
            is_leaf = ".".join(owners[: depth + 1]) in leaves
            _require(not is_attribute and not is_leaf, "the name", path)

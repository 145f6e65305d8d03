"""What a single aten operator call says about itself."""

from functools import cache
from typing import Any, NamedTuple

import torch

from bnfold.torch.model.private import OpOverload, signature_of

DROPOUTS = frozenset(
    {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "native_dropout"}
)
COPIES = frozenset(
    {"alias", "clone", "contiguous", "detach", "lift_fresh", "to", "_to_copy", "type_as"}
)


class Schema(NamedTuple):
    name: str
    defaults: dict[str, Any]
    written: tuple[str, ...]


@cache
def schema_of(func: Any) -> Schema:
    if not isinstance(func, OpOverload):
        return Schema(f"::{getattr(func, '__name__', 'operator')}", {}, ())
    arguments = signature_of(func).arguments
    written = tuple(
        argument.name
        for argument in arguments
        if argument.alias_info and argument.alias_info.is_write
    )
    name = signature_of(func).name.removeprefix("aten::")
    defaults = {argument.name: argument.default_value for argument in arguments}
    only_moves = torch.Tag.inplace_view in func.tags and name not in (
        "set_",
        "resize_",
        "resize_as_",
    )
    return Schema(
        name.removesuffix("_") if written else name, defaults, () if only_moves else written
    )


def by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = schema_of(func).defaults
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def is_random(func: Any, named: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    switches = (
        named[name] for name in ("train", "training", "dropout_p", "dropout") if name in named
    )
    return all(switch is None or switch for switch in switches) and named.get("p") != 0


def uses_batch_statistics(name: str, named: dict[str, Any]) -> bool:
    return ("batch_norm" in name and bool(named.get("training"))) or bool(
        named.get("use_input_stats")
    )

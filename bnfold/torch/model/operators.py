"""Read an aten operator's schema, and tell from its arguments what a call of it does.

A dispatch mode and an exported graph both give a call as `func, args, kwargs`. `by_name` makes that
one dict, so that a rule can ask for "p" or "train" wherever the caller put it.
"""

from functools import cache
from typing import Any, NamedTuple

import torch

from bnfold.torch.model.private import OpOverload, signature_of

# The operators that return their input's values: dropouts when switched off, and copies or casts.
DROPOUTS = frozenset(
    {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "native_dropout"}
)
COPIES = frozenset(
    {"alias", "clone", "contiguous", "detach", "lift_fresh", "to", "_to_copy", "type_as"}
)


class Schema(NamedTuple):
    """An operator's signature.

    Attributes:
        name: `add` for both aten::add and aten::add_. Any other namespace stays in the name.
        defaults: The default of each argument, in order.
        written: The arguments whose numbers it overwrites.
    """

    name: str
    defaults: dict[str, Any]
    written: tuple[str, ...]


@cache
def schema_of(func: Any) -> Schema:
    """The operator's signature. A function without one, such as `torch.cond`, is named "::cond"."""
    if not isinstance(func, OpOverload):
        return Schema(f"::{getattr(func, '__name__', 'operator')}", {}, ())
    name = signature_of(func).name.removeprefix("aten::")
    arguments = signature_of(func).arguments
    defaults = {each.name: each.default_value for each in arguments}
    written = tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write)
    if not written:
        return Schema(name, defaults, ())
    # An in-place view, such as squeeze_, changes only the shape. These three may change the data.
    if torch.Tag.inplace_view in func.tags and name not in ("set_", "resize_", "resize_as_"):
        written = ()
    return Schema(name.removesuffix("_"), defaults, written)


def by_name(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call by its name in the schema, with the defaults filled in."""
    defaults = schema_of(func).defaults
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def is_random(func: Any, named: dict[str, Any]) -> bool:
    """Whether the call draws random numbers. A dropout that is switched off does not."""
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    switches = ("train", "training", "dropout_p", "dropout", "p")
    values = [named.get(name) for name in switches]
    # `p` can also be a tensor, with a probability for each element.
    return not any(isinstance(value, int | float) and value == 0 for value in values)


def uses_batch_statistics(name: str, named: dict[str, Any]) -> bool:
    """Whether a BatchNorm or InstanceNorm call uses its input's statistics, and not stored ones."""
    if "batch_norm" in name:
        return bool(named.get("training"))
    return bool(named.get("use_input_stats"))

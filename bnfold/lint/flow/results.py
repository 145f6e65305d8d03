"""Record what becomes of the result of a forward call.

Each function takes the tags of some value, and marks the forward calls that the value came from.
"""

from bnfold.lint.flow.trace import Forward, Gradient
from bnfold.lint.flow.values import Object, Tags, Value, Weights
from bnfold.lint.naming import word_set, words

# Methods and functions that turn a result into numbers or labels.
READ_OUTS = word_set("item numpy tolist argmax argmin argsort topk eq detach data")
_PICTURES = word_set("image images img grid imshow imsave sample samples")


def forwards_in(tags: Tags) -> list[Forward]:
    return [tag for tag in tags if isinstance(tag, Forward)]


def forwards_with_gradient(tags: Tags) -> list[Forward]:
    return [tag.forward for tag in tags if isinstance(tag, Gradient)]


def models_of_weights(tags: Tags) -> list[Object]:
    return [tag.model for tag in tags if isinstance(tag, Weights)]


def detach(tags: Tags) -> Tags:
    return frozenset(tag for tag in tags if not isinstance(tag, (Gradient, Weights)))


def use(tags: Tags, callee: str = "") -> Object:
    """The value goes into a computation, or into the function named `callee`."""
    for event in forwards_in(tags):
        event.used = True
        if words(callee) & _PICTURES:
            event.drawn = True
    return Object(tags)


def consume(tags: Tags) -> Object:
    """The value is used, and nothing of it comes back."""
    use(tags)
    return Object()


def read_out(tags: Tags) -> Object:
    for event in forwards_in(tags):
        event.used = event.read_out = True
    return Object(detach(tags))


def read_shape(tags: Tags) -> Object:
    for event in forwards_in(tags):
        event.shape_read = True
    return Object()


def pass_to_opaque_code(tags: Tags, callee: str = "") -> None:
    use(tags, callee)
    for event in forwards_with_gradient(tags):
        event.passed_to_opaque_code = True


def escape(tags: Tags) -> None:
    use(tags)
    for event in forwards_with_gradient(tags):
        event.escapes = True


def note_comparison(left: Value, right: Value) -> None:
    """Pair up two calls on one input whose results are subtracted or compared."""
    for first in forwards_in(left.tags - right.tags):
        for second in forwards_in(right.tags - left.tags):
            if first.input is second.input:
                first.compared_with = second
                second.compared_with = first

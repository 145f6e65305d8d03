"""The core on graphs that no framework made."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bnfold.core import ops
from bnfold.core.graph import Graph, Node, Value
from bnfold.core.layer import Layer
from bnfold.core.planner import plan_folds
from bnfold.core.reasons import Reason
from bnfold.core.reshape import reshape_change

WEIGHT = np.array([[1.0, 2.0], [3.0, 4.0]])


def linear():
    return Layer(lambda: WEIGHT, WEIGHT.shape, np.array([1.0, -1.0]))


def norm():
    """2x - 1 on the first channel and -3x + 3 on the second."""
    return ops.batch_norm(*map(np.array, ([4, -3], [1, 0], [1, 1], [3, 0])), epsilon=1, axis=-1)


def add(graph, op, source, owner=None):
    result = Value(f"v{len(graph.nodes)}", (1, 2))
    graph.add(Node(f"n{len(graph.nodes)}", "test", op, [source], [result], owner=owner))
    return result


def chain(*steps):
    graph, value = Graph(), Value("x", (1, 2))
    for op, owner in steps:
        value = add(graph, op, value, owner)
    value.pinned = Reason.BOUNDARY
    return graph


def numbers(plan):
    [node] = plan.edited
    return node.op.new_weight(float).tolist(), node.op.new_bias(float).tolist()


def test_backward():
    assert numbers(plan_folds(chain((linear(), None), (norm(), None)))) == (
        [[2, 4], [-9, -12]],
        [1, 6],
    )


def test_forward():
    assert numbers(plan_folds(chain((norm(), None), (linear(), None)))) == (
        [[2, -6], [6, -12]],
        [6, 8],
    )


def test_every_call_of_a_module_needs_the_same_edit():
    layer, after, wall = (linear(), "layer"), (norm(), "norm"), (ops.Opaque(), None)
    assert not plan_folds(chain(layer, after, wall, layer, after)).kept
    [kept] = plan_folds(chain(layer, after, wall, layer)).kept
    assert kept.blocker.reason is Reason.SHARED


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.data())
def test_a_change_crosses_a_reshape_as_the_data_does(shape, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    first, *rest = data.draw(st.permutations(shape))
    target = (first * rest[0], *rest[1:])
    change = np.arange(1.0, shape[axis] + 1).reshape([-1] + [1] * (len(shape) - axis - 1))
    moved = reshape_change(change, tuple(shape), target)
    assert np.array_equal(
        np.broadcast_to(moved, target), np.broadcast_to(change, shape).reshape(target)
    )

"""Write small ONNX models for tests, and run them with nothing of bnfold's in the way."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import bnfold

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


class Builder:
    """`b.Relu(x)` adds a node and returns its output. A numpy argument becomes an initializer."""

    def __init__(self, shape=(2, 4, 6, 6), opset=18, dtype=np.float32, seed=0):
        self.rng, self.opset, self.dtype = np.random.default_rng(seed), opset, np.dtype(dtype)
        self.nodes, self.initializers, self.inputs, self.functions = [], [], [], []
        self.serial = 0
        self.x = self.input("x", shape)

    def fresh(self, stem):
        self.serial += 1
        return f"{stem}{self.serial}"

    def info(self, name, shape=None, dtype=None):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype)), shape
        )

    def input(self, name, shape, dtype=None):
        self.inputs.append(self.info(name, shape, dtype))
        return name

    def constant(self, array):
        self.initializers.append(numpy_helper.from_array(np.asarray(array), self.fresh("w")))
        return self.initializers[-1].name

    def floats(self, values):
        return np.asarray(values, np.float64).astype(self.dtype)

    def normal(self, *shape, scale=0.5):
        return self.floats(scale * self.rng.standard_normal(shape))

    def __getattr__(self, kind):
        if not kind[0].isupper():
            raise AttributeError(kind)

        def add(*inputs, name=None, outputs=1, **attributes):
            operands = [item if isinstance(item, str) else self.constant(item) for item in inputs]
            results = [self.fresh("t") for _ in range(outputs)]
            self.nodes.append(
                helper.make_node(kind, operands, results, name or self.fresh(kind), **attributes)
            )
            return results[0] if outputs == 1 else results

        return add

    def conv(self, x, takes=4, gives=4, kernel=(1, 1), bias=True, group=1, **attributes):
        weight = self.normal(gives, takes // group, *kernel)
        return self.Conv(
            x, weight, *([self.normal(gives)] if bias else []), group=group, **attributes
        )

    def dequantized(self, *shape, axis=0, low=-127, high=127, zero=0, dtype=np.int8):
        """A quantized weight with the level `low` under each step. `axis=None` gives one step."""
        levels = self.rng.integers(low, high + 1, shape)
        np.moveaxis(levels, axis or 0, 0)[(slice(None),) + (0,) * (len(shape) - 1)] = low
        size = () if axis is None else (shape[axis],)
        steps = self.floats(self.rng.uniform(0.5, 2, size) / (high - low))
        zeros = np.broadcast_to(zero, size).astype(dtype)
        return self.DequantizeLinear(levels.astype(dtype), steps, zeros, axis=axis or 0)

    def rounded(self, x, step=0.03):
        step, zero = self.constant(self.floats(step)), self.constant(np.uint8(128))
        return self.DequantizeLinear(self.QuantizeLinear(x, step, zero), step, zero)

    def statistics(self, channels=4, gamma=None):
        """Far from the identity, which would hide every fault. Every other γ is negative."""
        if gamma is None:
            gamma = self.rng.uniform(0.5, 2, channels) * (-1) ** np.arange(channels)
        variance = self.rng.uniform(0.02, 2, channels)
        return [
            self.floats(gamma),
            self.normal(channels, scale=1),
            self.normal(channels, scale=1),
            self.floats(variance),
        ]

    def bn(self, x, channels=4, gamma=None, **attributes):
        return self.BatchNormalization(
            x, *self.statistics(channels, gamma), **{"epsilon": 1e-2, **attributes}
        )

    def body(self, build, inputs=()):
        outer, self.nodes = self.nodes, []
        results = build()
        nodes, self.nodes = self.nodes, outer
        results = [results] if isinstance(results, str) else results
        outputs = [self.info(result) if isinstance(result, str) else result for result in results]
        return helper.make_graph(nodes, self.fresh("body"), list(inputs), outputs)

    def model(self, *outputs, ir_version=10):
        described = [self.info(output) if isinstance(output, str) else output for output in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, described, self.initializers)
        domains = {node.domain for node in self.nodes} | {
            function.domain for function in self.functions
        }
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, 1) for d in sorted(domains - {""})),
        ]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=ir_version, functions=self.functions
        )


def ints(*values):
    return np.array(values, np.int64)


def pair(**options):
    b = Builder(**options)
    return b.model(b.Relu(b.bn(b.conv(b.x, gives=24, kernel=(3, 3), name="conv"), 24, name="norm")))


def feed_for(model, seed=7, free=5):
    rng, stored = np.random.default_rng(seed), {tensor.name for tensor in model.graph.initializer}
    feed = {}
    for value in model.graph.input:
        if value.name not in stored:
            tensor = value.type.tensor_type
            shape = [dim.dim_value if dim.dim_value > 0 else free for dim in tensor.shape.dim]
            feed[value.name] = rng.standard_normal(shape).astype(
                helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            )
    return feed


def run(model, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, feed)


def assert_same_function(before, after, feed=None, tolerance=1e-4):
    feed = feed or feed_for(before)
    for expected, actual in zip(run(before, feed), run(after, feed), strict=True):
        assert (expected.shape, expected.dtype) == (actual.shape, actual.dtype)
        assert np.abs(expected.astype(float) - actual).max() <= tolerance * max(
            np.abs(expected).max(), 1e-2
        )


def assert_valid(model):
    """The checker insists on shapes for inputs and outputs, which these models leave open."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for value in (*copy.graph.input, *copy.graph.output):
        value.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(copy)


def kinds(model):
    def walk(nodes):
        for node in nodes:
            yield node.op_type
            for attribute in node.attribute:
                yield from walk(attribute.g.node)

    return Counter(
        walk([*model.graph.node, *(node for function in model.functions for node in function.node)])
    )


def fold(model, feed=None, tolerance=1e-4, **options):
    """Fold without bnfold's own verification, then check the result independently."""
    result = bnfold.fold(model, verify=False, **options)
    assert_valid(result.model)
    assert_same_function(model, result.model, feed, tolerance)
    return result

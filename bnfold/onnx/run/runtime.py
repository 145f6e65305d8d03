"""Run a model in ONNX Runtime, without its log messages and with plain errors.

bnfold runs models to compare and time them before and after it folds their BatchNorms. A `Model` is
a `ModelProto` with the files that hold its external weights. Folded weights may be computed lazily,
and `Model.spill` writes those to a temporary file, where ONNX Runtime can read them. A *span* is
the path, offset and length of an external tensor's bytes.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from bnfold.core.arrays import Array
from bnfold.errors import InputError
from bnfold.onnx.model import tensors
from bnfold.onnx.model.owned import Model, serialise
from bnfold.onnx.model.scope import bodies_of

_CPU = "CPUExecutionProvider"
_LOG_WARNINGS = 2
_LOG_FATAL_ONLY = 4
_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_MAX_MESSAGE_LENGTH = 400
# What ONNX Runtime's errors hold for its own developers, each with its replacement.
_CLUTTER = {
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Exception during initialization: |Fatal error: ": "",
    r"Non-zero status code returned while running (\S+) node\. Name:('.*?') Status Message:": (
        r"\1 \2:"
    ),
    r" ''(?=:)": "",
    r"\S+\.(?:h|cc|cpp|cu):\d+ (?:[^(]*::[^(]*\(.*?\)(?: const)?(?: \[with .*?\])?|\w+) ": "",
    r"(?:^|(?<=: ))[^:]*(?:::[^:]*)* was false\. ": "",
}

Feed = dict[str, Array]
Outputs = dict[str, Array]


class CannotRun(Exception):
    """ONNX Runtime refused the model or its inputs."""


def providers_for(name: str | None) -> list[str]:
    """The providers to run with: the named one, then the CPU. `cuda` is a valid short name."""
    available = ort.get_available_providers()
    wanted = (name or _CPU).lower().removesuffix("executionprovider")
    for provider in available:
        if provider.lower().removesuffix("executionprovider") == wanted:
            return list(dict.fromkeys([provider, _CPU]))
    raise InputError(
        f"ONNX Runtime has no provider '{name}' here. Choose one of: {', '.join(available)}"
    )


class Session:
    """A loaded model. Loading and running it raise `CannotRun` if ONNX Runtime refuses.

    Args:
        model: The model.
        provider: The execution provider, or None for the CPU.
        optimised: Whether ONNX Runtime's optimiser is on. It folds BatchNorms too.
        expose: The tensors to return, which may be inner ones. By default, the outputs. Naming any
            also favours accuracy and low memory over speed, so timing names none.
        threads: How many threads it runs on. Zero means one for each core.
    """

    def __init__(
        self,
        model: Model,
        provider: str | None,
        optimised: bool = False,
        expose: Sequence[str] = (),
        threads: int = 0,
    ) -> None:
        providers = providers_for(provider)
        options = ort.SessionOptions()
        options.log_severity_level = _LOG_FATAL_ONLY
        options.intra_op_num_threads = threads
        if not optimised:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Idle threads would otherwise spin on the cores while another session runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        settings: list[dict[str, str]] = [{} for _ in providers]
        if expose:
            options.enable_cpu_mem_arena = False  # an arena keeps its memory between runs
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            if providers[0] == "CUDAExecutionProvider":
                settings[0]["use_tf32"] = "0"  # TF32 rounds float32 products to ten bits

        # Joined protobuf bytes merge into one message. That adds outputs without editing the model.
        outputs = {value.name for value in model.proto.graph.output}
        more = onnx.ModelProto()
        for name in expose:
            if name not in outputs:
                more.graph.output.add(name=name)
        content = serialise(_loadable(model, options)) + more.SerializeToString()
        ort.set_default_logger_severity(_LOG_FATAL_ONLY)  # loading also writes to the global log
        try:
            self._session = ort.InferenceSession(
                content, options, providers, settings, enable_fallback=False
            )
        except Exception as error:  # its exceptions share no base class
            raise CannotRun(_plain(error)) from None
        finally:
            ort.set_default_logger_severity(_LOG_WARNINGS)
        # A provider that cannot start, as CUDA without its libraries, is dropped with no error.
        if providers[0] not in self._session.get_providers():
            raise InputError(
                f"ONNX Runtime could not start {providers[0]}. Check that its device, driver and "
                "libraries are there, or leave out --provider to run on the CPU"
            )
        self._names = list(expose or outputs)
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = _LOG_FATAL_ONLY

    def run_raw(self, feed: Feed) -> Any:
        """Run the model, and return ONNX Runtime's results as they are, for timing."""
        try:
            return self._session.run(self._names, feed, self._run_options)
        except Exception as error:
            raise CannotRun(_plain(error)) from None

    def run(self, feed: Feed) -> Outputs:
        """Run the model, and return the exposed tensors by name."""
        return dict(zip(self._names, map(_as_array, self.run_raw(feed)), strict=True))


def is_random(node: onnx.NodeProto) -> bool:
    """Whether a node draws random numbers. A Dropout does only if it has a `training_mode`."""
    return node.op_type in _RANDOM or (node.op_type == "Dropout" and any(node.input[2:]))


def has_random_nodes(nodes: Iterable[onnx.NodeProto]) -> bool:
    """Whether one of these nodes, or one in their subgraphs, draws random numbers."""
    return any(map(is_random, _with_subgraphs(nodes)))


def with_fixed_seeds(model: Model) -> Model:
    """The model, or a copy whose random operators draw the same numbers in every new session."""
    if not has_random_nodes(_outer_nodes(model.proto)):
        return model
    model.spill()  # the copy must find a fold's new weights in a file
    copy = Model(model.copy(), model.path, model.data_files)
    for node in filter(is_random, _with_subgraphs(_outer_nodes(copy.proto))):
        if all(attribute.name != "seed" for attribute in node.attribute):
            seed = 1 if node.op_type == "Dropout" else 1.0  # only Dropout's seed is an integer
            node.attribute.append(onnx.helper.make_attribute("seed", seed))
    return copy


def _outer_nodes(model: onnx.ModelProto) -> Iterable[onnx.NodeProto]:
    return chain(model.graph.node, *(function.node for function in model.functions))


def _with_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in bodies_of(node):
            yield from _with_subgraphs(body.node)


def _loadable(model: Model, options: ort.SessionOptions) -> onnx.ModelProto:
    """The proto to load, with paths relative to the one data folder that this sets in `options`."""
    if not model.data_files:
        return model.proto
    model.check_data_files()
    model.spill()
    folder = os.path.commonpath([os.path.dirname(path) for path in model.data_files])
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    proto = model.copy()
    for tensor in filter(tensors.is_external, tensors.all_tensors(proto)):
        span = tensors.span_of(tensor)
        if span.length < tensors.SMALL_BYTES:  # inline it: shape inference reads no external data
            tensors.set_bytes(tensor, tensors.read_span(span).tobytes())
        else:
            tensors.set_span(tensor, span._replace(path=os.path.relpath(span.path, folder)))
    return proto


def _as_array(output: Any) -> Array:
    """Flatten a sequence or a map, such as ZipMap's output, to an array that can be compared."""
    if isinstance(output, np.ndarray):
        return output
    if isinstance(output, Mapping):
        return np.array([output[key] for key in sorted(output)])
    if isinstance(output, list) and output:
        return np.concatenate([_as_array(item).ravel() for item in output])
    return np.zeros(0)  # an empty sequence, or an optional without a value


def _plain(error: Exception) -> str:
    """ONNX Runtime's message on one line, without status codes, source paths and C++ signatures."""
    message = " ".join(str(error).split())
    for pattern, replacement in _CLUTTER.items():
        message = re.sub(pattern, replacement, message)
    return message[:_MAX_MESSAGE_LENGTH].rstrip(". ")

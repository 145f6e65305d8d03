"""Run a model in ONNX Runtime."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from bnfold.core.arrays import Array
from bnfold.errors import InputError, first_line
from bnfold.onnx.model import tensors
from bnfold.onnx.model.owned import Model, serialise
from bnfold.onnx.model.scope import Scope

_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4
_RANDOM = {
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}

Feed = dict[str, Array]


class CannotRun(Exception):
    """ONNX Runtime refused the model or its inputs."""


def providers_for(name: str | None) -> list[Any]:
    """The providers to run with: the named one, then the CPU. A short name such as `cuda` is enough."""
    available = ort.get_available_providers()
    wanted = (name or _CPU).lower()
    found = [
        known
        for known in available
        if wanted in (known.lower(), known.lower().removesuffix("executionprovider"))
    ]
    if not found:
        raise InputError(
            f"ONNX Runtime has no provider '{name}' here. Choose one of: {', '.join(available)}"
        )
    return list(dict.fromkeys([found[0], _CPU]))


class Session:
    def __init__(
        self,
        model: Model,
        provider: str | None,
        optimised: bool = False,
        expose: Sequence[str] = (),
        threads: int = 0,
    ) -> None:
        """The inner tensors named in `expose` become outputs too. No `threads` means one for each core."""
        providers = providers_for(provider)
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads
        if not optimised:  # the optimiser would fold the reference too
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # Idle threads of one session would otherwise spin on the cores while the other is being timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        settings: list[dict[str, str]] = [{} for _ in providers]
        if expose and providers[0] == "CUDAExecutionProvider":
            settings[0]["use_tf32"] = "0"  # TF32 rounds float32 products to ten bits
        # Serialised messages merge when joined, which adds the outputs without a copy of the weights.
        outputs = {value.name for value in model.proto.graph.output}
        more = onnx.GraphProto(
            output=[onnx.ValueInfoProto(name=name) for name in expose if name not in outputs]
        )
        content = (
            serialise(_loadable(model, options)) + onnx.ModelProto(graph=more).SerializeToString()
        )
        try:
            self._session = ort.InferenceSession(
                content, options, providers, settings, enable_fallback=False
            )
        except Exception as error:  # its exceptions share no base class
            raise CannotRun(_plain(error)) from None
        self._names = list(expose) or None
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = _FATAL_ONLY

    def call(self, feed: Feed) -> Any:
        try:
            return self._session.run(self._names, feed, self._run_options)
        except Exception as error:
            raise CannotRun(_plain(error)) from None

    def tensors(self, feed: Feed) -> dict[str, Array]:
        return dict(zip(self._names or (), map(_as_array, self.call(feed)), strict=True))


def seeded(model: Model, root: Scope) -> Model | None:
    """A copy whose random operators draw the same numbers in every new session, if it has any."""

    def unseeded(scope: Scope) -> list[onnx.NodeProto]:
        nodes = (node for inner in scope.walk() for node in inner.nodes if node.kind in _RANDOM)
        return [node.proto for node in nodes if node.kind != "Dropout" or node.input(2)]

    if not unseeded(root):
        return None
    model.spill()
    copy = Model(model.copy(), model.path, model.data_files)
    for node in unseeded(Scope(copy.proto.graph)):
        if all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(
                onnx.helper.make_attribute("seed", 1 if node.op_type == "Dropout" else 1.0)
            )
    return copy


def _loadable(model: Model, options: ort.SessionOptions) -> onnx.ModelProto:
    """Prepare a model for ONNX Runtime, which needs all external data under one folder, by relative paths."""
    if not model.data_files:
        return model.proto
    model.check_data_files()
    model.spill()
    folder, proto = (
        os.path.commonpath([os.path.dirname(path) for path in model.data_files]),
        model.copy(),
    )
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    for tensor in filter(tensors.is_external, tensors.all_tensors(proto)):
        span = tensors.span_of(tensor)
        if span.length < tensors.SMALL_BYTES:  # its shape inference reads no external data
            tensors.set_bytes(tensor, tensors.read_span(span).tobytes())
        else:
            tensors.set_span(tensor, span._replace(path=os.path.relpath(span.path, folder)))
    return proto


def _as_array(output: Any) -> Array:
    """Flatten a sequence or map, such as ZipMap's output, to an array that can be compared."""
    if isinstance(output, Mapping):
        return np.array([output[key] for key in sorted(output)])
    if isinstance(output, list):
        return (
            np.concatenate([_as_array(item).ravel() for item in output]) if output else np.zeros(0)
        )
    return np.zeros(0) if output is None else np.asarray(output)


def _plain(error: Exception) -> str:
    return first_line(error).split(" : ", 3)[-1].rstrip(". ")

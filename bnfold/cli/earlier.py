"""Tell a model that stands at OUT by accident, as after `bnfold *.onnx`, from an earlier output of the same command."""

import filecmp
import json
import zipfile
from pathlib import Path
from typing import Any


def is_another_model(path: Path, successor: Path, reshaped: bool) -> bool:
    """Compare structures if the fold changed the structure (`reshaped`). If not, only equal bytes are proof."""
    if (
        reshaped or path.suffix.lower() == ".safetensors"
    ):  # a checkpoint's structure includes bnfold's metadata keys
        try:
            return _structure(path, path) != _structure(successor, path)
        except Exception:  # whatever is wrong with the file, it is no output of bnfold's
            return True
    from bnfold.onnx.files.reading import data_files_of

    return bool(data_files_of(path)) or not filecmp.cmp(path, successor, shallow=False)


def _structure(file: Path, named: Path) -> object:
    """A model's operators, names, types and shapes, without its numbers. The suffix of `named` tells the format."""
    if named.suffix.lower() == ".safetensors":
        with file.open("rb") as stream:
            size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(min(size, file.stat().st_size)))
        keys = sorted(header.pop("__metadata__"))
        return keys, {name: (entry["dtype"], entry["shape"]) for name, entry in header.items()}
    if named.suffix.lower() == ".pt2":
        with zipfile.ZipFile(file) as archive:
            [name] = (name for name in archive.namelist() if name.endswith("/models/model.json"))
            graph = json.loads(archive.read(name))["graph_module"]["graph"]
        return [(node["target"], node["inputs"]) for node in graph["nodes"]], graph["tensor_values"]
    from bnfold.onnx.files.reading import parse

    return _outline(parse(file.read_bytes(), named).graph)


def _outline(graph: Any) -> object:
    """An ONNX graph without the values of its weights, which retraining changes."""

    def setting(attribute: Any) -> object:
        if attribute.HasField("g"):
            return _outline(attribute.g)
        if attribute.HasField("t"):
            return attribute.t.data_type, attribute.t.dims[:]
        return len(attribute.floats) if attribute.name.startswith("value_float") else attribute

    nodes = [
        (n.op_type, n.input[:], n.output[:], {a.name: setting(a) for a in n.attribute})
        for n in graph.node
    ]
    weights = [(tensor.name, tensor.data_type, tensor.dims[:]) for tensor in graph.initializer]
    return nodes, weights, [(value.name, value.type) for value in (*graph.input, *graph.output)]

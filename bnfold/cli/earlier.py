"""Tell a model that stands at OUT by accident, as after `bnfold *.onnx`, from an earlier output of the same command."""

import filecmp
import json
import zipfile
from pathlib import Path


def is_another_model(path: Path, successor: Path, reshaped: bool) -> bool:
    """Compare structures if the fold changed the structure (`reshaped`). If not, only equal bytes are proof."""
    if reshaped or path.suffix.lower() == ".safetensors":  # a checkpoint's structure includes bnfold's metadata keys
        try:
            return _structure(path, path) != _structure(successor, path)
        except Exception:  # whatever is wrong with the file, it is no output of bnfold's
            return True
    from bnfold.onnx.files.reading import data_files_of

    return bool(data_files_of(path)) or not filecmp.cmp(path, successor, shallow=False)


def _structure(file: Path, named: Path) -> object:
    """A model's operators, names and shapes, without its numbers. The suffix of `named` tells the format."""
    if named.suffix.lower() == ".safetensors":
        with file.open("rb") as stream:
            size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(min(size, file.stat().st_size)))
        return sorted(header.pop("__metadata__")), {name: entry["shape"] for name, entry in header.items()}
    if named.suffix.lower() == ".pt2":
        with zipfile.ZipFile(file) as archive:
            [name] = (name for name in archive.namelist() if name.endswith("/models/model.json"))
            graph = json.loads(archive.read(name))["graph_module"]["graph"]
        return [(node["target"], node["inputs"]) for node in graph["nodes"]], graph["tensor_values"]
    from bnfold.onnx.files.reading import parse

    graph = parse(file.read_bytes(), named).graph
    nodes = [(node.op_type, node.input[:], node.output[:]) for node in graph.node]
    return nodes, [(tensor.name, tensor.dims[:]) for tensor in graph.initializer]

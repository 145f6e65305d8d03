"""Fold models from quantization-aware training, and compare speed and accuracy with other tools.

python benchmarks/quantized.py speed SCRATCH_DIR
python benchmarks/quantized.py accuracy SCRATCH_DIR
"""

import os
import sys
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import, here and in the tools
sys.path.append(str(Path(__file__).parents[1]))

import numpy as np
import onnx
import torch
import zoo
from onnx_tools import print_table, run_tool
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from runtimes import LOADS, RUNTIMES, onnx_runtime, take_turns
from torch import nn
from torch.ao import quantization as ao
from torch.nn.utils.parametrize import register_parametrization

import bnfold
from bnfold.errors import first_line
from samples import digits

NETWORKS = ["resnet18", "resnet50", "mobilenet_v2"]
TOOLS = ["bnfold", "onnxsim", "onnxslim", "ONNX Runtime"]
SECONDS = 9
TUNING_EPOCHS = 5


def add_fake_quantizers(model: nn.Module) -> nn.Module:
    """Round each convolution's input to uint8, and its weight to int8 by output channel."""
    for layer in [module for module in model.modules() if isinstance(module, nn.Conv2d)]:
        weights = ao.FakeQuantize(
            ao.MovingAveragePerChannelMinMaxObserver,
            -127,
            127,
            dtype=torch.qint8,
            qscheme=torch.per_channel_symmetric,
        )
        register_parametrization(layer, "weight", weights)
        layer.inputs = ao.FakeQuantize(ao.MovingAverageMinMaxObserver, 0, 255)
        layer.register_forward_pre_hook(lambda layer, args: layer.inputs(*args))
    return model


def export(model: nn.Module, example: torch.Tensor, path: Path) -> Path:
    model.eval().apply(ao.disable_observer)
    for quantizer in [module for module in model.modules() if isinstance(module, ao.FakeQuantize)]:
        if quantizer.is_per_channel:
            quantizer.activation_post_process.quant_min = (
                -128
            )  # the exporter takes only the whole range
        else:  # ONNX Runtime drops a ReLU6 before a quantizer only if these are scalars
            quantizer.scale, quantizer.zero_point = (
                quantizer.scale.squeeze(),
                quantizer.zero_point.squeeze(),
            )
    options = {"opset_version": 17, "dynamo": False, "do_constant_folding": False}
    torch.onnx.export(model, (example,), path, input_names=["image"], **options)
    return path


def batch_norms(path: Path) -> int:
    return sum(node.op_type == "BatchNormalization" for node in onnx.load(path).graph.node)


def speed(folder: Path) -> None:
    rows, rng = [], np.random.default_rng(0)
    for name in NETWORKS:
        model, example = zoo.build(name)
        with torch.no_grad():
            add_fake_quantizers(model)(example)
        paths = {"original": export(model, example, folder / f"{name}.onnx")}
        for index, tool in enumerate(TOOLS):
            paths[tool] = folder / f"{name}.{index}.onnx"
            run_tool(tool, paths["original"], paths[tool])
        rows.append([name, "BatchNorms", *map(batch_norms, paths.values())])
        rows.append(
            ["", "File, MB", *(f"{path.stat().st_size / 1e6:.0f}" for path in paths.values())]
        )
        for runtime, load in RUNTIMES.items():
            rounds = []
            for _ in range(LOADS):
                runs = {}
                for tool, path in paths.items():
                    try:
                        runs[tool] = load(path, {"image": example.numpy()})
                        runs[tool]()
                    except Exception as error:  # each runtime has exceptions of its own
                        runs.pop(tool, None)
                        print(name, tool, runtime, first_line(error), file=sys.stderr)
                rounds.append(take_turns(list(runs.values()), SECONDS / LOADS, rng))
            seconds = dict(zip(runs, np.concatenate(rounds).T, strict=True))
            before = seconds["original"]
            gains = [
                f"{np.median(before / seconds[tool]):.2f}×" if tool in seconds else "fails"
                for tool in TOOLS
            ]
            rows.append(["", runtime, f"{1e3 * np.median(before):.1f} ms", *gains])
    print_table(["Network", "", "As exported", *TOOLS], rows)


class Calibration(CalibrationDataReader):
    def __init__(self, images: torch.Tensor) -> None:
        self.feeds = ({"image": batch.numpy()} for batch in images.split(64))

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def train(
    model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int, rate: float
) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), rate)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()


def accuracy(folder: Path) -> None:
    train_images, train_labels, images, labels = digits.load_data()
    torch.manual_seed(0)
    model = add_fake_quantizers(digits.trained()).train()
    train(model, train_images, train_labels, TUNING_EPOCHS, rate=3e-4)

    def folded(source: Path) -> Path:
        path = folder / f"{source.stem}.folded.onnx"
        bnfold.fold(source, bench=False).save(path)
        return path

    trained, tuned = (
        digits.WEIGHTS.with_suffix(".onnx"),
        export(model, images, folder / "tuned.onnx"),
    )
    quantize_static(
        folded(trained), folder / "int8.onnx", Calibration(train_images), per_channel=True
    )
    paths = {
        "Float": trained,
        "Folded, then quantized": folder / "int8.onnx",
        "Trained quantized": tuned,
        "Trained quantized, then folded": folded(tuned),
    }
    classes = {
        name: onnx_runtime(path, {"image": images.numpy()})()[0].argmax(1)
        for name, path in paths.items()
    }
    rows = [
        [name, batch_norms(path), (classes[name] == labels.numpy()).sum()]
        for name, path in paths.items()
    ]
    print_table(["Model", "BatchNorms", f"Right, of {len(labels)}"], rows)
    agree = (classes["Trained quantized"] == classes["Trained quantized, then folded"]).sum()
    print(f"The last two give the same class on {agree} of {len(labels)}.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    scratch = Path(sys.argv[2])
    scratch.mkdir(parents=True, exist_ok=True)
    {"speed": speed, "accuracy": accuracy}[sys.argv[1]](scratch)

"""What merging does to int8 accuracy: fold with and without it, then quantize with ONNX Runtime.

python benchmarks/merge_accuracy.py CACHE_DIR

Two small networks are trained on scikit-learn's digits, and judged by their right answers.
Published files are judged on photographs, by how far their int8 output lies from the float one.
"""

import logging
import os
import sys
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
sys.path.append(str(Path(__file__).parents[1]))

import numpy as np
import onnx
import torch
from onnx_tools import print_table
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from PIL import Image
from published import FILES, YOLOX, github
from quantized import train
from runtimes import onnx_runtime
from series_networks import DiverseBranchBlock, vanilla_block
from torch import nn

import bnfold
from samples import digits

BLOCKS = {"Diverse Branch Blocks": DiverseBranchBlock, "VanillaNet blocks": vanilla_block}
EPOCHS = 15
# COCO photographs. Half of them calibrate the quantizer, and the others test it.
PHOTOGRAPHS = [139, 785, 872, 885, 1000, 1268, 1296, 1353]
# What each file's pixels, from 0 to 255, are multiplied by, and what is added then.
PIXELS = {"YOLOX-nano": (1, 0), "DeepLab-portrait": (2 / 255, -1), "FastestDet": (1 / 255, 0)}
SETTINGS = [(per_channel, merge) for per_channel in (True, False) for merge in (False, True)]
HEADER = ["Per channel, `--no-merge`", "merged", "Per tensor, `--no-merge`", "merged"]


class Calibration(CalibrationDataReader):
    def __init__(self, name: str, batches: list[np.ndarray]) -> None:
        self.feeds = ({name: batch} for batch in batches)

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def outputs(source: Path, calibration: list, tests: list, folder: Path) -> list[np.ndarray]:
    """The first output on all the tests: of the float model, and then for each of `SETTINGS`."""
    paths = [source]
    for per_channel, merge in SETTINGS:
        opset = max(onnx.load(source).opset_import[0].version, 13)  # for a scale per channel
        model = bnfold.fold(source, merge=merge, opset=opset, verify=False).model
        name = model.graph.input[0].name
        paths.append(folder / f"int8.{len(paths)}.onnx")
        # Only the layers: one scale for a detector's boxes and scores would drown any difference.
        layers = {"op_types_to_quantize": ["Conv", "Gemm", "Relu", "Clip"]}
        quantize_static(
            model, paths[-1], Calibration(name, calibration), per_channel=per_channel, **layers
        )
    return [
        np.concatenate([onnx_runtime(path, {name: test})()[0] for test in tests]) for path in paths
    ]


def trained(block: type, images: torch.Tensor, labels: torch.Tensor, path: Path) -> Path:
    torch.manual_seed(0)
    blocks = [block(1, 16), block(16, 16), block(16, 32, 2), block(32, 32)]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
    train(model, images, labels, EPOCHS, rate=3e-3)
    names = {"input_names": ["image"], "dynamic_axes": {"image": {0: "batch"}}}
    torch.onnx.export(model.eval(), (images[:1],), path, opset_version=17, dynamo=False, **names)
    return path


def on_digits(folder: Path) -> None:
    train_images, train_labels, images, labels = digits.load_data()
    rows = []
    for name, block in BLOCKS.items():
        source = trained(block, train_images, train_labels, folder / "digits.onnx")
        found = outputs(source, [train_images.numpy()], [images.numpy()], folder)
        rows.append([name, *((each.argmax(1) == labels.numpy()).sum() for each in found)])
    print_table([f"Right, of {len(labels)}", "Float", *HEADER], rows)


def on_photographs(folder: Path) -> None:
    paths = [github(*YOLOX, f"representative_dataset/{n:012}.jpg")(folder) for n in PHOTOGRAPHS]
    rows = []
    for name, (scale, shift) in PIXELS.items():
        [(_, _, *size)] = FILES[name].inputs
        pixels = [np.float32(Image.open(path).convert("RGB").resize(size)) for path in paths]
        batches = [scale * each.transpose(2, 0, 1)[None] + shift for each in pixels]
        exact, *found = outputs(FILES[name].download(folder), batches[::2], batches[1::2], folder)
        errors = [np.linalg.norm(each - exact) / np.linalg.norm(exact) for each in found]
        rows.append([name, *(f"{error:.3f}" for error in errors)])
    print_table(["Relative error", *HEADER], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    cache = Path(sys.argv[1])
    cache.mkdir(parents=True, exist_ok=True)
    on_digits(cache)
    on_photographs(cache)

"""Fold models from nine libraries, take each library's next steps, and compare with the original.

    make sweep
    python benchmarks/torch_libraries.py [PATTERN ...]

Prints a Markdown table. It exits 1 if a step gives other numbers, fails without saying what to do
or is refused although it should work, or if more BatchNorms or convolutions are left than listed.
"""

import copy
import io
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch_library_models import MODELS, build
from torch_sweep import LIMIT, Census, error

import bnfold
from bnfold.torch.model.tensors import tensors_in

# The most that may be left. Any other model must lose every BatchNorm.
BATCH_NORMS_LEFT = {
    "timm/ghostnet_050": 1,
    "timm/resnetv2_18": 9,
    "timm/repghostnet_050": 1,
    "timm/repvit_m0_9": 2,
    "timm/levit_128s": 2,
    "timm/efficientvit_m0": 1,
    "monai/SegResNet": 13,
    "monai/DenseNet": 9,
    "smp/DeepLabV3Plus": 5,
    "speechbrain/Xvector": 5,
    "speechbrain/ECAPA_TDNN": 31,
    "pyg/GCN": 2,
    "pyg/GAT": 2,
    "pyg/GraphSAGE": 2,
    "pyg/GIN": 5,
    "tabnet/TabNet": 21,
}
CONVOLUTIONS_LEFT = {
    "ultralytics/yolov9t": 186,
    "ultralytics/yolov10n": 107,
    "timm/mobileone_s0": 43,
    "timm/repvit_m0_9": 103,
    "timm/fastvit_t8": 52,
    "smp/Linknet": 59,
}
MAY_BE_REFUSED = ("Save, load", "State dict")


@dataclass
class Job:
    name: str
    inputs: tuple[torch.Tensor, ...]
    folder: Path
    result: bnfold.FoldResult

    @property
    def library(self) -> str:
        return self.name.partition("/")[0]

    def run(self, model: Callable[..., Any]) -> Any:
        torch.manual_seed(0)  # SpeechBrain's pooling adds noise
        return model(*self.inputs)

    def blank(self) -> nn.Module:
        return build(self.name, seed=1)

    def yolo(self, model: nn.Module) -> Any:
        from ultralytics import YOLO

        wrapper = YOLO(f"{self.name.partition('/')[2]}.yaml")
        wrapper.model = model
        return wrapper


class Refused(Exception):
    """The weights did not load, as they should not."""


def predict(job: Job, model: nn.Module) -> Any:
    """ultralytics' predict up to its choice of boxes, or timm's forward_intermediates."""
    if job.library == "ultralytics":
        wrapper = job.yolo(model)
        wrapper.predict(job.inputs[0], verbose=False)
        return tensors_in(job.run(wrapper.predictor.model))[:1]
    return job.run(getattr(model, "forward_intermediates", model))


def fuse(job: Job, model: nn.Module) -> Any:
    if job.library == "timm":
        from timm.utils import reparameterize_model

        return job.run(reparameterize_model(model).eval())
    if job.library == "ultralytics":
        return tensors_in(job.run(model.fuse(verbose=False)))[:1]
    if hasattr(model, "fuse_model"):
        model.fuse_model()
        return job.run(model)
    return None


def own_files(job: Job, model: nn.Module) -> Any:
    if job.library == "ultralytics":
        from ultralytics import YOLO

        job.yolo(model).save(job.folder / "model.pt")
        loaded = YOLO(job.folder / "model.pt").model.eval()
        loaded.load_state_dict(
            model.state_dict()
        )  # the file holds float16, which would hide a small fault
        return job.run(loaded)
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(job.folder)
        return job.run(type(model).from_pretrained(job.folder).eval())
    torch.save(model, job.folder / "model.pt")
    return job.run(torch.load(job.folder / "model.pt", weights_only=False))


def state_dict(job: Job, model: nn.Module) -> Any:
    blank = job.blank()
    try:
        blank.load_state_dict(model.state_dict(), strict=False)
    except RuntimeError as failure:
        raise Refused from failure
    return job.run(blank)


def checkpoint(job: Job, model: nn.Module) -> Any:
    if not any(
        type(module).__module__ == "bnfold.torch.modules" for module in model.modules()
    ):  # the unfolded one
        return job.run(model)
    job.result.save(job.folder / "folded.safetensors")
    return job.run(bnfold.load(job.folder / "folded.safetensors", job.blank()))


def export(job: Job, model: nn.Module) -> Any:
    if job.library != "ultralytics":
        return job.run(torch.export.export(model, job.inputs).module())
    import onnxruntime

    wrapper, (images,) = job.yolo(model), job.inputs
    model.pt_path = str(job.folder / "model.pt")  # the export goes beside it
    path = wrapper.export(format="onnx", imgsz=images.shape[-1], batch=len(images), simplify=False)
    return [
        torch.from_numpy(
            onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})[0]
        )
    ]


def script(job: Job, model: nn.Module) -> Any:
    return job.run(torch.jit.script(model))


def fx(job: Job, model: nn.Module) -> Any:
    return job.run(torch.fx.symbolic_trace(model))


def blocks(job: Job, model: nn.Module) -> Any:
    """What each block returns, of those that the folded model still runs."""
    folded = dict(job.result.model.named_modules())
    results = []
    for path, module in model.named_modules():
        layers = [part for part in folded.get(path, nn.Module()).modules() if _is_layer(part)]
        if len(layers) > 1:
            module.register_forward_hook(
                lambda *call: results.extend(each.clone() for each in tensors_in(call[2]))
            )
    job.run(model)
    return [each for each in results if each.numel() and each.any()]


def _is_layer(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d)


STEPS = {
    "Blocks": blocks,
    "Predict": predict,
    "Fuse": fuse,
    "Save, load": own_files,
    "State dict": state_dict,
    "bnfold.load": checkpoint,
    "Export": export,
    "Script": script,
    "fx": fx,
}


def outputs(step: Callable[..., Any], job: Job, model: nn.Module) -> list[torch.Tensor]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return [
            tensor
            for tensor in tensors_in(step(job, copy.deepcopy(model)))
            if tensor.is_floating_point()
        ]


def verdict(step: Callable[..., Any], job: Job, model: nn.Module, errors: list[float]) -> str:
    try:
        expected = outputs(step, job, model)
    except Exception:
        expected = []
    if not expected:
        return "-"
    try:
        actual = outputs(step, job, job.result.model)
        if step is state_dict and all(tensor.isnan().all() for tensor in actual):
            return "NaN"  # the class's own loader skips wrong shapes
        errors.append(error(expected, actual))
    except (bnfold.BnfoldError, Refused):
        return "refused"
    except Exception as failure:
        print(f"{job.name}, {step.__name__}: {failure!r:.1000}", file=sys.stderr)
        return "CRASHED"
    return "same" if errors[-1] <= LIMIT else "WRONG"


def row(name: str, folder: Path, errors: list[float], tally: Counter[str]) -> list[str]:
    model = build(name)
    inputs = MODELS[name].inputs
    job = Job(name, inputs(), folder, bnfold.fold(model, inputs(), bench=False))
    convolutions = []
    for version in model, job.result.model:
        with Census() as census:
            job.run(copy.deepcopy(version))
        convolutions.append(census.convolutions)
    norms = job.result.report.batch_norms
    verdicts = {title: verdict(step, job, model, errors) for title, step in STEPS.items()}

    tally.update(verdicts.values(), norms=norms.before, removed=norms.before - norms.after)
    faults = [title for title in verdicts if verdicts[title] in ("WRONG", "CRASHED")]
    refused = [title for title in verdicts if verdicts[title] in ("refused", "NaN")]
    faults += [title for title in refused if title not in MAY_BE_REFUSED]
    if norms.after > BATCH_NORMS_LEFT.get(name, 0):
        faults.append("BatchNorms")
    if convolutions[1] > CONVOLUTIONS_LEFT.get(name, convolutions[0]):
        faults.append("Convolutions")
    if faults:
        tally["models that fall short"] += 1
        print(f"{name} falls short: {', '.join(faults)}", file=sys.stderr)
    counts = [f"{norms.before} → {norms.after}", "{} → {}".format(*convolutions)]
    return [*counts, *verdicts.values()]


@torch.no_grad()
def main(patterns: list[str]) -> int:
    warnings.simplefilter("ignore")
    titles = ["Model", "BatchNorms", "Convolutions", *STEPS]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    tally: Counter[str] = Counter()
    errors: list[float] = []
    for name in MODELS:
        if any(fnmatch(name, pattern) for pattern in patterns):
            with tempfile.TemporaryDirectory() as folder:
                cells = row(name, Path(folder), errors, tally)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\n{dict(tally)}. The largest error is {max(errors):.0e}.")
    return int(bool(tally["models that fall short"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))

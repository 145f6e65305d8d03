"""Fold models from nine libraries, then take each library's own next steps, and compare with the unfolded model.

    python benchmarks/torch_libraries.py [PATTERN ...]

Prints a Markdown table, and exits 1 if a step gives other numbers or fails without saying what to do.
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
    """ultralytics' predict, up to the choice of boxes, which ties would tip. For timm, forward_intermediates."""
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


STEPS = {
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
            return "NaN"  # the class's own loader skips what does not fit, so it cannot be made to refuse
        errors.append(error(expected, actual))
    except (bnfold.BnfoldError, Refused):
        return "refused"
    except Exception as failure:
        print(f"{job.name}, {step.__name__}: {failure!r:.1000}", file=sys.stderr)
        return "CRASHED"
    return "same" if errors[-1] <= LIMIT else "WRONG"


def row(name: str, folder: Path, errors: list[float]) -> list[str]:
    model, inputs = build(name), MODELS[name].inputs
    job = Job(name, inputs(), folder, bnfold.fold(model, inputs(), bench=False))
    counts = []
    for version in model, job.result.model:
        with Census() as census:
            job.run(copy.deepcopy(version))
        counts.append(census.convolutions)
    norms = job.result.report.batch_norms
    cells = [f"{norms.before} → {norms.after}", f"{counts[0]} → {counts[1]}" if counts[0] else ""]
    return cells + [verdict(step, job, model, errors) for step in STEPS.values()]


@torch.no_grad()
def main(patterns: list[str]) -> int:
    warnings.simplefilter("ignore")
    print(
        f"| Model | BatchNorms | Convolutions | {' | '.join(STEPS)} |\n|{'---|' * (3 + len(STEPS))}"
    )
    verdicts, errors = Counter[str](), list[float]()
    for name in (name for name in MODELS if any(fnmatch(name, pattern) for pattern in patterns)):
        with tempfile.TemporaryDirectory() as folder:
            cells = row(name, Path(folder), errors)
        verdicts.update(cells[2:])
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\n{dict(verdicts)}. The largest error is {max(errors):.0e}.")
    return int(bool(verdicts["WRONG"] or verdicts["CRASHED"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["*"]))

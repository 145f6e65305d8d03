"""Fold trained models from the Hugging Face hub and a Faster R-CNN, and check them on new input.

    python benchmarks/torch_trained.py [NAME ...]

Needs transformers, and scikit-learn for its two photographs. Downloads about 1.3 GB.
Prints a Markdown table, and exits 1 if any result is wrong.
"""

import sys
import warnings
from collections import Counter

import timm
import torch
import torchvision
import transformers
from sklearn.datasets import load_sample_images
from torch import nn
from torch.utils._pytree import tree_leaves
from torch_sweep import LIMIT, error, print_header, print_row

import bnfold


def photo(number: int, size: int = 224) -> torch.Tensor:
    pixels = torch.tensor(load_sample_images().images[number]).permute(2, 0, 1)[None] / 255
    return nn.functional.interpolate(pixels, (size, size), mode="area")


def normalised_photo(number: int) -> torch.Tensor:
    return (photo(number) - 0.45) / 0.225


def tokens(number: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(number)
    return torch.randint(50_000, (1 + number, 16 + number), generator=generator)


def faster_rcnn(_name: str) -> nn.Module:
    """A trained ResNet-50 with frozen BatchNorm, under an FPN and heads with seeded weights."""
    detection = torchvision.models.detection
    norm = torchvision.ops.FrozenBatchNorm2d
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet50", weights=None, norm_layer=norm
    )
    trained = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0)
    backbone.body.load_state_dict(trained.state_dict())
    return detection.FasterRCNN(backbone, num_classes=5, min_size=224, rpn_post_nms_top_n_test=50)


def timm_model(name: str) -> nn.Module:
    return timm.create_model(f"hf_hub:{name}", pretrained=True)


classifier = transformers.AutoModelForImageClassification.from_pretrained
detector = transformers.AutoModelForObjectDetection.from_pretrained

# name: (how to build it, its inputs by number, norm_affine)
MODELS = {
    "timm/resnet50.a1_in1k": (timm_model, normalised_photo, False),
    "microsoft/resnet-50": (classifier, normalised_photo, False),
    "facebook/detr-resnet-50": (detector, normalised_photo, False),
    "torchvision/faster-rcnn": (faster_rcnn, lambda number: list(photo(number)), False),
    "openai-community/gpt2": (transformers.AutoModelForCausalLM.from_pretrained, tokens, True),
    "google/vit-base-patch16-224": (classifier, normalised_photo, True),
}


def outputs(model: nn.Module, given: object) -> list[torch.Tensor]:
    results = [model(given)]
    if hasattr(model, "forward_features"):
        results.append(model.forward_features(given))
    return [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]


def judge(name: str) -> tuple[bool, list[str]]:
    build, example, norm_affine = MODELS[name]
    torch.manual_seed(0)
    model = build(name).eval()
    result = bnfold.fold(model, (example(0),), norm_affine=norm_affine, bench=False)
    report = result.report
    category = "norm-affine" if norm_affine else "batch-norm"
    folded = sum(layer.category == category for layer in report.folded)
    reasons = Counter(layer.reason for layer in report.kept if layer.category == category)
    gap = error(outputs(model, example(1)), outputs(result.model, example(1)))
    return gap <= LIMIT, [
        "LayerNorm γ and β" if norm_affine else "BatchNorm",
        f"{folded} of {folded + reasons.total()}",
        ", ".join(f"{count} {reason}" for reason, count in reasons.most_common()),
        f"{report.verification.verdict}, {len(report.verification.tensors)} tensors",
        f"{gap:.0e}",
    ]


@torch.no_grad()
def main(names: list[str]) -> int:
    warnings.simplefilter("ignore")
    print_header("Model", "What", "Folded", "Kept, by reason", "Verification", "Error")
    wrong = 0
    for name in names:
        is_right, cells = judge(name)
        wrong += not is_right
        print_row(name, *cells)
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODELS)))

"""The networks that the benchmarks share: public architectures with seeded weights."""

import warnings
from itertools import pairwise
from pathlib import Path

import timm
import torch
import torchvision
from torch import nn

_TORCHVISION = ["resnet18", "resnet50", "mobilenet_v2", "shufflenet_v2_x1_0", "densenet121"]
_TIMM = ["resnetv2_50", "tf_efficientnet_b0", "mixnet_s", "dpn68", "levit_128s", "efficientvit_m0"]
_TIMM += ["repvgg_a0", "mobileone_s0", "fastvit_t8"]
NETWORKS = [*_TORCHVISION, *_TIMM, "tabular_mlp", "tdnn"]
_SHAPES = {"fastvit_t8": (1, 3, 256, 256), "tabular_mlp": (256, 128), "tdnn": (1, 80, 300)}


def _tabular_mlp() -> nn.Module:
    model = nn.Sequential(nn.BatchNorm1d(128))
    for takes, gives in pairwise([128, 256, 256, 128]):
        model.extend([nn.Linear(takes, gives), nn.ReLU(), nn.BatchNorm1d(gives), nn.Dropout(0.1)])
    return model.append(nn.Linear(128, 10))


def _tdnn() -> nn.Module:
    """The frame layers of an x-vector speaker model."""
    model = nn.Sequential()
    for takes, kernel, dilation in zip(
        (80, 256, 256, 256), (5, 3, 3, 1), (1, 2, 3, 1), strict=True
    ):
        model.extend(
            [nn.Conv1d(takes, 256, kernel, dilation=dilation), nn.ReLU(), nn.BatchNorm1d(256)]
        )
    return model.extend([nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(256, 192)])


@torch.no_grad()
def build(name: str, negative_share: float = 0.05) -> tuple[nn.Module, torch.Tensor]:
    """The model in eval mode, and an input. BatchNorms have random γ, β and measured statistics."""
    torch.manual_seed(0)
    if name in _TORCHVISION:
        model = torchvision.models.get_model(name)
    else:
        model = (
            timm.create_model(name)
            if name in _TIMM
            else {"tabular_mlp": _tabular_mlp, "tdnn": _tdnn}[name]()
        )
    for norm in model.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm) and norm.affine:
            norm.weight.uniform_(0.3, 0.8)[torch.rand(norm.num_features) < negative_share] *= -1
            norm.bias.normal_(0.3, 0.3)
    shape = _SHAPES.get(name, (1, 3, 224, 224))
    torch.optim.swa_utils.update_bn([torch.randn(max(shape[0], 4), *shape[1:])], model)
    return model.eval(), torch.randn(shape)


def exported(name: str, folder: Path, negative_share: float = 0.05) -> Path:
    """An ONNX file with every BatchNorm in it, made once."""
    path = folder / f"{name}{'' if negative_share else '_positive'}.onnx"
    if not path.exists():
        model, example = build(name, negative_share)
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model, (example,), path, opset_version=17, dynamo=False, do_constant_folding=False
            )
    return path

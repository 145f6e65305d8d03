"""Networks with linear layers in series, with seeded weights."""

from pathlib import Path

import torch
from torch import Tensor, nn


def _conv_norm(takes: int, gives: int, size: int, stride: int = 1, padding: int = 0) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(takes, gives, size, stride, padding, bias=False), nn.BatchNorm2d(gives)
    )


class DiverseBranchBlock(nn.Module):
    """The four branches of Ding et al. (2021). Those of two steps pad first, so that they merge."""

    def __init__(self, takes: int, gives: int, stride: int = 1) -> None:
        super().__init__()
        self.wide = _conv_norm(takes, gives, 3, stride, padding=1)
        self.narrow = _conv_norm(takes, gives, 1, stride)
        self.deep = nn.Sequential(_conv_norm(takes, takes, 1), _conv_norm(takes, gives, 3, stride))
        self.pooled = nn.Sequential(
            _conv_norm(takes, gives, 1), nn.AvgPool2d(3, stride), nn.BatchNorm2d(gives)
        )

    def forward(self, x: Tensor) -> Tensor:
        padded = nn.functional.pad(x, [1] * 4)
        return (self.wide(x) + self.narrow(x) + self.deep(padded) + self.pooled(padded)).relu()


def vanilla_block(takes: int, gives: int, stride: int = 1) -> nn.Module:
    """Two layers around a LeakyReLU whose slope has reached 1, as in a trained VanillaNet."""
    first = _conv_norm(takes, gives, 3, stride, padding=1)
    return nn.Sequential(first, nn.LeakyReLU(1.0), _conv_norm(gives, gives, 1), nn.ReLU())


class SegFormer(nn.Module):
    """transformers' SegFormer-B0, for the 19 classes of Cityscapes."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        config = transformers.SegformerConfig(num_labels=19)
        self.net = transformers.SegformerForSemanticSegmentation(config)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x).logits


def _diverse_branches() -> nn.Module:
    layers = [_conv_norm(3, 64, 7, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2)]
    takes = 64
    for gives in 64, 64, 128, 128, 256, 256, 512:
        layers.append(DiverseBranchBlock(takes, gives, stride=gives // takes))
        takes = gives
    return nn.Sequential(*layers)


NETWORKS = {"SegFormer-B0": (SegFormer, 512), "Diverse-Branch-Blocks": (_diverse_branches, 224)}


def exported(name: str, folder: Path) -> Path:
    """The network as an ONNX file, which is made only once."""
    path = folder / f"{name}.onnx"
    if not path.exists():
        torch.manual_seed(0)
        build, side = NETWORKS[name]
        example = torch.randn(1, 3, side, side)
        torch.onnx.export(build().eval(), (example,), path, opset_version=17, dynamo=False)
    return path

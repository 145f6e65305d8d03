"""What the linter knows about the layers and models of PyTorch and the model zoos."""

import pytest

from tests.lint.support import findings, write

SCRIPT = """
import torch, timm, torchvision, transformers, pretrainedmodels, segmentation_models_pytorch
from torch import nn
from torchvision import models
import opaque
class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = {}
    def forward(self, x):
        return self.inner(x)
net = Holder()
net.load_state_dict(torch.load("net.pt"))
print(net(x).argmax())
"""
CERTAIN = [
    "nn.MultiheadAttention(8, 2, 0.1)",
    "nn.TransformerEncoderLayer(8, 2)",
    "nn.Transformer()",
    "nn.LSTM(8, 8, 2, dropout=0.1)",
    "nn.InstanceNorm2d(8, track_running_stats=True)",
    "nn.RReLU()",
    "models.get_model('resnet50')",
    "models.vgg11_bn().features",
    "models.resnet18().layer1",
    "models.feature_extraction.create_feature_extractor(models.resnet18(), ['layer1'])",
    "models.vit_b_16(dropout=0.1)",
    "timm.create_model('resnet18')",
    "timm.create_model('vit_base_patch16_224', drop_path_rate=0.1)",
    "timm.create_model(name)",
    "torch.hub.load('pytorch/vision', 'alexnet')",
    "torch.hub.load('facebookresearch/swav', 'resnet50')",
    "pretrainedmodels.xception()",
    "segmentation_models_pytorch.Unet()",
    "transformers.BertModel(config)",
    "opaque.DropPath(0.1)",
    "opaque.Block(dropout=0.1)",
]
GUESSED = [
    "nn.BatchNorm2d(8, momentum=1)",
    "models.resnet18(norm_layer=opaque.Norm)",
    "models.detection.FasterRCNN(backbone)",
    "timm.create_model('vit_base_r50_s16_224')",
    "timm.create_model('resnet50_gn')",
    "transformers.LlamaModel(config)",
    "opaque.Block()",
]
CLEAN = [
    "nn.MultiheadAttention(8, 2)",
    "nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, dropout=0.0), 2)",
    "nn.LSTM(8, 8, dropout=0.1)",
    "nn.InstanceNorm2d(8)",
    "nn.BatchNorm2d(8, track_running_stats=False)",
    "models.vgg11().features",
    "models.vit_b_16()",
    "timm.create_model('vit_base_patch16_224')",
    "transformers.BertModel.from_pretrained('bert-base-cased')",
    "opaque.FrozenBatchNorm2d(8)",
    "opaque.RMSNorm(8)",
]


@pytest.mark.parametrize(
    ("layer", "guesses"),
    [
        *((layer, [False]) for layer in CERTAIN),
        *((layer, [True]) for layer in GUESSED),
        *((layer, []) for layer in CLEAN),
    ],
)
def test_whether_a_layer_depends_on_the_mode(here, layer, guesses):
    write(here, "a.py", SCRIPT.format(layer))
    assert [found.get("guess", False) for found in findings("--strict")] == guesses

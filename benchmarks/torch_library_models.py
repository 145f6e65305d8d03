"""Small models from nine libraries, built from their configurations without a download."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

# The libraries read these as they are imported, which each builder does for itself.
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "0",
    "YOLO_VERBOSE": "0",
}
_SETTINGS = tempfile.TemporaryDirectory()
os.environ["YOLO_CONFIG_DIR"] = _SETTINGS.name


class Entry(NamedTuple):
    make: Callable[[], nn.Module]
    inputs: Callable[[], tuple[torch.Tensor, ...]]


def noise(*shape: int) -> Callable[[], tuple[torch.Tensor, ...]]:
    return lambda: (torch.rand(shape),)


def graph() -> tuple[torch.Tensor, ...]:
    nodes = int(torch.randint(20, 40, ()))
    return torch.randn(nodes, 12), torch.randint(nodes, (2, 4 * nodes))


def _ultralytics(name: str) -> nn.Module:
    from ultralytics import YOLO

    return YOLO(f"{name}.yaml").model


def _transformers(kind: str, settings: Callable[..., dict] = lambda _: {}) -> nn.Module:
    import transformers

    model = getattr(transformers, kind)
    return model(model.config_class(**settings(transformers)))


def _small_resnet(_transformers: object = None) -> dict:
    return {"depths": [1, 1, 1, 1], "hidden_sizes": [32, 64, 96, 128], "embedding_size": 16}


def _small_detr(transformers) -> dict:
    backbone = transformers.ResNetConfig(**_small_resnet(), out_features=["stage4"])
    return {
        "backbone_config": backbone,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "num_queries": 10,
    }


def _timm(name: str) -> nn.Module:
    import timm

    return timm.create_model(name)


def _torchvision(name: str, **settings: object) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name, **settings)


def _monai(kind: str, **settings: object) -> nn.Module:
    from monai.networks import nets

    return getattr(nets, kind)(spatial_dims=2, in_channels=1, out_channels=2, **settings)


def _smp(kind: str, encoder: str) -> nn.Module:
    import segmentation_models_pytorch as smp

    return getattr(smp, kind)(encoder, encoder_weights=None)


def _speechbrain(kind: str) -> nn.Module:
    from speechbrain.lobes.models import ECAPA_TDNN, Xvector

    if kind == "Xvector":
        return Xvector.Xvector(in_channels=24, tdnn_channels=[64, 64, 64, 64, 128], lin_neurons=32)
    return ECAPA_TDNN.ECAPA_TDNN(24, channels=[64, 64, 64, 64, 192], lin_neurons=32)


def _pyg(kind: str, **settings: object) -> nn.Module:
    import torch_geometric

    return getattr(torch_geometric.nn, kind)(12, 32, 3, 5, norm="batch_norm", **settings)


def _tabnet() -> nn.Module:
    from pytorch_tabnet.tab_network import TabNet

    return TabNet(
        12, 3, cat_idxs=[], cat_dims=[], cat_emb_dim=[], group_attention_matrix=torch.eye(12)
    )


_PHOTO = noise(2, 3, 64, 64)
MODELS: dict[str, Entry] = {}


def _add(library: str, make: Callable[..., nn.Module], name: str, inputs=_PHOTO, **settings):
    MODELS[f"{library}/{name}"] = Entry(partial(make, name, **settings), inputs)


for _name in "yolov5n", "yolov8n", "yolov8n-seg", "yolov9t", "yolov10n", "yolo11n":
    _add("ultralytics", _ultralytics, _name)

for _name, _settings in {
    "ResNetForImageClassification": _small_resnet,
    "RegNetForImageClassification": lambda _: {**_small_resnet(), "groups_width": 16},
    "MobileNetV2ForImageClassification": lambda _: {"depth_multiplier": 0.35},
    "MobileViTForImageClassification": lambda _: {},
    "DetrForObjectDetection": _small_detr,
}.items():
    _add("transformers", _transformers, _name, settings=_settings)

for _name in "ghostnet_050", "resnetv2_18", "efficientnet_b0":
    _add("timm", _timm, _name)
for _name in "mobileone_s0", "repghostnet_050", "repvit_m0_9", "fastvit_t8":
    _add("timm", _timm, _name)
for _name in "levit_128s", "efficientvit_m0":
    _add("timm", _timm, _name, noise(2, 3, 224, 224))

_add("torchvision", _torchvision, "resnet18")
_add("torchvision", _torchvision, "quantized_mobilenet_v2")
_add("torchvision", _torchvision, "lraspp_mobilenet_v3_large", weights_backbone=None)

_SCAN = noise(2, 1, 64, 64)
_LEVELS = {"channels": (8, 16, 32), "strides": (2, 2)}
_add("monai", _monai, "UNet", _SCAN, **_LEVELS, num_res_units=2, norm="batch")
_add("monai", _monai, "SegResNet", _SCAN, norm="batch")
_add("monai", _monai, "AttentionUnet", _SCAN, **_LEVELS)
_add("monai", _monai, "DenseNet", _SCAN, block_config=(2, 2, 2))

_add("smp", _smp, "Unet", encoder="resnet18")
_add("smp", _smp, "DeepLabV3Plus", encoder="mobilenet_v2")
_add("smp", _smp, "FPN", encoder="resnet18")
_add("smp", _smp, "Linknet", encoder="mobileone_s0")

for _name in "Xvector", "ECAPA_TDNN":
    _add("speechbrain", _speechbrain, _name, noise(4, 60, 24))

_add("pyg", _pyg, "GCN", graph)
_add("pyg", _pyg, "GAT", graph, heads=4)
_add("pyg", _pyg, "GraphSAGE", graph)
_add("pyg", _pyg, "GIN", graph)

MODELS["tabnet/TabNet"] = Entry(_tabnet, noise(32, 12))


@torch.no_grad()
def build(name: str, seed: int = 0) -> nn.Module:
    """The model in eval mode. Its BatchNorms have random γ and β, and have measured noise."""
    torch.manual_seed(seed)
    model = MODELS[name].make().eval()
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            # Zero heads and tiny layer scales would hide what comes before them.
            if parameter.abs().max() < 1e-4:
                parameter.normal_(0, 0.1)
    norms = [each for each in model.modules() if getattr(each, "running_var", None) is not None]
    for norm in norms:
        norm.weight.uniform_(0.3, 0.8)
        norm.weight[torch.rand(len(norm.weight)) < 0.05] *= -1
        norm.bias.normal_(0.3, 0.3)
    hooks = [norm.register_forward_pre_hook(_measure) for norm in norms]
    model(*MODELS[name].inputs())
    for hook in hooks:
        hook.remove()
    return model


def _measure(norm: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
    """Set a norm's statistics from its input. Unlike training mode, this works if it is frozen."""
    values = args[0].transpose(0, 1).flatten(1)
    norm.running_mean.copy_(values.mean(1))
    # The second term keeps the two values of a pooled map from giving a tiny variance.
    norm.running_var.copy_(values.var(1) + 0.1 * values.square().mean())

"""Models from torchvision, timm, transformers and their like: their layers, and the mode that they start in."""

from __future__ import annotations

import re

from bnfold.lint.flow import effects
from bnfold.lint.flow.machine import Machine
from bnfold.lint.flow.models import layers
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.operations import truth
from bnfold.lint.flow.values import Call, Constant, Risk, Thing, Usual, Value
from bnfold.lint.vocabulary import vocabulary

# Libraries whose `from_pretrained` does not call `eval()`.
_STAY_IN_TRAIN_MODE = ("efficientnet_pytorch.", "pytorch_pretrained_bert.")
_ZOOS = ("pretrainedmodels.", "timm.models.")
_SEGMENTERS = vocabulary(
    "Unet UnetPlusPlus MAnet Linknet FPN PSPNet DeepLabV3 DeepLabV3Plus PAN UPerNet"
)


def from_zoo(machine: Machine, path: str, name: str, call: Call) -> Thing | None:
    if (
        path.startswith("torchvision.models.")
        and "Weights" not in path
        and not name.startswith(("list_", "get_w"))
    ):
        if name in ("get_model", "create_feature_extractor", "IntermediateLayerGetter"):
            if parts := effects.models_in(call.positional[:1]):
                return effects.new_module(machine, call.site, Risk.NONE, parts)
            name = text_in(call.get(0, "name"))
        is_architecture = name in ("*", "") or layers.is_torchvision_architecture(name)
        if not is_architecture and name.islower():
            return None  # A helper such as `conv3x3`, or a method of a table of URLs.
        risk = layers.torchvision_risk(name, call) if is_architecture else Risk.UNKNOWN
        pretrained = is_pretrained(call) or truth(call.get(0)) is True
    elif path.startswith("timm.") and name == "create_model":
        name = text_in(call.get(0, "model_name"))
        risk, pretrained = (
            layers.timm_risk(name, call),
            is_pretrained(call) or truth(call.get(1)) is True,
        )
        if not name and layers.is_batch_norm_family(usual := usual_text(call.get(0, "model_name"))):
            name, risk = usual, Risk.KNOWN
        elif not name and not usual:
            risk = Risk.KNOWN  # Any architecture may be asked for.
    elif path == "torch.hub.load" and text_in(call.get(0, "repo_or_dir")).startswith(
        "pytorch/vision"
    ):
        name = text_in(call.get(1, "model"))
        risk, pretrained = layers.torchvision_risk(name, call), is_pretrained(call)
    elif path == "torch.hub.load" and layers.is_batch_norm_family(text_in(call.get(1, "model"))):
        risk, pretrained = Risk.KNOWN, truth(call.named.get("pretrained")) is not False
    elif name == "from_pretrained" and path.startswith(_STAY_IN_TRAIN_MODE):
        risk, pretrained, name = Risk.KNOWN, True, path.split(".")[-2]
    elif (
        path.startswith("transformers.")
        and name == "from_pretrained"
        and _is_model_class(path.split(".")[-2])
    ):
        return from_pretrained(machine, path.split(".")[-2], [], call)
    elif path.startswith("transformers.") and "Config" in path:
        config = Thing()
        config.family = usual_text(call.get(0)) or path.partition("Config")[0].rpartition(".")[2]
        config.attributes.update(call.named)
        return config
    elif path.startswith("transformers.") and (
        _is_model_class(name)
        or (name.endswith("from_config") and _is_model_class(path.split(".")[-2]))
    ):
        name = name if _is_model_class(name) else path.split(".")[-2]
        config = call.get(0, "config")
        risk, pretrained = layers.transformer_risk(name, getattr(config, "family", "")), False
        rates = [v for k, v in getattr(config, "attributes", {}).items() if "drop" in k]
        if rates and not any(getattr(rate, "value", True) for rate in rates):
            risk = min(risk, Risk.POSSIBLE)
    elif path.startswith("segmentation_models_pytorch.") and name in _SEGMENTERS:
        risk, pretrained = Risk.KNOWN, False
    elif layers.is_batch_norm_family(name) and (
        path.startswith(_ZOOS) or "pretrained" in call.named
    ):
        risk, pretrained = Risk.KNOWN, is_pretrained(call)
    else:
        return None
    model = effects.new_module(machine, call.site, risk, [], _layers_of(name))
    if path.startswith("transformers."):
        model.layer = f"the dropout of `{name}`"
    model.family = f"detection.{name}" if ".detection." in path else name
    if pretrained:
        effects.load_weights(machine, model, call.site)
    return model


def from_pretrained(machine: Machine, class_name: str, parts: list[Thing], call: Call) -> Thing:
    """Unlike the others, this gives a model in eval mode."""
    risk = (
        layers.transformer_risk(class_name, usual_text(call.get(0))) if class_name else Risk.UNKNOWN
    )
    model = effects.new_module(machine, call.site, risk, parts, f"the dropout of `{class_name}`")
    model.loaded = call.site
    machine.set_mode(model, Mode.EVAL, call.site).by_default = True
    return model


def _is_model_class(name: str) -> bool:
    return re.fullmatch(r"[A-Z]\w*(?:Model|For[A-Z]\w+)", name) is not None and not name.startswith(
        ("TF", "DataColl")
    )


def _layers_of(name: str) -> str:
    if layers.is_batch_norm_family(name) or name.endswith("_bn") or name in _SEGMENTERS:
        return f"the BatchNorm of `{name}`"
    return f"the BatchNorm or dropout of {f'`{name}`' if name.strip('*') else 'the architecture chosen'}"


def usual_text(value: Value | None) -> str:
    return (
        value.value if isinstance(value, Usual) and isinstance(value.value, str) else text_in(value)
    )


def text_in(value: Value | None) -> str:
    return value.value if isinstance(value, Constant) and isinstance(value.value, str) else ""


def is_pretrained(call: Call) -> bool:
    value = call.get(None, "pretrained", "weights", "checkpoint_path", "encoder_weights")
    return value is not None and truth(value) is not False

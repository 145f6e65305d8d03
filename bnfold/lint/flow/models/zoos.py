"""Models from torchvision, timm, transformers and their like: their risk, weights and first mode.

All of them start in train mode, except those from `from_pretrained`.
"""

import re

from bnfold.lint.flow import effects
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.models import layers
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.operations import models_in, string_in, truth
from bnfold.lint.flow.values import CallSite, Constant, Known, Object, Risk
from bnfold.lint.naming import word_set

# Libraries whose `from_pretrained` does not call `eval()`.
_STAY_IN_TRAIN_MODE = ("efficientnet_pytorch.", "pytorch_pretrained_bert.")
_TRANSFORMERS_MODEL = r"(?!TF|DataColl)[A-Z]\w*(?:Model|For[A-Z]\w+)"
_SEGMENTERS = word_set(
    "Unet UnetPlusPlus MAnet Linknet FPN PSPNet DeepLabV3 DeepLabV3Plus PAN UPerNet"
)


def call_zoo(interp: Interpreter, path: str, name: str, call: CallSite) -> Object | None:
    """What the function `name` at the dotted `path` builds, or None if it is not a zoo's."""
    if path.startswith("torchvision.models."):
        return _torchvision(interp, path, name, call)
    if path.startswith("transformers."):
        return _transformers(interp, path, name, call)
    if path.startswith("timm.") and name == "create_model":
        return _timm(interp, call)
    if path == "torch.hub.load":
        return _hub(interp, call)
    if name == "from_pretrained" and path.startswith(_STAY_IN_TRAIN_MODE):
        return _build(interp, call, path.split(".")[-2], Risk.KNOWN, pretrained=True)
    if path.startswith("segmentation_models_pytorch.") and name in _SEGMENTERS:
        return _build(interp, call, name, Risk.KNOWN, pretrained=False)
    is_zoo = path.startswith(("pretrainedmodels.", "timm.models.")) or "pretrained" in call.kwargs
    if is_zoo and layers.is_batch_norm_family(name):
        return _build(interp, call, name, Risk.KNOWN, is_pretrained(call))
    return None


def _build(interp: Interpreter, call: CallSite, name: str, risk: Risk, pretrained: bool) -> Object:
    layer = f"the BatchNorm or dropout of `{name}`"
    if name in ("", "*"):
        layer = "the BatchNorm or dropout of the chosen architecture"
    elif layers.is_batch_norm_family(name) or name.endswith("_bn") or name in _SEGMENTERS:
        layer = f"the BatchNorm of `{name}`"
    model = effects.new_module(interp, call.site, risk, [], layer)
    model.architecture = name
    if pretrained:
        effects.load_weights(interp, model, call.site)
    return model


def _torchvision(interp: Interpreter, path: str, name: str, call: CallSite) -> Object | None:
    if "Weights" in path or name.startswith(("list_", "get_w")):
        return None
    if name in ("create_feature_extractor", "IntermediateLayerGetter") and models_in(call.args):
        return effects.new_module(interp, call.site, Risk.NONE, models_in(call.args[:1]))
    if name == "get_model":
        name = string_in(call.get(0, "name"))
    if name in ("", "*") or layers.is_torchvision_architecture(name):
        risk = layers.torchvision_risk(name, call)
    elif name.islower():
        return None  # A helper such as `conv3x3`, or a method of a table of URLs.
    else:
        risk = Risk.UNKNOWN
    return _build(interp, call, name, risk, is_pretrained(call) or truth(call.get(0)) is True)


def _timm(interp: Interpreter, call: CallSite) -> Object:
    argument = call.get(0, "model_name")
    name = string_in(argument)
    risk = layers.timm_risk(name, call)
    if not name:
        risk = Risk.KNOWN  # Any architecture may be asked for.
    elif not isinstance(argument, Constant):
        risk = max(risk, Risk.UNKNOWN)  # This is only the default one.
    return _build(interp, call, name, risk, is_pretrained(call) or truth(call.get(1)) is True)


def _hub(interp: Interpreter, call: CallSite) -> Object | None:
    name = string_in(call.get(1, "model"))
    if string_in(call.get(0, "repo_or_dir")).startswith("pytorch/vision"):
        return _build(interp, call, name, layers.torchvision_risk(name, call), is_pretrained(call))
    if layers.is_batch_norm_family(name):
        pretrained = truth(call.kwargs.get("pretrained")) is not False
        return _build(interp, call, name, Risk.KNOWN, pretrained)
    return None


def _transformers(interp: Interpreter, path: str, name: str, call: CallSite) -> Object | None:
    class_name = name
    if name in ("from_pretrained", "from_config", "_from_config"):
        class_name = path.split(".")[-2]
    if class_name.endswith("Config"):
        config = Object()
        config.architecture = string_in(call.get(0)) or class_name.removeprefix("AutoConfig")
        config.attributes.update(call.kwargs)
        return config
    if not re.fullmatch(_TRANSFORMERS_MODEL, class_name):
        return None
    if name == "from_pretrained":
        return from_pretrained(interp, class_name, [], call)

    given = call.get(0, "config")
    config = given if isinstance(given, Object) else Object()
    risk = layers.transformers_risk(class_name, config.architecture)
    rates = [value for key, value in config.attributes.items() if "drop" in key]
    if rates and all(isinstance(rate, Known) and not rate.value for rate in rates):
        risk = min(risk, Risk.POSSIBLE)
    model = effects.new_module(interp, call.site, risk, [], f"the dropout of `{class_name}`")
    model.architecture = class_name
    return model


def from_pretrained(
    interp: Interpreter, class_name: str, children: list[Object], call: CallSite
) -> Object:
    """A model in eval mode. `class_name` is "" if it is not one of transformers."""
    risk = layers.transformers_risk(class_name, string_in(call.get(0)))
    model = effects.new_module(interp, call.site, risk, children, f"the dropout of `{class_name}`")
    model.loaded_at = call.site
    interp.set_mode(model, Mode.EVAL, call.site).by_library = True
    return model


def is_pretrained(call: CallSite) -> bool:
    value = call.get(None, "pretrained", "weights", "checkpoint_path", "encoder_weights")
    return value is not None and truth(value) is not False

"""What the linter knows about the layers of `torch.nn`, and about the models of the zoos.

Each builder takes a `CallSite`, a call with its evaluated arguments, and makes a module's abstract
`Object`. A bare `Object()` is an unknown value, and a `Default` a constant that a user may change.
Every model starts in train mode, except most of those from `from_pretrained`.

A module's `Risk` says how surely it runs a layer that depends on train or eval mode. In rising
order it is NONE (which is false), UNKNOWN if the layers are not known, POSSIBLE if a default
switches the layer off, or CERTAIN. With UNKNOWN or POSSIBLE, a wrong mode is usually only a guess,
which needs `--strict`.

An architecture that is picked at run time has the name "*" if it is looked up, as in
`models.__dict__[arch]()`, and "" if it is an unknown string, as in `create_model(arch)`.
"""

import re

from bnfold.lint.flow import effects
from bnfold.lint.flow.interpreter import Interpreter
from bnfold.lint.flow.modes import Mode
from bnfold.lint.flow.values import (
    CallSite,
    Constant,
    ConstantOrDefault,
    Container,
    Object,
    Risk,
    Text,
    Value,
    alternatives,
    known_truth,
    models_in,
    objects_in,
    string_in,
)
from bnfold.lint.naming import BUILDING, MODEL, word_set, words

# For layers whose name matches the key: the position and keyword of the argument that makes
# them depend on the mode, and its default.
_LAYERS = {
    "Dropout": (0, "p", 0.5),
    "BatchNorm": (4, "track_running_stats", True),
    "InstanceNorm": (4, "track_running_stats", False),
    "RNN": (6, "dropout", 0),
    "LSTM": (5, "dropout", 0),
    "GRU": (5, "dropout", 0),
    "MultiheadAttention": (2, "dropout", 0),
    "Transformer..coderLayer": (3, "dropout", 0.1),
    "Transformer$": (5, "dropout", 0.1),
    "RReLU": (1, "upper", 1 / 3),
}

_BATCH_NORM_FAMILIES = (
    r"(?i)res(?:2?net|next|nest)|(?:dense|mobile|efficient|ghost|reg|hr|shuffle|mnas|dark)net"
    r"|inception|xception|deeplab|repvgg"
)
# Members of those families that may have another norm or none, such as `resnet50_gn`.
_OTHER_NORM = r"(?:^|_)(?:nf|gn|evos|frn|bit)(?:_|\b)|resnetv2"
_OTHER_TORCHVISION = (
    r"alexnet|vgg|squeezenet|googlenet|convnext|swin|maxvit|vit_|mvit|r3d|mc3|r2plus1d|s3d|raft|ssd"
)
_DROPOUT_ONLY_IN_CLASSIFIER = r"(?:vgg|alexnet|squeezenet)(?!.*_bn$)"
# timm's architectures that have no BatchNorm, and whose dropout rates all default to zero.
_PLAIN_TIMM = (
    r"(?!.*(?:_r50|_r26|resnet|mci))"
    r"(?:vit_(?:tiny|small|base|large|huge)|deit|beit|convnext|(?:mixer|resmlp|gmlp|cait|eva02)_)"
)
_SEGMENTERS = word_set(
    "Unet UnetPlusPlus MAnet Linknet FPN PSPNet DeepLabV3 DeepLabV3Plus PAN UPerNet"
)
# Libraries whose `from_pretrained` does not call `eval()`.
_STAY_IN_TRAIN_MODE = ("efficientnet_pytorch.", "pytorch_pretrained_bert.")
_TRANSFORMERS_MODEL = r"(?!TF|DataColl)[A-Z]\w*(?:Model|For[A-Z]\w+)"
# The families in transformers whose default configuration has dropout, and the tasks they serve.
_DROPOUT_FAMILIES = (
    r"(?i)(?<!al)(?<!modern)bert|gpt-?2|t5|bart|electra|xlnet|xlm|marian|pegasus|wav2vec|mpnet"
)
_ENCODER_TASKS = r"(?:SequenceClassification|QuestionAnswering|MaskedLM|Seq2SeqLM|MultipleChoice)$"

# Words in the names of callables whose code the linter does not read. `_PLAIN` suggests a result
# that ignores the mode, and `_BLOCK` one that may hold any layer. MODEL has words such as "net".
_PLAIN = word_set(
    "linear dense embedding embeddings pool pooling rearrange reduce reshape flatten identity "
    "activation act relu gelu swish mish softmax loss error exception warning parameter config "
    "logger path dict list tensor variable upsample pad padding normal categorical spectrogram crf"
)
_PLAIN_CLASS = r"(?:Layer|Group|RMS|Instance)Norm|Conv(?:[12]d)?$"
_BLOCK = MODEL | word_set("res vgg dense mobile efficient inception unet norm bn block layer head")


def build_torch_module(interp: Interpreter, name: str, call: CallSite) -> Object:
    """`nn.Name(...)`, a layer or a container. The modules among its arguments are its children."""
    is_container = name in ("Sequential", "ModuleList", "ModuleDict")
    children = [obj for obj in objects_in(call.values) if obj.is_module or is_container]
    layer: Text = [f"`{name}` at ", call.site]
    module = effects.new_module(interp, call.site, _torch_layer_risk(name, call), children, layer)
    module.is_leaf_layer = not children
    # If all the children are known in order, `net[0]` can give the right one.
    listed: Value | None = Container(call.args, is_complete=not call.has_unknown_args)
    if name == "ModuleList":
        listed = call.get(0)
    is_known = isinstance(listed, Container) and listed.is_complete and listed.values == children
    if is_container and is_known:
        module.ordered_children = Container(children)
    return module


def _torch_layer_risk(name: str, call: CallSite) -> Risk:
    kind = next((kind for kind in _LAYERS if re.search(kind, name)), None)
    if kind is None:
        return Risk.NONE
    position, keyword, default = _LAYERS[kind]
    risk = _risk_unless_off(call.get(position, keyword) or Constant(default))
    momentum = call.get(2, "momentum")
    if kind == "BatchNorm" and isinstance(momentum, ConstantOrDefault) and momentum.value == 1:
        return min(risk, Risk.POSSIBLE)  # Its running statistics are only the last batch's.
    depth = call.get(2, "num_layers") or (Object() if call.has_unknown_args else Constant(1))
    if kind in ("RNN", "LSTM", "GRU") and isinstance(depth, ConstantOrDefault) and depth.value == 1:
        # Dropout comes between the layers, so a single layer has none.
        return min(risk, Risk.NONE if isinstance(depth, Constant) else Risk.POSSIBLE)
    return risk


def opaque_layer_risk(name: str, call: CallSite) -> Risk:
    """Guess the risk of what an unread callable returns in a module's `__init__`, by its name."""
    found = words(name)  # {"drop", "path"} for `DropPath`.
    is_two_words = {"batch", "norm"} <= found or {"drop", "path"} <= found
    if found & {"dropout", "bn", "abn", "batchnorm"} or is_two_words:
        rate = call.get(0, "p") or call.kwargs.get("drop_prob") or Object()
        return Risk.NONE if "frozen" in found else _risk_unless_off(rate)
    risk = _dropout_argument_risk(call)
    if risk or re.search(_PLAIN_CLASS, name) or (found & _PLAIN and not found & MODEL):
        return risk  # `Attention(drop=0.1)`, or a layer without a mode such as `RMSNorm(8)`.
    # `Stem()`, `conv_block()` and `make_stage()` may hold any layer. `get_size()` holds none.
    if not name or name[0].isupper() or found & _BLOCK or (found & BUILDING and "get" not in found):
        return Risk.UNKNOWN
    return Risk.NONE


def _dropout_argument_risk(call: CallSite) -> Risk:
    rates = [rate for name, rate in call.kwargs.items() if "drop" in name and name != "drop_last"]
    return max(map(_risk_unless_off, rates), default=Risk.NONE)


def _risk_unless_off(rate_or_flag: Value) -> Risk:
    """NONE for a constant 0 or False, POSSIBLE if that is only a default, and else CERTAIN."""
    values = alternatives(rate_or_flag)
    if not all(isinstance(value, ConstantOrDefault) and not value.value for value in values):
        return Risk.CERTAIN
    return Risk.NONE if all(isinstance(value, Constant) for value in values) else Risk.POSSIBLE


def is_batch_norm_family(name: str) -> bool:
    return bool(re.search(_BATCH_NORM_FAMILIES, name)) and not re.search(_OTHER_NORM, name)


def is_pretrained(call: CallSite) -> bool:
    """Whether a keyword may ask for trained weights."""
    keywords = call.kwargs.keys() & {"pretrained", "weights", "checkpoint_path", "encoder_weights"}
    return any(known_truth(call.kwargs[keyword]) is not False for keyword in keywords)


def call_zoo(interp: Interpreter, path: str, name: str, call: CallSite) -> Object | None:
    """What the function `name` at the dotted `path` builds, or None if it is not a zoo's."""
    if path.startswith("torchvision.models."):
        return _torchvision(interp, path, name, call)
    if path.startswith("transformers."):
        return _transformers(interp, path, name, call)
    if path.startswith("timm.") and name == "create_model":
        return _timm(interp, call)
    if name == "from_pretrained" and path.startswith(_STAY_IN_TRAIN_MODE):
        return _build(interp, call, path.split(".")[-2], Risk.CERTAIN, pretrained=True)
    if path.startswith("segmentation_models_pytorch.") and name in _SEGMENTERS:
        return _build(interp, call, name, Risk.CERTAIN, pretrained=False)
    is_zoo = path.startswith(("pretrainedmodels.", "timm.models.")) or "pretrained" in call.kwargs
    if is_zoo and is_batch_norm_family(name):
        return _build(interp, call, name, Risk.CERTAIN, is_pretrained(call))
    return None


def _build(interp: Interpreter, call: CallSite, name: str, risk: Risk, pretrained: bool) -> Object:
    """Make the model of a zoo's architecture `name`, whose layers are not listed one by one."""
    layer = f"the BatchNorm or dropout of `{name}`"
    if name in ("", "*"):
        layer = "the BatchNorm or dropout of the chosen architecture"
    elif is_batch_norm_family(name) or name.endswith("_bn") or name in _SEGMENTERS:
        layer = f"the BatchNorm of `{name}`"
    model = effects.new_module(interp, call.site, risk, [], [layer])
    model.architecture = name
    if re.match(_DROPOUT_ONLY_IN_CLASSIFIER, name):
        # Give it two children, so that `vgg.features` has no risk. A new module becomes a child
        # of the one that is being constructed.
        model.risk = Risk.NONE
        interp.constructing.append(model)
        model.attributes["features"] = effects.new_module(interp, call.site, Risk.NONE, [])
        model.attributes["classifier"] = effects.new_module(interp, call.site, risk, [], [layer])
        interp.constructing.pop()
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
    is_known = name in ("", "*") or is_batch_norm_family(name) or re.match(_OTHER_TORCHVISION, name)
    if name.islower() and not is_known:
        return None  # A helper such as `conv3x3`, or a method of a table of URLs.
    # A `norm_layer` argument may replace the BatchNorm.
    risk = Risk.CERTAIN if is_known and "norm_layer" not in call.kwargs else Risk.UNKNOWN
    if name.startswith("vit_"):  # It has no BatchNorm, and its dropout rates default to zero.
        risk = _dropout_argument_risk(call)
    pretrained = is_pretrained(call) or known_truth(call.get(0)) is True  # `resnet18(True)`
    return _build(interp, call, name, risk, pretrained)


def _timm(interp: Interpreter, call: CallSite) -> Object:
    argument = call.get(0, "model_name")
    name = string_in(argument)
    risk = _dropout_argument_risk(call)
    if not name or is_batch_norm_family(name):  # Without a name, any may be asked for.
        risk = Risk.CERTAIN
    elif not (re.match(_PLAIN_TIMM, name) and isinstance(argument, Constant)):
        risk = max(risk, Risk.UNKNOWN)
    pretrained = is_pretrained(call) or known_truth(call.get(1)) is True  # Its second parameter.
    return _build(interp, call, name, risk, pretrained)


def load_from_hub(interp: Interpreter, call: CallSite) -> Object | None:
    name = string_in(call.get(1, "model"))
    if string_in(call.get(0, "repo_or_dir")).startswith("pytorch/vision"):
        return _torchvision(interp, "", name, call)
    if is_batch_norm_family(name):
        pretrained = known_truth(call.kwargs.get("pretrained")) is not False
        return _build(interp, call, name, Risk.CERTAIN, pretrained)
    return None


def _transformers(interp: Interpreter, path: str, name: str, call: CallSite) -> Object | None:
    class_name = name
    if name in ("from_pretrained", "from_config", "_from_config"):
        class_name = path.split(".")[-2]
    if class_name.endswith("Config"):
        config = Object()
        # Keep the checkpoint's name, or else the class's, since either gives the model's family.
        config.architecture = string_in(call.get(0)) or class_name.removeprefix("AutoConfig")
        config.attributes.update(call.kwargs)
        return config
    if not re.fullmatch(_TRANSFORMERS_MODEL, class_name):
        return None
    if name == "from_pretrained":
        return from_pretrained(interp, class_name, [], call)

    # `BertModel(config)` and `from_config` give train mode. The config may set the rates to zero.
    given = call.get(0, "config")
    config = given if isinstance(given, Object) else Object()
    risk = _transformers_risk(class_name, config.architecture)
    rates = [value for key, value in config.attributes.items() if "drop" in key]
    if rates and max(map(_risk_unless_off, rates)) is not Risk.CERTAIN:
        risk = min(risk, Risk.POSSIBLE)
    model = effects.new_module(interp, call.site, risk, [], [f"the dropout of `{class_name}`"])
    model.architecture = class_name
    return model


def from_pretrained(
    interp: Interpreter, class_name: str, children: list[Object], call: CallSite
) -> Object:
    """A model in eval mode. `class_name` is "" if it is not one of transformers."""
    risk = _transformers_risk(class_name, string_in(call.get(0)))
    layer: Text = [f"the dropout of `{class_name}` at ", call.site]
    model = effects.new_module(interp, call.site, risk, children, layer)
    model.own_load_site = call.site  # This tells the rules that it has trained weights.
    switch = interp.set_mode(model, Mode.EVAL, call.site)
    switch.by_library = True  # So training in this mode is not blamed on a leftover `eval()`.
    return model


def _transformers_risk(class_name: str, checkpoint: str) -> Risk:
    """The risk of a model in transformers, whose configuration sets the dropout rates."""
    family = class_name.partition("For")[0]
    if class_name.startswith("Auto"):
        family = checkpoint.rpartition("/")[2]
    if re.search(_DROPOUT_FAMILIES, family) or class_name.endswith("ForTokenClassification"):
        return Risk.CERTAIN
    if not family and re.search(_ENCODER_TASKS, class_name):
        # Any checkpoint may be asked for, and most for these tasks have dropout.
        return Risk.CERTAIN
    return Risk.UNKNOWN

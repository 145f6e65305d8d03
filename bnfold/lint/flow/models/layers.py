"""Which layers and architectures of the libraries depend on the mode, given their arguments."""

import re
from functools import lru_cache

from bnfold.lint.flow.values import CallSite, Constant, Default, Known, Object, OneOf, Risk, Value
from bnfold.lint.naming import BUILDING, MODEL, word_set, words

_BATCH_NORM_FAMILIES = word_set(
    "resnet resnext resnest res2net densenet mobilenet efficientnet ghostnet inception xception "
    "deeplab regnet hrnet shufflenet mnasnet repvgg darknet"
)
_OTHER_NORM = r"(?:^|_)(?:nf|gn|evos|frn|bit)(?:_|\b)|resnetv2"
_OTHER_TORCHVISION = (
    r"alexnet|vgg|squeezenet|googlenet|convnext|swin|maxvit|vit_|mvit|r3d|mc3|r2plus1d|s3d|raft|ssd"
)
# timm's architectures that have no BatchNorm, and whose dropout rates all default to zero.
_PLAIN_TIMM = (
    r"vit_(?:tiny|small|base|large|huge)|deit|beit|convnext|(?:mixer|resmlp|gmlp|cait|eva02)_"
)
_TIMM_HYBRID = r"_r50|_r26|resnet|mci"
# The families in transformers whose default configuration has dropout, and the tasks they serve.
_DROPOUT_FAMILIES = (
    r"(?i)(?<!al)(?<!modern)bert|gpt-?2|t5|bart|electra|xlnet|xlm|marian|pegasus|wav2vec|mpnet"
)
_ENCODER_TASKS = r"(?:SequenceClassification|QuestionAnswering|MaskedLM|Seq2SeqLM|MultipleChoice)$"

# Words for opaque callables: those without a mode, and those that may hold any layer.
_PLAIN = word_set(
    "linear dense embedding embeddings pool pooling rearrange reduce reshape flatten identity "
    "activation act relu gelu swish mish softmax loss error exception warning parameter config "
    "logger path dict list tensor variable upsample pad padding normal categorical spectrogram crf"
)
_PLAIN_CLASS = r"(?:Layer|Group|RMS|Instance)Norm|Conv(?:[12]d)?$"
_BLOCK = MODEL | word_set("res vgg dense mobile efficient inception unet norm bn block layer head")


def is_module_name(name: str) -> bool:
    """Whether a name in `torch.nn` is that of a module class."""
    return name[:1].isupper() and not name.startswith(("Parameter", "Buffer", "Uninitialized"))


def torch_layer_risk(name: str, call: CallSite) -> Risk:
    """The risk of a layer of `torch.nn`. The numbers are the positions of its arguments."""
    if "Dropout" in name:
        return _risk_unless_off(call.get(0, "p"))
    if "BatchNorm" in name:
        risk = _risk_unless_off(call.get(4, "track_running_stats"))
        momentum = call.get(2, "momentum")
        if isinstance(momentum, Known) and momentum.value == 1:
            return min(risk, Risk.POSSIBLE)  # It keeps one batch's statistics, so not for use.
        return risk
    if "InstanceNorm" in name:
        return _risk_if_on(call.get(4, "track_running_stats"))
    if name in ("RNN", "LSTM", "GRU"):
        # Dropout comes between the layers, so a single layer has none.
        risk = _risk_if_on(call.get(6 if name == "RNN" else 5, "dropout"))
        depth = call.get(2, "num_layers") or (Object() if call.has_star else Constant(1))
        if isinstance(depth, Known) and depth.value == 1:
            return min(risk, Risk.POSSIBLE if isinstance(depth, Default) else Risk.NONE)
        return risk
    if name == "MultiheadAttention":
        return _risk_if_on(call.get(2, "dropout"))
    if name == "Transformer":
        return _risk_unless_off(call.get(5, "dropout"))
    if name in ("TransformerEncoderLayer", "TransformerDecoderLayer"):
        return _risk_unless_off(call.get(3, "dropout"))
    return Risk.KNOWN if name == "RReLU" else Risk.NONE


@lru_cache(maxsize=4096)
def is_batch_norm_family(name: str) -> bool:
    has_family = any(family in name.lower() for family in _BATCH_NORM_FAMILIES)
    return has_family and not re.search(_OTHER_NORM, name)


def is_torchvision_architecture(name: str) -> bool:
    return is_batch_norm_family(name) or bool(re.match(_OTHER_TORCHVISION, name))


def torchvision_risk(name: str, call: CallSite) -> Risk:
    if name.startswith("vit_") and not _dropout_argument_risk(call):
        return Risk.NONE
    return Risk.UNKNOWN if "norm_layer" in call.kwargs else Risk.KNOWN


def timm_risk(name: str, call: CallSite) -> Risk:
    if is_batch_norm_family(name):
        return Risk.KNOWN
    risk = _dropout_argument_risk(call)
    if not risk and re.match(_PLAIN_TIMM, name) and not re.search(_TIMM_HYBRID, name):
        return Risk.NONE
    return max(risk, Risk.UNKNOWN)


def transformers_risk(class_name: str, checkpoint: str) -> Risk:
    """The risk of a model in transformers, whose configuration sets the dropout rates."""
    family = class_name.partition("For")[0]
    if class_name.startswith("Auto"):
        family = checkpoint.rpartition("/")[2]
    if re.search(_DROPOUT_FAMILIES, family) or class_name.endswith("ForTokenClassification"):
        return Risk.KNOWN
    if not family and re.search(_ENCODER_TASKS, class_name):
        return Risk.KNOWN  # Any checkpoint may be asked for, and most for these tasks have dropout.
    return Risk.UNKNOWN


def has_plain_features(model: Object) -> bool:
    """Whether only the classifier depends on the mode, and `.features` does not, as in VGG."""
    name = model.architecture
    return name.startswith(("vgg", "alexnet", "squeezenet")) and not name.endswith("_bn")


def opaque_layer_risk(name: str, call: CallSite) -> Risk:
    """The risk of whatever an opaque callable returns while a module is being built."""
    found = words(name)
    is_two_words = {"batch", "norm"} <= found or {"drop", "path"} <= found
    if found & {"dropout", "bn", "abn", "batchnorm"} or is_two_words:
        return Risk.NONE if "frozen" in found else _risk_unless_off(call.get(0, "p", "drop_prob"))
    risk = _dropout_argument_risk(call)
    if risk:
        return risk
    if re.search(_PLAIN_CLASS, name) or (found & _PLAIN and not found & MODEL):
        return Risk.NONE
    if not name or name[0].isupper() or found & _BLOCK or (found & BUILDING and "get" not in found):
        return Risk.UNKNOWN
    return Risk.NONE


def _dropout_argument_risk(call: CallSite) -> Risk:
    rates = [rate for name, rate in call.kwargs.items() if "drop" in name and name != "drop_last"]
    return max(map(_risk_if_on, rates), default=Risk.NONE)


def _risk_unless_off(argument: Value | None) -> Risk:
    """The risk from a rate or flag that is on if it is left out."""
    if isinstance(argument, OneOf):
        return max(map(_risk_unless_off, argument.values))
    if isinstance(argument, Known) and not argument.value:
        return Risk.NONE if isinstance(argument, Constant) else Risk.POSSIBLE
    return Risk.KNOWN


def _risk_if_on(argument: Value | None) -> Risk:
    """The risk from a rate or flag that is off if it is left out."""
    return Risk.NONE if argument is None else _risk_unless_off(argument)

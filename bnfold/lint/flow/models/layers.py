"""Which of the libraries' layers and architectures depend on the mode."""

from __future__ import annotations

import re
from functools import lru_cache

from bnfold.lint.flow.values import Call, Choice, Constant, Risk, Usual, Value
from bnfold.lint.vocabulary import BUILDING, MODEL, vocabulary, words

_TRANSFORMER_STACKS = ("TransformerEncoder", "TransformerDecoder")
_NOT_LAYERS = ("Parameter", "Buffer", "Uninitialized")

# Architectures that have no BatchNorm, and whose dropout rates all default to zero.
_PLAIN_TORCHVISION = ("vit_",)
_PLAIN_TIMM = tuple(
    vocabulary(
        "vit_tiny vit_small vit_base vit_large vit_huge deit beit convnext mixer_ resmlp_ gmlp_ cait_ eva02_"
    )
)
_BATCH_NORM_FAMILIES = vocabulary(
    "resnet resnext resnest res2net densenet mobilenet efficientnet ghostnet inception xception deeplab regnet hrnet "
    "shufflenet mnasnet repvgg darknet"
)
_OTHER_TORCHVISION = tuple(
    vocabulary(
        "alexnet vgg squeezenet googlenet convnext swin maxvit vit_ mvit r3d mc3 r2plus1d s3d raft ssd"
    )
)
# Those of the transformers library whose default configuration has dropout.
_DROPOUT_FAMILIES = re.compile(
    r"(?i)(?<!al)(?<!modern)bert|gpt-?2|t5|bart|electra|xlnet|xlm|marian|pegasus|wav2vec|mpnet"
)
# Tasks that those families serve, for when any checkpoint may be asked for.
_ENCODER_TASKS = (
    "SequenceClassification",
    "QuestionAnswering",
    "MaskedLM",
    "Seq2SeqLM",
    "MultipleChoice",
)

_PLAIN_LAYER = vocabulary(
    "linear dense embedding embeddings pool pooling rearrange reduce reshape flatten identity activation act relu "
    "gelu swish mish softmax loss error exception warning parameter config logger path dict list tensor variable "
    "upsample pad padding normal categorical spectrogram crf"
)
_BACKBONE = MODEL | vocabulary(
    "res vgg dense mobile efficient inception unet norm bn block layer head"
)


def is_layer_name(name: str) -> bool:
    return name[:1].isupper() and not name.startswith(_NOT_LAYERS)


def torch_layer_risk(name: str, call: Call) -> Risk:
    if "Dropout" in name:
        return _unless_off(call.get(0, "p"))
    if "BatchNorm" in name:
        # With momentum 1 the statistics are those of the last batch alone, so they are not meant for use.
        keeps_last_batch = getattr(call.get(2, "momentum"), "value", None) == 1
        return min(
            Risk.POSSIBLE if keeps_last_batch else Risk.KNOWN,
            _unless_off(call.get(4, "track_running_stats")),
        )
    if "InstanceNorm" in name:
        return _if_on(call.get(4, "track_running_stats"))
    if name in ("RNN", "LSTM", "GRU"):
        layers = call.get(2, "num_layers")
        single = (layers is None and not call.is_open) or (
            isinstance(layers, Constant) and layers.value == 1
        )
        most = Risk.POSSIBLE if isinstance(layers, Usual) and layers.value == 1 else Risk.KNOWN
        return (
            Risk.NONE
            if single
            else min(most, _if_on(call.get(6 if name == "RNN" else 5, "dropout")))
        )
    if name == "MultiheadAttention":
        return _if_on(call.get(2, "dropout"))
    if name.startswith("Transformer") and name not in _TRANSFORMER_STACKS:
        return _unless_off(call.get(5 if name == "Transformer" else 3, "dropout"))
    return Risk.KNOWN if name == "RReLU" else Risk.NONE


def is_torchvision_architecture(name: str) -> bool:
    return is_batch_norm_family(name) or name.startswith(_OTHER_TORCHVISION)


def torchvision_risk(name: str, call: Call) -> Risk:
    if name.startswith(_PLAIN_TORCHVISION) and not _asks_for_dropout(call):
        return Risk.NONE
    return Risk.UNKNOWN if "norm_layer" in call.named else Risk.KNOWN


def timm_risk(name: str, call: Call) -> Risk:
    is_hybrid = "_r50" in name or "_r26" in name or "resnet" in name or "mci" in name
    if name.startswith(_PLAIN_TIMM) and not is_hybrid and not _asks_for_dropout(call):
        return Risk.NONE
    return Risk.KNOWN if is_batch_norm_family(name) else max(Risk.UNKNOWN, _asks_for_dropout(call))


def transformer_risk(class_name: str, checkpoint: str) -> Risk:
    """For a model of the transformers library, whose configuration sets the dropout rates."""
    family = (
        class_name.partition("For")[0]
        if not class_name.startswith("Auto")
        else checkpoint.rpartition("/")[2]
    )
    is_any_encoder = not family and class_name.endswith(_ENCODER_TASKS)
    if (
        _DROPOUT_FAMILIES.search(family)
        or is_any_encoder
        or class_name.endswith("ForTokenClassification")
    ):
        return Risk.KNOWN
    return Risk.UNKNOWN


@lru_cache(maxsize=4096)
def is_batch_norm_family(name: str) -> bool:
    has_other_norm = re.search(r"(?:^|_)(?:nf|gn|evos|frn|bit)(?:_|\b)|resnetv2", name)
    return not has_other_norm and any(family in name.lower() for family in _BATCH_NORM_FAMILIES)


def has_plain_features(family: str) -> bool:
    """Whether all that depends on the mode is in the classifier, so that `.features` has none of it."""
    return family.startswith(("vgg", "alexnet", "squeezenet")) and not family.endswith("_bn")


def unseen_layer_risk(name: str, call: Call) -> Risk:
    """For a callable that is not on disk, used while a module is being built."""
    found = words(name)
    if (
        found & {"dropout", "bn", "abn", "batchnorm"}
        or {"batch", "norm"} <= found
        or {"drop", "path"} <= found
    ):
        return Risk.NONE if "frozen" in found else _unless_off(call.get(0, "p", "drop_prob"))
    if risk := _asks_for_dropout(call):
        return risk
    is_plain_norm = (
        "norm" in found and found & {"layer", "group", "rms", "instance"} and name[:1].isupper()
    )
    if (
        is_plain_norm
        or (found & _PLAIN_LAYER and not found & MODEL)
        or name.endswith(("Conv", "Conv1d", "Conv2d"))
    ):
        return Risk.NONE
    builds = name[:1].isupper() or found & _BACKBONE or (found & BUILDING and "get" not in found)
    return Risk.UNKNOWN if builds or not name else Risk.NONE


def _asks_for_dropout(call: Call) -> Risk:
    rates = [value for name, value in call.named.items() if "drop" in name and "last" not in name]
    return max(map(_if_on, rates), default=Risk.NONE)


def _unless_off(value: Value | None) -> Risk:
    if isinstance(value, Choice):
        return max(map(_unless_off, value.options))
    if isinstance(value, Constant | Usual) and not value.value:
        return Risk.NONE if isinstance(value, Constant) else Risk.POSSIBLE
    return Risk.KNOWN


def _if_on(value: Value | None) -> Risk:
    return Risk.NONE if value is None else _unless_off(value)

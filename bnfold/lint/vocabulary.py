"""What names suggest. Dataflow finds a model's mode; names say what unseen code is for, and what is deliberate."""

from __future__ import annotations

import ast
import re
from functools import lru_cache

from bnfold.lint.source import walk

Words = frozenset[str]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_GLUED_SUFFIXES = ("dataloader", "loader", "dataset", "data", "set", "iter", "model", "net")


def vocabulary(text: str) -> Words:
    return frozenset(text.split())


MODEL = vocabulary(
    "model models net nets network module backbone encoder decoder classifier generator discriminator extractor "
    "detector cnn rnn lstm transformer bert teacher student segmenter embedder"
)
WHOLE_MODEL = vocabulary("model models net nets network classifier cnn backbone")
HELD_OUT = vocabulary("val valid validation test testing eval dev heldout holdout")
EVALUATION = HELD_OUT | vocabulary(
    "validate validating validator evaluate evaluating evaluation evaluator tester predict prediction predictions "
    "predicting predictor infer inference accuracy acc score perplexity decision estimate"
)
SCORING_A_SPLIT = HELD_OUT | vocabulary("validate evaluate evaluation accuracy")
RESULTS = vocabulary(
    "loss acc accuracy pred preds prediction predictions output outputs logits auc mse rmse"
)
SERVING = EVALUATION | vocabulary(
    "detect classify recognize extract embed demo transcribe translate serve segment"
)
TRAINING = vocabulary("train training fit finetune")
LOADING = vocabulary("load restore resume reload checkpointer")
BUILDING = vocabulary("build create make get define construct")
DRIVERS = vocabulary(
    "pipeline predictor trainer tester evaluator runner solver engine handler service inferencer"
)
OPTIMIZER = vocabulary("optimizer optimizers optimiser optim opt adam adamw sgd rmsprop scaler")
SCORING = vocabulary(
    "criterion criteria loss losses metric metrics fid ssim lpips transform transforms processor preprocessor tokenizer"
)
GENERATOR = vocabulary("generator gen g netg gan")
ADVERSARY = vocabulary("discriminator disc dis d netd critic")
REINFORCEMENT = vocabulary("actor critic policy q qf dqn qnetwork agent act action target")
PICTURES = vocabulary("image images img grid imshow imsave sample samples")
_ABOUT_A_MODEL = vocabulary("load save path dir name type config cfg args kwargs cls class")

# An unseen helper with one of these in its name may well switch the mode of a model that it is given.
MODE_CHANGING = vocabulary(
    "freeze frozen mode prepare setup run fuse deploy optimize quantize export convert pipeline wrap wrapper trainer "
    "runner engine learner cam profile flops complexity benchmark attack switch"
).union(EVALUATION, TRAINING)

# Train mode without training, on purpose.
DELIBERATE = vocabulary(
    "mc mcd mcdropout monte montecarlo bayes bayesian uncertainty stochastic dropout bn batchnorm adabn calibrate "
    "recalibrate calibration tent adapt adaptation ttt maml swa shape metadata"
)
ALWAYS_ON_DROPOUT = vocabulary(
    "mc mcd mcdropout monte montecarlo bayes bayesian uncertainty prenet always permanent"
)


@lru_cache(maxsize=8192)
def words(name: str) -> Words:
    """`valLoader`, `val_loader` and `valloader` all hold "val" and "loader"."""
    found = {word.lower() for word in _WORD.findall(name)}
    for word in list(found):
        if word.endswith(_GLUED_SUFFIXES):
            suffix = next(suffix for suffix in _GLUED_SUFFIXES if word.endswith(suffix))
            found |= {word.removesuffix(suffix), suffix}
    return frozenset(found)


@lru_cache(maxsize=8192)
def is_model_name(name: str) -> bool:
    """Whether a name suggests a model. `model_path` and `build_model` do not."""
    found = words(name)
    return bool(found & MODEL) and found.isdisjoint(SCORING | BUILDING | _ABOUT_A_MODEL)


def words_in(*nodes: ast.AST) -> Words:
    found: set[str] = set()
    for node in walk(*nodes):
        if isinstance(node, ast.Name):
            found |= words(node.id)
        elif isinstance(node, ast.Attribute):
            found |= words(node.attr)
        elif (
            isinstance(node, ast.Constant)
            and isinstance(node.value, str)
            and node.value.isidentifier()
        ):
            found |= words(node.value)
    return frozenset(found)


def last_name(node: ast.AST) -> str:
    """`net` for `self.net`, `self.net[0]` and `self.net()`."""
    while type(node) is ast.Subscript or type(node) is ast.Call:
        node = node.value if isinstance(node, ast.Subscript) else node.func
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""

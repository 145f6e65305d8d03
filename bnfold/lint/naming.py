"""What the words in a name suggest to the linter.

The linter finds a model's train or eval mode by following the code. It uses names to guess the
rest: which objects are models, what a function does if its source cannot be read, and which uses of
train mode are deliberate. A name matches a list if it holds one of the list's words:

    words("valLoader") & HELD_OUT == {"val"}
"""

import ast
import re
from functools import lru_cache

from bnfold.lint.source import walk

Words = frozenset[str]

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_GLUED_SUFFIXES = ("dataloader", "loader", "dataset", "data", "set", "iter", "model", "net")


def word_set(text: str) -> Words:
    return frozenset(text.split())


MODEL = word_set(
    "model models net nets network module backbone encoder decoder classifier generator "
    "discriminator extractor detector cnn rnn lstm transformer bert teacher student segmenter "
    "embedder"
)
WHOLE_MODEL = word_set("model models net nets network classifier cnn backbone")  # Not mere parts.
HELD_OUT = word_set("val valid validation test testing eval dev heldout holdout")
# Functions that score a model or predict with it. SERVING adds those that apply it to a task.
EVALUATION = HELD_OUT | word_set(
    "validate validating validator evaluate evaluating evaluation evaluator tester predict "
    "prediction predictions predicting predictor infer inference accuracy acc score perplexity "
    "decision estimate"
)
SERVING = EVALUATION | word_set(
    "detect classify recognize extract embed demo transcribe translate serve segment"
)
# What a loop over batches iterates over.
DATA = word_set(
    "loader dataloader iterator iter batches dataset loaders dataloaders dl bar pbar tqdm"
)
TRAINING = word_set("train training fit finetune")
LOADING = word_set("load restore resume reload checkpointer")
BUILDING = word_set("build create make get define construct")
OPTIMIZER = word_set("optimizer optimizers optimiser optim opt adam adamw sgd rmsprop scaler")
# Variables that hold a model's output or score.
RESULTS = word_set(
    "loss acc accuracy pred preds prediction predictions output outputs logits auc mse rmse"
)
# Classes that run a model without being one.
DRIVERS = word_set(
    "pipeline predictor trainer tester evaluator runner solver engine handler service inferencer"
)
ADVERSARY = word_set("discriminator disc dis d netd critic")  # A GAN's second model.
# Objects that are called like a model, but are none.
LOSS_OR_TRANSFORM = word_set(
    "criterion criteria loss losses metric metrics fid ssim lpips transform transforms processor "
    "preprocessor tokenizer"
)
# A helper whose source cannot be read may well switch a model's mode if its name has one of these.
MODE_CHANGING = word_set(
    "freeze frozen unfreeze mode prepare setup run fuse deploy optimize quantize export convert "
    "pipeline wrap wrapper trainer runner engine learner cam profile flops complexity benchmark "
    "attack switch"
).union(EVALUATION, TRAINING)
# Train mode without training, on purpose.
MONTE_CARLO = word_set("mc mcd mcdropout monte montecarlo bayes bayesian uncertainty")
DELIBERATE = MONTE_CARLO | word_set(
    "stochastic dropout bn batchnorm adabn calibrate recalibrate calibration tent adapt adaptation "
    "ttt maml swa shape metadata"
)
_NOT_A_MODEL = word_set("load save path dir name type config cfg args kwargs cls class").union(
    LOSS_OR_TRANSFORM, BUILDING
)


@lru_cache(maxsize=8192)
def words(name: str) -> Words:
    """The words of a name. `valLoader`, `val_loader` and `valloader` all hold "val"."""
    found = {word.lower() for word in _WORD.findall(name)}
    for word in list(found):
        if word.endswith(_GLUED_SUFFIXES):
            suffix = next(suffix for suffix in _GLUED_SUFFIXES if word.endswith(suffix))
            found |= {word.removesuffix(suffix), suffix}
    return frozenset(found)


@lru_cache(maxsize=8192)
def is_model_name(name: str) -> bool:
    """Whether a name suggests a model. `model_path` and `build_model` do not."""
    return bool(words(name) & MODEL) and not words(name) & _NOT_A_MODEL


def words_in(*nodes: ast.AST) -> Words:
    """The words of the variables, attributes and keys in some code."""
    found: set[str] = set()
    for node in walk(*nodes):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name):
                found |= words(name)
            case ast.Constant(value=str(text)) if text.isidentifier():
                found |= words(text)
    return frozenset(found)


def last_name(node: ast.AST) -> str:
    """`net` for `self.net`, `self.net[0]` and `self.net()`."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    if isinstance(node, ast.Call):
        return last_name(node.func)
    if isinstance(node, ast.Subscript):
        return last_name(node.value)
    return ""

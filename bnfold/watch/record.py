"""What a watched process saw. It fills these in as it runs, and the command judges them when the program has ended."""

import hashlib
import os
import pickle
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Frame(NamedTuple):
    """A call in progress. The end of the call expression tells it from others on its line."""

    path: str
    module: str
    function: str
    line: int
    end: tuple[int | None, int | None]
    in_model: bool
    """Whether the function is a method of an `nn.Module`."""


Stack = tuple[Frame, ...]
"""The innermost frame comes first."""


@dataclass(eq=False)
class Switch:
    """One call of `train()` or `eval()`."""

    stack: Stack
    training: bool
    used_to_train: bool = False


@dataclass(eq=False)
class Model:
    name: str
    is_one_layer: bool
    has_weights: bool
    gradients: int = 0
    """How many backward passes reached it."""
    is_adversarial: bool = False
    """Whether it takes turns with another model, as a generator and a discriminator do."""


@dataclass(eq=False)
class Seen:
    """The calls of one model through one stack. `layer` says which layer the mode mattered to, and how."""

    stack: Stack
    model: Model
    layer: str
    switch: Switch | None
    """What last set that layer's mode, if that is known."""
    calls: int = 0


@dataclass(eq=False)
class InTrainMode(Seen):
    """A *burst* is the calls between two backward passes, and a *step* is a round of the optimizers."""

    is_random: bool = False
    builds_graph: bool = False
    was_trained: bool = False
    """Whether a gradient had reached the model before the first call."""
    with_gradient: int = 0
    repeats: int = 0
    """Calls on the very tensor that the call before was given, in the same burst."""
    bursts: int = 0
    """Bursts that a backward pass followed."""
    last_burst: int = 0
    """Calls that no backward pass has followed."""
    first_step: int = 0
    last_step: int = 0
    began_before_training: bool = False
    next_backward: Stack = ()
    weights_move: bool | None = None


@dataclass(eq=False)
class TrainedInEvalMode(Seen):
    first_use: Stack = ()
    """The first call after the switch, which no gradient followed."""
    was_in_training: bool = False
    """Whether the layer was trained in train mode before, and the whole model is now in eval mode."""


@dataclass(eq=False)
class Exported(Seen):
    exporter: str = ""


@dataclass
class Record:
    seen: list[Seen] = field(default_factory=list)
    steps: int = 0
    is_complete: bool = False
    """False if the process was killed, or left by `os._exit`."""
    fault: str | None = None
    """An error in the watcher itself."""

    def save(self, folder: Path, name: str) -> None:
        with suppress(
            OSError
        ):  # the command has ended and removed the folder, but this process lives on
            (folder / f"{name}.partial").write_bytes(pickle.dumps(self))
            os.replace(folder / f"{name}.partial", folder / f"{name}.record")


def read_records(folder: Path) -> list[Record]:
    """The folder is the command's own temporary one, which no other user can write to."""
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.record"))]


def keep_source(folder: Path, path: str) -> None:
    """Copies a source file, since people edit their scripts while they run."""
    copy = kept_source(folder, path)
    with suppress(OSError):
        if not copy.exists() and os.path.isfile(path):
            shutil.copyfile(path, copy)


def kept_source(folder: Path, path: str) -> Path:
    return folder / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.py"

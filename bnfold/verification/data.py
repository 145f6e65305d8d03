"""Read the real data that the user gave with --inputs or `inputs=`, for ONNX and PyTorch models."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bnfold.core.arrays import Array
from bnfold.errors import InputError, first_line


def read_arrays(inputs: Any, names: Sequence[str] | None = None) -> dict[str, Array]:
    """Read data that the user gave.

    Args:
        inputs: The path of a .npy or .npz file, one array, or arrays by name.
        names: The model's inputs. The result is then keyed by some of these.

    Raises:
        InputError: If the file cannot be read, or its arrays have other names.
    """
    if isinstance(inputs, str | os.PathLike):
        inputs = _load(inputs)
    if not isinstance(inputs, Mapping):
        inputs = {"arr_0": inputs}  # the name that numpy.savez gives an unnamed array
    arrays = {name: np.asarray(array) for name, array in inputs.items()}
    if not arrays:
        raise InputError("the inputs hold no array. Save them with numpy.savez(path, NAME=array)")
    if names is None or all(name in names for name in arrays):
        return arrays
    if len(arrays) == len(names) == 1:  # the only array is for the only input, whatever its name
        return dict(zip(names, arrays.values(), strict=True))
    raise InputError(
        f"the inputs are named {sorted(arrays)}, and the model takes {list(names)}. "
        "Save each under its input's name: numpy.savez(path, NAME=array)"
    )


def _load(path: str | os.PathLike[str]) -> Any:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except OSError as error:
        raise InputError(
            f"cannot read {path}: {error.strerror or first_line(error)}. Check the path"
        ) from None
    except MemoryError:  # a damaged header can claim any size too
        raise InputError(
            f"{path} is damaged, or does not fit in memory. Save a few batches with numpy.savez"
        ) from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{path} is not a .npy or .npz file of plain arrays. Save it with numpy.savez"
        ) from None

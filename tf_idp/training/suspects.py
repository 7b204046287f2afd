"""Finds the examples that are beyond a model's limits, and says what is amiss with them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.training.examples import Example
from tf_idp.training.fitness import Fitness, Limits

_SHOWN_COLUMNS = 8
_MISSING = (  # For x and for y.
    "Fill them with a public value, in the data or in transform=, or pass x through "
    "tf_idp.noisy_normalization's layer first, which fills them with a noisy mean.",
    "Leave those records out, or replace the missing labels and give them a sample weight of 0.",
)
_TOO_LARGE = (
    "values that are infinite, or too large for the model's floats",
    "Clip them to public bounds, or rescale them, in the data or in transform=.",
)
_NO_CLASS = (
    "class ids that are out of range",
    "Number the classes from 0, and give the output one unit for each.",
)


class _Flaw(NamedTuple):
    """Something amiss in the tensor `leaf` of the flattened examples. `flags` marks where."""

    leaf: int
    place: str
    what: str
    remedy: str
    flags: NDArray[np.bool_]


def suspect_rows(examples: Example, limits: Limits) -> NDArray[np.intp]:
    """The rows that have a number or a class id beyond `limits`, in `x` or `y`."""
    rows = [each.flags.reshape(len(each.flags), -1).any(1) for each in _flaws(examples, limits)]
    return np.flatnonzero(np.any(rows, axis=0))


def problems(unfit: Example, fitness: Fitness) -> list[str]:
    """What is amiss in some unfit examples, with remedies. It names no value and no row.

    The model may fill some inputs and not others, so each flaw is tried with all others mended.
    """
    flaws = [each for each in _flaws(unfit, fitness.limits) if each.flags.any()]

    def harms(flaw: _Flaw) -> bool:
        alone = _mended(unfit, flaws, but=flaw)
        return bool(len(fitness.unfit(alone, np.arange(len(flaw.flags)))))

    return [
        f"{flaw.place} has {flaw.what}{_columns(flaw, harms)}. {flaw.remedy}"
        for flaw in list(filter(harms, flaws)) or flaws
    ]


def _flaws(examples: Example, limits: Limits) -> Iterator[_Flaw]:
    for leaf, ((part, *path), tensor) in enumerate(keras.tree.flatten_with_path(examples[:2])):
        if not (tensor.dtype.is_floating or tensor.dtype.is_integer):
            continue
        values, place = np.asarray(tensor), "xy"[part] + "".join(f"[{key!r}]" for key in path)
        flaw = functools.partial(_Flaw, leaf, place)
        ends = float(values.min(initial=0)), float(values.max(initial=0))
        if not all(abs(each) <= limits.magnitude for each in ends):  # NaN fails this too.
            yield flaw("NaN or missing values", _MISSING[part], np.isnan(values))
            yield flaw(*_TOO_LARGE, np.abs(values.astype(float)) > limits.magnitude)
        if part == 1 and limits.classes is not None:
            is_id = np.isfinite(values) & (values == np.floor(values))
            yield flaw(*_NO_CLASS, is_id & ((values < 0) | (values >= limits.classes)))


def _mended(examples: Example, flaws: Sequence[_Flaw], *, but: _Flaw) -> Example:
    """With a harmless number, which is class 0 too, wherever there is a flaw other than `but`."""
    leaves = keras.tree.flatten(examples)
    for flaw in flaws:
        flags = flaw.flags & ~but.flags if flaw.leaf == but.leaf else flaw.flags
        leaves[flaw.leaf] = tf.where(
            flags, tf.cast(0.5, leaves[flaw.leaf].dtype), leaves[flaw.leaf]
        )
    return keras.tree.pack_sequence_as(examples, leaves)


def _columns(flaw: _Flaw, harms: Callable[[_Flaw], bool]) -> str:
    """Only a table's columns are named. Places in an image would tell of a record."""
    if flaw.flags.ndim != 2 or flaw.flags.shape[1] == 1:
        return ""
    columns = np.arange(flaw.flags.shape[1])
    harmful = (
        str(column)
        for column in columns[flaw.flags.any(axis=0)]
        if harms(flaw._replace(flags=flaw.flags & (columns == column)))
    )
    found = list(itertools.islice(harmful, _SHOWN_COLUMNS))
    plural = "s" if len(found) > 1 else ""
    return f", in column{plural} {', '.join(found)} (counted from 0)" if found else ""

"""Checks of numeric arguments. Each comparison is written so that NaN fails it."""

import math
import numbers
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tf_idp.privacy import limits


def number(name: str, value: object, wanted: str, accept: Callable[[float], bool]) -> float:
    """Returns `value` as a float, or raises an error saying that it must be `wanted`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, a {type(value).__name__}. Pass {wanted}.")
    try:
        result = float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large to compute with. Pass {wanted}.") from None
    if not accept(result):
        raise ValueError(f"{name} is {value}. Pass {wanted}.")
    return result


def positive(name: str, value: object) -> float:
    return number(name, value, "a finite number above 0", lambda v: 0 < v < math.inf)


def non_negative(name: str, value: object) -> float:
    return number(name, value, "a finite number of 0 or more", lambda v: 0 <= v < math.inf)


def share(name: str, value: object) -> float:
    return number(name, value, "a number from 0 to 1", lambda v: 0 <= v <= 1)


def delta(name: str, value: object) -> float:
    return number(name, value, "a number between 0 and 1, such as 1e-5", lambda v: 0 < v < 1)


def count(name: str, value: object, least: int = 1) -> int:
    wanted = f"a whole number of {least} or more"
    return int(number(name, value, wanted, lambda v: least <= v <= 2**53 and v.is_integer()))


def array(name: str, value: object, wanted: str, most: float) -> NDArray[np.float64]:
    """Returns a number or an array of them, each from 0 to `most`, as an array of floats."""
    result = np.asarray(value)
    if result.dtype.kind not in "iuf":
        raise TypeError(f"{name} is {value!r}. Pass {wanted}, or an array of them.")
    if not np.all((result >= 0) & (result <= most)):
        raise ValueError(f"{name} is {value}. Pass {wanted}, or an array of them.")
    return result.astype(np.float64)


def limited_steps(steps: int) -> int:
    limits.require("The number of steps", steps, limits.STEPS, "Take fewer, with larger batches.")
    return steps


def steps_of_run(epochs: object, steps: object, total_size: int, batch_size: float) -> int:
    """The length of a run that is given either in epochs or in steps."""
    if batch_size > total_size:
        raise ValueError(
            f"batch_size is {batch_size:g}, but only {total_size} records are declared. "
            f"Pass a batch_size of at most {total_size}, or correct the sizes."
        )
    if (epochs is None) == (steps is None):
        raise ValueError(f"Got epochs={epochs} and steps={steps}. Pass exactly one of them.")
    if steps is not None:
        return limited_steps(count("steps", steps))
    quotient = positive("epochs", epochs) * total_size / batch_size
    # A whole quotient can land a few ulps high, as 80 * 60000 / (60000 / 118) may.
    return limited_steps(max(1, math.ceil(min(quotient * (1 - 1e-14), 2.0**60))))

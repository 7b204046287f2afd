"""The public ranges to which private numbers are clipped."""

from typing import Any

import numpy as np

from tf_idp.privacy.orders import Floats


def checked_bounds(bounds: Any, shape: tuple[int, ...]) -> tuple[Floats, Floats]:
    """The lower and upper ends, each of `shape`."""
    wanted = "two finite numbers" + (f", or two lists of {shape[0]}" if shape else "")
    problem = ValueError(f"bounds is {bounds!r}. Pass (low, high) with low < high: {wanted}.")
    try:
        low, high = (np.broadcast_to(np.asarray(end, np.float64), shape) for end in bounds)
    except (TypeError, ValueError):
        raise problem from None
    if not np.all((low > -1e18) & (low < high) & (high < 1e18)):
        raise problem
    return low, high


def centred(values: Floats, low: Any, high: Any) -> Floats:
    """Maps `low` to -1 and `high` to 1. What lies beyond is clipped, and NaN becomes 0."""
    scaled = 2 * (np.clip(values, low, high) - low) / (high - low) - 1
    return np.clip(np.nan_to_num(scaled), -1, 1)

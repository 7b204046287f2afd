"""Finds groups that the outcome itself defines, such as the people who have the disease.

A right model predicts too little for those who turn out to have the outcome and too much for the
rest, so only such groups together can be calibrated.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.sparse import csgraph

from tf_idp.evaluation.forecasts import Forecast
from tf_idp.evaluation.metrics import Array
from tf_idp.privacy.budgets import Name

_FEWEST_RECORDS = 5  # Fewer may well have an outcome to themselves by chance.


def defined_by_outcome(forecast: Forecast, groups: Mapping[Name, Array]) -> tuple[Name, ...]:
    """The groups that, alone or with some others, share no outcome with the remaining ones."""
    rows = list(groups.values())
    sizes, is_defined = np.array([len(each) for each in rows]), np.zeros(len(rows), bool)
    for overlaps in _overlaps(forecast, rows):
        parts = csgraph.connected_components(overlaps, directed=False)[1]
        inside = np.bincount(parts, sizes)[parts]
        is_defined |= np.minimum(inside, sizes.sum() - inside) >= _FEWEST_RECORDS
    return tuple(name for name, defined in zip(groups, is_defined, strict=True) if defined)


def _overlaps(forecast: Forecast, groups: list[Array]) -> Iterator[Array]:
    """Which pairs of groups share a class, or else, for each column, a part of its range."""
    lows = np.array([forecast.observed[rows].min(axis=0) for rows in groups])
    highs = np.array([forecast.observed[rows].max(axis=0) for rows in groups])
    if forecast.task == "multiclass" and forecast.has_hard_labels:
        yield highs @ highs.T > 0
        return
    for low, high in zip(lows.T, highs.T, strict=True):
        yield (low[:, None] <= high) & (low <= high[:, None])

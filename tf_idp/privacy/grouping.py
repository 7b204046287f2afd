"""Turns a budget for each person into groups.

Claim: with the groups of `group_budgets`, a plan gives each person at least the protection that
they asked for, the groups' names and sizes included.

Argument: the levels depend on the arguments alone, and each becomes a group whether or not anyone
is in it, so the names reveal nothing. A person's level is the highest at or below their own budget,
and depends on nobody else. The sizes are (c, 0)-DP for a group (see `counting`), and its `Group`
carries c to every plan and ledger. A plan is chosen after seeing the sizes, but for every choice
its steps are (ε - c, δ)-DP, so the two together are (ε, δ)-DP by basic composition. A count with
Gaussian noise could not be composed as tightly without fixing a Rényi order before the plan is
known.
"""

import math
import secrets
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tf_idp.privacy import arguments, limits
from tf_idp.privacy.budgets import Group, NoisyCount, label_key
from tf_idp.privacy.counting import least_visible, noisy_sizes
from tf_idp.privacy.errors import PrivacyWarning
from tf_idp.privacy.orders import Floats

# One decade of the grid, in thousandths: round numbers, each above 97.2% of the next. Ledgers are
# kept by group name, so this can never change.
_DECADE = (
    *range(1000, 1750, 25),
    *range(1750, 3500, 50),
    *range(3500, 8000, 100),
    *range(8000, 10_000, 200),
)
_LEAST_USE = 0.972
_USUAL_RANGE, _WIDEST_RANGE = (0.01, 100.0), (1e-6, 1e6)
_COUNT_SHARE = 0.02
# One person can cause the messages that end so. A grid widened to fit them would publish that.
_FROM_THE_OFFER = (
    "Set between= or levels= to all that was on offer, never to what people chose: both are "
    "published. This message is as secret as the data."
)


def group_budgets(
    epsilons: ArrayLike,
    *,
    units: ArrayLike | None = None,
    public_counts: bool = False,
    levels: Sequence[float] | None = None,
    between: tuple[float, float] | None = None,
    count_share: float | None = None,
) -> tuple[dict[str, Group], NDArray[np.str_]]:
    """Rounds each record's budget down to a public grid, by less than 3%, and counts the groups.

    Args:
        epsilons: One budget for each record. `math.inf` asks for no protection.
        units: Who each record belongs to, where a person has several. Each person is counted
            once, at the strictest of their budgets.
        public_counts: Declares that how many people chose each budget is public. The sizes are
            then exact and free, and empty groups are dropped.
        levels: The budgets that were on offer, to use instead of the grid.
        between: The lowest and highest budget that the grid must cover; by default 0.01 and 100.
            Like `levels`, it must not be taken from the data.
        count_share: The part of each budget that pays for the noisy counts. The default is 0.02.

    Returns:
        The groups, for `calibrate`, and each record's group name, for `PoissonBatches`. The names
        are the same at every call, but the sizes are drawn anew, at a new cost.
    """
    if not isinstance(public_counts, bool | np.bool_):
        raise TypeError(f"public_counts is {public_counts!r}. Pass True or False.")
    if public_counts and count_share is not None:
        raise ValueError("count_share has no effect on public counts. Pass only one of the two.")
    budgets = _checked_budgets(epsilons)
    grid = _levels(levels, between, public_counts)
    cells = _cells(budgets, grid)
    of_people = cells
    if units is not None:
        people = _people(units, len(cells))
        of_people = np.full(people.max() + 1, len(grid))
        np.minimum.at(of_people, people, cells)
        cells = of_people[people]
    counts = np.bincount(of_people, minlength=len(grid))
    if public_counts:
        groups = {
            name_of(grid[cell]): Group(epsilon=grid[cell], size=counts[cell])
            for cell in np.flatnonzero(counts)
        }
    else:
        groups = _counted(grid, counts, count_share, sparse=levels is None)
    return groups, np.array([name_of(level) for level in grid])[cells]


def name_of(level: float) -> str:
    return f"eps_{float(level)!r}".removesuffix(".0")


def _checked_budgets(epsilons: ArrayLike) -> Floats:
    wanted = "Pass a number above 0 for each record, or math.inf for no protection."
    values = np.ma.filled(epsilons, 0) if np.ma.isMaskedArray(epsilons) else np.asarray(epsilons)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"epsilons has the shape {values.shape}. {wanted}")
    if values.dtype.kind not in "iuf":
        return np.array(
            [
                arguments.number(f"epsilons[{i}]", value, "a number above 0", lambda v: v > 0)
                for i, value in enumerate(values.tolist())
            ]
        )
    if len(bad := np.flatnonzero(~(values > 0))):
        raise ValueError(f"epsilons[{bad[0]}] is missing or not above 0. {wanted}")
    return values.astype(np.float64)


def _levels(
    levels: Sequence[float] | None, between: tuple[float, float] | None, public_counts: bool
) -> Floats:
    """The groups' budgets, rising."""
    if levels is not None:
        if between is not None:
            raise ValueError("Got both levels and between. Pass only one of the two.")
        chosen = {arguments.number("A level", v, "more than 0", lambda v: v > 0) for v in levels}
        if not chosen:
            raise ValueError("levels is empty. Pass the budgets that were on offer.")
        limits.require("The number of levels", len(chosen), limits.GROUPS, "Pass fewer.")
        return np.array(sorted(chosen))
    if between is None:
        between = _WIDEST_RANGE if public_counts else _USUAL_RANGE
    ends = [arguments.positive("Each end of between", end) for end in between]
    if len(ends) != 2 or not _WIDEST_RANGE[0] <= ends[0] <= ends[1] <= _WIDEST_RANGE[1]:
        raise ValueError(f"between is {between}. Pass (lowest, highest), from 1e-6 to 1e6.")
    grid = np.array([float(f"{step}e{power - 3}") for power in range(-7, 7) for step in _DECADE])
    # Leaves room for a budget that float32 or a logarithm has put just below the lower end.
    first = np.searchsorted(grid, ends[0] * (1 - 1e-6), "right") - 1
    return np.append(grid[first : np.searchsorted(grid, ends[1], "right")], math.inf)


def _cells(budgets: Floats, grid: Floats) -> NDArray[np.intp]:
    """The index of the highest level at or below each budget."""
    cells = np.searchsorted(grid, budgets, "right") - 1
    if cells.min() < 0:
        raise ValueError(
            f"Some budgets are below {grid[0]:g}, the lowest level. Leave those people out of the "
            f"data. {_FROM_THE_OFFER}"
        )
    if np.any(grid[cells] < _LEAST_USE * budgets):
        warnings.warn(
            "Some budgets are more than 3% above their group's, so part of them goes unused. "
            + _FROM_THE_OFFER,
            PrivacyWarning,
            stacklevel=3,
        )
    return cells


def _people(units: ArrayLike, records: int) -> NDArray[np.intp]:
    """A number from 0 for each record's person."""
    labels = np.asarray(units, None if hasattr(units, "dtype") else object)
    if labels.shape != (records,):
        raise ValueError(
            f"units has the shape {labels.shape}, but there are {records} budgets. "
            "Pass one person's identifier for each."
        )
    numbers: dict[Any, int] = {}
    people = [numbers.setdefault(label_key(label), len(numbers)) for label in labels.tolist()]
    if None in numbers or "" in numbers:
        raise ValueError("units has missing values. Pass a string or an integer for each record.")
    return np.array(people)


def _counted(
    grid: Floats, counts: NDArray[np.int64], share: float | None, *, sparse: bool
) -> dict[str, Group]:
    wanted = "a number from 0.0001 to 0.5"
    share = _COUNT_SHARE if share is None else share
    share = arguments.number("count_share", share, wanted, lambda v: 1e-4 <= v <= 0.5)
    costs = share * np.minimum(grid, _USUAL_RANGE[1])
    sizes, release = noisy_sizes(counts, costs, sparse=sparse), secrets.token_hex(16)
    # On the grid, a strict group is taken to mean ε = 0.5.
    blur = least_visible(np.array([2 / share])) if sparse else math.sqrt(2) / costs[0]
    if blur > 0.1 * sum(sizes):
        warnings.warn(
            f"For so few people the noisy sizes are rough: a strict group's can be off by "
            f"{blur:,.0f}. The guarantee holds, but the model may suffer. Pass "
            f"{'levels=, the budgets that were on offer, or ' if sparse else ''}a larger "
            "count_share, or public_counts=True if the counts are no secret.",
            PrivacyWarning,
            stacklevel=3,
        )
    return {
        name_of(level): Group(epsilon=level, size=size, count=NoisyCount(cost, release))
        for level, size, cost in zip(grid, sizes, costs, strict=True)
    }

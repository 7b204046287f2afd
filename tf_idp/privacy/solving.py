"""Finds the noise or the rate at which one group just meets its budget."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scipy import optimize

from tf_idp.privacy.accountant import epsilon_and_order
from tf_idp.privacy.budgets import Name
from tf_idp.privacy.errors import UnreachableBudgetError
from tf_idp.privacy.orders import GaussianSteps, estimate

# Searches aim this far below the budget, so that a stored plan still loads on a machine whose last
# digits come out differently.
_MARGIN = 1e-6
_MULTIPLIERS = (1e-3, 1e7)
_LEAST_RATE = 1e-200

Schedule = Callable[[float], Sequence[GaussianSteps]]


class Target(NamedTuple):
    """The finite budget to which a group is calibrated."""

    name: Name
    epsilon: float
    delta: float


def least_multiplier(target: Target, schedule: Schedule) -> float:
    """The least σ at which `schedule(σ)` meets the target. The cost must fall as σ rises."""
    sigma = _boundary(target, schedule, safe=_MULTIPLIERS[1], bold=_MULTIPLIERS[0], start=2.0)
    if sigma is None:
        raise UnreachableBudgetError(
            f"The budget of group {target.name!r}, epsilon={target.epsilon:g} at "
            f"delta={target.delta:g}, cannot be met with any usable amount of noise. "
            "Raise its epsilon or delta, or leave the group out."
        )
    return sigma


def multiplier_at_rate(target: Target, rate: float, steps: int) -> float:
    return least_multiplier(target, lambda sigma: [GaussianSteps(rate, sigma, steps)])


def largest_rate(
    target: Target, sigma: float, steps: int, start: float, *, certify: bool = True
) -> float:
    """The largest rate, at most 1, that meets the target; 0 if none does."""

    def schedule(rate: float) -> list[GaussianSteps]:
        return [GaussianSteps(rate, sigma, steps)]

    rate = _boundary(target, schedule, safe=_LEAST_RATE, bold=1.0, start=start, certify=certify)
    return rate or 0.0


def _boundary(
    target: Target,
    schedule: Schedule,
    *,
    safe: float,
    bold: float,
    start: float,
    certify: bool = True,
) -> float | None:
    """The value nearest to `bold` that meets the target, or `None` if even `safe` does not."""
    aim = target.epsilon * (1 - _MARGIN)
    low, high = sorted((math.log(safe), math.log(bold)))
    bolder = 1 if bold > safe else -1

    @functools.cache
    def excess(log_value: float) -> float:
        epsilon = estimate(schedule(math.exp(log_value)), target.delta)[0]
        return math.log(max(epsilon, 1e-300) / aim)

    here = min(max(math.log(start), low), high)
    met = excess(here) <= 0
    stride = 0.5 * (bolder if met else -bolder)
    while True:
        there = min(max(here + stride, low), high)
        if there == here:
            return bold if met else None
        if (excess(there) <= 0) != met:
            break
        here, stride = there, 2 * stride
    root = optimize.brentq(excess, here, there, xtol=1e-9)

    # The estimate only proposes. Step back until the accountant itself agrees.
    retreat = 2e-9
    while certify and low <= root <= high:
        spent = epsilon_and_order(schedule(math.exp(root)), target.delta)[0]
        if spent <= target.epsilon * (1 - _MARGIN / 2):
            break
        root, retreat = root - bolder * retreat, 4 * retreat
    return math.exp(root) if low <= root <= high else None

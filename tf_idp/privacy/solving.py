"""Finds the noise or the rate at which each group just meets its budget."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tf_idp.privacy import progress
from tf_idp.privacy.errors import UnreachableBudgetError
from tf_idp.privacy.orders import Floats, GaussianSteps
from tf_idp.privacy.targets import Target

# Above this many groups, each search starts from its neighbours' results and stops sooner.
MANY_GROUPS = 20

# Searches aim this far below the budget, so that a stored plan still loads on a machine whose last
# digits come out differently. Rough ones end from 0.01% to 0.09% below it.
_MARGIN = 1e-6
_ROUGH_MARGIN, _ROUGH_TOLERANCE = 5e-4, 4e-4

# The steps that the group at an index meets, given the value that is sought.
Schedule = Callable[[int, float], Sequence[GaussianSteps]]


class _Span(NamedTuple):
    """The values that a search may return. Cost rises from `safe` to `bold`."""

    safe: float
    bold: float


_MULTIPLIERS, _RATES = _Span(safe=1e7, bold=1e-3), _Span(safe=1e-200, bold=1.0)


def least_multipliers(targets: Sequence[Target], schedule: Schedule) -> Floats:
    """For each target, the least σ at which the schedule meets it."""
    sigmas = _boundaries(targets, schedule, _MULTIPLIERS, np.full(len(targets), 2.0), certify=True)
    for target, sigma in zip(targets, sigmas, strict=True):
        if not sigma:
            raise _unreachable(target)
    return sigmas


def largest_rates(
    targets: Sequence[Target], sigma: float, steps: int, starts: Floats, *, certify: bool
) -> Floats:
    """For each target, the largest rate, at most 1, that meets it; 0 if none does."""
    return _boundaries(
        targets, lambda _, rate: [GaussianSteps(rate, sigma, steps)], _RATES, starts, certify
    )


def _unreachable(target: Target) -> UnreachableBudgetError:
    return UnreachableBudgetError(
        f"The budget of group {target.name!r}, epsilon={target.epsilon:g} at "
        f"delta={target.delta:g}, cannot be met with any usable amount of noise. "
        "Raise its epsilon or delta, or leave the group out."
    )


def is_rough(targets: Sequence[Target]) -> bool:
    return len(targets) > MANY_GROUPS or targets[0].accountant == "pld"


def crossing(
    excess: Callable[[float], float], start: float, safe: float, bold: float, *, near: bool
) -> float | None:
    """Where `excess` rises through 0; `bold` if it never does, and `None` if it starts above.

    With `near`, the first stride suits a slope of about 1.
    """
    from scipy import optimize

    excess = functools.cache(excess)
    low, high = sorted((safe, bold))
    here = min(max(start, low), high)
    if excess(here) == 0:
        return here
    met = excess(here) < 0
    stride = min(abs(excess(here)), 0.5) if near else 0.5
    stride *= 1 if met == (bold > safe) else -1
    while True:
        there = min(max(here + stride, low), high)
        if there == here:
            return bold if met else None
        if excess(there) == 0 or (excess(there) < 0) != met:
            return optimize.brentq(excess, here, there, xtol=1e-9)
        here, stride = there, 2 * stride


def _boundaries(
    targets: Sequence[Target], schedule: Schedule, span: _Span, starts: Floats, certify: bool
) -> Floats:
    """For each target, the value nearest to `span.bold` that meets it, or 0."""
    rough, found = is_rough(targets), np.zeros(len(targets))
    trail: dict[float, float] = {}  # From log ε to log(result / start).
    rising = sorted(range(len(targets)), key=lambda index: targets[index].epsilon)
    for index in progress.shown(rising, "Calibrating"):
        target, start = targets[index], math.log(starts[index])
        guess = start + (_extrapolated(trail, math.log(target.epsilon)) if rough else 0)
        each = functools.partial(schedule, index)
        found[index] = _boundary(target, each, span, guess, rough=rough, certify=certify)
        if found[index]:
            trail[math.log(target.epsilon)] = math.log(found[index]) - start
    return found


def _extrapolated(trail: dict[float, float], x: float) -> float:
    """Along the line through the last of these points and a recent one."""
    recent = list(trail.items())[-4:] or [(x, 0.0)]
    (x0, y0), (x1, y1) = recent[0], recent[-1]
    return y1 + (min((x - x1) / (x1 - x0), 2) * (y1 - y0) if x1 > x0 else 0)


def _boundary(
    target: Target,
    schedule: Callable[[float], Sequence[GaussianSteps]],
    span: _Span,
    log_start: float,
    *,
    rough: bool,
    certify: bool,
) -> float:
    margin, tolerance = (_ROUGH_MARGIN, _ROUGH_TOLERANCE) if rough else (_MARGIN, 0)
    safe, bold = math.log(span.safe), math.log(span.bold)

    def excess(log_value: float) -> float:
        used = target.share_used(schedule(math.exp(log_value)), estimated=True)
        result = math.log(min(max(used, 1e-300), 1e300) / (1 - margin))
        return 0.0 if abs(result) < tolerance else result

    root = crossing(excess, log_start, safe, bold, near=rough)
    if root is None:
        return 0.0

    # The estimate only proposes. Step back until the accountant itself agrees.
    retreat = math.copysign(2e-9, safe - bold)
    while min(safe, bold) <= root <= max(safe, bold):
        if not certify or target.share_used(schedule(math.exp(root))) <= 1 - _MARGIN / 2:
            return math.exp(root)
        root, retreat = root + retreat, 4 * retreat
    return 0.0

"""The Rényi cost of sampled Gaussian steps, by `dp_accounting`.

Importing that takes most of a program's start, so it waits for the first computation.
"""

import functools
import math
from collections.abc import Iterable

from tf_idp.privacy.orders import ORDERS, GaussianSteps, epsilon_at, estimate, step_bound

# Multipliers outside this range overflow the sums. Smaller ones count as no noise at all, and
# larger ones as the largest, so both are charged more than they cost.
LEAST_MULTIPLIER, _MOST_MULTIPLIER = 1e-6, 1e12


def epsilon_and_order(runs: Iterable[GaussianSteps], delta: float) -> tuple[float, float]:
    """The ε of `runs` by `dp_accounting`, and the Rényi order that gives it."""
    return _best_order(tuple(costly(runs)), delta)


@functools.lru_cache(maxsize=16384)
def _best_order(runs: tuple[GaussianSteps, ...], delta: float) -> tuple[float, float]:
    if not runs:
        return 0.0, ORDERS[-1]
    if any(run.noise_multiplier < LEAST_MULTIPLIER for run in runs):
        return math.inf, 2.0
    order = estimate(runs, delta)[1]
    if any(_step_rdp(*run[:2], order) == math.inf for run in runs):  # A series did not converge.
        order = float(math.ceil(order))
    return max(0.0, float(epsilon_at(order, rdp_at(runs, order), delta))), order


def rdp_at(runs: Iterable[GaussianSteps], order: float) -> float:
    """The Rényi divergence of `runs` at one order, by `dp_accounting`."""
    return sum(run.steps * step_bound(_step_rdp, run, order) for run in costly(runs))


def costly(runs: Iterable[GaussianSteps]) -> list[GaussianSteps]:
    """Those of `runs` that cost anything."""
    return [
        run._replace(noise_multiplier=min(run.noise_multiplier, _MOST_MULTIPLIER))
        for run in runs
        if run.rate > 0 and run.steps > 0 and run.noise_multiplier < math.inf
    ]


@functools.lru_cache(maxsize=65536)
def _step_rdp(rate: float, noise_multiplier: float, order: float) -> float:
    if noise_multiplier < LEAST_MULTIPLIER:
        return math.inf
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, rdp

    event = PoissonSampledDpEvent(rate, GaussianDpEvent(noise_multiplier))
    accountant = rdp.RdpAccountant([order]).compose(event)
    return max(0.0, float(accountant.rdp[0]))

"""Finds the best Rényi order for sampled Gaussian steps, quickly.

`dp_accounting` evaluates each order in a Python loop, which is too slow to search with. This module
evaluates the same sums (Mironov, Talwar and Zhang, "Rényi differential privacy of the sampled
Gaussian mechanism", 2019) with NumPy. Those sums only steer searches, since every order gives a
valid bound. The guarantee does rest on `epsilon_at` and `step_bound`: each Rényi ε that the library
reports or enforces is made by them, from `dp_accounting`'s divergence at the chosen order.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

# Stored plans are checked again on loading, so orders may be added but never removed.
_WHOLE_BLOCKS = (
    tuple(range(2, 64)),
    tuple(round(2 ** (k / 8)) for k in range(48, 73)),  # 64 to 512
    tuple(round(2 ** (k / 8)) for k in range(73, 97)),  # to 4,096
    tuple(round(2 ** (k / 8)) for k in range(97, 121)),  # to 32,768
)
_FRACTIONAL = tuple(1 + k / 10 for k in range(1, 100) if k % 10)
ORDERS: tuple[float, ...] = tuple(sorted(sum(_WHOLE_BLOCKS, start=_FRACTIONAL)))


class GaussianSteps(NamedTuple):
    """Identical steps of the Poisson-sampled Gaussian mechanism, as one group meets them."""

    rate: float
    noise_multiplier: float
    steps: int


def epsilon_at(order: ArrayLike, rdp: ArrayLike, delta: float) -> Floats:
    """Converts Rényi DP to ε, by `dp_accounting`'s formula.

    `dp_accounting` also returns 0 for a divergence that is negative or below δ². Rounding can cause
    either, so that shortcut is left out.
    """
    order = np.asarray(order, np.float64)
    return np.maximum(rdp, 0) + np.log1p(-1 / order) - np.log(delta * order) / (order - 1)


def estimate(runs: Sequence[GaussianSteps], delta: float) -> tuple[float, float]:
    """Returns an estimate of ε, and its order, for steps that all have noise and a rate.

    ε is a convex function of the order divided by a linear one, so it has one minimum. Further
    orders are tried only on the side where that minimum lies.
    """
    best = (math.inf, 2.0)
    for block in _WHOLE_BLOCKS:
        best = min(best, _best_of(block, runs, delta))
        if best[1] != block[-1]:
            break
    near = tuple(order for order in _FRACTIONAL if abs(order - best[1]) < 1)
    return min(best, _best_of(near, runs, delta)) if near else best


def estimate_at(runs: Sequence[GaussianSteps], order: float) -> float:
    """An estimate of the Rényi divergence at one order."""

    def step_rdp(rate: float, sigma: float, at: float) -> float:
        return float(_step_rdp(rate, sigma, (int(at) if at == int(at) else at,))[0])

    return sum(run.steps * step_bound(step_rdp, run, order) for run in runs)


def step_bound(
    step_rdp: Callable[[float, float, float], float], run: GaussianSteps, order: float
) -> float:
    """One step's divergence, also at a fractional order whose series does not converge.

    (order - 1) × divergence is convex, so there the chord between two whole orders bounds it.
    """
    direct = step_rdp(run.rate, run.noise_multiplier, order)
    below = math.floor(order)
    if direct < math.inf or order == below:
        return direct
    weights = {below: below + 1 - order, below + 1: order - below}
    return sum(
        weight * (whole - 1) / (order - 1) * step_rdp(run.rate, run.noise_multiplier, whole)
        for whole, weight in weights.items()
        if whole > 1
    )


def _best_of(
    orders: tuple[float, ...], runs: Sequence[GaussianSteps], delta: float
) -> tuple[float, float]:
    rdp = sum(run.steps * _step_rdp(run.rate, run.noise_multiplier, orders) for run in runs)
    epsilons = epsilon_at(orders, rdp, delta)
    index = int(np.argmin(epsilons))
    return float(epsilons[index]), float(orders[index])


@functools.lru_cache(maxsize=16384)
def _step_rdp(rate: float, sigma: float, orders: tuple[float, ...]) -> Floats:
    alpha = np.array(orders, np.float64)
    if rate == 1:
        return alpha / (2 * sigma**2)
    if isinstance(orders[0], int):
        return _log_moments_whole(rate, sigma, orders) / (alpha - 1)
    moments = _log_moments_fractional(rate, sigma, alpha, terms=60)
    late = np.isinf(moments)
    if late.any():
        moments[late] = _log_moments_fractional(rate, sigma, alpha[late], terms=1000)
    return moments / (alpha - 1)


def _log_binomial(n: ArrayLike, k: ArrayLike) -> Floats:
    from scipy import special

    n, k = np.asarray(n, np.float64), np.asarray(k, np.float64)
    return special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)


@functools.lru_cache(maxsize=256)
def _binomial_terms(orders: tuple[int, ...]) -> tuple[NDArray[np.int64], Floats, Floats, Floats]:
    """The terms of all orders' sums, end to end: lengths, n, k and log C(n, k)."""
    lengths = np.array(orders) + 1
    n = np.repeat(orders, lengths).astype(np.float64)
    k = np.concatenate([np.arange(length, dtype=np.float64) for length in lengths])
    return lengths, n, k, _log_binomial(n, k)


def _log_moments_whole(rate: float, sigma: float, orders: tuple[float, ...]) -> Floats:
    lengths, n, k, log_binomial = _binomial_terms(orders)
    starts = np.cumsum(lengths) - lengths
    terms = log_binomial + k * math.log(rate) + (n - k) * math.log1p(-rate)
    terms += (k * k - k) / (2 * sigma**2)
    peaks = np.maximum.reduceat(terms, starts)
    shifted = np.maximum(terms - np.repeat(peaks, lengths), -60)  # Denormals are slow.
    return peaks + np.log(np.add.reduceat(np.exp(shifted), starts))


def _log_moments_fractional(rate: float, sigma: float, orders: Floats, terms: int) -> Floats:
    """The series for fractional orders; infinite where `dp_accounting` would not call it done."""
    from scipy import special

    alpha, i = orders[:, None], np.arange(terms, dtype=np.float64)
    split = sigma**2 * math.log(1 / rate - 1) + 0.5
    log_binomial = _log_binomial(alpha, i)

    def half(k: Floats, side: int) -> Floats:
        weight = log_binomial + k * math.log(rate) + (alpha - k) * math.log1p(-rate)
        return weight + (k * k - k) / (2 * sigma**2) + special.log_ndtr(side * (split - k) / sigma)

    below, above = half(i, 1), half(alpha - i, -1)
    total = special.logsumexp(np.concatenate([below, above], axis=1), axis=1)
    falling = (below[:, -1] < below[:, -2]) & (above[:, -1] < above[:, -2])
    done = falling & (np.maximum(below[:, -1], above[:, -1]) < total - 30.001)
    return np.where(done, total, np.inf)

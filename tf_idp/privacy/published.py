"""One-phase methods: plain DP-SGD, and those of Boenisch et al., "Have it your way" (2023)."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from tf_idp.privacy.orders import Floats, GaussianSteps
from tf_idp.privacy.plan import Phase
from tf_idp.privacy.solving import crossing, is_rough, largest_rates, least_multipliers
from tf_idp.privacy.targets import Target


@dataclasses.dataclass(frozen=True)
class Request:
    """The public numbers from which a method makes phases. Arrays have one entry per group."""

    targets: tuple[Target, ...]
    shares: Floats
    rate: float
    batch_size: float
    steps: int
    clip: float

    def multipliers(self, rates: Floats | None = None) -> Floats:
        """The noise multiplier that each group needs at `rates`, by default the common rate."""
        each = np.broadcast_to(self.rate if rates is None else rates, len(self.targets)).tolist()
        return least_multipliers(
            self.targets, lambda index, sigma: [GaussianSteps(each[index], sigma, self.steps)]
        )

    def rates(self, log_sigma: float, near: Floats, *, certify: bool) -> Floats:
        """The largest rate that each group can afford at one multiplier."""
        starts = np.where(near > 0, near, self.rate)
        return largest_rates(self.targets, math.exp(log_sigma), self.steps, starts, certify=certify)

    def surplus(self, rates: Floats) -> float:
        """The logarithm of the batch size at `rates` over the one that was asked for."""
        return math.log(max(float(self.shares @ rates), 1e-300) / self.rate)

    def phase(
        self, steps: int, noise_std: float, rates: float | Floats, clips: float | Floats
    ) -> Phase:
        def by_name(values: float | Floats) -> dict[object, float]:
            each = np.broadcast_to(values, len(self.targets))
            return {t.name: float(value) for t, value in zip(self.targets, each, strict=True)}

        return Phase(steps, noise_std, self.batch_size, by_name(rates), by_name(clips))


def uniform(request: Request) -> Phase:
    """Everyone is treated like the group that needs the most noise."""
    sigma = request.multipliers().max()
    return request.phase(request.steps, sigma * request.clip, request.rate, request.clip)


def scale(request: Request) -> Phase:
    """One rate; clip norms in inverse proportion to the multipliers that the groups need."""
    return _scaled(request, np.full(len(request.targets), request.rate))


def sample(request: Request) -> Phase:
    """One clip norm; each group is sampled as often as its budget allows."""
    sigma, rates = _sample_rates(request)
    return request.phase(request.steps, sigma * request.clip, rates, request.clip)


def combined(request: Request, sample_share: float) -> Phase:
    """Rates part of the way from Scale's to Sample's; clip norms use up what they leave."""
    if sample_share == 1:
        return sample(request)
    rates = request.rate + sample_share * (_sample_rates(request)[1] - request.rate)
    return _scaled(request, np.minimum(rates, 1))


def _scaled(request: Request, rates: Floats) -> Phase:
    sigmas = request.multipliers(rates)
    noise_std = request.clip / np.sum(request.shares / sigmas)
    return request.phase(request.steps, noise_std, rates, noise_std / sigmas)


def _sample_rates(request: Request) -> tuple[float, Floats]:
    """The common multiplier at which the groups' largest rates give the expected batch size."""
    from scipy import optimize

    if is_rough(request.targets) and request.rate < 1:
        return _rough_sample_rates(request)
    sigmas = request.multipliers()
    rates = np.full(len(sigmas), request.rate)
    if request.rate == 1 or sigmas.max() <= sigmas.min() * (1 + 1e-5):
        return sigmas.max(), rates

    def surplus(log_sigma: float) -> float:
        rates[:] = request.rates(log_sigma, rates, certify=False)
        return request.surplus(rates)

    # At the least multiplier no group can exceed the common rate; at the largest, all can.
    bracket = math.log(sigmas.min()) - 1e-6, math.log(sigmas.max()) + 1e-6
    log_sigma = optimize.brentq(surplus, *bracket, xtol=1e-8)
    return math.exp(log_sigma), request.rates(log_sigma, rates, certify=True)


def _rough_sample_rates(request: Request) -> tuple[float, Floats]:
    """The same to 0.2% of the batch size. At first, a few groups stand in for all."""
    rising = np.argsort([target.epsilon for target in request.targets])
    ranks = np.argsort(rising)
    # Half of the stand-ins are spread over the groups, and half over the records.
    middles = np.searchsorted(np.cumsum(request.shares[rising]), np.linspace(0.03, 0.97, 10))
    picks = np.union1d(np.linspace(0, len(ranks) - 1, 10).astype(int), middles)
    few = dataclasses.replace(request, targets=tuple(request.targets[i] for i in rising[picks]))
    rates = np.full(len(ranks), request.rate)

    def interpolated(log_sigma: float) -> Floats:
        found = few.rates(log_sigma, rates[rising[picks]], certify=False)
        return np.exp(np.interp(ranks, picks, np.log(np.maximum(found, 1e-200))))

    @functools.cache
    def solved(log_sigma: float) -> Floats:
        return request.rates(log_sigma, rates, certify=True)

    def surplus(solve: Callable[[float], Floats], log_sigma: float) -> float:
        rates[:] = solve(log_sigma)
        return request.surplus(rates) if abs(request.surplus(rates)) > 2e-3 else 0.0

    log_sigma = float(np.log(few.multipliers())[np.searchsorted(picks, middles[5])])
    span = math.log(1e-3), math.log(1e7)
    for solve in interpolated, solved:
        root = crossing(functools.partial(surplus, solve), log_sigma, *span, near=True)
        log_sigma = span[0] if root is None else root
    return math.exp(log_sigma), solved(log_sigma)

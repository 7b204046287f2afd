"""One-phase methods: plain DP-SGD, and those of Boenisch et al., "Have it your way" (2023)."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize

from tf_idp.privacy.orders import Floats
from tf_idp.privacy.plan import Phase
from tf_idp.privacy.solving import Target, largest_rate, multiplier_at_rate


@dataclasses.dataclass(frozen=True)
class Request:
    """The public numbers from which a method makes phases. Arrays have one entry per group."""

    targets: tuple[Target, ...]
    shares: Floats
    rate: float
    batch_size: float
    steps: int
    clip: float

    def multipliers(self, rates: Sequence[float] | Floats | None = None) -> Floats:
        """The noise multiplier that each group needs at `rates`, by default the common rate."""
        rates = [self.rate] * len(self.targets) if rates is None else rates
        pairs = zip(self.targets, rates, strict=True)
        return np.array([multiplier_at_rate(t, float(rate), self.steps) for t, rate in pairs])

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
    sigmas = request.multipliers()
    rates = np.full(len(sigmas), request.rate)
    if request.rate == 1 or sigmas.max() <= sigmas.min() * (1 + 1e-5):
        return sigmas.max(), rates

    def update_rates(log_sigma: float, certify: bool) -> None:
        for index, target in enumerate(request.targets):
            start = rates[index] or request.rate
            rates[index] = largest_rate(
                target, math.exp(log_sigma), request.steps, start, certify=certify
            )

    def surplus(log_sigma: float) -> float:
        update_rates(log_sigma, certify=False)
        return math.log(max(request.shares @ rates, 1e-300) / request.rate)

    # At the least multiplier no group can exceed the common rate; at the largest, all can.
    bracket = math.log(sigmas.min()) - 1e-6, math.log(sigmas.max()) + 1e-6
    log_sigma = optimize.brentq(surplus, *bracket, xtol=1e-8)
    update_rates(log_sigma, certify=True)
    return math.exp(log_sigma), rates

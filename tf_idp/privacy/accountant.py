"""Rényi accounting for each group, on `dp_accounting`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import dp_accounting
import numpy as np
from dp_accounting.rdp import RdpAccountant

from tf_idp.privacy import arguments
from tf_idp.privacy.budgets import ByGroup, Name, listed
from tf_idp.privacy.orders import ORDERS, Floats, GaussianSteps, epsilon_at
from tf_idp.privacy.renyi import epsilon_and_order


class IndividualizedRdpAccountant(RdpAccountant):
    """TF Privacy's RDP accountant, with an account for each group.

    The inherited queries answer for the worst-off group, so they hold for everyone.

    Args:
        groups: The groups' names.
        orders: Rényi orders. The default adds orders up to 32,768 to those of `dp_accounting`,
            which are too few for very small budgets.
    """

    def __init__(self, groups: Iterable[Name], orders: Sequence[float] | None = None) -> None:
        super().__init__(ORDERS if orders is None else orders)
        self._has_default_orders = orders is None
        self._events: ByGroup[list[dp_accounting.DpEvent]] = ByGroup({name: [] for name in groups})
        if not self._events:
            raise ValueError("groups is empty. Pass at least one group name.")

    def compose(
        self, event: dp_accounting.DpEvent | Mapping[Any, dp_accounting.DpEvent], count: int = 1
    ) -> "IndividualizedRdpAccountant":
        """Charges `count` times one event to every group, or a mapping's events to its groups."""
        events = event if isinstance(event, Mapping) else dict.fromkeys(self._events, event)
        count = arguments.count("count", count, least=0)
        for name, each in events.items():
            self._require(name)
            if not self.supports(each):
                raise dp_accounting.UnsupportedEventError(f"RDP cannot account for {each}.")
        if count:
            for name, each in events.items():
                self._events[name].append(dp_accounting.SelfComposedDpEvent(each, count))
        return self

    def epsilons(self, delta: float | Mapping[Any, float]) -> dict[Name, float]:
        """Each group's ε, at one δ or at a δ for each group."""
        deltas = delta if isinstance(delta, Mapping) else dict.fromkeys(self._events, delta)
        return {name: self._spent(name, deltas[name])[0] for name in self._events}

    def for_group(self, name: Name) -> RdpAccountant:
        """A plain `RdpAccountant` that holds a copy of one group's events."""
        self._require(name)
        event = dp_accounting.ComposedDpEvent(list(self._events[name]))
        return RdpAccountant(self.orders).compose(event)

    def get_epsilon_and_optimal_order(self, target_delta: float) -> tuple[float, float]:
        return max(self._spent(name, target_delta) for name in self._events)

    def get_epsilon(self, target_delta: float) -> float:
        return self.get_epsilon_and_optimal_order(target_delta)[0]

    def get_delta_and_optimal_order(self, target_epsilon: float) -> tuple[float, float]:
        accounts = map(self.for_group, self._events)
        return max(account.get_delta_and_optimal_order(target_epsilon) for account in accounts)

    def get_delta(self, target_epsilon: float) -> float:
        return self.get_delta_and_optimal_order(target_epsilon)[0]

    @property
    def rdp(self) -> Floats:
        return np.max([self.for_group(name).rdp for name in self._events], axis=0)

    @property
    def ledger(self) -> dp_accounting.DpEvent:
        raise AttributeError("Each group has its own events. Use for_group(name).ledger.")

    def _require(self, name: Name) -> None:
        if name not in self._events:
            raise ValueError(f"There is no group {name!r}. Use one of {listed(self._events)}.")

    def _spent(self, name: Name, delta: float) -> tuple[float, float]:
        delta = arguments.delta("delta", delta)
        runs = [_as_steps(event) for event in self._events[name]]
        if self._has_default_orders and None not in runs:
            return epsilon_and_order([run for run in runs if run], delta)
        rdp = self.for_group(name).rdp
        if not rdp.any():
            return 0.0, float(self.orders[-1])
        epsilons = np.maximum(epsilon_at(self.orders, rdp, delta), 0)
        return float(epsilons.min()), float(self.orders[epsilons.argmin()])


def step_event(rate: float, noise_multiplier: float) -> dp_accounting.DpEvent:
    """One step, as a group with this rate and multiplier meets it."""
    return dp_accounting.PoissonSampledDpEvent(
        rate, dp_accounting.GaussianDpEvent(noise_multiplier)
    )


def _as_steps(repeated: dp_accounting.SelfComposedDpEvent) -> GaussianSteps | None:
    """The event as sampled Gaussian steps, if that is what it is."""
    event, rate = repeated.event, 1.0
    if isinstance(event, dp_accounting.PoissonSampledDpEvent):
        event, rate = event.event, arguments.share("The sampling rate", event.sampling_probability)
    if not isinstance(event, dp_accounting.GaussianDpEvent):
        return None
    sigma = arguments.number(
        "The noise multiplier", event.noise_multiplier, "a number of 0 or more", lambda v: v >= 0
    )
    return GaussianSteps(rate, sigma, repeated.count)

"""What a ledger holds besides training runs: noisy statistics and hyper-parameter searches."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from tf_idp.privacy import arguments, encoding
from tf_idp.privacy.budgets import Group, Name, checked_groups
from tf_idp.privacy.orders import GaussianSteps
from tf_idp.privacy.plan import Plan, plan_from_data, plan_to_data, steps_met_by
from tf_idp.privacy.renyi import costly, rdp_at
from tf_idp.privacy.runs import Run, new_id
from tf_idp.privacy.statement import checked_unit


@dataclasses.dataclass(frozen=True)
class Release:
    """Sums over the whole data, released once with Gaussian noise.

    Attributes:
        purpose: What was released, for the statement.
        multipliers: For each group, the noise's standard deviation over the most that one member
            can move the sums. Infinite for a group that took no part.
    """

    purpose: str
    groups: Mapping[Name, Group]
    multipliers: Mapping[Name, float]
    unit: str
    id: str = dataclasses.field(default_factory=new_id)
    kind: ClassVar[str] = "release"

    def met_by(self, name: Name) -> list[GaussianSteps]:
        return [GaussianSteps(1.0, self.multipliers[name], 1)] if name in self.groups else []

    def divergence(self, name: Name, order: float) -> float:
        return rdp_at(self.met_by(name), order)

    def summary(self) -> str:
        return f"noisy {self.purpose}"

    def to_data(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "id": self.id,
            "unit": self.unit,
            "purpose": self.purpose,
            "groups": encoding.groups_to_data(self.groups),
            "multipliers": [encoding.from_float(self.multipliers[name]) for name in self.groups],
        }

    @classmethod
    def from_data(cls, data: Any) -> "Release":
        groups = checked_groups(encoding.groups_from_data(data["groups"]))
        multipliers = {
            name: arguments.number(
                "multiplier", encoding.to_float(v), "0 or more", lambda v: v >= 0
            )
            for name, v in zip(groups, data["multipliers"], strict=True)
        }
        unit = checked_unit(data["unit"])
        return cls(str(data["purpose"]), groups, multipliers, unit, str(data["id"]))


@dataclasses.dataclass(frozen=True)
class Search:
    """The best of a Poisson number of trials that each follow `plan`. The number is not kept."""

    plan: Plan
    mean_trials: float
    unit: str
    id: str = dataclasses.field(default_factory=new_id)
    secure: bool = False
    kind: ClassVar[str] = "search"

    @property
    def groups(self) -> Mapping[Name, Group]:
        return self.plan.groups

    def divergence(self, name: Name, order: float) -> float:
        if name not in self.groups:
            return 0.0
        trial = tuple(steps_met_by(self.plan, name, self.plan.steps))
        return search_divergence(trial, self.mean_trials, order)

    def summary(self) -> str:
        return (
            f"a hyper-parameter search, with {self.mean_trials:g} trials on average of "
            f"{self.plan.steps:,} steps each"
        )

    def to_data(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "id": self.id,
            "unit": self.unit,
            "secure": self.secure,
            "distribution": "poisson",
            "mean_trials": self.mean_trials,
            "plan": plan_to_data(self.plan),
        }

    @classmethod
    def from_data(cls, data: Any) -> "Search":
        if data["distribution"] != "poisson":
            raise ValueError(f"A search has the unknown distribution {data['distribution']!r}.")
        plan, mean = plan_from_data(data["plan"]), checked_mean_trials(data["mean_trials"])
        unit, secure = checked_unit(data["unit"]), bool(data.get("secure"))
        return cls(plan, mean, unit, str(data["id"]), secure)


Event = Release | Search
Entry = Run | Event


def event_from_data(data: Any) -> Event:
    kinds: dict[str, type[Event]] = {Release.kind: Release, Search.kind: Search}
    if data["kind"] not in kinds:
        raise ValueError(f"It holds an event of the unknown kind {data['kind']!r}.")
    return kinds[data["kind"]].from_data(data)


def checked_mean_trials(mean: object) -> float:
    return arguments.number("mean_trials", mean, "1 to 10,000", lambda v: 1 <= v <= 10_000)


@functools.lru_cache(maxsize=4096)
def search_divergence(trial: tuple[GaussianSteps, ...], mean: float, order: float) -> float:
    """Theorem 6 of Papernot and Steinke, "Hyperparameter tuning with Rényi differential privacy".

    The theorem needs one trial's δ at a small ε. Every order bounds that, and those near `order`
    bound it well. Ledgers are checked again on opening, so orders may be added but not removed.
    """
    cost = rdp_at(trial, order)
    if cost in (0, math.inf):
        return cost
    orders = sorted({order, *(max(2, round(order * 2 ** (k / 2))) for k in range(-3, 3))})
    from dp_accounting import dp_event, rdp  # Late, for the reason given in `renyi`.

    one = dp_event.ComposedDpEvent(
        [
            dp_event.SelfComposedDpEvent(
                dp_event.PoissonSampledDpEvent(rate, dp_event.GaussianDpEvent(multiplier)), steps
            )
            for rate, multiplier, steps in costly(trial)
        ]
    )
    search = dp_event.RepeatAndSelectDpEvent(one, mean, shape=math.inf)
    accountant = rdp.RdpAccountant(orders).compose(search)
    # The theorem's sum runs over the outcomes of trials. "No trial ran" is one more, whose chance,
    # exp(-mean), is the same with and without a record.
    moment = (order - 1) * accountant.rdp[orders.index(order)]
    return float(np.logaddexp(moment, -mean)) / (order - 1)

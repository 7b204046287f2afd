"""What a ledger holds besides training runs: noisy statistics and hyper-parameter searches."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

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
            "multipliers": _to_list(self.groups, self.multipliers),
        }

    @classmethod
    def from_data(cls, data: Any) -> "Release":
        groups = checked_groups(encoding.groups_from_data(data["groups"]))
        multipliers = _from_list(groups, data["multipliers"])
        unit = checked_unit(data["unit"])
        return cls(str(data["purpose"]), groups, multipliers, unit, str(data["id"]))


@dataclasses.dataclass(frozen=True)
class Search:
    """The best of a Poisson number of trials, never 0, that each follow `plan`.

    Attributes:
        score_multipliers: Where trials are scored on the data, that Gaussian's for each group.
    """

    plan: Plan
    mean_trials: float
    unit: str
    id: str = dataclasses.field(default_factory=new_id)
    secure: bool = False
    score_multipliers: Mapping[Name, float] = dataclasses.field(default_factory=dict)
    kind: ClassVar[str] = "search"

    @property
    def groups(self) -> Mapping[Name, Group]:
        return self.plan.groups

    def divergence(self, name: Name, order: float) -> float:
        if name not in self.groups:
            return 0.0
        score = GaussianSteps(1.0, self.score_multipliers.get(name, math.inf), 1)
        trial = (*steps_met_by(self.plan, name, self.plan.steps), score)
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
            "score_multipliers": _to_list(self.groups, self.score_multipliers),
            "mean_trials": self.mean_trials,
            "plan": plan_to_data(self.plan),
        }

    @classmethod
    def from_data(cls, data: Any) -> "Search":
        if data["distribution"] != "poisson":
            raise ValueError(f"A search has the unknown distribution {data['distribution']!r}.")
        plan, mean = plan_from_data(data["plan"]), checked_mean_trials(data["mean_trials"])
        unit, secure = checked_unit(data["unit"]), bool(data["secure"])
        scores = data["score_multipliers"]
        multipliers = _from_list(plan.groups, scores) if scores else {}
        return cls(plan, mean, unit, str(data["id"]), secure, multipliers)


Event = Release | Search
Entry = Run | Event


def event_from_data(data: Any) -> Event:
    kinds: dict[str, type[Event]] = {Release.kind: Release, Search.kind: Search}
    if data["kind"] not in kinds:
        raise ValueError(f"It holds an event of the unknown kind {data['kind']!r}.")
    return kinds[data["kind"]].from_data(data)


def _to_list(groups: Iterable[Name], multipliers: Mapping[Name, float]) -> list[float | str]:
    return [encoding.from_float(multipliers[name]) for name in groups] if multipliers else []


def _from_list(groups: Iterable[Name], values: list[Any]) -> dict[Name, float]:
    return {
        name: arguments.number("multiplier", encoding.to_float(v), "0 or more", lambda v: v >= 0)
        for name, v in zip(groups, values, strict=True)
    }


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
    # The number of trials is drawn again if it is 0. That multiplies every outcome's chance, with
    # and without a record, by 1 / (1 - exp(-mean)), and so the divergence's sum by the same.
    redrawing = -math.log1p(-math.exp(-mean)) / (order - 1)
    return float(accountant.rdp[orders.index(order)]) + redrawing

"""The charged steps of one plan, over all copies of the model that trains by it."""

import dataclasses
import itertools
import secrets
from collections.abc import Mapping
from typing import Any, ClassVar

from tf_idp.privacy import arguments
from tf_idp.privacy.budgets import Group, Name
from tf_idp.privacy.orders import GaussianSteps
from tf_idp.privacy.plan import Plan, plan_from_data, plan_to_data, schedule
from tf_idp.privacy.renyi import rdp_at
from tf_idp.privacy.statement import checked_unit


def new_id() -> str:
    return secrets.token_hex(16)


@dataclasses.dataclass(frozen=True)
class Run:
    """Steps that have been charged. They expand to typed events for each group.

    Attributes:
        stretches: Ranges of step numbers, each taken by one live copy of the model. Two copies that
            go on from one checkpoint take the same steps twice, and both count.
        seeded: Whether any step had an explicit seed.
        unit: What was sampled and clipped as one.
        secure: Whether every step had cryptographic randomness.
    """

    plan: Plan
    stretches: Mapping[str, range] = dataclasses.field(default_factory=dict)
    seeded: bool = False
    id: str = dataclasses.field(default_factory=new_id)
    unit: str = "record"
    secure: bool = False
    kind: ClassVar[str] = "run"

    @property
    def groups(self) -> Mapping[Name, Group]:
        return self.plan.groups

    @property
    def steps(self) -> int:
        """How many steps are charged, which is also the number of the next one."""
        return sum(map(len, self.stretches.values()))

    @property
    def has_forked(self) -> bool:
        """Whether a step was taken twice. Skipping later ones does not make up for that."""
        ordered = sorted(self.stretches.values(), key=lambda each: each.start)
        return any(one.stop > following.start for one, following in itertools.pairwise(ordered))

    def extended(self, stretch: str, stop: int) -> "Run":
        """With the steps from the next one up to `stop` added. `stretch` is new, or ends here."""
        start = self.stretches[stretch].start if stretch in self.stretches else self.steps
        stretches = {**self.stretches, stretch: range(start, stop)}
        return Run(self.plan, stretches, self.seeded, self.id, self.unit, self.secure)

    def finished(self) -> "Run":
        """As it will be once the rest of its plan has run."""
        return self.extended("rest", self.plan.steps) if self.steps < self.plan.steps else self

    def restarted(self) -> "Run":
        """As it was before its first step."""
        return dataclasses.replace(self, stretches={})

    def merged(self, other: "Run") -> "Run":
        """Everything that either record of this run knows."""
        stretches = dict(self.stretches)
        for key, steps in other.stretches.items():
            stretches[key] = max(stretches.get(key, steps), steps, key=len)
        secure = all(each.secure for each in (self, other) if each.stretches)
        return Run(self.plan, stretches, self.seeded or other.seeded, self.id, self.unit, secure)

    def met_by(self, name: Name) -> list[GaussianSteps]:
        if name not in self.plan.groups:
            return []
        events = []
        for numbers, mechanism in schedule(self.plan, name):
            start, stop = numbers.start, numbers.stop
            taken = (range(max(s.start, start), min(s.stop, stop)) for s in self.stretches.values())
            events.append(mechanism._replace(steps=sum(map(len, taken))))
        return [each for each in events if each.steps]

    def divergence(self, name: Name, order: float) -> float:
        return rdp_at(self.met_by(name), order)

    def summary(self) -> str:
        return f"a training run, at step {self.steps:,} of {self.plan.steps:,}"

    def to_data(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "stretches": {key: [each.start, each.stop] for key, each in self.stretches.items()},
            "seeded": self.seeded,
            "unit": self.unit,
            "secure": self.secure,
            "plan": plan_to_data(self.plan),
        }

    @classmethod
    def from_data(cls, data: Any, known: Mapping[str, "Run"]) -> "Run":
        """The plan of a `known` run is not read and checked again."""
        stretches = {
            key: range(arguments.count("start", start, 0), arguments.count("stop", stop, start + 1))
            for key, (start, stop) in dict(data["stretches"]).items()
        }
        plan = known[data["id"]].plan if data["id"] in known else plan_from_data(data["plan"])
        unit = checked_unit(data["unit"])
        seeded, secure = bool(data["seeded"]), bool(data["secure"])
        return cls(plan, stretches, seeded, str(data["id"]), unit, secure)

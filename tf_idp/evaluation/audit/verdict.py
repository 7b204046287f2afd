"""What an audit of a plan found."""

import dataclasses
import math
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from tf_idp.privacy import encoding
from tf_idp.privacy.budgets import Name, display
from tf_idp.privacy.statement import table

_MOST_FINDINGS = 12


@dataclasses.dataclass(frozen=True)
class GroupAudit:
    """One group's result.

    Attributes:
        epsilon_claimed: The ε that the plan certifies.
        delta: The δ at which all of these hold.
        epsilon_lower: A lower bound on the true ε, free of assumptions.
        epsilon_lower_gaussian: A lower bound that assumes each step to have a Gaussian trade-off
            curve for a record that is drawn, and draws and steps to be independent. It is usually
            far closer.
        findings: Each way in which training was measured to be less private than planned.
    """

    epsilon_claimed: float
    delta: float
    epsilon_lower: float
    epsilon_lower_gaussian: float
    findings: tuple[str, ...]

    @property
    def convicted(self) -> bool:
        """Whether a lower bound exceeds the claim."""
        return max(self.epsilon_lower, self.epsilon_lower_gaussian) > self.epsilon_claimed


@dataclasses.dataclass(frozen=True, repr=False)
class PlanAudit(Mapping[Name, GroupAudit]):
    """Maps each group's name to its `GroupAudit`, and prints as a table.

    Attributes:
        confidence: The least chance that an honest plan passes, over all groups together.
        canaries: How many of each group were expected in the data.
    """

    _groups: Mapping[Name, GroupAudit]
    confidence: float
    canaries: int

    def __getitem__(self, name: Name) -> GroupAudit:
        return self._groups[name]

    def __iter__(self) -> Iterator[Name]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    @property
    def findings(self) -> list[str]:
        """Those of all groups, each once."""
        return list(dict.fromkeys(text for each in self.values() for text in each.findings))

    @property
    def passed(self) -> bool:
        """Whether no group is convicted and nothing was found."""
        return not any(each.convicted or each.findings for each in self.values())

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON values."""
        groups = [
            {
                "name": encoding.from_name(name),
                **dataclasses.asdict(each),
                "epsilon_claimed": encoding.from_float(each.epsilon_claimed),
                "findings": list(each.findings),
                "convicted": each.convicted,
            }
            for name, each in self.items()
        ]
        settings = {"confidence": self.confidence, "canaries": self.canaries}
        return {"passed": self.passed, **settings, "groups": groups}

    def __repr__(self) -> str:
        rows = [("group", "claimed ε", "δ", "ε at least", "if Gaussian*", "verdict")]
        for name, each in self.items():
            verdict = "CONVICTED" if each.convicted else "FAULT" if each.findings else "cleared"
            lower = _rounded_down(each.epsilon_lower), _rounded_down(each.epsilon_lower_gaussian)
            claim = f"{each.epsilon_claimed:.3f}", f"{each.delta:g}"
            rows.append((display(name), *claim, *lower, verdict))
        notes = [
            "* Assumes that each step has a Gaussian trade-off curve for a record that is drawn, "
            "and that draws and steps are independent.",
            f"All bounds hold together with {100 * self.confidence:.10g}% confidence.",
            "The audit found no fault. That is evidence, not proof."
            if self.passed
            else "The audit FAILED. Do not rely on this plan's guarantee with these options.",
            *(f"- {text}" for text in self.findings[:_MOST_FINDINGS]),
        ]
        if len(self.findings) > _MOST_FINDINGS:
            notes.append(f"- And {len(self.findings) - _MOST_FINDINGS} more findings.")
        lines = (textwrap.fill(note, 96, subsequent_indent="  ") for note in notes)
        return "\n".join([table(rows), "", *lines])


def _rounded_down(value: float) -> str:
    return f"{math.floor(1000 * value) / 1000:.3f}"

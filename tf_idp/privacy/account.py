"""One model's place in its plan and in a ledger. Nothing here can lower what has been spent."""

import dataclasses
from typing import Any

from tf_idp.privacy import encoding
from tf_idp.privacy.budgets import Name, is_protected
from tf_idp.privacy.errors import BudgetExhaustedError, PrivacyError
from tf_idp.privacy.ledger import Ledger
from tf_idp.privacy.plan import Plan, guarantees, plan_to_data
from tf_idp.privacy.runs import Run, checked_unit, new_id
from tf_idp.privacy.statement import NOT_PRIVATE, Guarantee, in_words

_FORMAT, _VERSION = "tf_idp.account", 1
_STATEMENT_FORMAT, _STATEMENT_VERSION = "tf_idp.statement", 1


class Account:
    """Charges the steps of one run of `plan` to a ledger."""

    def __init__(self, plan: Plan, ledger: Ledger | None = None) -> None:
        self.plan = plan
        self._is_shared = ledger is not None
        self._ledger = Ledger() if ledger is None else ledger
        self._unstarted, self._stretch = Run(plan), new_id()
        self._was_shared = False

    @property
    def run(self) -> Run:
        return self._ledger._runs.get(self._unstarted.id, self._unstarted)

    @property
    def seeded(self) -> bool:
        return any(run.seeded for run in self._ledger._runs.values())

    @property
    def has_left_shared_ledger(self) -> bool:
        """Whether this is a copy of a model that had a shared ledger, and has none itself."""
        return self._was_shared and not self._is_shared

    @property
    def charged_steps(self) -> int:
        return sum(run.steps for run in self._ledger._runs.values())

    def epsilon(self, name: Name) -> float:
        return self._ledger._epsilon(name)

    def epsilons(self) -> dict[Name, float]:
        return dict.fromkeys(self.plan.groups, 0.0) | self._ledger.epsilons()

    def use_unit(self, unit: str) -> None:
        """Says whether the next steps sample each `"record"` or each `"person"`."""
        self._ledger._require_unit(checked_unit(unit))
        self._unstarted = dataclasses.replace(self._unstarted, unit=unit)

    def admit(self) -> None:
        """Raises unless the rest of the plan may run."""
        self._require_a_step()
        self._ledger._admit(self.run.extended(new_id(), self.plan.steps))

    def charge(self, step: int, *, seeded: bool) -> None:
        """Charges step number `step`, counted from 0, which must be the next one."""
        self._require_a_step()
        run = self.run
        if step != run.steps:
            raise PrivacyError(
                f"This batch was drawn for step {step}, but the run is at step {run.steps}. "
                "Train a model from one thread at a time."
            )
        if run.stretches.get(self._stretch, range(step)).stop != step:
            self._stretch = new_id()  # Another copy of the model took the steps in between.
        run = dataclasses.replace(run, seeded=run.seeded or seeded)
        self._ledger._charge(run.extended(self._stretch, step + 1))

    def inherit(self, earlier: "Account", *, join: bool) -> None:
        """Takes over what a model or its layers spent under another optimizer.

        With `join`, a fresh account goes on in the earlier one's ledger, so that each sees the
        other's later steps. A ledger that the user shared is always kept.
        """
        is_fresh = join and earlier.charged_steps > 0 and self.charged_steps == 0
        if not self._is_shared and (earlier._is_shared or is_fresh):
            earlier._ledger._absorb(self._ledger)
            self._ledger, self._is_shared = earlier._ledger, earlier._is_shared
        self._was_shared |= earlier._was_shared
        self._merge(earlier._ledger, earlier.run.id, earlier.plan)

    def to_json(self) -> str:
        data = {
            "format": _FORMAT,
            "version": _VERSION,
            "run": self.run.id,
            "shared": self._is_shared or self._was_shared,
            "ledger": self._ledger._to_data(),
        }
        return encoding.dumps(data)

    @classmethod
    def from_json(cls, text: bytes) -> "Account | None":
        """What a checkpoint had spent, for a live account to inherit; `None` if nothing."""
        data = encoding.loads(text, "checkpoint's ledger")
        with encoding.reading(data, "checkpoint's ledger", _FORMAT, _VERSION):
            stored, run_id, was_shared = data["ledger"], str(data["run"]), bool(data["shared"])
        ledger = Ledger._from_data(stored)
        if not ledger._runs:
            return None
        account = cls((ledger._runs.get(run_id) or list(ledger._runs.values())[-1]).plan)
        account._ledger, account._was_shared = ledger, was_shared
        account._unstarted = Run(account.plan, id=run_id)
        return account

    def restore(self, stored: "Account") -> None:
        """Adds what a checkpoint had spent."""
        self._was_shared |= stored._was_shared
        self._merge(stored._ledger, stored.run.id, stored.plan)

    def statement(self) -> tuple[str, dict[str, Any]]:
        """The model's privacy statement, in words and as JSON values."""
        runs = list(self._ledger._runs.values()) or [self.run]
        rows, notes = self._certified(runs)
        planned = sum(max(run.plan.steps, run.steps) for run in runs)
        protected = any(is_protected(g) for run in runs for g in run.plan.groups.values())
        data = {
            "format": _STATEMENT_FORMAT,
            "version": _STATEMENT_VERSION,
            "private": protected and not self.seeded,
            "unit": runs[0].unit,
            "neighbours": "add or remove one",
            "groups": [
                {
                    "name": encoding.from_name(row.name),
                    "size": row.size,
                    "budget": encoding.from_float(row.budget),
                    "epsilon": "inf" if self.seeded else encoding.from_float(row.epsilon),
                    "delta": row.delta,
                }
                for row in rows
            ],
            "plans": [plan_to_data(run.plan) for run in runs],
        }
        if self.seeded:
            return f"Privacy statement\n\n{NOT_PRIVATE}\n", data
        return in_words(rows, planned, notes), data

    def _certified(self, runs: list[Run]) -> tuple[list[Guarantee], list[str]]:
        """The whole plan's ε for one run, and the lifetime budgets for several.

        When to stop, and what to run next, may have depended on earlier results. Only what was
        fixed beforehand can be certified, so the steps actually taken do not lower the figure.
        """
        if len(runs) == 1 and not runs[0].has_forked:
            return guarantees(runs[0].plan), []
        try:
            self._ledger._admit(runs[-1])
        except PrivacyError as error:
            raise PrivacyError(
                "This model has held the weights of several runs that together exceed the "
                "budgets, so no statement can be made for it. Load the one checkpoint that you "
                "want into a newly built model."
            ) from error
        rows = [
            Guarantee(name, group.size, group.epsilon, group.epsilon, group.delta or 0.0)
            for name, group in self._ledger._budgets.items()
        ]
        return rows, ["The figures are lifetime budgets, which cover several runs together."]

    def _merge(self, ledger: Ledger, run_id: str, plan: Plan) -> None:
        self._ledger._absorb(ledger)
        if plan == self.plan and self.run.steps == 0:
            self._unstarted = dataclasses.replace(self._unstarted, id=run_id)

    def _require_a_step(self) -> None:
        if self.run.steps >= self.plan.steps:
            raise BudgetExhaustedError(
                f"All {self.plan.steps} steps of the plan have run, so its privacy budget is "
                "spent. Export the model as it is. To train for longer, calibrate with more "
                "epochs from the start, or train a new model within a shared tf_idp.Ledger."
            )

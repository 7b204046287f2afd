"""One model's place in its plan and in a ledger. Nothing here can lower what has been spent."""

import dataclasses
import os
from typing import Any

from tf_idp.privacy import encoding, ledger_statement
from tf_idp.privacy.budgets import Name
from tf_idp.privacy.errors import BudgetExhaustedError, PrivacyError
from tf_idp.privacy.events import Search
from tf_idp.privacy.ledger import LOCK, Ledger
from tf_idp.privacy.plan import Plan, plan_from_data, plan_to_data
from tf_idp.privacy.runs import Run, new_id
from tf_idp.privacy.statement import checked_unit

_FORMAT, _VERSION = "tf_idp.account", 2


class Account:
    """Charges the steps of one run of `plan` to a ledger."""

    def __init__(self, plan: Plan, ledger: Ledger | None = None) -> None:
        self.plan = plan
        self._is_shared = ledger is not None
        self._ledger = Ledger() if ledger is None else ledger
        self._unstarted = Run(plan, unit=self._ledger.unit or "record")
        self._stretch, self._process = new_id(), os.getpid()
        self._was_shared = self._was_in_file = False
        self._is_adopted = False  # The run was found by its plan, and a checkpoint may know better.
        self._is_follower = False

    @property
    def run(self) -> Run:
        return self._ledger._runs.get(self._unstarted.id, self._unstarted)

    @property
    def seeded(self) -> bool:
        return any(run.seeded for run in self._ledger._runs.values())

    @property
    def is_shared(self) -> bool:
        """Whether the user gave it a ledger."""
        return self._is_shared

    @property
    def has_left_shared_ledger(self) -> bool:
        """Whether this is a copy of a model that had a shared ledger, and has none itself."""
        return self._was_shared and not self._is_shared and not self._is_follower

    @property
    def charged_steps(self) -> int:
        """Of all runs, and of the best trial of each search."""
        searches = [each for each in self._ledger._events.values() if isinstance(each, Search)]
        taken = sum(run.steps for run in self._ledger._runs.values())
        return taken + sum(each.plan.steps for each in searches)

    @property
    def has_spent(self) -> bool:
        return bool(self._ledger._runs or self._ledger._events)

    def covers(self, event_id: str) -> bool:
        return event_id in self._ledger._events

    def epsilon(self, name: Name) -> float:
        """For the logs of each step. Before the last it may be a trace above `epsilons`."""
        return self._ledger._epsilon(name, quick=self.run.steps < self.plan.steps)

    def epsilons(self) -> dict[Name, float]:
        return dict.fromkeys(self.plan.groups, 0.0) | self._ledger.epsilons()

    def use_unit(self, unit: str) -> None:
        """Says whether the next steps sample each `"record"` or each `"person"`."""
        self._ledger._require_unit(checked_unit(unit))
        self._unstarted = dataclasses.replace(self._unstarted, unit=unit)

    def use_ledger(self, ledger: Ledger) -> None:
        """Goes on in `ledger`, which takes in all that was spent so far."""
        if ledger is not self._ledger:
            self.close(interrupted=False)
            ledger._absorb(self._ledger)
            self._was_in_file |= self._ledger._is_in_file
            self._ledger = ledger
        self._is_shared = True

    def admit(self) -> None:
        """Raises unless the rest of the plan may run. It may move the run past lost steps."""
        self._require_its_ledger()
        self._require_a_step()
        run_id = self._ledger._open(self.run, may_adopt=self.run.steps == 0)
        if run_id != self._unstarted.id:
            self._unstarted, self._is_adopted = dataclasses.replace(self.run, id=run_id), True
        self._require_a_step()

    def charge(self, step: int, *, seeded: bool, secure: bool = False) -> None:
        """Charges step number `step`, counted from 0, which must be the next one."""
        with LOCK:
            self._require_its_ledger()
            self._require_a_step()
            if step != self.run.steps:
                raise PrivacyError(
                    f"This batch was drawn for step {step}, but the run is at step "
                    f"{self.run.steps}. Train a model from one thread at a time."
                )
            self._advance(step + 1, seeded, secure)

    def close(self, *, interrupted: bool) -> None:
        """Ends a spell of training. An interrupted run is taken up by the next one of its plan."""
        self._ledger._close(self.run.id, interrupted=interrupted)

    def detach(self) -> None:
        """Makes this a copy in memory, for a worker whose chief charges the ledger for all."""
        if not self._is_follower:
            self.close(interrupted=False)
            self._was_in_file |= self._ledger._is_in_file
            self._ledger = Ledger._from_data(self._ledger._to_data(), self._ledger)
            self._is_follower = True

    def lead(self) -> dict[str, Any]:
        """What a detached account needs to `follow` this one, as JSON values."""
        with LOCK:
            self._renew_stretch()
            return {
                "run": self.run.id,
                "stretch": self._stretch,
                "shared": self._is_shared or self._was_shared,
                "in_file": self._ledger._is_in_file or self._was_in_file,
                "ledger": self._ledger._to_data(),
            }

    def follow(self, chief: dict[str, Any]) -> None:
        """Becomes a copy of the chief's account, as the weights do. Its steps are the same ones."""
        self._ledger = Ledger._from_data(chief["ledger"], self._ledger)
        self._unstarted = dataclasses.replace(self._unstarted, id=chief["run"])
        self._stretch, self._process, self._is_adopted = chief["stretch"], os.getpid(), False
        self._was_shared, self._was_in_file = chief["shared"], chief["in_file"]

    def skip_to(self, step: int) -> None:
        """Charges the steps before number `step` without running them."""
        with LOCK:
            if not self.run.steps <= step <= self.plan.steps:
                raise PrivacyError(
                    f"A run at step {self.run.steps} of {self.plan.steps} cannot move to step "
                    f"{step}. Start every worker from the same checkpoint."
                )
            if step > self.run.steps:
                self._advance(step, False, True)  # Steps that never ran had no weak randomness.

    def inherit(self, earlier: "Account", *, join: bool) -> None:
        """Takes over what a model or its layers spent under another optimizer.

        With `join`, a fresh account goes on in the earlier one's ledger, so that each sees the
        other's later steps. A ledger that the user shared is always kept. An account that was given
        one starts a new run if the earlier one is over, also by an equal plan.
        """
        is_new_run = self._is_shared and earlier.run.steps >= earlier.plan.steps
        is_fresh = join and earlier.has_spent and not self.has_spent
        if not (self._is_shared or self._is_follower) and (earlier._is_shared or is_fresh):
            earlier._ledger._absorb(self._ledger)
            self._ledger, self._is_shared = earlier._ledger, earlier._is_shared
        self.restore(earlier, resume=not is_new_run)

    def restore(self, stored: "Account", *, resume: bool = True) -> None:
        """Adds what a checkpoint had spent, and goes on with its run if the plan is the same."""
        self._ledger._absorb(stored._ledger)
        self._was_shared |= stored._was_shared
        self._was_in_file |= stored._was_in_file or stored._ledger._is_in_file
        is_free = self.run.steps == 0 or (self._is_adopted and stored.run.steps > 0)
        if resume and is_free and stored.run.id != self.run.id and stored.plan == self.plan:
            self.close(interrupted=True)
            self._unstarted = dataclasses.replace(self._unstarted, id=stored.run.id)
            self._is_adopted = False

    def to_json(self) -> str:
        self._ledger._settle()  # So that a crash right after this checkpoint loses no step.
        data = {
            "format": _FORMAT,
            "version": _VERSION,
            "run": self.run.id,
            "plan": None if self.run.steps else plan_to_data(self.plan),
            "shared": self._is_shared or self._was_shared,
            "in_file": self._ledger._is_in_file or self._was_in_file,
            "ledger": self._ledger._to_data(),
        }
        return encoding.dumps(data)

    @classmethod
    def from_json(cls, text: bytes) -> "Account | None":
        """What a checkpoint had spent, for a live account to inherit; `None` if nothing."""
        data = encoding.loads(text, "checkpoint's ledger")
        with encoding.reading(data, "checkpoint's ledger", _FORMAT, _VERSION, oldest=2):
            stored, run_id, was_shared = data["ledger"], str(data["run"]), bool(data["shared"])
            plan, was_in_file = data["plan"], data["in_file"]
        ledger = Ledger._from_data(stored)
        runs = [ledger._runs[run_id]] if run_id in ledger._runs else list(ledger._runs.values())
        if not (runs or (plan and (ledger._events or was_in_file))):
            return None
        account = cls(plan_from_data(plan) if plan else runs[-1].plan)
        account._ledger = ledger
        account._was_shared, account._was_in_file = was_shared, bool(was_in_file)
        account._unstarted = Run(account.plan, id=run_id, unit=ledger.unit or "record")
        return account

    def statement(self) -> tuple[str, dict[str, Any]]:
        """The model's privacy statement, in words and as JSON values."""
        with LOCK:
            self._ledger._refresh()
            only, *more = self._ledger._entries() or [self.run]
            budgets = self._ledger._terms.budgets
            if isinstance(only, Run) and not (more or only.has_forked):
                own = {(name, group.count) for name, group in only.groups.items()}
                if all((name, g.count) in own for name, g in budgets.items() if g.count):
                    return ledger_statement.of_run(only)
            return self._ledger._statement()

    def _renew_stretch(self) -> None:
        run = self.run
        is_continued = run.stretches.get(self._stretch, range(run.steps)).stop == run.steps
        if not is_continued or self._process != os.getpid():
            # Another copy of the model took the steps in between, or this one is a forked copy.
            self._stretch, self._process = new_id(), os.getpid()

    def _advance(self, stop: int, seeded: bool, secure: bool) -> None:
        self._renew_stretch()
        run = self.run
        seeded, secure = seeded or run.seeded, secure and (run.secure or not run.stretches)
        if (seeded, secure) != (run.seeded, run.secure):
            run = dataclasses.replace(run, seeded=seeded, secure=secure)
        self._ledger._charge(run.extended(self._stretch, stop), self._stretch)
        self._is_adopted = False

    def _require_its_ledger(self) -> None:
        if self._was_in_file and not (self._ledger._is_in_file or self._is_follower):
            raise PrivacyError(
                "These weights were trained under a ledger file, which must see every further "
                "step. Before training, call model.optimizer.use_ledger(tf_idp.Ledger(path))."
            )
        if self.plan._needs_ledger and not (self._is_shared or self._is_follower):
            raise PrivacyError(
                "This plan was calibrated with after=ledger, but the optimizer has no ledger, so "
                "the run would not be charged there. Pass ledger=ledger to the optimizer, or for "
                "public or made-up data ledger=tf_idp.Ledger()."
            )

    def _require_a_step(self) -> None:
        if self.run.steps >= self.plan.steps:
            raise BudgetExhaustedError(
                f"All {self.plan.steps} steps of the plan have run, so its privacy budget is "
                "spent. Export the model as it is. To train for longer, calibrate with more "
                "epochs from the start, or compile again with a tf_idp.Ledger that has room."
            )

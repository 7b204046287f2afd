"""What a data set's groups have spent, over all runs.

Claim: the runs admitted by one ledger are together (ε, δ)-DP for each group at its lifetime budget,
also if each plan was chosen after seeing the results of earlier ones.

Argument: the ledger is a Rényi filter (Feldman and Zrnic, "Individual privacy accounting via a
Rényi filter", 2021). Each group's budget and Rényi order are fixed before the first step, from
public numbers. A step is admitted only if the group's total divergence at that order still converts
to at most its budget. Choosing the best order afterwards, as `epsilons` does, is a guarantee only
for plans that were all fixed in advance.
"""

import dataclasses
import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tf_idp.privacy import arguments, encoding
from tf_idp.privacy.accountant import epsilon_and_order, rdp_at
from tf_idp.privacy.allowance import Allowance
from tf_idp.privacy.budgets import Group, Name, checked_groups, listed
from tf_idp.privacy.errors import BudgetExhaustedError, PrivacyError
from tf_idp.privacy.orders import ORDERS, GaussianSteps, epsilon_at
from tf_idp.privacy.plan import Plan, delta_of
from tf_idp.privacy.runs import Run

_FORMAT, _VERSION = "tf_idp.ledger", 1
_LOCK = threading.RLock()


class Ledger:
    """What one data set's groups have spent of their lifetime budgets, in this process.

    Give the same ledger to the optimizer of every model that trains on the data. A run that would
    take a group over its lifetime budget is then refused before its first step.

    Args:
        groups: Name to `Group`, with the lifetime budgets. By default, those of the first plan
            that takes a step.
        delta: The delta of each group that has none of its own.
    """

    def __init__(
        self, *, groups: Mapping[Any, Group] | None = None, delta: float | None = None
    ) -> None:
        self._budgets: dict[Name, Group] = {}
        self._orders: dict[Name, float] = {}
        self._runs: dict[str, Run] = {}
        if groups is None and delta is not None:
            raise ValueError("Got a delta but no groups. Pass both, or neither.")
        if groups is not None:
            self._budgets = {
                name: dataclasses.replace(
                    group, delta=group.delta or arguments.delta("delta", delta)
                )
                for name, group in checked_groups(groups).items()
            }

    def epsilons(self) -> dict[Name, float]:
        """Each group's ε over all charged steps."""
        with _LOCK:
            return {name: self._epsilon(name) for name in self._deltas()}

    def __repr__(self) -> str:
        return f"Ledger(runs={len(self._runs)}, epsilons={self.epsilons()})"

    # The methods below serve `Account` and the statement. They are not public.

    def _allowances(self) -> dict[Name, Allowance]:
        """What calibration must stay within. Fixes the orders; empty while there are no budgets."""
        with _LOCK:
            self._orders = self._orders or {
                name: _order_for(group) for name, group in self._budgets.items()
            }
            return {
                name: Allowance(
                    self._orders[name],
                    rdp_at(_events(self._runs.values(), name), self._orders[name]),
                    group.epsilon,
                    group.delta or 0.0,
                )
                for name, group in self._budgets.items()
            }

    def _require_unit(self, unit: str) -> None:
        for run in self._runs.values():
            if run.unit != unit:
                raise PrivacyError(
                    f"This would protect each {unit}, but this data's spending is recorded for "
                    f"each {run.unit}, and the two do not add up. "
                    + ("Pass units=." if unit == "record" else "Leave out units=.")
                )

    def _deltas(self) -> dict[Name, float]:
        deltas = {name: group.delta or 0.0 for name, group in self._budgets.items()}
        for run in self._runs.values():
            for name in run.plan.groups:
                deltas.setdefault(name, delta_of(run.plan, name))
        return deltas

    def _epsilon(self, name: Name) -> float:
        with _LOCK:
            events = _events(self._runs.values(), name)
            return epsilon_and_order(events, self._deltas()[name])[0] if events else 0.0

    def _admit(self, run: Run) -> None:
        """Raises unless the ledger could hold `run` in place of its entry so far."""
        with _LOCK:
            self._require_unit(run.unit)
            budgets, orders = self._terms(run.plan)
            runs = list({**self._runs, run.id: run}.values())
            for each in runs:
                if set(each.plan.groups) != set(budgets):
                    raise PrivacyError(
                        f"A plan has the groups {listed(each.plan.groups)}, but this data's "
                        f"spending is recorded for {listed(budgets)}. Regrouping people does not "
                        "reset what they have spent. Plan with the recorded groups."
                    )
            over = [
                f"{name!r} would reach ε = {spent:.6g} of {group.epsilon:g}"
                for name, group in budgets.items()
                if not (spent := _filtered(runs, name, group, orders[name])) <= group.epsilon
            ]
        if over:
            raise BudgetExhaustedError(
                f"With what has been spent already, {'; '.join(over)}. Compiling again or loading "
                "older weights gives no budget back. Nor can budgets be raised once a step has "
                "run: weights keep the strictest that they were trained under. To run several "
                "plans, make a tf_idp.Ledger(groups=, delta=) for them all before the first."
            )

    def _charge(self, run: Run) -> None:
        with _LOCK:
            self._admit(run)
            self._budgets, self._orders = self._terms(run.plan)
            self._runs[run.id] = run

    def _terms(self, plan: Plan) -> tuple[dict[Name, Group], dict[Name, float]]:
        """The lifetime budgets and the orders: those already fixed, else those `plan` would fix."""
        budgets = self._budgets or {
            name: dataclasses.replace(group, delta=delta_of(plan, name))
            for name, group in plan.groups.items()
        }
        whole = Run(plan).extended("", plan.steps)
        orders = self._orders or {
            name: _lifetime_order(whole.met_by(name), group) for name, group in budgets.items()
        }
        return budgets, orders

    def _absorb(self, other: "Ledger") -> None:
        """Takes in another ledger's runs. No entry ever shrinks."""
        with _LOCK:
            if other._runs and not self._orders:
                # Steps were admitted on the other's terms, which later results must not change.
                self._budgets = _stricter(other._budgets, self._budgets)
                self._orders = dict(other._orders)
            elif other._runs:
                self._budgets = _stricter(self._budgets, other._budgets)
            for run in other._runs.values():
                self._runs[run.id] = self._runs.get(run.id, run).merged(run)

    def _to_data(self) -> dict[str, Any]:
        with _LOCK:
            return {
                "format": _FORMAT,
                "version": _VERSION,
                "groups": encoding.groups_to_data(self._budgets),
                "orders": [self._orders[name] for name in self._budgets] if self._orders else [],
                "runs": [run.to_data() for run in self._runs.values()],
            }

    @classmethod
    def _from_data(cls, data: Any) -> "Ledger":
        with encoding.reading(data, "ledger", _FORMAT, _VERSION):
            ledger = cls(groups=encoding.groups_from_data(data["groups"]) or None)
            if data["runs"]:
                ledger._orders = {
                    name: arguments.number("order", order, "more than 1", lambda v: 1 < v < 1e6)
                    for name, order in zip(ledger._budgets, data["orders"], strict=True)
                }
            ledger._runs = {run.id: run for run in map(Run.from_data, data["runs"])}
        return ledger


def _events(runs: Iterable[Run], name: Name) -> list[GaussianSteps]:
    return [steps for run in runs for steps in run.met_by(name)]


def _filtered(runs: Iterable[Run], name: Name, budget: Group, order: float) -> float:
    """A group's ε at its fixed order."""
    if budget.epsilon == math.inf:
        return 0.0
    events = _events(runs, name)
    if not any(each.rate and each.noise_multiplier < math.inf for each in events):
        return 0.0
    return float(epsilon_at(order, rdp_at(events, order), budget.delta or 0.0))


def _order_for(budget: Group) -> float:
    """The whole order at which a budget holds the most of a Gaussian mechanism."""
    orders = np.array([order for order in ORDERS if order == int(order)])
    room = min(budget.epsilon, 1e6) - epsilon_at(orders, 0, budget.delta or 0.0)
    return float(orders[np.argmax(room / orders)])


def _lifetime_order(events: list[GaussianSteps], budget: Group) -> float:
    """The best order for as many repeats of a first run as the lifetime budget could hold."""
    delta = budget.delta or 0.0
    spent, order = epsilon_and_order(events, delta)
    if spent == 0 and budget.epsilon < math.inf:
        # Nothing to go by: take the order that suits a Gaussian which uses up the budget.
        return float(min(math.ceil(2 + 1.5 * math.log(1 / delta) / budget.epsilon), 32768))
    for doublings in range(1, 30):
        repeated = [each._replace(steps=each.steps * 2**doublings) for each in events]
        spent, longer = epsilon_and_order(repeated, delta)
        if not spent <= budget.epsilon < math.inf:
            break
        order = longer
    return order


def _stricter(kept: Mapping[Name, Group], other: Mapping[Name, Group]) -> dict[Name, Group]:
    """`kept`, with any ε or δ that `other` has lower."""
    return {
        name: dataclasses.replace(
            group,
            epsilon=min(group.epsilon, other.get(name, group).epsilon),
            delta=min(group.delta or 0.0, other.get(name, group).delta or 0.0),
        )
        for name, group in kept.items()
    }

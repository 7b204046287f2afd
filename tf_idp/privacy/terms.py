"""What a ledger fixes before anything is spent: lifetime budgets, Rényi orders and the unit."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from tf_idp.privacy.budgets import Group, Name, count_epsilon
from tf_idp.privacy.orders import ORDERS, GaussianSteps, epsilon_at
from tf_idp.privacy.plan import Plan, delta_of, steps_met_by
from tf_idp.privacy.renyi import epsilon_and_order

_WHOLE_ORDERS = np.array([order for order in ORDERS if order == int(order)], np.float64)


@dataclasses.dataclass(frozen=True)
class Terms:
    """Each part is empty until it is fixed.

    Attributes:
        budgets: Lifetime budgets, each with its own delta.
        is_declared: Whether the user gave the budgets. Otherwise they are the first plan's.
    """

    budgets: Mapping[Name, Group] = dataclasses.field(default_factory=dict)
    orders: Mapping[Name, float] = dataclasses.field(default_factory=dict)
    unit: str | None = None
    is_declared: bool = False

    def with_orders(self) -> "Terms":
        """With orders that follow from the budgets alone."""
        orders = self.orders or {name: _best_order(group) for name, group in self.budgets.items()}
        return dataclasses.replace(self, orders=orders)

    def with_plan(self, plan: Plan) -> "Terms":
        """With what is still open fixed to suit a first plan."""
        if self.orders:
            return self
        budgets = self.budgets or budgets_of(plan)
        orders = {
            name: _order_for_repeats(list(steps_met_by(plan, name, plan.steps)), group)
            if name in plan.groups
            else _best_order(group)
            for name, group in budgets.items()
        }
        return dataclasses.replace(self, budgets=budgets, orders=orders)

    def met(self, other: "Terms") -> "Terms":
        """The terms for taking in what was spent under `other`, which results must not change."""
        if not self.orders:
            budgets = _stricter(other.budgets, self.budgets)
            return dataclasses.replace(other, budgets=budgets, unit=self.unit or other.unit)
        budgets = _stricter(self.budgets, other.budgets)
        return dataclasses.replace(self, budgets=budgets, unit=self.unit or other.unit)


def budgets_of(plan: Plan) -> dict[Name, Group]:
    return {
        name: dataclasses.replace(group, delta=delta_of(plan, name))
        for name, group in plan.groups.items()
    }


def _best_order(budget: Group) -> float:
    """The lowest whole order at which a budget holds nearly the most of a Gaussian mechanism.

    That costs a Gaussian at most 2% more noise, and saves steps with a small rate more than that.
    """
    epsilon = min(budget.epsilon, 1e6) - count_epsilon(budget)
    held = (epsilon - epsilon_at(_WHOLE_ORDERS, 0, budget.delta or 0.0)) / _WHOLE_ORDERS
    return float(_WHOLE_ORDERS[np.argmax(held >= held.max() - 0.03 * abs(held.max()))])


def _order_for_repeats(events: list[GaussianSteps], budget: Group) -> float:
    """The best order for as many repeats of a first run as the lifetime budget could hold."""
    delta, most = budget.delta or 0.0, budget.epsilon - count_epsilon(budget)
    spent, order = epsilon_and_order(events, delta)
    if spent == 0 and most < math.inf:
        return _best_order(budget)
    for doublings in range(1, 30):
        if not spent < 0.9 * most < math.inf:
            break
        repeated = [each._replace(steps=each.steps * 2**doublings) for each in events]
        spent, longer = epsilon_and_order(repeated, delta)
        order = longer if spent <= most else order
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

"""What one plan may cost each group: its budget less its count, and what a ledger has left.

Claim: steps that meet a group's target fit its `Group.epsilon`, and its `Allowance` if it has one.

Argument: ε at a fixed order is the divergence plus a constant, so an allowance's condition is a cap
on the run's divergence at that order, and a count takes its own ε off either cap. `Plan` and the
ledger each check their condition again, so nothing here is trusted.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tf_idp.privacy import pld
from tf_idp.privacy.allowance import Allowance
from tf_idp.privacy.budgets import Group, Name, count_epsilon, is_protected, listed
from tf_idp.privacy.errors import BudgetExhaustedError, PrivacyError, UnreachableBudgetError
from tf_idp.privacy.orders import GaussianSteps, epsilon_at, estimate, estimate_at
from tf_idp.privacy.renyi import epsilon_and_order, rdp_at

# Taken literally, an infinite budget would drive the other groups' clip norms to zero.
_STAND_IN_EPSILON = 10.0
# A run that used up a budget leaves a trace of it. Planning for that would drown the rest in noise.
_TRACE = 0.005


class Target(NamedTuple):
    """The finite budget to which a group's steps are calibrated.

    Attributes:
        order: With a ledger, the group's fixed Rényi order.
        divergence: With a ledger, how much the steps may add at that order.
        reserved: What the plan spends besides its steps.
    """

    name: Name
    epsilon: float
    delta: float
    accountant: str
    order: float | None = None
    divergence: float = math.inf
    reserved: tuple[GaussianSteps, ...] = ()

    def share_used(self, runs: Sequence[GaussianSteps], *, estimated: bool = False) -> float:
        """How much of the tighter of the two caps `runs` take: above 1 if they do not fit."""
        runs = (*runs, *self.reserved)
        if self.accountant == "pld":
            spent = pld.epsilon(runs, self.delta)
        else:
            spent = (estimate if estimated else epsilon_and_order)(runs, self.delta)[0]
        added = (estimate_at if estimated else rdp_at)(runs, self.order) if self.order else 0.0
        return max(spent / self.epsilon, added / self.divergence)


def targets_of(
    groups: Mapping[Name, Group],
    delta: float,
    accountant: str,
    allowances: Mapping[Name, Allowance],
) -> tuple[Target, ...]:
    """The targets of the groups that have something left."""
    if allowances and set(allowances) != set(groups):
        raise PrivacyError(
            f"The groups are {listed(groups)}, but the ledger records spending for "
            f"{listed(allowances)}. Regrouping people does not reset what they have spent. "
            "Plan with the ledger's groups."
        )
    finite = [group.epsilon for group in groups.values() if is_protected(group)]
    finite += [each.epsilon for each in allowances.values() if each.epsilon < math.inf]
    most = max([_STAND_IN_EPSILON, *(2 * epsilon for epsilon in finite)])
    targets = []
    for name, group in groups.items():
        target = Target(
            name, min(_after_count(name, group), most), group.delta or delta, accountant
        )
        allowance = allowances.get(name)
        if allowance is None or allowance.epsilon == math.inf:
            targets.append(target)
        elif left := _left(name, group, allowance):
            targets.append(target._replace(order=allowance.order, divergence=left))
    if not targets:
        raise BudgetExhaustedError(
            "Every group has used up its lifetime budget in the ledger, so nothing more can be "
            "trained on this data. To leave room for later runs, give each run's groups a part of "
            "the lifetime epsilon."
        )
    return tuple(targets)


def _after_count(name: Name, group: Group) -> float:
    if group.epsilon <= count_epsilon(group):
        raise UnreachableBudgetError(
            f"Group {name!r} has epsilon={group.epsilon:g}, and its noisy count alone cost "
            f"{count_epsilon(group):g}. Raise its epsilon."
        )
    return group.epsilon - count_epsilon(group)


def _left(name: Name, group: Group, allowance: Allowance) -> float:
    """The divergence that the group can still afford; 0 if that is next to nothing."""
    unpaid = 0.0 if group.count in allowance.counts else count_epsilon(group)
    spent = float(epsilon_at(allowance.order, allowance.spent + unpaid, allowance.delta))
    if unpaid and spent > allowance.epsilon:
        raise BudgetExhaustedError(
            f"Group {name!r} was counted anew, and has too little left in the ledger to pay for "
            "that. Plan with the groups that the ledger was made from, and publish no other sizes."
        )
    left = allowance.epsilon - spent
    return left if left > _TRACE * allowance.epsilon else 0.0

"""What a ledger tells calibration about one group."""

from typing import NamedTuple

from tf_idp.privacy.budgets import NoisyCount


class Allowance(NamedTuple):
    """A run fits if `epsilon_at(order, spent + its divergence at order, delta) <= epsilon`.

    Attributes:
        order: The group's fixed Rényi order.
        spent: Its Rényi divergence so far, at that order.
        epsilon: Its lifetime budget.
        delta: Its lifetime delta.
        counts: The noisy counts that `spent` includes. A run also pays for any other that its
            group carries.
    """

    order: float
    spent: float
    epsilon: float
    delta: float
    counts: frozenset[NoisyCount] = frozenset()

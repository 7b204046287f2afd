"""What a ledger tells calibration about one group."""

from typing import NamedTuple


class Allowance(NamedTuple):
    """A run fits if `epsilon_at(order, spent + its divergence at order, delta) <= epsilon`.

    Attributes:
        order: The group's fixed Rényi order.
        spent: Its Rényi divergence so far, at that order.
        epsilon: Its lifetime budget.
        delta: Its lifetime delta.
    """

    order: float
    spent: float
    epsilon: float
    delta: float

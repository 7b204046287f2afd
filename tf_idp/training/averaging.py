"""The mean of the weights over a run's last steps, in which much of the noise cancels."""

from collections.abc import Sequence
from typing import Any

import keras

from tf_idp.privacy.plan import Plan

_CLOSING_SHARE = 0.25  # Of the steps, where a plan has no late phase.
_LINEAR_SHARE = 0.75
_MOST_SNAPSHOTS = 32  # Neighbouring steps differ too little to be worth a copy each.


def closing_steps(plan: Plan) -> int:
    """How many steps end the plan, with the groups' influence as it is meant to stay."""
    *early, late = plan.phases
    return late.steps if early else max(1, round(_CLOSING_SHARE * late.steps))


def snapshots(plan: Plan, weights: Sequence[Any]) -> range:
    """The numbers of the steps whose weights are averaged, from the last one back.

    A deep model is still learning, and before the closing steps its features favour the relaxed
    groups. A model with one trained matrix settles early, so a longer window cancels more noise.
    """
    window = closing_steps(plan)
    if sum(len(each.shape) > 1 for each in weights) <= 1:
        window = max(window, int(_LINEAR_SHARE * plan.steps))
    return range(plan.steps - 1, plan.steps - 1 - window, -1 - (window - 1) // _MOST_SNAPSHOTS)


class WeightAverage:
    """Its state is among the optimizer's variables, so checkpoints and workers carry it."""

    def __init__(self, optimizer: keras.optimizers.Optimizer, weights: Sequence[Any]) -> None:
        self._weights = list(weights)
        self._means = [optimizer.add_variable_from_reference(each, "mean") for each in weights]
        self._count = optimizer.add_variable((), name="snapshots")

    def reset(self) -> None:
        self._count.assign(0.0)

    def add(self) -> None:
        count = float(self._count.numpy()) + 1
        for mean, weight in zip(self._means, self._weights, strict=True):
            mean.assign(weight if count == 1 else mean + (weight - mean) / count)
        self._count.assign(count)

    def overwrite_weights(self) -> None:
        for mean, weight in zip(self._means, self._weights, strict=True):
            weight.assign(mean if weight.constraint is None else weight.constraint(mean))
        self.reset()

"""The mean of the weights over a run's last steps, in which much of the noise cancels."""

from collections.abc import Sequence
from typing import Any

import keras

from tf_idp.privacy.plan import Plan

_WINDOW = 0.5  # Of the plan's steps.
_MOST_SNAPSHOTS = 32  # Neighbouring steps differ too little to be worth a copy each.


def snapshots(plan: Plan) -> range:
    """The numbers of the steps whose weights are averaged, from the last one back."""
    window = max(1, int(_WINDOW * plan.steps))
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

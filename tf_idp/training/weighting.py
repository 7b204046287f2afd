"""Makes class and sample weights outlast the clip.

A weight w on the loss lengthens the gradient, and a common clip norm would cut it back again. So a
record is clipped to its group's norm times w over the largest possible weight. That factor depends
on the record and a public bound alone, and the step caps it at 1, so the guarantee holds.
"""

import dataclasses
import warnings
from collections.abc import Mapping

import keras
import tensorflow as tf

from tf_idp.privacy.budgets import is_protected
from tf_idp.privacy.errors import PrivacyWarning
from tf_idp.privacy.plan import Plan
from tf_idp.training.examples import Example, unpack
from tf_idp.training.screening import UnfitRecordsError

_LEAST = 1e-30  # An infinite clip norm stays infinite.


@dataclasses.dataclass(frozen=True)
class Weighting:
    """How the records of one `fit` are weighted.

    Attributes:
        most: The public bound on a record's weight. Without one, weights are clipped with the loss.
        is_relative: Whether the weights are divided by it, so that only their ratios matter.
            Otherwise they keep their size, and without clipping a step is that of plain Keras.
    """

    class_weight: Mapping[int, float] | None
    most: float | None
    is_relative: bool

    @classmethod
    def of(
        cls, plan: Plan, class_weight: Mapping[int, float] | None, max_sample_weight: float | None
    ) -> "Weighting":
        most = max_sample_weight or (1.0 if plan.correction else None)
        if class_weight:
            # A class that is not listed has the weight 1. A list from 0 on is taken to be whole.
            is_whole = len(class_weight) > 1 and max(class_weight) < len(class_weight)
            most = max(*class_weight.values(), 0.0 if is_whole else 1.0)
        if most == 0:
            raise ValueError("Every class_weight is 0, so nothing would be learned. Raise one.")
        return cls(class_weight, most, plan.correction is not None)

    def check(self, largest: float, plan: Plan) -> None:
        """Raises or warns if sample weights up to `largest` would be undone. That is secret."""
        remedy = (
            "Pass PoissonBatches(max_sample_weight=), with the largest weight that you know to be "
            "possible without looking at the data."
        )
        if self.most is None:
            if any(map(is_protected, plan.groups.values())):
                message = f"The clip undoes sample weights that have no public bound. {remedy}"
                warnings.warn(message, PrivacyWarning, stacklevel=6)
        elif largest > self.most * (1 + 1e-6):
            raise UnfitRecordsError(
                f"Some sample weights are above {self.most:g}, and the clip undoes that. {remedy}"
            )
        elif largest == 0:
            raise UnfitRecordsError("Every sample weight is 0, so nothing would be learned.")

    def applied(self, examples: Example) -> tuple[Example, tf.Tensor]:
        """The examples as the loss gets them, and the factor on each one's clip norm."""
        count = tf.nest.flatten(examples)[0].shape[0]
        weights = keras.tree.flatten(unpack(examples)[2])
        emphasis = tf.ones(count, tf.float64)
        if self.most and weights and all(each is not None for each in weights):
            rows = [tf.reshape(tf.cast(each, tf.float64), [count, -1]) for each in weights]
            largest = tf.reduce_max(tf.abs(tf.concat(rows, axis=1)), axis=1)
            emphasis = tf.maximum(largest / self.most, _LEAST)
        if len(examples) == 3 and self.is_relative and self.most != 1:
            divided = tf.nest.map_structure(self._divided, examples[2])
            examples = (*examples[:2], divided)
        return examples, emphasis

    def _divided(self, weights: tf.Tensor) -> tf.Tensor:
        return weights / self.most

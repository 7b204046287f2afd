"""Finds the unit in which a regression's labels are of about size 1."""

import dataclasses
import math
import warnings
from typing import NamedTuple

from tf_idp.correction.extents import extent
from tf_idp.correction.outputs import Outputs
from tf_idp.correction.sums import NoisySums
from tf_idp.privacy.errors import PrivacyWarning
from tf_idp.privacy.orders import Floats

_NEAR = 4.0  # Sizes within this factor of each other are left as they are.


class Scale(NamedTuple):
    """What training needs to know of the labels.

    Attributes:
        unit: A power of two, by which weights can be divided and multiplied without rounding.
        slope: Shrinks predictions that start far above the labels, and could not come down in time.
    """

    unit: float = 1.0
    slope: float = 1.0


def find_scale(outputs: Outputs, sums: NoisySums) -> Scale:
    """Spends the whole of `sums`. Many costs are 0, which says nothing of the others' size."""

    def size(values: Floats, share: float) -> float:
        present = dataclasses.replace(outputs, weights=outputs.weights * (values != 0))
        return extent(present, values, sums, share).typical

    labels, scores = size(outputs.targets, 0.7), size(outputs.scores, 0.3)
    if not labels:
        warnings.warn(
            "The size of the labels was lost in one step's noise, so they are taken to be of about "
            "1. If they are not, divide them by a public constant, or plan larger batches.",
            PrivacyWarning,
            stacklevel=2,
        )
        return Scale()
    unit = 1.0 if 1 / _NEAR <= labels <= _NEAR else 2.0 ** math.floor(math.log2(labels))
    return Scale(unit, labels / scores if scores > _NEAR * labels else 1.0)

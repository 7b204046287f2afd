"""What the correction is fitted to, and what it finds."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_idp.privacy.orders import Floats


@dataclasses.dataclass(frozen=True, repr=False)
class Outputs:
    """One head's outputs on private records, with the axes [record, position, unit].

    Attributes:
        scores: Logits, or the predictions of a regression.
        targets: The labels, one-hot for a softmax.
        weights: From 0 to 1, by class weights, sample weights and masks.
    """

    scores: Floats
    targets: Floats
    weights: Floats

    @classmethod
    def joined(cls, parts: Sequence["Outputs"], records: int) -> "Outputs":
        """The first `records` of all parts."""
        arrays = zip(*((each.scores, each.targets, each.weights) for each in parts), strict=True)
        return cls(*(np.concatenate(each)[:records] for each in arrays))

    def mean(self, values: Floats) -> Floats:
        """Each record's weighted values, averaged over its positions."""
        return (self.weights * values).mean(axis=1)


class Affine(NamedTuple):
    """The corrected scores are slopes × scores + offsets, with one of each for every unit."""

    slopes: Floats
    offsets: Floats

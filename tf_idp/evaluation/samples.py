"""Records as a weighted sample of people, from which every interval takes its spread.

People are taken as independent, and one person's records are not. Without `units=`, each record is
a person.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats


@dataclasses.dataclass(frozen=True, repr=False)
class Sample:
    """Some of the held-out records.

    Attributes:
        rows: Their places among all held-out records.
        weights: Their sample weights, which are positive.
        people: The number of the person to whom each belongs.
        confidence: The level of the intervals.
    """

    rows: NDArray[Any]
    weights: NDArray[Any]
    people: NDArray[Any]
    confidence: float

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, chosen: NDArray[Any]) -> "Sample":
        return Sample(self.rows[chosen], self.weights[chosen], self.people[chosen], self.confidence)

    @functools.cached_property
    def shares(self) -> NDArray[Any]:
        """Each record's share of the weight."""
        return self.weights / self.weights.sum()

    @functools.cached_property
    def _person_of(self) -> NDArray[Any]:
        return np.unique(self.people, return_inverse=True)[1]

    @functools.cached_property
    def _leverages(self) -> NDArray[Any]:
        return np.bincount(self._person_of, self.shares)

    @property
    def has_several_people(self) -> bool:
        return len(self._leverages) > 1

    @property
    def effective_records(self) -> float:
        """Kish's number of equally weighted records that would tell as much."""
        return float(1 / np.square(self.shares).sum())

    @property
    def effective_people(self) -> float:
        """The same for people, who weigh as much as their records together."""
        return float(1 / np.square(self._leverages).sum())

    @functools.cached_property
    def critical_value(self) -> float:
        """The number of standard errors on each side of an interval, by Student's distribution."""
        return student_quantile(self.confidence, self.effective_people)

    def average(self, values: NDArray[Any]) -> Any:
        """The weighted mean over the first axis."""
        return np.average(values, axis=0, weights=self.weights)

    def influence(self, values: NDArray[Any]) -> NDArray[Any]:
        """How far each record moves the weighted mean of `values`."""
        return self.shares * (values - self.average(values))

    def standard_error(self, influence: NDArray[Any]) -> float:
        """The cluster-robust one, with Bell and McCaffrey's correction for people who weigh much.

        For the mean of equally weighted people with one record each, it is the usual one.
        """
        if not self.has_several_people:
            return math.nan
        by_person = np.bincount(self._person_of, influence)
        return math.sqrt((by_person**2 / np.maximum(1 - self._leverages, 1e-12)).sum())

    def resamples(self, count: int) -> Iterator[NDArray[Any]]:
        """Positions in this sample, for a bootstrap that draws whole people. It is repeatable."""
        rng, people = np.random.default_rng(0), len(self._leverages)
        for _ in range(count):
            times = np.bincount(rng.integers(0, people, people), minlength=people)
            yield np.repeat(np.arange(len(self)), times[self._person_of])


def student_quantile(confidence: float, size: float) -> float:
    return float(stats.t.ppf((1 + confidence) / 2, max(size - 1, 1)))


def correlation(
    first: Sample, first_values: NDArray[Any], second: Sample, second_values: NDArray[Any]
) -> float:
    """That of two weighted means, through the people who are in both samples."""
    if not (np.isfinite(first_values).all() and np.isfinite(second_values).all()):
        return 0.0
    count = max(first.people.max(), second.people.max()) + 1
    one = np.bincount(first.people, first.influence(first_values), count)
    other = np.bincount(second.people, second.influence(second_values), count)
    scale = np.linalg.norm(one) * np.linalg.norm(other)
    return float(np.clip(one @ other / scale, -1, 1)) if scale > 0 else 0.0

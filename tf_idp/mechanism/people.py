"""Finds whose each record is, where a person has several. No message here names anyone.

Claim: adding or removing a person changes no other person's records or group.

Argument: a record's id depends on that record alone, and a person's group is the strictest that
their own records name.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_idp.mechanism import membership as grouping
from tf_idp.mechanism.sampling import Indices, Members
from tf_idp.mechanism.sources import Source
from tf_idp.privacy.budgets import Group, Name, label_key
from tf_idp.privacy.errors import PrivacyError

_MISSING = ("", "nan", "NaN", "None", "<NA>", "NaT")  # As `astype(str)` and NumPy spell it.


@dataclasses.dataclass(frozen=True, repr=False)
class People:
    """Record indices by person. People are numbered in the order in which they first occur."""

    records: Members

    @functools.cached_property
    def starts(self) -> NDArray[np.integer]:
        counts = self.records.counts
        return np.cumsum(counts, dtype=counts.dtype) - counts

    def record_of(self, people: Indices, offsets: Indices) -> Indices:
        return self.records.indices[self.starts[people] + offsets].astype(np.int64)


def find_people(
    source: Source, groups: Mapping[Name, Group], membership: Any, units: Any, delta: float = 0.0
) -> tuple[Members, People]:
    """The people by group, and the records by person. `delta` is that of groups without one."""
    person_of, count = numbered_people(source, units)
    budgets = [(group.epsilon, group.delta or delta) for group in groups.values()]
    by_strictness = np.array(sorted(range(len(budgets)), key=budgets.__getitem__), np.int32)
    ranks = np.full(count, len(budgets), np.int32)
    group_of = grouping.group_of_each(source, groups, membership)
    np.minimum.at(ranks, person_of, np.argsort(by_strictness).astype(np.int32)[group_of])
    strictest = by_strictness[ranks]
    deltas = np.array([d if epsilon < math.inf else 1.0 for epsilon, d in budgets])
    is_ordered = np.all(np.diff(deltas[by_strictness]) >= 0)
    if not is_ordered and np.any(deltas[strictest[person_of]] > deltas[group_of]):
        raise PrivacyError(
            "Someone's records name one group with the smaller ε and another with the smaller δ, "
            "so neither is the strictest. Add a group that has both, and put such people in it."
        )
    members = Members.of(strictest, len(groups))
    grouping.warn_of_wrong_sizes(groups, members, "people")
    return members, People(Members.of(person_of, count))


def numbered_people(source: Source, units: Any) -> tuple[NDArray[np.int32], int]:
    numbers: dict[Any, int] = {}
    parts = [np.zeros(0, np.int32)]
    for labels in grouping.labels_of(source, units, grouping.UNITS):
        ids, inverse = grouping.distinct_labels(labels)
        _refuse_unclear(ids, labels.dtype)
        known = [numbers.setdefault(label_key(each), len(numbers)) for each in ids]
        parts.append(np.array(known, np.int32)[inverse])
    _refuse_two_spellings(numbers)
    return np.concatenate(parts), len(numbers)


def _refuse_two_spellings(ids: Collection[str]) -> None:
    """One person would count as two."""
    tidied = [tidy for each in ids if (tidy := each.strip().removesuffix(".0")) != each]
    if len(set(tidied)) < len(tidied) or any(each in ids for each in tidied):
        raise ValueError(
            "units has ids that differ only in spaces around them, or in a final '.0', so one "
            "person may count as two. Spell each person's id one way, as with .str.strip()."
        )


def _refuse_unclear(ids: list[Any], dtype: np.dtype[Any]) -> None:
    """A record without an id would be split from the rest of its person's."""
    exact = 2 ** (np.finfo(dtype.name if dtype.kind == "f" else "float64").nmant + 1)
    for each in ids:
        if isinstance(each, float | np.floating) and math.inf > abs(float(each)) >= exact:
            raise ValueError(
                "units has floats so large that their last digits are lost. Pass the ids as "
                "integers or text."
            )
        if (label_key(each) or "").strip() in _MISSING:
            raise ValueError(
                "units has a missing id, or one that is neither a whole number nor text. Every "
                "record must name its person: fill it in, drop the record, or make ids text."
            )

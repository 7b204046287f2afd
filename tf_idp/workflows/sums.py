"""Noisy sums of bounded numbers over private records.

Claim: one record, or with `units` one person, moves their own group's row of `Population.sums` by
at most the largest L2 norm that `bounded` can return, and no other row.

Argument: a record's numbers are computed from that record alone, as a training example is. A
person's term is the mean over their records, whose norm is at most the largest of theirs.
"""

import contextlib
import dataclasses
import os
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.mechanism.membership import find_members
from tf_idp.mechanism.people import People, find_people
from tf_idp.mechanism.sampling import Members
from tf_idp.mechanism.sources import Source, call_on_record, open_source, refuse_misaligned
from tf_idp.privacy.budgets import Name
from tf_idp.privacy.errors import PrivacyError, PrivacyWarning
from tf_idp.privacy.events import Release
from tf_idp.privacy.ledger import Ledger
from tf_idp.privacy.orders import Floats
from tf_idp.training.batches import PoissonBatches
from tf_idp.training.examples import ExampleMaker
from tf_idp.training.redaction import without_values

_CHUNK = 256
_THREAD = threading.local()


@dataclasses.dataclass(frozen=True, repr=False)
class Population:
    """Private records, with their groups and people."""

    source: Source
    members: Members
    people: People | None
    transform: Callable[..., Any] | None

    @classmethod
    def of(
        cls, data: Any, ledger: Ledger, membership: Any, transform: Any, units: Any
    ) -> "Population":
        refuse_in_trial()
        if isinstance(data, PoissonBatches):
            raise TypeError("data is PoissonBatches. Pass the records, as they were passed to it.")
        if transform is not None and not callable(transform):
            raise TypeError(f"transform is {transform!r}. Pass a function of one record.")
        ledger._require_unit(unit_of(units))
        refuse_misaligned(data, membership, units)
        declared = sum(group.size for group in ledger.groups.values())
        source = open_source(data, declared, by_person=units is not None)
        with warnings.catch_warnings():  # This may well be a part of the data, such as a split.
            warnings.filterwarnings("ignore", "The number of", PrivacyWarning)
            if units is None:
                return cls(source, find_members(source, ledger.groups, membership), None, transform)
            return cls(source, *find_people(source, ledger.groups, membership, units), transform)

    def traced(self, function: Callable[[tf.Tensor, Any], tf.Tensor]) -> ExampleMaker:
        """Prepares `function` of one record's `x` and `y`. That reveals nothing and is free."""

        def numbers(*parts: Any) -> tuple[tf.Tensor]:
            record = parts if type(self.source.spec) is tuple else parts[0]
            example = record if self.transform is None else call_on_record(self.transform, record)
            x, y = (*example, None)[:2] if type(example) is tuple else (example, None)
            return (function(x, y),)

        maker = ExampleMaker(self.source, numbers)
        maker.refuse_shared_state()
        return maker

    def sums(self, maker: ExampleMaker, bounded: Callable[[Floats], Floats]) -> Floats:
        """A row for each group. `bounded` turns each row of `maker`'s numbers into a vector."""
        group_of, weight_of = _owners(self.members), np.ones(self.source.size)
        if self.people is not None:
            person_of = _owners(self.people.records)
            group_of, weight_of = group_of[person_of], 1 / self.people.records.counts[person_of]
        width = bounded(np.zeros((1, *maker.spec[0].shape))).shape[1]
        totals, start = np.zeros((len(self.members.counts), width)), 0
        for columns in self.source.chunks("Summing", _CHUNK):
            rows = slice(start, start := start + len(columns[0]))
            seeds = np.frombuffer(os.urandom(8 * len(columns[0])), np.int32).reshape(-1, 2)
            try:
                numbers = maker.examples(self.source.tensors(columns), tf.constant(seeds), None)[0]
            except tf.errors.InvalidArgumentError as error:
                raise without_values(error) from None
            terms = bounded(np.asarray(numbers.numpy(), np.float64)) * weight_of[rows, None]
            np.add.at(totals, group_of[rows], terms)
        return totals


def unit_of(units: Any) -> str:
    return "record" if units is None else "person"


def charge(ledger: Ledger, purpose: str, multipliers: Mapping[Name, float], units: Any) -> str:
    """Returns the entry's id."""
    ledger._spend(release := Release(purpose, ledger.groups, dict(multipliers), unit_of(units)))
    return release.id


def noisy_total(
    sums: Floats, norm: float, common: float, multipliers: Mapping[Name, float]
) -> Floats:
    """The groups' rows added up, with noise that has each group's multiplier for its members."""
    weights = common / np.array(list(multipliers.values()))
    return weights @ sums + gaussian(sums.shape[1:]) * common * norm


def gaussian(shape: tuple[int, ...]) -> Floats:
    """From the operating system's generator. Each is a sum of four draws, like secure noise."""
    source = random.SystemRandom()
    draws = [source.normalvariate(0, 0.5) for _ in range(4 * int(np.prod(shape)))]
    return np.reshape(draws, (4, *shape)).sum(axis=0)


@contextlib.contextmanager
def in_trial() -> Iterator[None]:
    _THREAD.is_trial = True
    try:
        yield
    finally:
        _THREAD.is_trial = False


def refuse_in_trial() -> None:
    if getattr(_THREAD, "is_trial", False):
        raise PrivacyError(
            "A charge from within a trial would show in the ledger how many trials ran. Call this "
            "before tune. To score trials on private data, pass metric= to tune."
        )


def _owners(members: Members) -> NDArray[np.intp]:
    owners = np.empty(len(members.indices), np.intp)
    owners[members.indices] = np.repeat(np.arange(len(members.counts)), members.counts)
    return owners

"""Members and non-members as one list of records, the members first."""

import hashlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_idp.evaluation.heldout import HeldOut, Scores, rows_by_group
from tf_idp.evaluation.metrics import Array
from tf_idp.privacy.budgets import label_key
from tf_idp.privacy.plan import Plan
from tf_idp.training.batches import PoissonBatches


class Pool:
    """The records under attack.

    Attributes:
        is_member: Which of them the model was trained on.
        groups: Each group's rows.
    """

    def __init__(
        self,
        members: Any,
        non_members: Any,
        membership: Any,
        transform: Callable[..., Any] | None,
        output: Any,
        plan: Plan | None,
    ) -> None:
        if isinstance(members, PoissonBatches) or isinstance(non_members, PoissonBatches):
            raise TypeError("Pass the records themselves, as you passed them to PoissonBatches.")
        pairs = zip((members, non_members), _memberships(membership), strict=True)
        self._sides = [HeldOut(data, groups, transform, output) for data, groups in pairs]
        self._sources = [side.source for side in self._sides]
        self.is_member = np.repeat([True, False], [source.size for source in self._sources])
        labels = [side.labels.astype(object) for side in self._sides if side.labels is not None]
        self._labels = np.concatenate(labels) if labels else None
        self.groups = rows_by_group(self._labels, len(self.is_member), plan)

    def scores(self, model: keras.Model) -> Scores:
        first, second = (side.scorer(model)() for side in self._sides)
        losses = np.concatenate([first.losses, second.losses])
        if first.probabilities is None or second.probabilities is None:
            return Scores(losses)
        labels = np.concatenate([np.asarray(first.labels), np.asarray(second.labels)])
        return Scores(losses, labels, np.concatenate([first.probabilities, second.probabilities]))

    def digests(self) -> Array:
        """One for each record with its group. They tell records apart, in whatever order read."""
        groups = iter([None] * len(self.is_member) if self._labels is None else self._labels)
        return np.array(
            [
                _digest([*row, str(label_key(next(groups)))])
                for source in self._sources
                for columns in source.chunks("Reading")
                for row in zip(*columns, strict=True)
            ],
            "S16",
        )

    def refuse_unstackable(self) -> None:
        first, second = (
            [(path, leaf.shape) for path, leaf in keras.tree.flatten_with_path(source.spec)]
            for source in self._sources
        )
        if first != second or not all(shape.is_fully_defined() for _, shape in first):
            raise ValueError(
                "Shadow models train on members and non-members together, so all raw records need "
                "one structure and shape. Pad or resize them first."
            )

    def subset(self, chosen: Array) -> tuple[Any, Array | None]:
        """Some raw records as arrays, in the structure of one record, and their groups' names."""
        masks = chosen[self.is_member], chosen[~self.is_member]
        pairs = zip(self._sources, masks, strict=True)
        parts = [source.fetch(np.flatnonzero(mask)) for source, mask in pairs if mask.any()]
        order = np.random.default_rng().permutation(chosen.sum())
        columns = [np.concatenate(each)[order] for each in zip(*parts, strict=True)]
        names = np.empty(len(chosen), object)
        for name, rows in self.groups.items():
            names[rows] = name
        data = tf.nest.pack_sequence_as(self._sources[0].spec, columns)
        return data, None if self._labels is None else names[chosen][order]


def _memberships(membership: Any) -> tuple[Any, Any]:
    if membership is None or callable(membership):
        return membership, membership
    is_pair = isinstance(membership, tuple | list) and len(membership) == 2
    if not is_pair or any(each is None or np.isscalar(each) for each in membership):
        raise TypeError(
            "membership must cover both kinds of record. Pass a function of one record, or a pair "
            "(the members' groups, the non-members' groups)."
        )
    return membership[0], membership[1]


def _digest(values: list[Any]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for value in values:
        is_text = isinstance(value, str | bytes) or value.dtype.kind == "O"
        for part in np.array(value, object).flat if is_text else [value.tobytes()]:
            content = part.encode("utf-8", "surrogateescape") if isinstance(part, str) else part
            digest.update(len(content).to_bytes(8, "little") + content)
    return digest.digest()

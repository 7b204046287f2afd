"""Finds each record's group. No message here says which record has which."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.mechanism import randomness
from tf_idp.mechanism.sampling import Members
from tf_idp.mechanism.sources import Source, call_on_record
from tf_idp.privacy.budgets import Group, Name, label_key, listed
from tf_idp.privacy.errors import PrivacyError, PrivacyWarning


def find_members(source: Source, groups: Mapping[Name, Group], membership: Any) -> Members:
    names = list(groups)
    if membership is None:
        if len(names) > 1:
            raise ValueError(
                f"The plan has the groups {listed(names)}, so each record needs one. Pass "
                "membership=, as a function of a record or a sequence of group names."
            )
        indices = np.zeros(source.size, np.int32)
    else:
        parts = [group_indices(labels, names) for labels in labels_of(source, membership)]
        indices = np.concatenate([np.zeros(0, np.int32), *parts])
    members = Members.of(indices, len(names))
    _warn_of_wrong_sizes(groups, members)
    return members


def labels_of(source: Source, membership: Any) -> Iterator[NDArray[Any]]:
    """The records' labels as the user has them, in order, in one or more arrays."""
    if callable(membership):
        parts: list[NDArray[Any]] = []
        traced = _traced(source, membership)
        in_python = randomness.draws_in_python(
            lambda: parts.extend(_computed(source, membership, traced))
        )
        if in_python or (traced is not None and randomness.has_random_ops(traced)):
            raise PrivacyError(
                "membership draws random numbers, but a record's group must depend on that record "
                "alone. Assign the groups once, and store them with the records."
            )
        yield from parts
    else:
        yield _listed_labels(source, membership)


def _listed_labels(source: Source, membership: Any) -> NDArray[Any]:
    if not source.has_order:
        raise TypeError(
            "A tf.data.Dataset may change its order, so a list cannot name its records' groups. "
            "Put the group into each record and pass membership=lambda x, y, group: group, with "
            "transform=lambda x, y, group: (x, y)."
        )
    is_plain = isinstance(membership, list | tuple)
    labels = np.array(membership, object) if is_plain else np.asarray(membership)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise TypeError(
            f"membership is a {type(membership).__name__} of shape {labels.shape}. Pass a function "
            "of one record, or a sequence with one group name for each record."
        )
    if len(labels) != source.size:
        raise ValueError(
            f"membership has {len(labels)} entries, but the data has {source.size} records. Give "
            "one group name for each record, in the same order."
        )
    return labels


def _computed(
    source: Source, membership: Callable[..., Any], traced: Any
) -> Iterator[NDArray[Any]]:
    """Calls `membership` on each record alone: as a graph if it can be traced, else in Python."""
    for columns in source.chunks("Finding groups"):
        if traced is not None:
            yield traced(*source.tensors(columns)).numpy()
            continue
        labels = np.empty(len(columns[0]), object)
        for index, row in enumerate(zip(*columns, strict=True)):
            record = tf.nest.map_structure(_as_python, source.record(row))
            label = np.asarray(call_on_record(membership, record), object)
            if label.size != 1:
                raise ValueError(
                    f"membership returned a value of shape {label.shape}. Return one group name."
                )
            labels[index] = label.item()
        yield labels


def _traced(source: Source, membership: Callable[..., Any]) -> Any:
    def label(row: Sequence[tf.Tensor]) -> tf.Tensor:
        result = call_on_record(membership, source.record(row))
        if not tf.is_tensor(result):
            raise TypeError("A Python value would be the same for all records.")
        return tf.reshape(result, [])

    try:
        one = tf.function(label, autograph=False).get_concrete_function(source.column_specs)
    except Exception:  # Any real fault is raised again by the call in Python.
        return None
    dtype = one.structured_outputs.dtype
    return tf.function(
        lambda *columns: tf.map_fn(lambda row: one(row), columns, fn_output_signature=dtype),
        autograph=False,
    ).get_concrete_function(*source.batch_specs)


def _as_python(value: Any) -> Any:
    value = value.numpy() if tf.is_tensor(value) else value
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def group_indices(labels: NDArray[Any], names: Sequence[Name]) -> NDArray[np.int32]:
    by_key = {label_key(name): index for index, name in enumerate(names)}
    distinct, inverse = distinct_labels(labels)
    unknown = [_as_python(label) for label in distinct if label_key(label) not in by_key]
    if unknown:
        # Many different values are probably private data, passed by mistake.
        shown = listed(unknown) if len(unknown) <= 5 else "many values"
        raise ValueError(
            f"membership has {shown}, but the plan's groups are {listed(names)}. Give every record "
            "one of these names, or add the group to the plan."
        )
    return np.array([by_key[label_key(label)] for label in distinct], np.int32)[inverse]


def distinct_labels(labels: NDArray[Any]) -> tuple[list[Any], NDArray[np.integer]]:
    if labels.dtype.kind != "O":
        values, inverse = np.unique(labels, return_inverse=True)
        return values.tolist(), inverse
    seen: dict[Any, int] = {}
    plain = (label.numpy() if isinstance(label, tf.Tensor) else label for label in labels)
    inverse = np.fromiter((seen.setdefault(label, len(seen)) for label in plain), np.int32)
    return list(seen), inverse


def _warn_of_wrong_sizes(groups: Mapping[Name, Group], members: Members) -> None:
    off = [
        name
        for (name, group), count in zip(groups.items(), members.counts, strict=True)
        if count == 0 or abs(count - group.size) > max(0.2 * group.size, 5)
    ]
    if off:
        warnings.warn(
            f"The number of records is far from the declared size for {listed(off)}. The guarantee "
            "holds as long as each record occurs once, but batches will not have the planned "
            "size. Check membership and the sizes.",
            PrivacyWarning,
            stacklevel=4,
        )

"""Per-record gradients of a table, as the rows that each record read.

A record's rows of one id add up before its norm is taken. `Rows` adds them first and keeps the
result. `Scattered` adds only those that repeat, only for the norm, and sums the rows as they came.

Claim: `Scattered` never underestimates what its sum adds, however much a record's rows cancel.

Argument: a sum of n rows with total length S is off by at most n u S, u being the unit roundoff.
That happens once in the norm and once in the weighted sum, so 2 n u S is added to its length. A
further 2 u S² on its square keeps factor × S below C / √u, as for Gram norms.
"""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.mechanism.clipping import Cleaner, RecordGradients, scaled, squared_rows
from tf_idp.mechanism.hardware import on_plain_cpu


def looked_up(ids: tf.Tensor, rows: tf.Tensor, table_size: int) -> RecordGradients:
    """The gradients of a lookup of `ids` [records, T], from those of its rows."""
    records, positions = ids.shape
    if positions == 1:
        return Rows(ids, rows, table_size)
    if on_plain_cpu():
        return Scattered(ids, rows, table_size)
    ordered = tf.sort(ids, axis=1)
    places = tf.searchsorted(ordered, ids) + positions * tf.range(records)[:, None]
    merged = tf.math.unsorted_segment_sum(rows, places, records * positions)
    return Rows(ordered, tf.reshape(merged, rows.shape), table_size)


@dataclasses.dataclass(frozen=True)
class Rows:
    """No record has two non-zero rows of one id."""

    ids: tf.Tensor
    rows: tf.Tensor
    table_size: int

    def squared_norms(self) -> tf.Tensor:
        return squared_rows(tf.reshape(self.rows, [self.rows.shape[0], -1]))

    def weighted_sum(self, factors: tf.Tensor, clean: Cleaner) -> tf.Tensor:
        rows = scaled(clean(self.rows), factors)
        return tf.math.unsorted_segment_sum(rows, self.ids, self.table_size)

    def pooled(self, shares: tf.Tensor) -> RecordGradients:
        rows = tf.reshape(scaled(self.rows, shares), [shares.shape[0], -1, self.rows.shape[2]])
        return looked_up(tf.reshape(self.ids, rows.shape[:2]), rows, self.table_size)


class Scattered(Rows):
    """Ids may repeat. NumPy finds them, since it sorts ten times as fast as TensorFlow on a CPU."""

    def squared_norms(self) -> tf.Tensor:
        rows = tf.reshape(self.rows, [-1, self.rows.shape[2]])
        squares = squared_rows(rows)
        is_alone, places, runs, owners, counts = tf.numpy_function(
            lambda ids: _repeats(ids, self.table_size),
            [self.ids],
            [tf.bool, tf.int32, tf.int32, tf.int32, tf.float64],
            stateful=False,
        )
        alone = tf.where(is_alone, tf.reshape(squares, self.ids.shape), tf.zeros([], rows.dtype))
        merged = tf.norm(tf.cast(tf.sparse.segment_sum(rows, places, runs), tf.float64), axis=-1)
        reach = tf.cast(tf.sparse.segment_sum(tf.sqrt(squares), places, runs), tf.float64)
        eps = float(np.finfo(rows.dtype.as_numpy_dtype).eps)
        bounds = tf.square(merged + counts * eps * reach) + eps * tf.square(reach)
        repeated = tf.math.unsorted_segment_sum(bounds, owners, self.ids.shape[0])
        total = tf.cast(tf.reduce_sum(alone, axis=1), tf.float64) + repeated
        return tf.ensure_shape(total, self.ids.shape[:1])

    def weighted_sum(self, factors: tf.Tensor, clean: Cleaner) -> tf.Tensor:
        rows = tf.reshape(clean(self.rows), [-1, self.rows.shape[2]])
        ids, count = tf.cast(tf.reshape(self.ids, [-1]), tf.int64), rows.shape[0]
        each = tf.broadcast_to(tf.cast(factors, rows.dtype)[:, None], self.ids.shape)
        entries = tf.stack([ids, tf.range(count, dtype=tf.int64)], axis=1)
        matrix = tf.SparseTensor(entries, tf.reshape(each, [-1]), [self.table_size, count])
        return tf.sparse.sparse_dense_matmul(matrix, rows)


def _repeats(ids: NDArray[Any], table_size: int) -> tuple[NDArray[Any], ...]:
    """Finds the runs of an id that a record has more than once.

    Returns which ids are in none; the others' flat places, and their runs; and each run's record
    and length.
    """
    positions = ids.shape[1]
    bits = (positions - 1).bit_length()
    kind = np.int32 if table_size << bits < 2**31 else np.int64
    keys = ids.astype(kind) << bits
    keys |= np.arange(positions, dtype=kind)
    keys.sort(axis=1)
    keys = keys.ravel()
    follows = np.zeros(keys.size + 1, bool)
    follows[1:-1] = (keys[1:] ^ keys[:-1]) < 1 << bits
    follows[::positions] = False
    found = np.flatnonzero(follows[:-1] | follows[1:])
    records, starts = found // positions, ~follows[found]
    places = records * positions + (keys[found] & ((1 << bits) - 1))
    is_alone = np.ones(keys.size, bool)
    is_alone[places] = False
    runs = np.cumsum(starts) - 1
    numbers = (each.astype(np.int32) for each in (places, runs, records[starts]))
    return is_alone.reshape(ids.shape), *numbers, np.bincount(runs).astype(np.float64)

"""Reads a `tf.data.Dataset` once, into memory or into a spool."""

import contextlib
import os
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.mechanism.columns import Columns, as_column, progress, room_in_memory
from tf_idp.mechanism.spooling import Spool, checked_folder

_CHUNK_RECORDS, _CHUNK_NUMBERS = 2048, 2**22
_SHARE_OF_MEMORY = 0.4  # Joining the chunks takes as much again.


class Held:
    """One leaf of the records, in memory."""

    def __init__(self, leaf: tf.TensorSpec) -> None:
        self._leaf, self._chunks = leaf, Columns()

    def append(self, chunk: NDArray[Any]) -> None:
        self._chunks.append(chunk)

    def finish(self) -> tuple[NDArray[Any], tf.TensorSpec]:
        """The column, and the tightest spec that its records share."""
        leaf, chunks, self._chunks = self._leaf, self._chunks, []
        if not chunks:
            spec = tf.TensorSpec([dim or 0 for dim in leaf.shape], leaf.dtype)
            return np.zeros([0, *spec.shape], leaf.dtype.as_numpy_dtype), spec
        if len({chunk.shape[1:] for chunk in chunks}) == 1:
            return np.concatenate(chunks), tf.TensorSpec(chunks[0].shape[1:], leaf.dtype)
        return as_column([chunk[0] for chunk in chunks], leaf), leaf


def read(
    dataset: tf.data.Dataset, most: float, spool_dir: str | os.PathLike[str] | None
) -> tuple[list[Any], Any, int]:
    """The columns, as arrays or functions of indices; a record's specs; and the count.

    A data set of unknown length is taken for endless after `most` records.
    """
    leaves = tf.nest.flatten(dataset.element_spec)
    with contextlib.ExitStack() as files:
        stores: list[Held | Spool] = [Held(leaf) for leaf in leaves]
        if spool_dir is not None:
            spools = (contextlib.closing(Spool(checked_folder(spool_dir), leaf)) for leaf in leaves)
            stores = [files.enter_context(spool) for spool in spools]
        size = _fill(stores, dataset, most)
        finished = [each.finish() for each in (stores if size else map(Held, leaves))]
    specs = [spec for _, spec in finished]
    columns = [column for column, _ in finished]
    return columns, tf.nest.pack_sequence_as(dataset.element_spec, specs), size


def _fill(stores: list[Held | Spool], dataset: tf.data.Dataset, most: float) -> int:
    numbers = [leaf.shape.num_elements() for leaf in tf.nest.flatten(dataset.element_spec)]
    at_once = 1 if None in numbers else min(_CHUNK_RECORDS, _CHUNK_NUMBERS // (sum(numbers) + 1))
    is_held = isinstance(stores[0], Held)
    room = _SHARE_OF_MEMORY * room_in_memory() if is_held else float("inf")
    known, size, held = int(dataset.cardinality()), 0, 0
    with progress("Reading" if is_held else "Spooling", known if known >= 0 else None) as bar:
        for chunk in dataset.batch(max(1, at_once)):
            arrays = [tensor.numpy() for tensor in tf.nest.flatten(chunk)]
            for store, array in zip(stores, arrays, strict=True):
                store.append(array)
            size, held = size + len(arrays[0]), held + sum(map(_bytes_in, arrays))
            bar.update(len(arrays[0]))
            if known < 0 and size > most:
                raise ValueError(
                    "The data set seems endless: it has far more records than were declared. "
                    "Yield each record once, or correct the groups' sizes."
                )
            if held * max(1, known / size if size >= _CHUNK_RECORDS else 1) > room:
                raise MemoryError(
                    "The data set is too large to hold in memory. Pass spool_dir= to "
                    "PoissonBatches, with a folder on a disk that may hold the private data, or "
                    "use tfds.data_source or memory-mapped arrays."
                )
    return size


def _bytes_in(array: NDArray[Any]) -> int:
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)

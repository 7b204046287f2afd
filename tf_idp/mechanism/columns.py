"""Columns: arrays in memory or on disk, with one row for each record."""

import concurrent.futures
import contextlib
import math
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tqdm.auto import tqdm

from tf_idp.mechanism.sampling import Indices

Columns = list[NDArray[Any]]
_READERS, _LEAST_SHARE, _ALIGNMENT = 8, 32, 64
_SILENCERS: list[None] = []  # One for each `without_progress` that is open, in any thread.


def progress(task: str, total: int | None) -> tqdm:
    is_silent = bool(_SILENCERS)
    return tqdm(desc=task, total=total, unit=" records", delay=3, leave=False, disable=is_silent)


@contextlib.contextmanager
def without_progress() -> Iterator[None]:
    """For work of which it must stay secret how often it runs."""
    _SILENCERS.append(None)
    try:
        yield
    finally:
        _SILENCERS.pop()


def as_column(values: Sequence[Any], leaf: tf.TensorSpec) -> NDArray[Any]:
    """Values whose shape may vary are serialized."""
    if not leaf.shape.is_fully_defined():
        protos = [tf.make_tensor_proto(value, leaf.dtype) for value in values]
        return np.array([proto.SerializeToString() for proto in protos], object)
    if any(np.shape(value) != tuple(leaf.shape) for value in values):
        raise ValueError(
            f"The records differ in shape from the first one's {leaf.shape}. Pad them to one shape."
        )
    if leaf.dtype == tf.string:
        return np.array(values, object)
    column, kind = np.array(values), leaf.dtype.as_numpy_dtype
    if len(column) and not np.can_cast(column.dtype, kind):
        raise TypeError(
            f"The records differ in type from the first one's {leaf.dtype.name}, which would "
            "change their values. Give all records the same types."
        )
    return column.astype(kind, copy=False)


def rows_of(column: NDArray[Any], indices: Indices) -> NDArray[Any]:
    """`column[indices]`. From a file, scattered rows are read in parallel, and no others."""
    if column.dtype.hasobject:
        return column[indices]
    rows, parts = _aligned((len(indices), *column.shape[1:]), column.dtype), 1
    if (mapped := _map_behind(column)) is not None:
        in_order = bool(np.all(np.diff(indices) == 1))
        parts = 1 if in_order else min(_READERS, len(indices) // _LEAST_SHARE)
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                mapped.madvise(mmap.MADV_NORMAL if in_order else mmap.MADV_RANDOM)

    def read(share: Indices, into: NDArray[Any]) -> None:
        """Both ways release the GIL, so page faults overlap."""
        if column.flags.c_contiguous and column.flags.aligned:
            column.take(share, 0, into, "clip")  # Its default mode would copy once more.
        else:
            into[...] = column[share]  # `take` would copy the whole column first.

    if parts <= 1:
        read(indices, rows)
    else:
        list(_pool().map(read, np.array_split(indices, parts), np.array_split(rows, parts)))
    return rows


def is_mapped(column: NDArray[Any]) -> bool:
    return _map_behind(column) is not None


def handed_over(array: NDArray[Any], dtype: tf.DType) -> tf.Tensor:
    """A tensor of an array that nobody will change. TensorFlow would copy the array itself."""
    is_ready = array.size and dtype != tf.string and array.dtype == dtype.as_numpy_dtype
    return tf.constant(_ArrayLike(array) if is_ready and tf.executing_eagerly() else array, dtype)


class _ArrayLike:
    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self._array, dtype, copy=copy)


def _aligned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An empty array whose memory a tensor can share."""
    size = math.prod(shape) * dtype.itemsize
    space = np.empty(size + _ALIGNMENT, np.uint8)
    return space[-space.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def room_in_memory() -> float:
    """The most bytes that this process could hold, as far as the system tells."""
    limits = [float("inf")]
    if sys.platform != "win32":
        import resource

        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        own = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
        limits += [limit for limit in own if limit != resource.RLIM_INFINITY]
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text("ascii")))
    return min(limits)


def _map_behind(column: Any) -> mmap.mmap | None:
    while column is not None and not isinstance(column, mmap.mmap):
        column = column.obj if isinstance(column, memoryview) else getattr(column, "base", None)
    return column


_POOLS: dict[int, concurrent.futures.ThreadPoolExecutor] = {}


def _pool() -> concurrent.futures.ThreadPoolExecutor:
    """One for each process, since threads do not survive a fork."""
    if os.getpid() not in _POOLS:
        _POOLS[os.getpid()] = concurrent.futures.ThreadPoolExecutor(_READERS, "tf_idp-read")
    return _POOLS[os.getpid()]

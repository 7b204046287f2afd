"""Holds a data set that is too large for memory in files without a name.

The files are unlinked when they are made, so the system frees them when the process ends, however
it ends. They are read through memory maps, and their offsets are files too.
"""

import io
import mmap
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.mechanism.sampling import Indices

Reader = Callable[[Indices], NDArray[Any]]


def checked_folder(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"spool_dir is {folder!r}. Pass the path of a folder.")
    path = Path(folder).expanduser()
    if not (os.fspath(folder) and path.is_dir()):  # An empty text would mean the current folder.
        raise ValueError(
            f"spool_dir {os.fspath(folder)!r} is no folder. Create it, on a disk that may hold "
            "the private data."
        )
    return path


class Spool:
    """One leaf of the records, written a chunk at a time."""

    def __init__(self, folder: Path, leaf: tf.TensorSpec) -> None:
        self._folder, self._leaf = folder, leaf
        self._is_table = leaf.shape.is_fully_defined() and leaf.dtype != tf.string
        self._values, self._ends = self._new_file(), self._new_file()
        self._size = self._length = 0
        self._shapes: set[tuple[int, ...]] = set()
        self._write(self._ends, np.zeros(1, np.int64).tobytes())

    def append(self, chunk: NDArray[Any]) -> None:
        self._size += len(chunk)
        if len(self._shapes) < 2:
            self._shapes.add(chunk.shape[1:])
        if self._is_table:
            self._write(self._values, chunk.tobytes())
            return
        is_text = self._leaf == tf.TensorSpec([], tf.string, self._leaf.name)
        encode = tf.make_tensor_proto
        blobs = [v if is_text else encode(v, self._leaf.dtype).SerializeToString() for v in chunk]
        ends = self._length + np.cumsum([len(blob) for blob in blobs], dtype=np.int64)
        self._length = int(ends[-1])
        self._write(self._values, b"".join(blobs))
        self._write(self._ends, ends.tobytes())

    def finish(self) -> tuple[NDArray[Any] | Reader, tf.TensorSpec]:
        """The column, and the tightest spec that its records share. There must be some."""
        values, ends = _mapped(self._values), np.frombuffer(_mapped(self._ends), np.int64)
        dtype = self._leaf.dtype
        if self._is_table:
            table = np.frombuffer(values, dtype.as_numpy_dtype)
            return table.reshape(self._size, *self._leaf.shape), self._leaf

        def blobs(indices: Indices) -> NDArray[Any]:
            return np.array([values[ends[i] : ends[i + 1]] for i in indices], object)

        def arrays(indices: Indices) -> NDArray[Any]:
            return np.array([tf.io.parse_tensor(blob, dtype).numpy() for blob in blobs(indices)])

        if len(self._shapes) > 1 or self._leaf == tf.TensorSpec([], tf.string, self._leaf.name):
            return blobs, self._leaf
        return arrays, tf.TensorSpec(self._shapes.pop(), dtype)

    def close(self) -> None:
        """The maps outlive the files."""
        self._values.close()
        self._ends.close()

    def _new_file(self) -> IO[bytes]:
        try:
            return tempfile.TemporaryFile(dir=self._folder, buffering=0)
        except OSError as error:
            raise OSError(
                error.errno,
                f"No file can be made in {self._folder} ({error.strerror}). Pass a spool_dir that "
                "this process may write to.",
            ) from None

    def _write(self, file: IO[bytes], content: bytes) -> None:
        left = memoryview(content)
        try:
            while left:
                left = left[file.write(left) :]
        except OSError as error:
            raise OSError(
                error.errno,
                f"Spooling to {self._folder} failed ({error.strerror}). Free some space, or pass "
                "a spool_dir on a larger disk.",
            ) from None


def _mapped(file: IO[bytes]) -> Any:
    if not file.seek(0, io.SEEK_END):
        return b""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

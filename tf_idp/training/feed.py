"""Draws and prepares each step's batch, one step ahead of its use."""

import concurrent.futures
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.mechanism.seating import Seating
from tf_idp.training.examples import Example


class Piece(NamedTuple):
    """One physical batch. Each tensor has a row for every slot.

    Attributes:
        seeds: For dropout.
        shares: As in `Seating`, in float64.
        clip_norms: That of the slot's unit, or 0 if it is free, in float64.
        emphasis: The record's weight over the public bound on it, in float64.
    """

    examples: Example
    seeds: tf.Tensor
    shares: tf.Tensor
    clip_norms: tf.Tensor
    emphasis: tf.Tensor


@dataclasses.dataclass(frozen=True, repr=False)
class Batch:
    """All that is random in one step, on one worker.

    Attributes:
        pieces: The physical batches; for those that memory is spared, what makes them. The first
            is always there.
        is_one_round: Whether a usual batch has one physical batch for each device. It is public.
        clip_norms: Each drawn unit's.
        noise: What `add_noise` takes.
    """

    step: int
    phase: int
    seating: Seating
    pieces: list[Any]
    is_one_round: bool
    clip_norms: NDArray[np.float64]
    noise: tf.Tensor

    def pieces_at(self, indices: Sequence[int]) -> Iterator[Piece]:
        """Each is made while the one before it is in use."""
        listed = [self.pieces[index] for index in indices]
        with concurrent.futures.ThreadPoolExecutor(1, "tf_idp-feed") as thread:
            started: Iterator[Any] = (
                thread.submit(each) if callable(each) else each for each in listed
            )
            for piece, _ in itertools.pairwise(itertools.chain(started, listed[:1])):
                yield piece if isinstance(piece, Piece) else piece.result()


class Feed:
    """Hands out the batches of the steps from `step` up to `stop`, each once.

    Attributes:
        step: That of the next batch; -1 once a batch has failed.
    """

    def __init__(self, make: Callable[[int], Batch], step: int, stop: int) -> None:
        self.step, self._make, self._stop = step, make, stop
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tf_idp-feed")
        self._ahead: Any = None

    def take(self) -> Batch:
        step, ahead, self.step, self._ahead = self.step, self._ahead, -1, None
        batch = (ahead or self._thread.submit(self._make, step)).result()
        self.step = step + 1
        if self.step < self._stop:
            self._ahead = self._thread.submit(self._make, self.step)
        return batch

    def close(self) -> None:
        """Drops the batch that was drawn ahead."""
        self.step, self._ahead = -1, None
        self._thread.shutdown(cancel_futures=True)

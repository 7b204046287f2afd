"""Finds a loss that compares the records of a batch, by running it on synthetic records.

The step shows the loss one record at a time, so such a loss cannot break the guarantee. But it has
nothing to compare that record with, and the budget would be spent on noise.

A loss that is a sum over its records compares nothing. Nor does every other one: a masked mean, a
root mean square and Dice's loss only pool a batch, and make sense for one record too. So a loss
that is no sum must also show one of the signs in `_compares`.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_idp.training.examples import Example
from tf_idp.training.forward import Forward
from tf_idp.training.layers import all_layers, is_builtin
from tf_idp.training.loss_probe import Run, Runner, loss_runner

_LEAST_BATCH, _DEALS = 6, 2
_ROUNDING = 1e-5  # Relative to the size of what is rounded.
# Ratios between one record and a batch, in spread and in size, that no reduction explains.
_COLLAPSE, _BLOW_UP = 30, 10
_TRIES, _MOST_TURNS = 32, 3  # A pooled term beside a penalty may turn a gradient that is near 0.


def compares_records(forward: Forward, spec: Example) -> bool:
    """Whether the loss, or a term of it, is shown to compare records. No real record is read."""
    if _has_only_stock_losses(forward.model):
        return False
    # An axis as long as the batch could be broadcast against it by accident.
    lengths = {length for each in tf.nest.flatten(spec) for length in each.shape}
    batch = next(each for each in itertools.count(_LEAST_BATCH, 2) if each not in lengths)
    # A loss may need to know its batch's size when it is traced. Copies then stand for one record.
    for inline, size in itertools.product((True, False), (None, batch)):
        with contextlib.suppress(Exception):  # User code may reject batches or synthetic records.
            with _functions_inlined(inline):
                run = loss_runner(forward, spec, 2 * batch, size)
            return _compares(run, batch, copies=size or 1)
    return False


@contextlib.contextmanager
def _functions_inlined(inline: bool) -> Iterator[None]:
    """Lets a trace see inside a loss that is a `tf.function`. One that needs AutoGraph fails."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(inline)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


def _has_only_stock_losses(model: keras.Model) -> bool:
    """Keras's own losses and layers are known to compare nothing, so most models need no trace."""

    def is_stock(loss: Any) -> bool:
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        function = getattr(loss, "fn", loss)
        pools = function in (keras.losses.dice, keras.losses.tversky)
        modules = (getattr(each, "__module__", "") for each in (loss, function))
        return loss is None or (not pools and all(each.startswith("keras.") for each in modules))

    return all(map(is_stock, [model.compute_loss, *keras.tree.flatten(model.loss)])) and all(
        is_builtin(layer) and layer.activity_regularizer is None for layer in all_layers(model)
    )


def _compares(run: Runner, batch: int, copies: int) -> bool:
    rng = np.random.default_rng(0)
    deals = [rng.permutation(2 * batch).reshape(4, -1) for _ in range(_DEALS)]
    # The first two batches of a deal hold the same records as the other two, in the same places.
    rows = [np.r_[deal[i], deal[j]] for deal in deals for i, j in ((0, 1), (2, 3), (0, 3), (2, 1))]
    together = _stacked([run(each, each, index // 4) for index, each in enumerate(rows)])
    rounding = _ROUNDING * np.abs(together.loss).max()
    with np.errstate(invalid="ignore"):
        if np.all(np.abs(together.loss.reshape(-1, 4) @ [1, 1, -1, -1]) <= rounding):
            return False
        alone = _stacked([run([each] * copies, [each] * copies, each) for each in range(2 * batch)])
        shuffled = np.r_[rows[0][::2], rows[0][1::2]]
        reordered = run(shuffled, shuffled, 0)
        heeds_order = abs(reordered.loss - together.loss[0]) > 1000 * rounding
    return bool(
        _collapses(alone.fingerprints, together.fingerprints)
        or _blows_up(alone.loss, together.loss)
        or _pairs_records(alone.sizes, together.sizes, batch)
        or (heeds_order and not reordered.is_random)
        or (reordered.signs.any() and _turns_gradients(run, batch, rng))
    )


def _collapses(alone: NDArray[Any], together: NDArray[Any]) -> bool:
    """Whether a tensor varies among batches but not among lone records, as `p - mean(p)` does."""
    alone, together = (np.where(np.isfinite(each), each, 0) for each in (alone, together))
    rounding = 100 * _ROUNDING * np.abs(together).max(axis=0) + _ROUNDING
    return bool(np.any(np.ptp(together, axis=0) > _COLLAPSE * np.ptp(alone, axis=0) + rounding))


def _blows_up(alone: NDArray[Any], together: NDArray[Any]) -> bool:
    """Whether a lone record's loss is out of all proportion, as when its variance divides it."""
    alone, together = (np.abs(each[np.isfinite(each)]) for each in (alone, together))
    if not (alone.size and together.size):
        return bool(together.size)
    # It must hold for most records: a relative error blows up too, but only where a label is 0.
    return bool(np.quantile(alone, 0.25) > _BLOW_UP * np.median(together))


def _pairs_records(alone: NDArray[Any], together: NDArray[Any], batch: int) -> bool:
    """Whether a tensor has an entry for each pair of records."""
    return bool(np.any(together.min(axis=0) > batch * alone.max(axis=0)))


def _turns_gradients(run: Runner, batch: int, rng: np.random.Generator) -> bool:
    """Whether the others' predictions decide which way a record's score should move.

    They do under a penalty on the gap between two groups, or a soft F1 score. Outputs of several
    numbers are not judged so, since Dice's loss makes sense within one image.
    """
    half, turns = batch // 2, 0
    for _ in range(_TRIES):
        rows, guesses = (rng.permutation(2 * batch) for _ in "ab")
        others = np.r_[guesses[:half], guesses[-half:]]
        first, second = (run(rows[:batch], each, 0).signs for each in (guesses[:batch], others))
        turns += int(np.sum(first[:half] * second[:half] < 0))
    return turns > _MOST_TURNS


def _stacked(runs: Sequence[Run]) -> Run:
    return Run(*map(np.array, zip(*runs, strict=True)))

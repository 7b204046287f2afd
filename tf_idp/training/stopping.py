"""Sees a run with a correction through to its end, whatever its callbacks ask for.

A model that misses its late phase serves the strict groups badly, and one that misses the last step
is not corrected. So a request to stop skips to the closing steps, which then all run, and which
nothing rewinds. The skipped steps are charged: when a run stops may depend on earlier results, but
it runs a part of a fixed plan, whose whole cost covers that.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback

from tf_idp.privacy.account import Account
from tf_idp.privacy.errors import PrivacyWarning
from tf_idp.training.loop import Loop


def around(loop: Loop, callbacks: Sequence[Callback]) -> list[Callback]:
    """The user's callbacks, between the two that keep the closing steps whole."""
    if not loop.account.plan.correction:
        return list(callbacks)
    keeper = _Keeper(loop, callbacks)
    return [keeper, *callbacks, _Closer(loop, callbacks, keeper)]


def warn_if_unfinished(account: Account, *, was_cut_off: bool = False) -> bool:
    """Returns whether it warned."""
    done, plan = account.run.steps, account.plan
    if was_cut_off:
        warnings.warn(
            "An error or an interrupt ended this model's correction, so its outputs may be far "
            "off. The correction stays charged, and cannot run again.",
            PrivacyWarning,
            stacklevel=3,
        )
    elif done < plan.steps:
        lack = " Its outputs are not corrected yet, and may be far off." if plan.correction else ""
        warnings.warn(
            f"This model has taken {done:,} of its plan's {plan.steps:,} steps.{lack} To finish "
            "it, call fit again without epochs=.",
            PrivacyWarning,
            stacklevel=3,
        )
    return was_cut_off or done < plan.steps


class _Keeper(Callback):
    """Comes first, and notes the weights as each closing epoch leaves them."""

    def __init__(self, loop: Loop, callbacks: Sequence[Callback]) -> None:
        super().__init__()
        self._loop, self._callbacks = loop, callbacks
        self._kept: list[Any] | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        account = self._loop.account
        if account.run.steps > self._loop.finisher.closing_step:
            self._kept = [each.numpy() for each in self.model.trainable_weights]
        if account.run.steps >= account.plan.steps:
            for each in self._callbacks:
                if isinstance(each, keras.callbacks.ModelCheckpoint):
                    each.best = None  # No unfinished model is better than the finished one.

    def restore(self) -> bool:
        """Undoes what callbacks have done to the weights since, and tells if there was any."""
        pairs = list(zip(self.model.trainable_weights, self._kept or (), strict=False))
        has_changed = not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
        for weight, value in pairs:
            weight.assign(value)
        return has_changed


class _Closer(Callback):
    """Comes last, and turns a request to stop into a skip to the closing steps."""

    def __init__(self, loop: Loop, callbacks: Sequence[Callback], keeper: _Keeper) -> None:
        super().__init__()
        self._loop, self._keeper, self._was_asked = loop, keeper, False
        self._restorers = [each for each in callbacks if getattr(each, "restore_best_weights", 0)]
        self._stoppers = [c for c in callbacks if isinstance(c, keras.callbacks.EarlyStopping)]

    @property
    def _is_finished(self) -> bool:
        return self._loop.account.run.steps >= self._loop.account.plan.steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not self.model.stop_training or self._is_finished:
            return
        if not (self._was_asked or any(each.stopped_epoch for each in self._stoppers)):
            warnings.warn(  # It may have meant to keep some of the budget.
                "A callback asked to stop, so the run goes to its plan's closing steps, and spends "
                "the whole budget. To spend less, calibrate with smaller budgets. With "
                "correction=0 a run stops at once.",
                PrivacyWarning,
                stacklevel=2,
            )
        self.model.stop_training, self._was_asked = False, True
        account, finisher = self._loop.account, self._loop.finisher
        if account.run.steps <= finisher.closing_step:
            for each in self._restorers:
                if getattr(each, "best_weights", None) is not None:
                    self.model.set_weights(each.best_weights)
            account.skip_to(finisher.closing_step)
            finisher.cut_short()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.model.stop_training:
            self._keeper.restore()
        self.on_train_batch_end(0)

    def on_train_end(self, logs: Any = None) -> None:
        if not (self._is_finished or self._was_asked):
            return
        if self._keeper.restore() and self._is_finished and not self._restorers:
            warnings.warn(
                "A callback replaced the finished weights, which would have undone the correction "
                "of the outputs, so they were put back. To change them, do so after fit returns.",
                PrivacyWarning,
                stacklevel=2,
            )
        while not self._is_finished:  # `epochs=` left too few for the closing steps.
            self._loop.step()

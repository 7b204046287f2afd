"""`fit` for a privately compiled model: Keras's own loop and callbacks, around the private step."""

import functools
import inspect
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_idp.privacy import arguments
from tf_idp.privacy.account import Account
from tf_idp.privacy.errors import PrivacyError, PrivacyWarning
from tf_idp.privacy.plan import Plan
from tf_idp.training import backups, learning_rates, lineage, team
from tf_idp.training.batches import PoissonBatches
from tf_idp.training.callbacks import check_callbacks
from tf_idp.training.loop import Loop, private_optimizer
from tf_idp.training.replicas import replicas_of
from tf_idp.training.stopping import around, warn_if_unfinished
from tf_idp.training.validation import LocalValidation

_REFUSED = {
    "y": "Put the labels into the data: PoissonBatches((x, y), plan, membership).",
    "sample_weight": "Put it into the data: PoissonBatches((x, y, sample_weight), plan, ...).",
    "batch_size": "The plan sets it: pass it to tf_idp.calibrate, or use validation_batch_size.",
    "validation_split": (
        "It would evaluate on private records without protection. Pass public records as "
        "validation_data."
    ),
}


def private_fit(model: keras.Model, *args: Any, **kwargs: Any) -> keras.callbacks.History:
    call = inspect.signature(keras.Model.fit).bind(model, *args, **kwargs)
    has_epochs = "epochs" in call.arguments
    call.apply_defaults()
    options = {name: value for name, value in call.arguments.items() if name != "self"}
    if isinstance(options["x"], PoissonBatches):
        _refuse_options(options)
    given = options["callbacks"]
    listed = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else given
    callbacks = keras.tree.flatten(listed) if listed else []
    options["epochs"] = math.ceil(arguments.non_negative("epochs", options["epochs"]))
    account = private_optimizer(model)._account
    if not has_epochs:
        last = _epochs_before(account.plan, account.plan.steps - 1, options["steps_per_epoch"])
        left = (
            last + 1 - _epochs_before(account.plan, account.run.steps, options["steps_per_epoch"])
        )
        options["epochs"] = options["initial_epoch"] + max(left, 1)
    was_interrupted = True
    try:
        history = _resume_and_fit(model, account, callbacks, options)
        was_interrupted = False
        if account.run.steps and not model.optimizer._workshop.has_warned_of_pause:
            model.optimizer._workshop.has_warned_of_pause = warn_if_unfinished(account)
        return history
    finally:
        account.close(interrupted=was_interrupted)


def _resume_and_fit(
    model: keras.Model, account: Account, callbacks: list[Any], options: dict[str, Any]
) -> keras.callbacks.History:
    """A backup, and steps that were lost in a crash, move the run on. The epoch moves with it."""
    plan, began, replicas = account.plan, account.run.steps, replicas_of(model)
    if replicas.worker:
        account.detach()
    make_loop = functools.partial(Loop, model, options["x"], options["class_weight"])
    loop = None if model.built else make_loop()  # It builds the model, as a backup needs.
    restored_epoch = backups.restore(model, callbacks)
    if team.anyone(replicas, began < plan.steps <= account.run.steps):
        if account.run.steps < plan.steps:
            account.skip_to(plan.steps)
        replicas.copy_from_chief(model.weights)
        return _finish_restored(model)
    loop = loop or make_loop()
    lineage.warn_of_uncovered([model, *options["x"]._maker.layers], account)
    passed = _epochs_before(plan, account.run.steps, options["steps_per_epoch"])
    passed -= _epochs_before(plan, began, options["steps_per_epoch"])
    if restored_epoch is None:
        passed = min(passed, options["epochs"] - 1)
    first = max(options["initial_epoch"], passed, restored_epoch or 0)
    return _fit(model, loop, callbacks, options | {"initial_epoch": first})


def _epochs_before(plan: Plan, step: int, steps_per_epoch: int | None) -> int:
    """How many epochs are over when step number `step` is next."""
    if steps_per_epoch is not None:
        return step // arguments.count("steps_per_epoch", steps_per_epoch)
    return -(-(step + 1) * math.ceil(plan.epochs) // plan.steps) - 1


def _finish_restored(model: keras.Model) -> keras.callbacks.History:
    warnings.warn(
        "The backup was restored, and its plan has no step left to run. If it was written before "
        "the plan's last step, its outputs are not corrected: check them with evaluate_groups.",
        PrivacyWarning,
        stacklevel=3,
    )
    model.optimizer.finalize_variable_values(model.trainable_weights)
    model.history = keras.callbacks.History()
    model.history.set_model(model)
    model.history.on_train_begin()
    return model.history


def _fit(
    model: keras.Model, loop: Loop, callbacks: list[Any], options: dict[str, Any]
) -> keras.callbacks.History:
    check_callbacks(callbacks, loop.epsilon_keys, loop.account)
    epochs = options["epochs"]
    pace = _Pace(loop, epochs, options["steps_per_epoch"], model.steps_per_execution)
    if options["verbose"] != 0 and not any(
        isinstance(each, keras.callbacks.ProgbarLogger) for each in callbacks
    ):
        callbacks.append(_Progress(list(loop.epsilon_keys), pace))
    if loop.replicas.workers > 1 and options["validation_data"] is not None:
        callbacks.insert(0, LocalValidation(options, loop.replicas))
        options["validation_data"] = None
    if loop.replicas.workers > 1:
        callbacks.append(team.StopTogether(loop.replicas))
    callbacks = [pace, *around(loop, callbacks)]
    # Keras only counts this data set's elements; the batches come from `loop`.
    rows = tf.zeros(loop.replicas.workers * len(loop.replicas.devices))
    counter = tf.data.Dataset.from_tensors(rows).repeat(pace.longest_epoch)
    options |= {
        "callbacks": callbacks,
        "shuffle": False,
        "class_weight": None,
        "steps_per_epoch": None,
    }
    model.train_function = pace.run_steps
    try:
        del options["x"]
        return type(model).fit(model, counter, **options)
    finally:
        model.train_function = None
        loop.close()


def _refuse_options(options: Mapping[str, Any]) -> None:
    for name, remedy in _REFUSED.items():
        if options[name] is not None and (name != "validation_split" or options[name]):
            raise PrivacyError(f"fit cannot take {name}= in private training. {remedy}")
    if isinstance(options["validation_data"], PoissonBatches):
        raise PrivacyError(
            "validation_data gets no protection, so it cannot be PoissonBatches. Pass public "
            "records, as arrays or a batched tf.data.Dataset."
        )


class _Pace(keras.callbacks.Callback):
    """Shares the plan's steps among its epochs, and stops `fit` when they are spent.

    An epoch runs from wherever the run stands to the next of the plan's epoch boundaries.
    """

    def __init__(self, loop: Loop, epochs: int, steps_per_epoch: int | None, stride: int) -> None:
        super().__init__()
        self._loop, self._epochs, self._stride = loop, epochs, stride
        self._total, self._parts = loop.account.plan.steps, math.ceil(loop.account.plan.epochs)
        self._fixed = (
            None if steps_per_epoch is None else arguments.count("steps_per_epoch", steps_per_epoch)
        )
        self._end = 0
        self.longest_epoch = self._fixed or -(-self._total // self._parts)

    @property
    def steps_left(self) -> int:
        """In this epoch."""
        return self._end - self._loop.account.run.steps

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._loop.admit()  # A backup may have been restored.
        self._loop.reset_logs()
        done = self._loop.account.run.steps
        part = _epochs_before(self._loop.account.plan, done, None) + 1
        end = done + self._fixed if self._fixed else part * self._total // self._parts
        self._end = min(end, self._total)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.steps_left <= 0:
            raise StopIteration  # Keras's signal for the end of an epoch's data.
        if batch == 0:
            learning_rates.warn_if_zero(self.model.optimizer)

    def run_steps(self, _: Any) -> dict[str, Any]:
        logs = self._loop.step()
        for _ in range(min(self._stride - 1, self.steps_left)):
            logs = self._loop.step()
        return logs

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._loop.warn_of_lost_records()
        if self._loop.account.run.steps >= self._total and epoch + 1 < self._epochs:
            self.model.stop_training = True
            if self._loop.finisher.was_cut_short:
                return
            warnings.warn(
                f"Training stopped after epoch {epoch + 1} of {self._epochs}: the plan's "
                f"{self._total} steps have run, and its privacy budget is spent.",
                PrivacyWarning,
                stacklevel=2,
            )


class _Progress(keras.callbacks.ProgbarLogger):
    """Keras's progress bar, with this epoch's length and the strictest group's ε first."""

    def __init__(self, epsilon_keys: Sequence[str], pace: _Pace) -> None:
        super().__init__()
        self._epsilon_keys, self._pace, self._length = epsilon_keys, pace, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._length = self.target = self._pace.steps_left
        super().on_epoch_begin(epoch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(min(batch, self._length - 1), self._ordered(logs))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, self._ordered(logs))

    def _ordered(self, logs: Any) -> dict[str, Any]:
        return {key: logs[key] for key in self._epsilon_keys if key in logs} | logs

"""Runs steps on the host: takes a batch, charges the ledger, then calls the compiled step."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tf_idp.mechanism import noise
from tf_idp.mechanism.randomness import Purpose
from tf_idp.privacy.budgets import display, strictest_first
from tf_idp.privacy.errors import PrivacyError, PrivacyWarning
from tf_idp.training import lineage
from tf_idp.training.batches import Batch, PoissonBatches
from tf_idp.training.compiled import compiled_step
from tf_idp.training.step import Settings, Slots

if TYPE_CHECKING:
    from tf_idp.training.optimizers import PrivateOptimizer

_SHOWN_GROUPS = 5


def make_train_step(
    model: keras.Model, batches: PoissonBatches, *, class_weight: Mapping[int, float] | None = None
) -> Callable[[], dict[str, float]]:
    """Returns the private step, for a custom training loop.

    Each call draws the next batch, charges the ledger, updates the weights, and returns that
    batch's logs, which are not private. Once the plan is spent it raises `BudgetExhaustedError`.

    Args:
        model: A model compiled with one of this library's optimizers.
        batches: `PoissonBatches` of that optimizer's plan.
        class_weight: As in `fit`.
    """
    loop = Loop(model, batches, class_weight)

    def train_step() -> dict[str, float]:
        loop.reset_logs()
        return loop.step()

    return train_step


class Loop:
    """Trains one model on one `PoissonBatches`, a step at a time."""

    def __init__(self, model: keras.Model, batches: Any, class_weight: Any) -> None:
        optimizer = private_optimizer(model)
        _refuse_other_data(batches, optimizer)
        _refuse_other_training(model)
        self._model, self._optimizer, self._batches = model, optimizer, batches
        self._class_weight = batches._maker.checked_class_weight(class_weight)
        self.account = optimizer._account
        spec = batches._maker.weighted_spec(self._class_weight)
        self._compiled = compiled_step(model, optimizer, spec, batches._maker.layers)
        lineage.enter(model, self.account)
        optimizer._checked_account().admit()
        lineage.mark_trained(model, self.account)
        if self.account.has_left_shared_ledger:
            warnings.warn(
                "This model was saved or copied from one with a shared Ledger, which will not see "
                "its further steps. Compile it with an optimizer that has ledger= again.",
                PrivacyWarning,
                stacklevel=3,
            )

        plan = optimizer.plan
        self._settings = [Settings.of(plan, phase, optimizer._importance) for phase in plan.phases]
        shown = strictest_first(plan.groups)[:_SHOWN_GROUPS]
        self.epsilon_keys = {f"epsilon_{display(name)}": name for name in shown}
        self._stream: Iterator[Batch] | None = None
        self._stream_step = -1
        self._drawn = self._lost = 0
        self._has_warned = False
        self._state = self._initial_state = self._compiled.logs.initial_state()

    def reset_logs(self) -> None:
        self._state = self._initial_state

    def close(self) -> None:
        """Drops the batches that were drawn ahead."""
        self._stream, self._stream_step = None, -1

    def step(self) -> dict[str, Any]:
        if self._model.optimizer is not self._optimizer or not tf.executing_eagerly():
            # Inside a tf.function the charge and the seeds would be made once, and replayed.
            raise PrivacyError(
                "The private step was called inside a tf.function, or after its model was compiled "
                "again. Call it from plain Python, and make a new one after each compile."
            )
        entropy = self._optimizer._entropy
        batch = self._next_batch()
        step = int(batch.step)
        shape = batch.present.shape
        seeds = entropy.seeds(step, Purpose.DROPOUT, shape.num_elements()).reshape(*shape, 2)
        inputs = (
            self._state,
            Slots(batch.examples, batch.present, batch.clip_norms, tf.constant(seeds)),
            self._settings[int(batch.phase)],
            tf.constant(entropy.seeds(step, Purpose.NOISE, noise.DRAWS)),
        )
        run = self._compiled.traced_for(*inputs)
        self.account.charge(step, seeded=entropy.seed is not None)
        self._state, logs, counts = run(*inputs)
        self._count(*counts.numpy())
        spent = {key: self.account.epsilon(name) for key, name in self.epsilon_keys.items()}
        return tf.nest.map_structure(_as_number, dict(logs)) | spent

    def warn_of_lost_records(self) -> None:
        if 2 * self._lost > self._drawn and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "Most records have a non-finite loss or gradient. They add nothing, so the budget "
                "is being spent on pure noise. Look for NaN or infinity in the data, and for a "
                "learning rate that is too high.",
                PrivacyWarning,
                stacklevel=2,
            )

    def _next_batch(self) -> Batch:
        step = self.account.run.steps
        if self._stream is None or step != self._stream_step or step >= self.account.plan.steps:
            self.account.admit()  # A checkpoint may have been loaded since the last step.
            self._stream = self._batches._stream(
                step, self._optimizer._entropy, self._compiled.physical_size, self._class_weight
            )
        self._stream_step = -1  # If this batch fails, the stream is not to be trusted.
        batch = next(self._stream)
        self._stream_step = step + 1
        return batch

    def _count(self, drawn: int, lost: int) -> None:
        self._drawn, self._lost = self._drawn + drawn, self._lost + lost
        if self._drawn >= 256 or self.account.run.steps == self.account.plan.steps:
            self.warn_of_lost_records()


def private_optimizer(model: keras.Model) -> "PrivateOptimizer":
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None or not hasattr(optimizer, "_account"):
        raise PrivacyError(
            "This model is not compiled with a tf_idp optimizer, so it has no privacy guarantee. "
            "Train it after model.compile(optimizer=tf_idp.IndividualizedDPKerasSGD(plan), ...), "
            "and load a saved one without compile=False."
        )
    return optimizer


def _as_number(value: Any) -> Any:
    array = value.numpy() if tf.is_tensor(value) else value
    return float(array) if getattr(array, "ndim", 0) == 0 else array


def _refuse_other_data(batches: Any, optimizer: "PrivateOptimizer") -> None:
    mend = "tf_idp.PoissonBatches((x, y), model.optimizer.plan, membership)"
    if not isinstance(batches, PoissonBatches):
        raise PrivacyError(
            f"The training data is a {type(batches).__name__}, but the guarantee needs batches "
            f"drawn by the plan. Write:\n    model.fit({mend}, epochs=plan.epochs)"
        )
    if batches.plan != optimizer.plan:
        raise PrivacyError(
            "These PoissonBatches belong to another plan than the optimizer's, so the ledger would "
            f"not match what is drawn. Write:\n    batches = {mend}"
        )


def _refuse_other_training(model: keras.Model) -> None:
    for name in "train_step", "make_train_function":
        method = getattr(model, name)
        if getattr(method, "__func__", method) is not getattr(keras.Model, name):
            raise PrivacyError(
                f"{type(model).__name__} has its own {name}, which the private step cannot run. "
                "Remove it, and move its loss into compute_loss. For a custom loop, use "
                "tf_idp.make_train_step(model, batches)."
            )
    strategies = model.distribute_strategy, tf.distribute.get_strategy()
    if any(strategy.num_replicas_in_sync > 1 for strategy in strategies):
        raise PrivacyError(
            "A tf.distribute strategy with several replicas is not supported. Build and compile "
            "the model outside strategy.scope()."
        )

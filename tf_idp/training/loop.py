"""Runs steps on the host: takes a batch, charges the ledger, then calls the compiled step."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tf_idp.mechanism import importance as tails
from tf_idp.privacy.budgets import display, looks_empty, strictest_first
from tf_idp.privacy.errors import PrivacyError, PrivacyWarning
from tf_idp.training import learning_rates, lineage, screening, team
from tf_idp.training.batches import PoissonBatches
from tf_idp.training.compiled import compiled_step
from tf_idp.training.drawing import Drawer
from tf_idp.training.feed import Batch, Feed
from tf_idp.training.finishing import Finisher
from tf_idp.training.redaction import without_values
from tf_idp.training.replicas import replicas_of
from tf_idp.training.step import Settings
from tf_idp.training.weighting import Weighting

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
        self._model, self._optimizer, self._unit = model, optimizer, batches._unit
        self.replicas = replicas = replicas_of(model)
        class_weight = batches._maker.checked_class_weight(class_weight)
        spec = batches._maker.weighted_spec(class_weight)
        learning_rates.check(optimizer, optimizer.plan, optimizer._account.run.steps)
        self._compiled = replicas.outside_scope(
            lambda: compiled_step(model, optimizer, spec, batches._maker.layers, replicas)
        )
        team.refuse_disagreement(replicas, _facts(optimizer, batches))
        seen = screening.screen(batches, self._compiled.fitness, class_weight, replicas)
        weighting = Weighting.of(optimizer.plan, class_weight, batches._max_sample_weight)
        if len(batches._maker.spec) == 3:
            weighting.check(seen.largest_weight, optimizer.plan)
        lineage.enter(model, optimizer._account)  # The optimizer may serve another model too.
        self.account = optimizer._checked_account()
        if replicas.worker:
            self.account.detach()
        self.account.use_unit(self._unit)
        self.admit()
        lineage.mark_trained(model, self.account)
        if self.account.has_left_shared_ledger and not replicas.worker:
            warnings.warn(
                "This model was saved or copied from one with a shared Ledger, which will not see "
                "its further steps. Compile it with an optimizer that has ledger= again.",
                PrivacyWarning,
                stacklevel=3,
            )

        plan = optimizer.plan
        self._settings = [Settings.of(plan, phase, optimizer._importance) for phase in plan.phases]
        shown = [n for n in strictest_first(plan.groups) if not looks_empty(plan.groups[n])]
        self.epsilon_keys = {f"epsilon_{display(name)}": name for name in shown[:_SHOWN_GROUPS]}
        entropy = dataclasses.replace(optimizer._entropy, worker=replicas.worker)
        self._drawer = Drawer(
            batches,
            weighting,
            entropy,
            replicas,
            most=optimizer._physical_batch_size or self._compiled.choice.physical_size,
            numbers=sum(variable.shape.num_elements() for variable in model.trainable_weights),
            is_ranked=optimizer._importance is not None,
        )
        self.finisher = replicas.outside_scope(
            lambda: Finisher(model, spec, self._drawer, entropy, replicas)
        )
        self._feed: Feed | None = None
        self._has_warned = False
        self._tally = self._empty = self._compiled.logs.empty()

    def admit(self) -> None:
        """Raises unless the rest of the plan may run. All workers must call it together."""
        team.admit_together(self.replicas, self.account)
        self.replicas.copy_from_chief([*self._model.weights, *self._optimizer.variables])

    def reset_logs(self) -> None:
        self._tally = self._empty._replace(counts=self._tally.counts)

    def close(self) -> None:
        """Drops the batch that was drawn ahead."""
        if self._feed is not None:
            self._feed.close()

    def step(self) -> dict[str, Any]:
        if self._model.optimizer is not self._optimizer or not tf.executing_eagerly():
            # Inside a tf.function the charge and the seeds would be made once, and replayed.
            raise PrivacyError(
                "The private step was called inside a tf.function, or after its model was compiled "
                "again. Call it from plain Python, and make a new one after each compile."
            )
        try:
            self.replicas.outside_scope(self._take_step)
        except tf.errors.InvalidArgumentError as error:
            raise without_values(error) from None
        drawn = self._tally.counts.numpy()[0]
        if drawn >= 256 or self.account.run.steps == self.account.plan.steps:
            self.warn_of_lost_records()
        spent = {key: self.account.epsilon(name) for key, name in self.epsilon_keys.items()}
        return tf.nest.map_structure(_as_number, self._tally.logs) | spent

    def warn_of_lost_records(self) -> None:
        drawn, lost = self._tally.counts.numpy()
        if 2 * lost > drawn and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "Most records have a non-finite loss or gradient. They add nothing, so the budget "
                "is being spent on pure noise. Look for NaN or infinity in the data, and for a "
                "learning rate that is too high.",
                PrivacyWarning,
                stacklevel=2,
            )

    def _take_step(self) -> None:
        batch, entropy = self._next_batch(), self._optimizer._entropy
        settings = self._settings[batch.phase]
        run = self._compiled.prepared(batch, settings, by_person=self._unit == "person")
        self.account.charge(batch.step, seeded=entropy.seed is not None, secure=entropy.secure)
        with self.finisher.around(batch.step, batch.phase):
            self._tally = run(self._tally)

    def _next_batch(self) -> Batch:
        step, stop = self.account.run.steps, self.account.plan.steps
        # A checkpoint may have been loaded since the last step.
        is_stale = self._feed is None or step != self._feed.step or step >= stop
        if team.anyone(self.replicas, is_stale) or self._feed is None:
            self.close()
            self.admit()
            self.finisher.start_at(self.account.run.steps)
            self._feed = Feed(self._drawer, self.account.run.steps, stop)
        return self._feed.take()


def _facts(optimizer: "PrivateOptimizer", batches: PoissonBatches) -> dict[str, Any]:
    """What all workers must agree on."""
    entropy = optimizer._entropy
    options = tails.to_config(optimizer._importance), entropy.seed, entropy.secure
    return {
        "their plans": lambda: optimizer.plan.to_json().encode(),
        "importance=, seed= or secure_randomness=": lambda: repr(options).encode(),
        "their records, or in the order, groups or units of them": batches._digest,
    }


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

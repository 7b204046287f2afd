"""Held-out records with their groups, and a model's losses and class probabilities on them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from tf_idp.evaluation.metrics import Array
from tf_idp.mechanism import membership as grouping
from tf_idp.mechanism.datasets import BATCHED, UnfitDataError
from tf_idp.mechanism.randomness import Entropy, Purpose
from tf_idp.mechanism.sources import Source, open_source, refuse_misaligned
from tf_idp.privacy.budgets import Name, label_key, listed, strictest_first
from tf_idp.privacy.errors import PrivacyError
from tf_idp.privacy.plan import Plan
from tf_idp.training.batches import PoissonBatches
from tf_idp.training.examples import Example, ExampleMaker, unpack
from tf_idp.training.forward import detached, reattached, training_flag

_BATCH_SIZE = 256
_REGRESSION_LOSSES = ("mean", "mse", "mae", "mape", "msle", "huber", "log_cosh", "poisson")


@dataclasses.dataclass(frozen=True)
class Scores:
    """One row for each record. Labels and probabilities exist only for a classifier."""

    losses: Array
    labels: Array | None = None
    probabilities: Array | None = None

    @property
    def hits(self) -> Array:
        """Which records a classifier gets right."""
        probabilities = np.asarray(self.probabilities)
        return (probabilities.argmax(axis=1) == self.labels) & np.isfinite(probabilities).all(
            axis=1
        )


class HeldOut:
    """Reads the data and finds its groups once, for any number of evaluations."""

    def __init__(
        self, data: Any, membership: Any, transform: Callable[..., Any] | None, output: Any
    ) -> None:
        if isinstance(data, PoissonBatches):
            raise PrivacyError(
                "A report is not private, so it takes no PoissonBatches. Pass held-out records."
            )
        refuse_misaligned(data, membership)
        self.source, self._output = _opened(data), output
        self._maker = ExampleMaker(self.source, transform)
        if self.source.size == 0 or len(self._maker.spec) < 2:
            raise ValueError("The held-out data has no labelled records. Pass (x, y).")
        labels = grouping.labels_of(self.source, membership)
        self.labels = None if membership is None else np.concatenate(list(labels))

    def groups(self, plan: Plan | None) -> dict[Name, Array]:
        return rows_by_group(self.labels, self.source.size, plan)

    def scorer(self, model: keras.Model) -> Callable[[], Scores]:
        """Traces the model once. The result scores the records with its weights of the moment."""
        if not getattr(model, "compiled", False):
            raise ValueError("The model has no loss to report. Compile it first.")

        def score(columns: Any, seeds: tf.Tensor) -> tuple[tf.Tensor, ...]:
            examples = self._maker.examples(columns, seeds, None)
            losses, predictions = _losses(model, examples)
            chosen = [self._chosen(model, each) for each in (examples[1], predictions)]
            return losses, *(each for each in chosen if each is not None)

        traced = tf.function(score, autograph=False).get_concrete_function(
            self.source.batch_specs, tf.TensorSpec([None, 2], tf.int32)
        )

        def scores() -> Scores:
            parts = []
            for columns in self.source.chunks("Evaluating", _BATCH_SIZE):
                seeds = Entropy().seeds(0, Purpose.AUGMENTATION, len(columns[0]))
                parts.append(traced(self.source.tensors(columns), tf.constant(seeds)))
            losses, *pair = (
                np.concatenate(each).astype(float) for each in zip(*parts, strict=True)
            )
            if pair and np.isnan(pair[0]).any():
                raise ValueError("Some held-out labels are NaN. Leave those records out.")
            if len(pair) < 2:
                return Scores(losses)
            loss = getattr(model, "loss", None)
            loss = self._picked(model, loss) if tf.nest.is_nested(loss) else loss
            return Scores(losses, *_classified(pair[0], pair[1], loss))

        return scores

    def _chosen(self, model: keras.Model, values: Any) -> tf.Tensor | None:
        """The one output, or target, that class metrics are about."""
        chosen = self._picked(model, values)
        return chosen if tf.is_tensor(chosen) and chosen.dtype != tf.string else None

    def _picked(self, model: keras.Model, values: Any) -> Any:
        flat = tf.nest.flatten(values)
        if self._output is None:
            return flat[0] if len(flat) == 1 else None
        names = getattr(model, "output_names", None) or []
        by_place = dict(enumerate(flat)) | dict(zip(names, flat, strict=False))
        known = values if isinstance(values, Mapping) else by_place
        if self._output not in known:
            raise ValueError(f"output is {self._output!r}. Pass one of {listed(known)}.")
        return known[self._output]


def rows_by_group(labels: Array | None, size: int, plan: Plan | None) -> dict[Name, Array]:
    """Each group's rows: the plan's groups from the strictest up, or else those that occur."""
    names = strictest_first(plan.groups) if plan else []
    if labels is None:
        if len(names) > 1:
            raise ValueError(f"The plan has the groups {listed(names)}. Pass membership=.")
        return {names[0] if names else "all": np.arange(size)}
    found = grouping.distinct_labels(labels)[0]
    if any(label_key(label) is None for label in found):
        raise ValueError(
            "membership has labels that are no names. Fill gaps, and use .astype(str)."
        )
    by_key = {label_key(label): _as_name(label) for label in found}
    if by_key.keys() - set(map(label_key, names)):  # Another split, by sex or site, say.
        names = sorted(by_key.values(), key=lambda name: (isinstance(name, str), name))
    indices = grouping.group_indices(labels, names)
    return {name: np.flatnonzero(indices == index) for index, name in enumerate(names)}


def _opened(data: Any) -> Source:
    """Held-out data is often batched already, which does no harm here."""
    try:
        return open_source(data, None)
    except UnfitDataError as error:
        if str(error) != BATCHED:
            raise ValueError("The held-out data repeats its records. Remove .repeat().") from None
        return open_source(data.unbatch(), None)


def _as_name(label: Any) -> Name:
    if isinstance(label, bool):
        return label
    return str(label_key(label)) if isinstance(label, str | bytes) else int(label)


def _losses(model: keras.Model, examples: Example) -> tuple[tf.Tensor, Any]:
    """Each record's compiled loss, and the predictions. The model's metrics stay as they are."""

    def scope() -> keras.StatelessScope:
        weights = [(each, each.value) for each in model.trainable_weights]
        return keras.StatelessScope(weights, collect_losses=True)

    def predict(x: Any) -> Any:
        return model(x, **dict.fromkeys(training_flag(model.call), False))

    with scope() as whole:
        predictions = predict(examples[0])

    @tf.autograph.experimental.do_not_convert
    def one(record: Any) -> tf.Tensor:
        example, rows = tf.nest.map_structure(lambda value: value[None], record)
        x, y, sample_weight = unpack(example)
        flag = dict.fromkeys(training_flag(model.compute_loss), False)
        with scope():
            # What layers add to the loss is known for a record only if it passes through alone.
            own = predict(x) if whole.losses else reattached(rows, like=predictions)
            loss = model.compute_loss(x=x, y=y, y_pred=own, sample_weight=sample_weight, **flag)
        return tf.reduce_mean(loss)

    return tf.vectorized_map(one, (examples, detached(predictions)), warn=False), predictions


def _classified(y: Array, outputs: Array, loss: Any) -> tuple[Array, ...]:
    """Labels and class probabilities; nothing if the model is no single-label classifier."""
    outputs = outputs[:, None] if outputs.ndim == 1 else outputs
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if outputs.ndim != 2:
        return ()
    width = outputs.shape[1]
    if y.shape == outputs.shape and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.ndim != 1 or not np.isin(y, range(max(width, 2))).all():
        return ()
    known = outputs[np.isfinite(outputs).all(axis=1)]
    looks_normalized = ((known >= 0) & (known <= 1)).all() and (
        width == 1 or np.allclose(known.sum(axis=1), 1, atol=0.02)
    )
    from_logits = getattr(loss, "from_logits", False)
    name = loss if isinstance(loss, str) else getattr(loss, "name", getattr(loss, "__name__", ""))
    if not looks_normalized and name.lower().startswith(_REGRESSION_LOSSES):
        return ()
    if from_logits or not looks_normalized:
        outputs = special.expit(outputs) if width == 1 else special.softmax(outputs, axis=1)
    return y.astype(int), np.hstack([1 - outputs, outputs]) if width == 1 else outputs

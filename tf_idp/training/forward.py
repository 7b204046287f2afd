"""One record's loss. The model sees a batch of one, so records cannot affect each other."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_idp.mechanism import randomness
from tf_idp.mechanism.clipping import widened
from tf_idp.training.examples import Example, unpack
from tf_idp.training.gradients.routes import Unproven, ancestors, as_dense
from tf_idp.training.scope import RecordScope

# What Keras attaches to an output for the loss to find.
_CARRIED = ("_keras_mask", "_keras_logits")


class Outcome(NamedTuple):
    """What the forward pass gives for a record, or stacked for several."""

    loss: tf.Tensor
    predictions: Any
    masks: dict[int, tf.Tensor]  # Keras masks, by position among the flattened predictions.
    tracked: dict[int, tf.Tensor]  # What `compute_loss` added to metrics, by `id` of the variable.


@dataclasses.dataclass
class Forward:
    """Traces a compiled model's loss for single records, and notes what the model did.

    Attributes:
        replica: Under a strategy, the local replica whose copy of the weights is read.
        written: Paths of the variables that the model tried to change. No change takes effect.
        penalized: The `id`s of the weights whose penalty the loss asked for.
        unit: The variable by which a step divides the labels, if any. See `label_scale`.
        has_gradient: Whether `traced` found a differentiable path from a weight to the loss.
    """

    model: keras.Model
    replica: int | None = None
    written: set[str] = dataclasses.field(default_factory=set)
    penalized: set[int] = dataclasses.field(default_factory=set)
    unit: Any = None
    has_gradient: bool = False

    def own(self, variable: Any) -> tf.Variable:
        """The TensorFlow variable that this replica reads for a Keras one."""
        if self.replica is None:
            return variable.value
        copies = self.model.distribute_strategy.experimental_local_results(variable.value)
        return copies[self.replica % len(copies)]

    def read_directly(self, tape: tf.GradientTape) -> set[int]:
        """The positions of the trainable weights that a trace read as TensorFlow variables."""
        watched, strategy = set(map(id, tape.watched_variables())), self.model.distribute_strategy
        return {
            index
            for index, variable in enumerate(self.model.trainable_weights)
            if watched & set(map(id, strategy.experimental_local_results(variable.value)))
        }

    def build(self, spec: Example) -> None:
        """Creates the model's, losses' and metrics' variables from shapes, without any data."""

        def trace(example: Example) -> None:
            x, y, sample_weight = unpack(as_batch(example))
            predictions = self.predict(x)
            self._loss(x, y, predictions, sample_weight)
            self.model.compute_metrics(x, y, predictions, sample_weight=sample_weight)

        with contextlib.ExitStack() as scopes:
            if self.replica is not None:
                # A strategy cannot make variables inside a trace. These make them when they end.
                scopes.enter_context(keras.StatelessScope())
                scopes.enter_context(keras.SymbolicScope())
            tf.function(trace, autograph=False).get_concrete_function(spec)

    def traced(self, spec: Example) -> Any:
        """The concrete function for one record, forward and backward, for the checks to inspect."""

        def trace(example: Example, seed: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = self(example, seed, []).loss
            if self.model.trainable_weights:
                weights, one = list(map(self.own, self.model.trainable_weights)), tf.ones_like(loss)
                found = [each for each in tape.gradient(loss, weights, one) if each is not None]
                # A step function's gradient is missing, or zeros that ignore what came before.
                self.has_gradient = one.op in ancestors(tf.nest.flatten(found, True))

        seed = tf.TensorSpec([2], tf.int32)
        return tf.function(trace, autograph=False).get_concrete_function(spec, seed)

    def __call__(
        self, example: Example, seed: tf.Tensor, stand_ins: Sequence[tuple[Any, tf.Tensor]]
    ) -> Outcome:
        """One record's outcome. `stand_ins` pairs variables with tensors to read in their place."""
        example = as_batch(example)
        with self._scope(seed, stand_ins) as scope:
            predictions = self.predict(example[0])
            self.written.update(each.path for each in scope.written.values())
            return self._outcome(scope, example, predictions)

    def batch(
        self,
        examples: Example,
        seed: tf.Tensor,
        stand_ins: Sequence[tuple[Any, tf.Tensor]],
        loss_scale: float | None = None,
    ) -> tuple[Outcome, list[tf.Tensor], dict[int, tf.Tensor]]:
        """The model on a whole batch, then the loss on each record alone.

        Also returns what the loss was given of the model's output, which the caller must prove to
        keep records apart, and with `loss_scale` the loss's gradients for these, by position.
        They are taken inside the map. Under XLA the map is a function call, and a gradient through
        it makes the batch a compile-time constant, so that every step would be compiled anew.
        """
        with self._scope(seed, stand_ins) as scope:
            predictions = self.predict(examples[0])
        if scope.losses:
            raise Unproven("a layer adds a loss for the whole batch")
        outputs = detached(predictions)

        @tf.autograph.experimental.do_not_convert
        def one(record: tuple[Example, list[dict[str, tf.Tensor]], tf.Tensor]) -> Any:
            example, rows = as_batch(record[:2])
            floats = {i: v for i, v in enumerate(tf.nest.flatten(rows)) if v.dtype.is_floating}
            own_seed = seed + tf.stack([0, record[2]])
            with tf.GradientTape() as tape, self._scope(own_seed, stand_ins) as scope:
                tape.watch(floats)
                outcome = self._outcome(scope, example, reattached(rows, like=predictions))
                loss = outcome.loss * (loss_scale or 1)
            slopes = tape.gradient(loss, floats) if loss_scale and floats else {}
            found = {i: each for i, each in slopes.items() if each is not None}
            return outcome, {i: as_dense(each, floats[i].shape)[0] for i, each in found.items()}

        numbers = tf.range(1, tf.nest.flatten(examples)[0].shape[0] + 1)
        outcome, slopes = tf.vectorized_map(one, (examples, outputs, numbers), warn=False)
        return outcome, tf.nest.flatten(outputs), slopes

    @contextlib.contextmanager
    def _scope(
        self, seed: tf.Tensor, stand_ins: Sequence[tuple[Any, tf.Tensor]]
    ) -> Iterator[RecordScope]:
        totals = [(each, tf.zeros(each.shape, each.dtype)) for each in self._additive_variables()]
        mirrored = () if self.replica is None else self.model.weights
        replaced = {id(variable) for variable, _ in stand_ins}
        copies = [(v, tf.identity(self.own(v))) for v in mirrored if id(v) not in replaced]
        with (
            randomness.without_global_seed(),
            RecordScope(seed, [*copies, *stand_ins, *totals]) as scope,
            self._penalties_left_out(),
        ):
            yield scope

    def _outcome(self, scope: RecordScope, example: Example, predictions: Any) -> Outcome:
        x, y, sample_weight = unpack(example)
        if self.unit is not None:
            y = tf.nest.map_structure(lambda each: scaled(each, 1 / self.own(self.unit)), y)
        loss = self._loss(x, y, predictions, sample_weight)
        additive = [each for each in self._additive_variables() if id(each) in scope.written]
        tracked = {id(each): scope.get_current_value(each) for each in additive}
        self.written.update(v.path for key, v in scope.written.items() if key not in tracked)
        masks = [getattr(each, "_keras_mask", None) for each in tf.nest.flatten(predictions)]
        return Outcome(
            tf.reduce_mean(widened(loss)),
            predictions,
            {index: mask for index, mask in enumerate(masks) if mask is not None},
            tracked,
        )

    def predict(self, x: Any) -> Any:
        return self.model(x, **training_flag(self.model.call))

    def penalty(self) -> tf.Tensor:
        """The weight penalties, which depend on no record."""
        weights = [each for each in self.model.trainable_weights if id(each) in self.penalized]
        terms = [tf.reduce_sum(each.regularizer(self.own(each))) for each in weights]
        return tf.add_n([tf.zeros([], tf.float64), *(tf.cast(t, tf.float64) for t in terms)])

    def _loss(self, x: Any, y: Any, predictions: Any, sample_weight: Any) -> tf.Tensor:
        flag = training_flag(self.model.compute_loss, through_kwargs=True)
        return self.model.compute_loss(
            x=x, y=y, y_pred=predictions, sample_weight=sample_weight, **flag
        )

    def _additive_variables(self) -> list[Any]:
        additive = keras.metrics.Mean | keras.metrics.Sum
        return [v for m in self.model.metrics if isinstance(m, additive) for v in m.variables]

    @contextlib.contextmanager
    def _penalties_left_out(self) -> Iterator[None]:
        weights = [each for each in self.model.trainable_weights if each.regularizer is not None]
        originals = [each.regularizer for each in weights]
        try:
            for each in weights:
                each.regularizer = _Absent(id(each), self.penalized)
            yield
        finally:
            for each, original in zip(weights, originals, strict=True):
                each.regularizer = original


class _Absent(keras.regularizers.Regularizer):
    """Stands in for a weight's regularizer, and notes that it was asked for."""

    def __init__(self, key: int, asked: set[int]) -> None:
        self._key, self._asked = key, asked

    def __call__(self, weight: tf.Tensor | None) -> tf.Tensor:
        self._asked.add(self._key)
        return tf.zeros([], keras.config.floatx())


def scaled(values: Any, factor: tf.Tensor) -> Any:
    """In float32 at least, which holds what a narrower type could not."""
    if values is None or values.dtype == tf.string:
        return values
    dtype = tf.float64 if values.dtype == tf.float64 else tf.float32
    return tf.cast(values, dtype) * tf.cast(factor, dtype)


def detached(predictions: Any) -> list[dict[str, tf.Tensor]]:
    """Each output with what Keras attached to it, in a form that can be sliced by record."""
    return [
        {"": each} | {key: vars(each)[key] for key in _CARRIED if vars(each).get(key) is not None}
        for each in tf.nest.flatten(predictions)
    ]


def reattached(rows: Sequence[dict[str, tf.Tensor]], *, like: Any) -> Any:
    for row in rows:
        vars(row[""]).update({key: row[key] for key in _CARRIED if key in row})
    return tf.nest.pack_sequence_as(like, [row[""] for row in rows])


def as_batch(example: Example) -> Example:
    return tf.nest.map_structure(lambda value: value[None], example)


def training_flag(method: Any, *, through_kwargs: bool = False) -> dict[str, bool]:
    parameters = inspect.signature(method).parameters
    has_kwargs = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {"training": True} if "training" in parameters or (through_kwargs and has_kwargs) else {}

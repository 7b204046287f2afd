"""Turns drawn raw records into training examples, each on its own."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_idp.mechanism import mapping, randomness
from tf_idp.mechanism.sources import Source, call_on_record
from tf_idp.privacy import arguments
from tf_idp.privacy.errors import PrivacyError
from tf_idp.training.layers import noting_layers
from tf_idp.training.scope import RecordScope

# (x,), (x, y) or (x, y, sample_weight), each of which may be nested.
Example = tuple[Any, ...]

PUBLIC_RANDOMNESS = (
    "draws random numbers from a stream that others can replay ({ops}). Use Keras's random layers, "
    "keras.random, or tf.random functions without seed=."
)


class ExampleMaker:
    """Applies a user's `transform` to each record alone, with secret randomness.

    Attributes:
        spec: The specs of one example.
        layers: The Keras layers that the transform calls.
    """

    def __init__(self, source: Source, transform: Callable[..., Any] | None) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform is {transform!r}. Pass a function of one record.")
        self._source = source
        written: list[str] = []

        def make(row: Sequence[tf.Tensor], seed: tf.Tensor) -> Example:
            record = source.record(row)
            with randomness.without_global_seed(), RecordScope(seed) as scope:
                result = record if transform is None else call_on_record(transform, record)
            written.extend(variable.path for variable in scope.written.values())
            return _as_example(result)

        with noting_layers() as self.layers:
            autograph = transform is not None and _first_trace(source, transform)
        self._one = tf.function(make, autograph=autograph).get_concrete_function(
            source.column_specs, tf.TensorSpec([2], tf.int32)
        )
        self.spec = tf.nest.map_structure(_fixed_spec, self._one.structured_outputs)
        self._written = written
        self._many = None if transform is None else mapping.over_records(self._one)

    @property
    def is_repeatable(self) -> bool:
        """Whether the same records and seeds always give the same examples."""
        return not randomness.has_random_ops(self._one)

    def examples(
        self,
        columns: Sequence[tf.Tensor],
        seeds: tf.Tensor,
        class_weight: Mapping[int, float] | None,
    ) -> Example:
        """The examples of some records, stacked."""
        if self._many is None:
            examples = _as_example(tf.nest.pack_sequence_as(self._source.spec, list(columns)))
        else:
            examples = self._many(tuple(columns), tf.convert_to_tensor(seeds))
        if class_weight:
            return (*examples, _class_weights(examples[1], class_weight))
        return examples

    def refuse_shared_state(self) -> None:
        """Raises if one record could change the example of another."""
        ops = randomness.public_randomness(randomness.nodes(self._one))
        if randomness.calls_python(self._one) and self._is_random_in_python():
            ops.append("Python's or NumPy's generator")
        if ops:
            raise PrivacyError("transform " + PUBLIC_RANDOMNESS.format(ops=", ".join(ops)))
        if writes := [*self._written, *raw_writes(self._one)]:
            raise PrivacyError(
                f"transform writes to state ({', '.join(writes)}), through which one record could "
                "change the others. Make it a function of its record alone."
            )

    def _is_random_in_python(self) -> bool:
        """Tries a few records twice, since no graph shows what a Python function does."""
        columns = self._source.tensors(self._source.fetch(np.arange(min(self._source.size, 16))))
        seed, results = tf.zeros([2], tf.int32), []

        def attempt() -> None:
            examples = [self._one(row, seed) for row in zip(*columns, strict=True)]
            results.append([tf.io.serialize_tensor(v).numpy() for v in tf.nest.flatten(examples)])

        if randomness.draws_in_python(attempt) or randomness.draws_in_python(attempt):
            return True
        return results[0] != results[1] and not randomness.has_random_ops(self._one)

    def weighted_spec(self, class_weight: Mapping[int, float] | None) -> Example:
        """The specs of one example, with the sample weight that `class_weight` adds."""
        if not class_weight:
            return self.spec
        labels = tf.zeros([1, *self.spec[1].shape], self.spec[1].dtype)
        return (*self.spec, tf.TensorSpec.from_tensor(_class_weights(labels, class_weight)[0]))

    def checked_class_weight(self, class_weight: Any) -> dict[int, float] | None:
        if not class_weight:
            return None
        if len(self.spec) != 2 or not isinstance(self.spec[1], tf.TensorSpec):
            raise ValueError(
                "class_weight needs examples (x, y) with a single y and no sample weights. "
                "Otherwise multiply the class weights into the sample weights."
            )
        labels = (int(each) if isinstance(each, bool | np.bool_) else each for each in class_weight)
        return {
            arguments.count("A key of class_weight", label, least=0): arguments.non_negative(
                f"class_weight[{label}]", weight
            )
            for label, weight in zip(labels, class_weight.values(), strict=True)
        }


def unpack(example: Example) -> tuple[Any, Any, Any]:
    """(x, y, sample_weight), with `None` for what is missing."""
    x, y, sample_weight = map(_with_nones, (*example, (), ())[:3])
    return x, y, sample_weight


def _with_nones(value: Any) -> Any:
    """In an example, an empty tuple stands for `None`, which TensorFlow cannot map over."""
    if isinstance(value, dict):
        return {key: _with_nones(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(_with_nones, value)) or None
    return value


def _first_trace(source: Source, transform: Callable[..., Any]) -> bool:
    """Builds the transform's layers, outside any scope. Returns whether it needs AutoGraph."""

    def call(row: Sequence[tf.Tensor]) -> None:
        call_on_record(transform, source.record(row))

    try:
        tf.function(call, autograph=False).get_concrete_function(source.column_specs)
    except tf.errors.OperatorNotAllowedInGraphError:
        tf.function(call).get_concrete_function(source.column_specs)
        return True
    return False


@tf.autograph.experimental.do_not_convert
def _as_example(result: Any) -> Example:
    if not isinstance(result, tuple | list) or not 1 <= len(result) <= 3:
        found = f"dict with the keys {list(result)}" if isinstance(result, dict) else "single value"
        found = f"tuple of {len(result)}" if isinstance(result, tuple | list) else found
        raise ValueError(
            f"Each record is a {found}, but training needs (x, y) or (x, y, sample_weight). Pass "
            "such data, or a transform that returns it, as transform=lambda r: (r['x'], r['y'])."
        )

    def as_tensor(value: Any) -> Any:
        if value is None:
            return ()
        tensor = tf.convert_to_tensor(value)
        return tf.cast(tensor, keras.config.floatx()) if tensor.dtype == tf.float64 else tensor

    def as_weight(tensor: tf.Tensor) -> tf.Tensor:
        is_whole = tensor.dtype.is_integer or tensor.dtype.is_bool
        return tf.cast(tensor, keras.config.floatx()) if is_whole else tensor

    parts = tuple(keras.tree.lists_to_tuples(list(result)))
    parts = tf.nest.map_structure(as_tensor, parts[:2] if parts[-1] is None else parts)
    return (*parts[:2], *tf.nest.map_structure(as_weight, parts[2:]))


def _fixed_spec(tensor: tf.Tensor) -> tf.TensorSpec:
    if not tensor.shape.is_fully_defined():
        raise ValueError(
            f"An example has the shape {tensor.shape}, which is not fixed. Pad or resize it in "
            "transform, to a size chosen without looking at the data, and end with tf.ensure_shape."
        )
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def raw_writes(function: Any) -> list[str]:
    """The ops in a concrete function that change a `tf.Variable` or a lookup table."""
    writing = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "LookupTableInsert")
    return sorted({node.op for node in randomness.nodes(function) if node.op.startswith(writing)})


def _class_weights(labels: tf.Tensor, class_weight: Mapping[int, float]) -> tf.Tensor:
    """As in Keras: one-hot or integer labels, and weight 1 for classes that are not listed."""
    if labels.shape.rank >= 2 and labels.shape[-1] != 1:
        classes = tf.cast(tf.argmax(labels, axis=-1), tf.float64)
    else:
        flat = labels[..., 0] if labels.shape.rank >= 2 else labels
        classes = tf.round(tf.cast(flat, tf.float64))
    matches = classes[..., None] == tf.constant(list(class_weight), tf.float64)
    weights = tf.constant(list(class_weight.values()), keras.config.floatx())
    chosen = tf.reduce_max(tf.where(matches, weights, -math.inf), axis=-1)
    return tf.where(tf.reduce_any(matches, axis=-1), chosen, tf.ones_like(chosen))

"""Applies a traced function of one record to each of many."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_idp.mechanism import randomness

# Only plain arithmetic is vectorized: branches, draws and segment ids must be each record's own.
_SPECIAL = (
    "Random", "Multinomial", "If", "While", "Case", "PyFunc", "Distorted", "Assert", "Segment",
    "Bincount", "Scatter",
)  # fmt: skip


def over_records(one: Any) -> Any:
    """The concrete function that takes and gives what `one` does, with a first axis of records."""
    specs = tf.nest.map_structure(
        lambda spec: tf.TensorSpec([None, *spec.shape], spec.dtype),
        one.structured_input_signature[0],
    )
    results = tf.nest.map_structure(tf.TensorSpec.from_tensor, one.structured_outputs)

    @tf.autograph.experimental.do_not_convert
    def each(record: Any) -> Any:
        return one(*record)

    def vectorized(*records: Any) -> Any:
        return tf.vectorized_map(each, records, fallback_to_while_loop=False)

    def looped(*records: Any) -> Any:
        return tf.map_fn(each, records, fn_output_signature=results)

    if not any(word in node.op for node in randomness.nodes(one) for word in _SPECIAL):
        try:
            with trying_to_vectorize():
                return tf.function(vectorized, autograph=False).get_concrete_function(*specs)
        except (ValueError, TypeError, NotImplementedError):
            pass
    return tf.function(looped, autograph=False).get_concrete_function(*specs)


@contextlib.contextmanager
def trying_to_vectorize() -> Iterator[None]:
    """Drops the pages of errors that TensorFlow logs for an attempt which has a fallback."""

    def is_kept(record: logging.LogRecord) -> bool:
        return record.module != "pfor"

    tf.get_logger().addFilter(is_kept)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_kept)

"""Keeps private values out of TensorFlow's error messages."""

import re

import tensorflow as tf


def without_values(error: tf.errors.InvalidArgumentError) -> tf.errors.InvalidArgumentError:
    """TensorFlow's message may quote a whole batch of labels."""
    node = re.search(r"(?:at node '?|\{\{node )([\w./-]+)", error.message)
    return tf.errors.InvalidArgumentError(
        None,
        None,
        f"A record does not fit {node[1] if node else 'the model, its loss or the transform'}. "
        "Look for a label, id or text that is out of range. TensorFlow's own message is left out, "
        "since it may quote private values; it is this error's __context__.",
    )

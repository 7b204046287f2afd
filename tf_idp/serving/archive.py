"""Builds the SavedModel's endpoints, and tracks only what they read.

Claim: no signature or function of the SavedModel returns more than `Answers` lets through.

Argument: the model is called in one place, `answer`, which hands its result straight to `Answers`.
Every endpoint calls `answer`. The archive tracks lookup tables but no layer, so no layer's own call
is saved beside the endpoints.
"""

from typing import Any

import keras
import tensorflow as tf

from tf_idp.mechanism import randomness
from tf_idp.serving import inputs
from tf_idp.serving.outputs import Answers, by_name
from tf_idp.serving.preprocessing import Preprocessing
from tf_idp.serving.tables import tables_read_by
from tf_idp.training.layers import all_layers

DEFAULT, FROM_EXAMPLES = "serving_default", "serving_examples"
EXAMPLES = "examples"


def build_archive(
    model: keras.Model,
    specs: Any,
    answers: Answers,
    preprocessing: Preprocessing | None,
    *,
    with_examples: bool,
) -> tuple[keras.export.ExportArchive, Any]:
    """Returns the archive, and `specs` under the names that requests must use."""

    @tf.function(input_signature=[specs], autograph=False)
    def answer(inputs: Any) -> Any:
        x = inputs if preprocessing is None else preprocessing(inputs)
        return answers(model, model(x, training=False))

    traced = answer.get_concrete_function()
    if randomness.calls_python(traced):
        raise ValueError(
            "The model or preprocess calls Python through tf.py_function or tf.numpy_function, "
            "which a server cannot run. Write that part with TensorFlow ops."
        )
    served = inputs.as_served(specs, traced)

    def serve(inputs: Any) -> Any:
        return answer(inputs)

    def named(inputs: Any) -> dict[str, tf.Tensor]:
        return by_name(model, answer(inputs))

    def from_examples(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        return named(inputs.parse_examples(examples, served))

    archive = keras.export.ExportArchive()
    layers = [*all_layers(model), *(preprocessing.layers if preprocessing else [])]
    for table in tables_read_by(traced, layers):
        archive.track(table)
    archive.add_endpoint("serve", serve, input_signature=[specs])
    archive.add_endpoint(DEFAULT, named, input_signature=[specs])
    if with_examples:
        serialized = tf.TensorSpec([None], tf.string, EXAMPLES)
        archive.add_endpoint(FROM_EXAMPLES, from_examples, [serialized]).get_concrete_function()
    return archive, served

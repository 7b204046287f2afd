"""TensorFlow Privacy, through Keras 2's `fit`. It runs in an environment of its own."""

import functools
from typing import Any

import tensorflow as tf
from tensorflow_privacy.privacy.fast_gradient_clipping import layer_registry
from tensorflow_privacy.privacy.fast_gradient_clipping.registry_functions import (
    einsum_dense,
    layer_normalization,
)
from tensorflow_privacy.privacy.keras_models.dp_keras_model import DPModel

from benchmarks.speed import workload


def set_up(model: str, mode: str) -> Any:
    layers, registry = tf.keras.layers, None
    if "fast" in mode:
        registry = layer_registry.make_default_layer_registry()
        registry.insert(layers.EinsumDense, einsum_dense.einsum_layer_computation)
        registry.insert(
            layers.LayerNormalization, layer_normalization.layer_normalization_computation
        )
        if model == "transformer":
            from tensorflow_privacy.privacy.fast_gradient_clipping.registry_functions import (
                multi_head_attention as attention,
            )

            registry.insert(
                layers.MultiHeadAttention, attention.multi_head_attention_layer_computation
            )
    kind = functools.partial(DPModel, 1.0, 1.0, use_xla="XLA" in mode, layer_registry=registry)
    network = workload.keras_model(tf.keras, model, kind)
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(tf.keras.optimizers.SGD(), loss, jit_compile="XLA" in mode)
    x, y = workload.data(model, workload.BATCH_SIZE * (workload.MODELS[model][2] + 1))

    def fit(steps: int, callbacks: list[Any]) -> None:
        options = {"steps_per_epoch": steps, "callbacks": callbacks, "verbose": 0}
        network.fit(x, y, batch_size=workload.BATCH_SIZE, **options)

    device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    return workload.fitter(tf.keras, fit), x.nbytes + y.nbytes, device


if __name__ == "__main__":
    workload.serve(set_up)

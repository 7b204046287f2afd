"""Times whole `fit` steps, private against plain, taking turns within one process.

Run from the repository's root, on an idle machine:  python -m benchmarks.speed [model ...]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

import tf_idp
from examples.fashion_data import small_cnn

BATCH_SIZE, ROUNDS = 1024, 3


def mlp() -> keras.Model:
    hidden = [layers.Dense(256, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])


def embedding() -> keras.Model:
    pooled = [layers.Embedding(10_000, 16), layers.GlobalAveragePooling1D()]
    head = [layers.Dense(16, "relu"), layers.Dense(10)]
    return keras.Sequential([keras.Input((256,), dtype="int32"), *pooled, *head])


def cifar_cnn() -> keras.Model:
    stack = [keras.Input((32, 32, 3))]
    for width in 32, 64, 128:
        stack += [layers.Conv2D(width, 3, padding="same", activation="tanh") for _ in range(2)]
        stack.append(layers.MaxPooling2D())
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(128, "tanh"), layers.Dense(10)])


def transformer() -> keras.Model:
    tokens = keras.Input((32,), dtype="int32")
    x = layers.Embedding(10_000, 64)(tokens)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


# Each model's maker, and the steps in one timed epoch.
MODELS: dict[str, tuple[Callable[[], keras.Model], int]] = {
    "mlp": (mlp, 40),
    "small-cnn": (small_cnn, 20),
    "embedding": (embedding, 40),
    "transformer": (transformer, 8),
    "cifar-cnn": (cifar_cnn, 3),
}


class Stopwatch(keras.callbacks.Callback):
    """The median time from the end of one step to the end of the next, which leaves out set-up."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # Waits for a GPU.
        self.ends.append(time.perf_counter())

    @property
    def milliseconds(self) -> float:
        return 1000 * float(np.median(np.diff(self.ends)))


def measure(make: Callable[[], keras.Model], steps: int) -> tuple[float, float]:
    """Milliseconds a step, plain and private."""
    plain, private, rng = make(), make(), np.random.default_rng(0)
    size, (example,) = steps * BATCH_SIZE, plain.inputs
    shape, is_text = (size, *example.shape[1:]), example.dtype == "int32"
    x = rng.integers(0, 10_000, shape, np.int32) if is_text else rng.random(shape, np.float32)
    y = rng.integers(0, 10, size)
    groups = {name: tf_idp.Group(epsilon=1 + 3 * name, size=size // 2) for name in (0, 1)}
    plan = tf_idp.calibrate(
        groups, delta=1e-6, batch_size=BATCH_SIZE, epochs=ROUNDS, l2_norm_clip=1
    )
    batches = tf_idp.PoissonBatches((x, y), plan, y % 2)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    plain.compile(keras.optimizers.SGD(), loss)
    private.compile(tf_idp.IndividualizedDPKerasSGD(plan), loss)

    watch, plain_times, private_times = Stopwatch(), [], []
    for _ in range(ROUNDS):
        plain.fit(x, y, batch_size=BATCH_SIZE, callbacks=[watch], verbose=0)
        plain_times.append(watch.milliseconds)
        private.fit(batches, callbacks=[watch], verbose=0)
        private_times.append(watch.milliseconds)
    return statistics.median(plain_times), statistics.median(private_times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)}; all by default")
    names = parser.parse_args().models or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()!r}; choose from {', '.join(MODELS)}")
    print("| Model | Plain, ms | Private, ms | Ratio |\n| --- | --- | --- | --- |")
    for name in names:
        plain, private = measure(*MODELS[name])
        print(f"| {name} | {plain:.1f} | {private:.1f} | {private / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()

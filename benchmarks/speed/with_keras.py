"""Plain Keras and tf_idp, through `fit`."""

import resource
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_idp
from benchmarks.speed import workload


def set_up(
    model: str,
    private: bool,
    batch_size: int = workload.BATCH_SIZE,
    records: int | None = None,
    groups: int = 2,
    folder: str | None = None,
    memory_limit: int | None = None,
    **options: Any,
) -> Any:
    """With `folder`, the records are its `x.npy` and `y.npy`, mapped if memory is limited."""
    if memory_limit:
        resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))
    if folder:
        mode = "r" if memory_limit else None
        x, y = (np.load(Path(folder, f"{name}.npy"), mmap_mode=mode) for name in "xy")
        network = keras.Sequential([keras.Input(x.shape[1:]), *_hidden(), keras.layers.Dense(10)])
    else:
        x, y = workload.data(model, records or batch_size * (workload.MODELS[model][2] + 1))
        network = workload.keras_model(keras, model)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if private:
        budgets = {
            name: tf_idp.Group(epsilon=1 + 3 * name / (groups - 1), size=len(y) // groups)
            for name in range(groups)
        }
        plan = tf_idp.calibrate(
            budgets, delta=1e-8, batch_size=batch_size, steps=5000, l2_norm_clip=1
        )
        data = {
            "x": tf_idp.PoissonBatches((x, y), plan, np.resize(np.int16(range(groups)), len(y)))
        }
        options = {"importance": tf_idp.BetaTail(), **options}  # The slower of the two steps.
        network.compile(tf_idp.IndividualizedDPKerasSGD(plan, **options), loss)
    else:
        data = {"x": x, "y": y, "batch_size": batch_size}
        network.compile(keras.optimizers.SGD(), loss)

    def fit(steps: int, callbacks: list[Any]) -> None:
        network.fit(**data, epochs=1, steps_per_epoch=steps, callbacks=callbacks, verbose=0)

    device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    return workload.fitter(keras, fit), x.nbytes + y.nbytes, device


def _hidden() -> list[keras.Layer]:
    return [keras.layers.Dense(256, "relu") for _ in range(2)]


if __name__ == "__main__":
    workload.serve(set_up)

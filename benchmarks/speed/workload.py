"""The models and data that every contender builds. It needs NumPy alone."""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

BATCH_SIZE, CLASSES, VOCABULARY = 1024, 10, 10_000

_CIFAR = [
    layer
    for width in (32, 64, 128)
    for layer in (("conv", width, 3, 1, 1), ("conv", width, 3, 1, 1), ("pool", 2))
]
# A record's shape (one number for token ids), the layers before the logits, and a round's steps.
# Convolutions are (filters, size, stride, padding), with tanh; pools are 2 × 2, with their stride.
MODELS: dict[str, tuple[Any, list[tuple[Any, ...]], int]] = {
    "mlp": ((784,), [("dense", 256, "relu"), ("dense", 256, "relu")], 40),
    "small-cnn": (
        (28, 28, 1),
        [
            *[("conv", 16, 8, 2, 2), ("pool", 1), ("conv", 32, 4, 2, 0), ("pool", 1)],
            *[("flatten",), ("dense", 32, "tanh")],
        ],
        20,
    ),
    "embedding": (256, [("embed", 16), ("mean",), ("dense", 16, "relu")], 40),
    "transformer": (32, [("embed", 64), ("block", 4, 128), ("block", 4, 128), ("mean",)], 5),
    "cifar-cnn": ((32, 32, 3), [*_CIFAR, ("flatten",), ("dense", 128, "tanh")], 2),
}


def data(model: str, records: int) -> tuple[np.ndarray, np.ndarray]:
    shape, rng = MODELS[model][0], np.random.default_rng(0)
    labels = rng.integers(0, CLASSES, records, np.int32)
    if isinstance(shape, int):
        return rng.integers(0, VOCABULARY, (records, shape), np.int32), labels
    return rng.random((records, *shape), np.float32), labels


def keras_model(keras: Any, model: str, kind: Any = None) -> Any:
    """For Keras 2 or 3. `kind` makes the model from its input and output."""
    (shape, stack, _), layers = MODELS[model], keras.layers
    x = inputs = (
        keras.Input((shape,), dtype="int32") if isinstance(shape, int) else keras.Input(shape)
    )
    for name, *numbers in stack:
        if name == "conv":
            filters, size, stride, padding = numbers
            is_same = stride == 1 and 2 * padding + 1 == size
            x = layers.ZeroPadding2D(padding)(x) if padding and not is_same else x
            mode = "same" if is_same else "valid"
            x = layers.Conv2D(filters, size, stride, mode, activation="tanh")(x)
        elif name == "block":
            (heads, hidden), width = numbers, x.shape[-1]
            attended = layers.MultiHeadAttention(heads, width // heads)(x, x)
            x = layers.LayerNormalization()(layers.Add()([x, attended]))
            fed = layers.Dense(width)(layers.Dense(hidden, "gelu")(x))
            x = layers.LayerNormalization()(layers.Add()([x, fed]))
        else:
            x = {
                "dense": layers.Dense,
                "pool": lambda stride: layers.MaxPooling2D(2, stride),
                "flatten": layers.Flatten,
                "embed": lambda width: layers.Embedding(VOCABULARY, width),
                "mean": layers.GlobalAveragePooling1D,
            }[name](*numbers)(x)
    return (kind or keras.Model)(inputs=inputs, outputs=layers.Dense(CLASSES)(x))


def fitter(keras: Any, fit: Callable[..., Any]) -> Callable[[int], list[float]]:
    """Times the steps of `fit(steps, callbacks)`, after the first, which has its set-up."""

    def run(steps: int) -> list[float]:
        ends = []

        def note(batch: int, logs: Any) -> None:
            float(logs["loss"])  # Waits for a GPU.
            ends.append(time.perf_counter())

        fit(steps + 1, [keras.callbacks.LambdaCallback(on_train_batch_end=note)])
        return np.diff(ends).tolist()

    return run


def stepper(step: Callable[[], object]) -> Callable[[int], list[float]]:
    def run(steps: int) -> list[float]:
        ends = []
        for _ in range(steps + 1):
            step()
            ends.append(time.perf_counter())
        return np.diff(ends).tolist()

    return run


def serve(set_up: Callable[..., tuple[Callable[[int], list[float]], int, str]]) -> None:
    """Runs a round for each number of steps on standard input.

    `set_up` takes the options in the first argument. It returns what times a round, the bytes of
    its data, and its device.
    """
    answers, sys.stdout = sys.stdout, sys.stderr
    run, data_bytes, device = set_up(**json.loads(sys.argv[1]))
    for line in sys.stdin:
        seconds = run(int(line))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        answer = {"seconds": seconds, "megabytes": (peak - data_bytes) / 1e6, "device": device}
        print(json.dumps(answer), file=answers, flush=True)

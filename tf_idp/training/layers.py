"""Walks a model's layers. Keras has a public list only for the top level."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import keras

from tf_idp.training.filling import FillingNormalization
from tf_idp.training.fixed_statistics import FixedBatchNormalization


def all_layers(root: keras.Layer) -> list[keras.Layer]:
    """`root` and every layer inside it, once each."""
    found = {id(root): root}
    pending = [root]
    for layer in pending:
        for child in _layers_in(vars(layer)):
            if id(child) not in found:
                found[id(child)] = child
                pending.append(child)
    return pending


def _layers_in(value: Any) -> Iterator[keras.Layer]:
    if isinstance(value, keras.Layer):
        yield value
    elif isinstance(value, Mapping):
        yield from _layers_in(list(value.values()))
    elif isinstance(value, list | tuple | set):
        for item in value:
            if not isinstance(item, str | bytes | int | float):
                yield from _layers_in(item)


def is_builtin(layer: keras.Layer) -> bool:
    """Whether the layer runs none but Keras's own code, or this library's."""

    def from_keras(value: Any) -> bool:
        return getattr(value, "__module__", "").startswith("keras.")

    if type(layer) in (FillingNormalization, FixedBatchNormalization):
        return True
    if isinstance(layer, keras.layers.Lambda) or not from_keras(type(layer)):
        return False
    activation = getattr(layer, "activation", None)
    return activation is None or from_keras(activation)


@contextlib.contextmanager
def noting_layers() -> Iterator[list[keras.Layer]]:
    """Collects the layers that this thread calls. A function has no list of those it uses."""
    called: list[keras.Layer] = []

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_name == "__call__":
            layer = frame.f_locals.get("self")
            if isinstance(layer, keras.Layer) and not any(layer is each for each in called):
                called.append(layer)

    profiler = sys.getprofile()
    sys.setprofile(note)
    try:
        yield called
    finally:
        enable = getattr(profiler, "enable", None)  # cProfile cannot be set like a function.
        sys.setprofile(None if enable else profiler)
        if enable:
            enable()

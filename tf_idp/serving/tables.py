"""Finds the lookup tables that a SavedModel must carry."""

import gc
import os
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

_TABLE = tf.saved_model.experimental.TrackableResource


def tables_read_by(traced: Any, layers: Sequence[keras.Layer]) -> list[Any]:
    """The lookup tables that a concrete function reads. One that only training uses stays out."""
    handles = {id(each) for each in traced.captured_inputs if each.dtype == tf.resource}

    def owners(candidates: Iterable[Any]) -> dict[int, Any]:
        return {
            id(value): each
            for each in filter(_is_table, candidates)
            for value in vars(each).values()
            if id(value) in handles
        }

    for layer in layers:
        _refuse_changed_vocabulary(layer)
    found = owners(value for layer in layers for value in vars(layer).values())
    if len(found) + len(traced.variables) < len(handles):
        # A table in a closure or a container. Its handle does not lead back to it.
        found = owners(gc.get_objects())
    return list(found.values())


def _refuse_changed_vocabulary(layer: keras.Layer) -> None:
    """TensorFlow copies a table's file as it is now, not the words that the model learnt with."""
    if not isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup):
        return
    for file in _files_of(layer):
        problem = "is gone"
        if tf.io.gfile.exists(file):
            with tf.io.gfile.GFile(file, "rb") as opened:
                lines = opened.read().replace(b"\r", b"").removesuffix(b"\n").split(b"\n")
            if _is_vocabulary(lines, layer):
                continue
            problem = "has changed"
        raise ValueError(
            f"Layer {layer.name!r} read its vocabulary from {file}, which {problem} since. "
            "Restore the file, as the export takes a copy of it."
        )


def _files_of(layer: keras.Layer) -> list[str]:
    return [
        os.fsdecode(part.asset_path.numpy())
        for table in filter(_is_table, vars(layer).values())
        for part in tf.train.TrackableView(table).descendants()
        if isinstance(part, tf.saved_model.Asset)
    ]


def _is_table(value: Any) -> bool:
    return issubclass(type(value), _TABLE)  # `isinstance` would wake the process's lazy proxies.


def _is_vocabulary(lines: list[bytes], layer: keras.Layer) -> bool:
    known = list(layer.get_vocabulary(include_special_tokens=False))
    if isinstance(layer, keras.layers.StringLookup):
        return known == [line.decode(layer.get_config()["encoding"], "ignore") for line in lines]
    try:
        return known == [int(line) for line in lines]
    except ValueError:
        return False

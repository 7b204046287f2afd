"""Writes a trained model as a SavedModel version, with its privacy statement."""

import os
import re
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_idp.privacy import encoding
from tf_idp.storage.versions import publish_next_version
from tf_idp.training import checks
from tf_idp.training.layers import all_layers
from tf_idp.training.loop import private_optimizer


def export(
    model: keras.Model, path: str | os.PathLike[str], *, input_signature: Any = None
) -> Path:
    """Writes the next numbered SavedModel version under `path`, and returns its folder.

    The version holds the weights that inference needs, a `serving_default` signature, and
    `assets.extra/privacy_statement.txt` and `.json`. It appears whole or not at all.

    Args:
        model: A model compiled with one of this library's optimizers.
        path: A local folder, which TF Serving can take as a model's base path.
        input_signature: As in Keras's `model.export`: a list that holds the `tf.TensorSpec`s of the
            model's one argument. By default, those of its inputs or of its training data.
    """
    optimizer = private_optimizer(model)
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is not a local folder. Export locally, then copy the version.")
    if not model.built:
        raise ValueError("The model has no weights yet. Train it before you export it.")
    checks.refuse(checks.adapted_findings(all_layers(model), optimizer._public_layers))
    words, data = optimizer._checked_account().statement()
    if input_signature is None:
        specs = _input_specs(model, optimizer._workshop.input_spec)
    else:
        specs = _given_specs(input_signature)

    def write(folder: Path) -> None:
        _archive(model, specs).write_out(str(folder), verbose=False)
        extra = folder / "assets.extra"
        extra.mkdir(exist_ok=True)
        (extra / "privacy_statement.txt").write_text(words, encoding="utf-8")
        (extra / "privacy_statement.json").write_text(encoding.dumps(data), encoding="utf-8")

    return publish_next_version(Path(path), write)


def _archive(model: keras.Model, specs: Any) -> keras.export.ExportArchive:
    """Tracks only what inference reads: `track(model)` would add seeds and metrics."""

    def serve(inputs: Any) -> Any:
        return model(inputs, training=False)

    def by_name(inputs: Any) -> Any:
        outputs = serve(inputs)
        if isinstance(outputs, dict):
            return outputs
        flat = tf.nest.flatten(outputs)
        names = getattr(model, "output_names", None) or []
        if len(flat) == 1 or len(set(names)) != len(flat):
            names = [f"output_{index}" for index in range(len(flat))]
        return dict(zip(names, flat, strict=True))

    archive = keras.export.ExportArchive()
    for layer in all_layers(model):
        for value in vars(layer).values():
            if isinstance(value, tf.saved_model.experimental.TrackableResource):  # Lookup tables.
                archive.track(value)
    archive.add_endpoint("serve", serve, input_signature=[specs])
    archive.add_endpoint("serving_default", by_name, input_signature=[specs])
    return archive


def _given_specs(signature: Any) -> Any:
    if isinstance(signature, list | tuple) and len(signature) == 1:
        signature = signature[0]

    def as_spec(value: Any) -> tf.TensorSpec:
        if not isinstance(value, tf.TensorSpec | keras.InputSpec | keras.KerasTensor):
            raise TypeError(
                f"input_signature holds {value!r}. Pass [tf.TensorSpec([None, ...], dtype)]."
            )
        return tf.TensorSpec(value.shape, value.dtype or keras.config.floatx(), value.name)

    return tf.nest.map_structure(as_spec, signature)


def _input_specs(model: keras.Model, trained_on: Any) -> Any:
    if getattr(model, "inputs", None):
        inputs = model.inputs if isinstance(model, keras.Sequential) else model.input
        inputs = inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs
        return _named(inputs, lambda each: each.shape[1:])
    if trained_on is None:
        raise ValueError(
            "This subclassed model has not been trained in this process, so its inputs are "
            "unknown. Pass input_signature=[tf.TensorSpec([None, ...], dtype)]."
        )
    return _named(trained_on, lambda each: each.shape)


def _named(inputs: Any, record_shape: Any) -> Any:
    """Specs for any batch size, named by their dict keys, their `Input`s or their positions."""
    specs: list[tf.TensorSpec] = []
    for path, each in keras.tree.flatten_with_path(inputs):
        own = each.name if each.name and not each.name.startswith("keras_tensor") else None
        keyed = any(isinstance(part, str) for part in path)
        name = "_".join(map(str, path if keyed else [own] if own else ["inputs", *path]))
        name = re.sub(r"[^A-Za-z0-9_]", "_", name)
        if not name[:1].isalpha() or any(name == spec.name for spec in specs):
            name = f"inputs_{len(specs)}_{name}".rstrip("_")
        specs.append(tf.TensorSpec([None, *record_shape(each)], each.dtype, name))
    return keras.tree.pack_sequence_as(inputs, specs)

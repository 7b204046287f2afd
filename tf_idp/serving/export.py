"""Writes a trained model as a SavedModel version, with its privacy statement."""

import errno
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_idp.privacy import encoding
from tf_idp.serving import inputs, manifest
from tf_idp.serving.archive import build_archive
from tf_idp.serving.config import Listing
from tf_idp.serving.outputs import Answers
from tf_idp.serving.preprocessing import Preprocessing
from tf_idp.serving.warmup import checked_records, write_warmup
from tf_idp.storage.versions import local_folder, publish_next_version
from tf_idp.training import checks
from tf_idp.training.layers import all_layers
from tf_idp.training.loop import private_optimizer
from tf_idp.training.stopping import warn_if_unfinished

_DISK_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.EACCES


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    *,
    input_signature: Any = None,
    preprocess: Callable[..., Any] | None = None,
    outputs: Collection[str] | Mapping[str, str] | None = None,
    labels_only: bool | Collection[str] = False,
    top_k: int | Mapping[str, int] | None = None,
    decimals: int | Mapping[str, int] | None = None,
    example_signature: bool = False,
    warmup: Any = True,
    models_config: bool | str | os.PathLike[str] = False,
) -> Path:
    """Writes the next numbered SavedModel version under `path`, and returns its folder.

    The version holds the weights that inference needs, a `serving_default` signature, warm-up
    requests and the privacy statement, which `read_statement` checks against the other files. It
    appears whole or not at all.

    `outputs`, `labels_only`, `top_k` and `decimals` reveal less per query, in every signature. They
    change no ε. Given by name, the last three apply to those outputs alone.

    Args:
        model: A model compiled with one of this library's optimizers.
        path: A local folder, which TF Serving can take as a model's base path.
        input_signature: As in Keras's `model.export`: a list that holds the `tf.TensorSpec`s of the
            model's one argument. By default, those of its inputs or of its training data.
        preprocess: Turns one raw record into the model's input, as a `transform` did in training,
            but without label or augmentation. `input_signature` then describes the raw records.
        outputs: The outputs to serve, or a mapping from each to the name to serve it under.
        labels_only: Serves `<output>_labels` in place of scores.
        top_k: Serves the best classes, as `<output>_labels` and `<output>_scores`.
        decimals: Rounds scores to this many decimal places.
        example_signature: Adds `serving_examples`, which takes serialized `tf.train.Example`s.
        warmup: `True` for a made-up record, `False` for none, or a batch of public records. These
            are stored as they are, with no protection.
        models_config: Lists the model in `models.config` in the folder above `path`. Pass the path
            at which the server sees that folder, or `True` for a container's `/models`.
    """
    optimizer = private_optimizer(model)
    root = local_folder(path)
    if (root / manifest.MANIFEST).exists():
        raise ValueError(f"{root} is itself a version. Pass the folder above it.")
    if not model.built:
        raise ValueError("The model has no weights yet. Train it before you export it.")
    answers = Answers(outputs, labels_only, top_k, decimals)
    listing = Listing.of(root, models_config) if models_config else None

    preprocessing, layers = None, all_layers(model)
    if preprocess is not None:
        specs = inputs.raw_specs(input_signature)
        preprocessing = Preprocessing(preprocess, specs)
        layers += preprocessing.layers
    elif input_signature is not None:
        specs = inputs.given_specs(input_signature)
    else:
        specs = inputs.model_specs(model, optimizer._workshop.input_spec)
    checks.refuse(checks.adapted_findings(layers, optimizer._public_layers))
    words, data = optimizer._checked_account().statement()
    if optimizer._account.run.steps:
        warn_if_unfinished(optimizer._account, was_cut_off=optimizer._workshop.is_correcting)

    archive, specs = build_archive(
        model, specs, answers, preprocessing, with_examples=example_signature
    )
    is_given = warmup is not None and not isinstance(warmup, bool)
    records = checked_records(warmup, specs) if is_given else None
    if (is_given or warmup) and re.search(r"\[.+\]", str(root)):
        raise ValueError(
            f"TensorFlow takes the brackets in {root} for a pattern, so it cannot load a model "
            "from there to try the warm-up requests. Choose another folder, or pass warmup=False."
        )

    def write(folder: Path) -> None:
        archive.write_out(str(folder), verbose=False)
        (folder / manifest.EXTRA).mkdir(exist_ok=True)
        if is_given or warmup:
            write_warmup(folder, specs, records)
        (folder / manifest.WORDS).write_bytes(words.encode())
        (folder / manifest.DATA).write_bytes(encoding.dumps(data).encode())
        written = manifest.Manifest(manifest.digests(folder), answers.applied)
        (folder / manifest.MANIFEST).write_bytes(written.to_json().encode())

    try:
        version = publish_next_version(root, write)
    except (OSError, tf.errors.OpError) as error:
        if (code := _disk_error(error)) is None:
            raise
        raise OSError(
            code,
            f"{os.strerror(code)}. No version was added to {root}, and the earlier ones are "
            "untouched. Make room or choose another folder, and export again.",
        ) from error
    if listing is not None:
        _list(listing, version)  # Only now: a server does not start while a model has no version.
    return version


def _disk_error(error: Exception) -> int | None:
    """TensorFlow reports the operating system's errors only as text."""
    if isinstance(error, OSError):
        return error.errno if error.errno in _DISK_ERRORS else None
    return next((code for code in _DISK_ERRORS if os.strerror(code) in str(error)), None)


def _list(listing: Listing, version: Path) -> None:
    try:
        listing.add()
    except (OSError, ValueError) as error:
        error.add_note(f"{version} is complete, but {listing.file} was left as it was.")
        raise

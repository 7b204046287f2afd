"""Trains a small CNN on tfds's Fashion-MNIST, with a stricter budget for classes 0 to 4.

Run from the repository's root:  python -m examples.fashion_mnist
"""

import argparse
from pathlib import Path

import keras
import tensorflow as tf
import tensorflow_datasets as tfds

import tf_idp
from examples.fashion_data import small_cnn, store_debian_copy, to_float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--method", default="balanced", help="as in tf_idp.calibrate")
    parser.add_argument("--strict", type=float, default=0.5, help="ε of classes 0 to 4")
    parser.add_argument("--relaxed", type=float, default=4.0, help="ε of classes 5 to 9")
    parser.add_argument("--epochs", type=float, default=10, help="passes over the data")
    parser.add_argument("--clip", type=float, default=0.1, help="l2_norm_clip")
    parser.add_argument("--output", type=Path, default=Path("savedmodels"), help="model root")
    parser.add_argument(
        "--offline",
        type=Path,
        metavar="FOLDER",
        help="build the data set here from Debian's dataset-fashion-mnist, instead of downloading",
    )
    return parser.parse_args()


def consent(image: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
    return tf.where(label < 5, "strict", "relaxed")


def main() -> None:
    options = parse_arguments()
    plan = tf_idp.calibrate(
        {
            "strict": tf_idp.Group(epsilon=options.strict, size=30_000),
            "relaxed": tf_idp.Group(epsilon=options.relaxed, size=30_000),
        },
        delta=1e-5,
        batch_size=1024,
        epochs=options.epochs,
        l2_norm_clip=options.clip,
        method=options.method,
    )
    print(plan, end="\n\n")

    if options.offline:
        store_debian_copy(options.offline)
    train, test = tfds.load(
        "fashion_mnist",
        split=["train", "test"],
        as_supervised=True,
        data_dir=options.offline,
        download=not options.offline,
    )
    model = small_cnn()
    model.compile(
        optimizer=tf_idp.IndividualizedDPKerasSGD(plan, learning_rate=2.0, momentum=0.9),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    model.fit(
        tf_idp.PoissonBatches(train, plan, membership=consent, transform=to_float),
        epochs=plan.epochs,
        validation_data=test.map(to_float).batch(1000).cache(),
    )

    print(f"\nSpent: {model.optimizer.privacy_spent()}")
    print(f"Test accuracy {model.history.history['val_accuracy'][-1]:.4f}\n")
    print(tf_idp.evaluate_groups(model, test, consent, transform=to_float))
    print(f"\nExported to {tf_idp.export(model, options.output / 'fashion')}")


if __name__ == "__main__":
    main()

"""Fine-tunes an ImageNet ResNet-18 on Fashion-MNIST, with a stricter budget for classes 0 to 4.

The weights (timm/resnet18.a1_in1k, by Ross Wightman) come from Hugging Face, through KerasHub.
Run from the repository's root:  python -m examples.resnet
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

import tf_idp
from examples.fashion_data import DEBIAN_FOLDER, read_debian_copy
from examples.hub import keras_hub

PRESET = "hf://timm/resnet18.a1_in1k"
IMAGENET_MEAN, IMAGENET_STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--train",
        choices=["scales", "all"],
        default="scales",
        help="beside the head: only the normalizations' scales and offsets, or all weights",
    )
    parser.add_argument("--fresh", action="store_true", help="train all weights from scratch")
    parser.add_argument("--records", type=int, default=60_000, help="images to train on")
    parser.add_argument("--strict", type=float, default=1.0, help="ε of classes 0 to 4")
    parser.add_argument("--relaxed", type=float, default=4.0, help="ε of classes 5 to 9")
    parser.add_argument("--epochs", type=float, default=2, help="passes over the data")
    parser.add_argument("--learning-rate", type=float, help="Adam's; by default, to suit --train")
    parser.add_argument("--output", type=Path, default=Path("savedmodels"), help="model root")
    return parser.parse_args(argv)


def load_data() -> Sequence[tuple[np.ndarray, np.ndarray]]:
    if DEBIAN_FOLDER.is_dir():
        return read_debian_copy("train"), read_debian_copy("test")
    return [(x[..., None], y) for x, y in keras.datasets.fashion_mnist.load_data()]


def resnet(*, fresh: bool, trains_kernels: bool) -> keras.Model:
    """An ordinary model, with trainable BatchNormalization."""
    backbone = keras_hub.models.Backbone.from_preset(PRESET, load_weights=not fresh)
    # Images this small would reach the fourth stage as a single pixel.
    stages = keras.Model(backbone.input, backbone.pyramid_outputs["P4"], name="stages")
    for layer in stages.layers:
        layer.trainable = trains_kernels or isinstance(layer, keras.layers.BatchNormalization)

    image = keras.Input((28, 28, 1), name="image")
    x = keras.layers.Concatenate()([keras.layers.ZeroPadding2D(2)(image)] * 3)
    x = keras.layers.Normalization(mean=255 * IMAGENET_MEAN, variance=(255 * IMAGENET_STD) ** 2)(x)
    x = keras.layers.LayerNormalization(center=False, scale=False)(
        keras.layers.Flatten()(stages(x))
    )
    return keras.Model(image, keras.layers.Dense(10, kernel_initializer="zeros", name="head")(x))


def consent(labels: np.ndarray) -> np.ndarray:
    return np.where(labels < 5, "strict", "relaxed")


def main(argv: Sequence[str] | None = None) -> None:
    options = parse_arguments(argv)
    train, test = load_data()
    images, labels = (each[: options.records] for each in train)
    size = len(labels) // 2  # The classes are known to be equally common.
    plan = tf_idp.calibrate(
        {
            "strict": tf_idp.Group(epsilon=options.strict, size=size),
            "relaxed": tf_idp.Group(epsilon=options.relaxed, size=size),
        },
        delta=1e-5,
        batch_size=min(512, size // 2),
        epochs=options.epochs,
        l2_norm_clip=1.0,
    )
    print(plan, end="\n\n")

    trains_kernels = options.fresh or options.train == "all"
    # ImageNet's statistics are public, and are kept. A fresh model gets GroupNormalization.
    model = tf_idp.replace_batch_normalization(
        resnet(fresh=options.fresh, trains_kernels=trains_kernels), train_scale_and_offset=True
    )
    rate = options.learning_rate or (0.001 if trains_kernels else 0.005)
    model.compile(
        tf_idp.IndividualizedDPKerasAdam(plan, learning_rate=rate, physical_batch_size=640),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    batches = tf_idp.PoissonBatches((images, labels), plan, consent(labels))
    print(tf_idp.check_model(model, batches), end="\n\n")
    model.fit(batches, epochs=plan.epochs)

    print(f"\nSpent: {model.optimizer.privacy_spent()}\n")
    test = tuple(each[: options.records] for each in test)
    print(tf_idp.evaluate_groups(model, test, consent(test[1])))
    print(f"\nExported to {tf_idp.export(model, options.output / 'resnet')}")


if __name__ == "__main__":
    main()

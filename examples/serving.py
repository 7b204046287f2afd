"""Exports a diabetes model that takes raw measurements, and shows how to start TF Serving on it.

Run from the repository's root:  python -m examples.serving
"""

import argparse
import shlex
from pathlib import Path

import keras
import tensorflow as tf

import tf_idp
from examples import nhanes_data
from examples.serving_client import MODEL


def features(person: dict[str, tf.Tensor]) -> tf.Tensor:
    """What `nhanes_data.load` did to the training data, for one person."""
    scales = nhanes_data.FEATURES.items()
    x = tf.stack([(person[name] - middle) / spread for name, (middle, spread) in scales])
    return tf.clip_by_value(tf.where(tf.math.is_nan(x), 0.0, x), -4, 4)


def trained_model() -> keras.Model:
    (x, y), _ = nhanes_data.load()
    groups = {
        1: tf_idp.Group(epsilon=0.5, size=nhanes_data.DIAGNOSED),
        0: tf_idp.Group(epsilon=4.0, size=nhanes_data.OTHERS),
    }
    plan = tf_idp.calibrate(groups, delta=1e-5, batch_size=256, epochs=10, l2_norm_clip=1.0)
    model = keras.Sequential([keras.Input((x.shape[1],)), keras.layers.Dense(1, "sigmoid")])
    optimizer = tf_idp.IndividualizedDPKerasSGD(plan, learning_rate=0.1, momentum=0.9)
    model.compile(optimizer, "binary_crossentropy")
    model.fit(tf_idp.PoissonBatches((x, y), plan, y), epochs=plan.epochs, verbose=2)
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("savedmodels"), help="model root")
    parser.add_argument(
        "--server-root", default="/models", help="the model root's path as the server sees it"
    )
    options = parser.parse_args(arguments)

    version = tf_idp.export(
        trained_model(),
        options.output / MODEL,
        input_signature=[{name: tf.TensorSpec([None]) for name in nhanes_data.FEATURES}],
        preprocess=features,
        outputs={"output_0": "score"},
        decimals=2,
        example_signature=True,
        models_config=options.server_root,
    )
    print(f"\n{tf_idp.read_statement(version)}\n")

    volume = shlex.quote(f"{options.output.resolve()}:{options.server_root}:ro")
    config = shlex.quote(f"{options.server_root}/models.config")
    print(
        "Start the server, then ask it:\n\n"
        f"docker run --rm -p 127.0.0.1:8500:8500 -p 127.0.0.1:8501:8501 -v {volume} \\\n"
        f"    tensorflow/serving --model_config_file={config}\n"
        "python -m examples.serving_client rest 127.0.0.1:8501\n"
        "python -m examples.serving_client grpc 127.0.0.1:8500"
    )


if __name__ == "__main__":
    main()

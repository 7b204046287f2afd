"""Runs `attack_model` on an overfitted plain model and on a private one, on Fashion-MNIST.

Run from the repository's root:  python -m benchmarks.membership

It writes a page and a plot for each model, and goes on from the shadow models that it finds.
"""

import argparse
from pathlib import Path

import keras
import numpy as np

import tf_idp
from examples.fashion_data import read_debian_copy

BUDGETS = {"strict": 0.5, "relaxed": 4.0}


def network() -> keras.Model:
    """It sees the images at half their resolution, which keeps the shadow models quick."""
    layers = [keras.layers.Dense(256, "relu"), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((14 * 14,)), *layers])


def loss() -> keras.losses.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def plain(data: tuple[np.ndarray, np.ndarray], membership: np.ndarray) -> keras.Model:
    model = network()
    rate = keras.optimizers.schedules.CosineDecay(0.01, decay_steps=2000)
    model.compile(keras.optimizers.Adam(rate), loss(), steps_per_execution=20)
    model.fit(*data, batch_size=len(membership) // 20, epochs=100, verbose=0)
    return model


def private(data: tuple[np.ndarray, np.ndarray], membership: np.ndarray) -> keras.Model:
    size = len(membership) // len(BUDGETS)
    groups = {name: tf_idp.Group(epsilon=epsilon, size=size) for name, epsilon in BUDGETS.items()}
    run = {"batch_size": size / 5, "epochs": 10, "l2_norm_clip": 0.1, "correction": 0}
    plan = tf_idp.calibrate(groups, delta=1e-5, **run)
    model = network()
    model.compile(tf_idp.IndividualizedDPKerasSGD(plan, learning_rate=2.0, momentum=0.9), loss())
    model.fit(tf_idp.PoissonBatches(data, plan, membership), epochs=plan.epochs, verbose=0)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--members", type=int, default=10_000, help="and as many non-members")
    parser.add_argument("--shadows", type=int, default=16)
    parser.add_argument("--output", type=Path, default=Path("build/membership"))
    options = parser.parse_args()

    images, labels = (each[: 2 * options.members] for each in read_debian_copy("train"))
    x = images.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4), dtype="float32").reshape(-1, 196)
    x, groups = x / 64 - 1, np.resize(list(BUDGETS), len(x))
    members, others = zip(np.split(x, 2), np.split(labels, 2), strict=True)
    inside, outside = np.split(groups, 2)
    for train in plain, private:
        model, folder = train(members, inside), options.output / train.__name__
        attacks = tf_idp.attack_model(
            model,
            members,
            others,
            (inside, outside),
            train_shadow=train,
            shadows=options.shadows,
            folder=folder,
        )
        seen, unseen = (np.mean(np.argmax(model(x), axis=1) == y) for x, y in (members, others))
        print(f"\n{train.__name__}: accuracy {seen:.3f} on members, {unseen:.3f} on non-members\n")
        print(attacks, flush=True)
        report = tf_idp.evaluate_groups(model, others, outside)
        report.to_html(folder.with_suffix(".html"), attacks=attacks)
        attacks.plot().savefig(folder.with_suffix(".png"), dpi=80)


if __name__ == "__main__":
    main()

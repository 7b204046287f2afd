"""Predicts diabetes on NHANES 2017-18, with a stricter budget for the people who have it.

Run from the repository's root:  python -m examples.diabetes
"""

import argparse
from pathlib import Path

import keras

import tf_idp
from examples import nhanes_data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("savedmodels"), help="model root")
    output = parser.parse_args().output
    (x, y), (test_x, test_y) = nhanes_data.load()
    consent = {1: "diagnosed", 0: "others"}

    plan = tf_idp.calibrate(
        {
            "diagnosed": tf_idp.Group(epsilon=0.5, size=nhanes_data.DIAGNOSED),
            "others": tf_idp.Group(epsilon=4.0, size=nhanes_data.OTHERS),
        },
        delta=1e-5,
        batch_size=256,
        epochs=20,
        l2_norm_clip=1.0,
    )
    print(plan, end="\n\n")

    model = keras.Sequential(
        [keras.Input((x.shape[1],), name="features"), keras.layers.Dense(1, activation="sigmoid")]
    )
    model.compile(
        optimizer=tf_idp.IndividualizedDPKerasSGD(plan, learning_rate=0.1, momentum=0.9),
        loss="binary_crossentropy",
        metrics=["accuracy", keras.metrics.AUC(name="auc")],
    )
    model.fit(tf_idp.PoissonBatches((x, y), plan, y.map(consent)), verbose=2)

    print()
    for name, epsilon in model.optimizer.privacy_spent().items():
        print(f"{name}: spent ε = {epsilon:.4f} of {plan.groups[name].epsilon:g}")
    scores = model.evaluate(test_x, test_y, verbose=0, return_dict=True)
    print(f"\nTest accuracy {scores['accuracy']:.3f}, AUC {scores['auc']:.3f}\n")
    report = tf_idp.evaluate_groups(model, (test_x, test_y), test_y.map(consent))
    print(report)
    print("\nEach group here is one outcome, so it is all people together whose risks must agree:")
    predicted = model.predict(test_x, verbose=0).mean()
    print(f"Mean risk of diabetes: predicted {predicted:.3f}, observed {test_y.mean():.3f}")
    report.to_html(output / "diabetes-report.html")
    print(f"\nReport: {output / 'diabetes-report.html'}")
    print(f"Exported to {tf_idp.export(model, output / 'diabetes')}")


if __name__ == "__main__":
    main()

"""Asks TF Serving about two made-up people, for the model that `examples.serving` exports.

Run from the repository's root:  python -m examples.serving_client {rest,grpc} HOST:PORT
Neither client encrypts, so send real people's measurements only through TLS.
"""

import argparse
import json
import sys
import urllib.error
import urllib.request

MODEL = "screening"
PEOPLE = {
    "AgeInYearsAtScreening": [25.0, 68.0],
    "BodyMassIndexKgm2": [22.0, 36.0],
    "WaistCircumferenceCm": [78.0, 120.0],
    "Glycohemoglobin": [5.0, 8.5],
    "DirectHdlcholesterolMgdl": [65.0, 38.0],
}
TIMEOUT = 30  # Seconds.


def ask_by_rest(address: str, people: dict[str, list[float]]) -> list[float]:
    """Needs only the standard library."""
    request = urllib.request.Request(
        f"http://{address}/v1/models/{MODEL}:predict",
        json.dumps({"inputs": people}).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
            # A model's only output comes without its name.
            return [score for (score,) in json.load(response)["outputs"]]
    except urllib.error.HTTPError as error:
        with error:
            raise ConnectionError(error.read().decode(errors="replace")) from None


def ask_by_grpc(address: str, people: dict[str, list[float]]) -> list[float]:
    """Needs `tensorflow-serving-api`."""
    import grpc
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    request = predict_pb2.PredictRequest(
        model_spec={"name": MODEL, "signature_name": "serving_default"},
        inputs={name: tf.make_tensor_proto(column, tf.float32) for name, column in people.items()},
    )
    with grpc.insecure_channel(address) as channel:
        try:
            response = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(
                request, timeout=TIMEOUT
            )
        except grpc.RpcError as error:
            raise ConnectionError(error.details()) from None
    return tf.make_ndarray(response.outputs["score"])[:, 0].tolist()


def main(arguments: list[str] | None = None) -> None:
    clients = {"rest": ask_by_rest, "grpc": ask_by_grpc}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("protocol", choices=clients)
    parser.add_argument("address", help="the server's host and port for that protocol")
    options = parser.parse_args(arguments)
    try:
        scores = clients[options.protocol](options.address, PEOPLE)
    except OSError as error:
        sys.exit(f"No prediction from {options.address}: {error}")
    for age, score in zip(PEOPLE["AgeInYearsAtScreening"], scores, strict=True):
        print(f"Aged {age:.0f}: score {score:.2f}")


if __name__ == "__main__":
    main()

"""Starts contenders, and has them take turns."""

import contextlib
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[2]
_ROUND_MILLISECONDS = 3000
ONEDNN = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1")


class Figures(NamedTuple):
    """The mean step of the median round, and the peak resident memory without the data."""

    milliseconds: float
    megabytes: float
    device: str


class Contender(contextlib.AbstractContextManager):
    """A process that runs `benchmarks.speed.<module>`, and waits between its rounds."""

    def __init__(self, module: str, python: Any = sys.executable, **options: Any) -> None:
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        settings = {"TF_ENABLE_ONEDNN_OPTS": ONEDNN, "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        self._process = subprocess.Popen(
            [python, "-m", f"benchmarks.speed.{module}", json.dumps(options)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            cwd=ROOT,
            env=os.environ | settings | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        )

    def round(self, steps: int, patience: float | None = None) -> Figures:
        with contextlib.suppress(BrokenPipeError):
            print(steps, file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], patience)[0]:
            raise RuntimeError(f"It gave no answer within {patience:.0f} s.")
        if not (line := self._process.stdout.readline()):
            self._errors.seek(0)
            raise RuntimeError(self._errors.read()[-1500:] or "The process was killed.")
        answer = json.loads(line)
        milliseconds = 1000 * statistics.mean(answer["seconds"])
        return Figures(milliseconds, answer["megabytes"], answer["device"])

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._errors.close()


def take_turns(contenders: Mapping[str, Contender], steps: int, rounds: int) -> dict[str, Figures]:
    """Warms all up, times them, and ends their processes."""
    with contextlib.ExitStack() as stack:
        for each in contenders.values():
            stack.enter_context(each)
        # A slow contender takes fewer steps a round.
        counts = {
            name: max(1, min(steps, int(_ROUND_MILLISECONDS / each.round(1).milliseconds)))
            for name, each in contenders.items()
        }
        seen = [{n: contenders[n].round(counts[n]) for n in contenders} for _ in range(rounds)]
    return {
        name: last._replace(milliseconds=statistics.median(r[name].milliseconds for r in seen))
        for name, last in seen[-1].items()
    }


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))

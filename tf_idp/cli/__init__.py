"""The `tf-idp` command. Only `audit` imports TensorFlow."""

import argparse
import atexit
import gc
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import tf_idp
from tf_idp.cli import audit, ledger, plan, statement
from tf_idp.cli.parts import BAD_INPUT, REFUSED, Formatter
from tf_idp.privacy import encoding

_EPILOG = """\
Each command has its own --help.

exit status:
  0  done
  1  refused to keep the privacy guarantee, or an audit failed
  2  bad arguments, or a file that is missing, ambiguous or damaged"""
_INTERRUPTED = 130
# The library's messages name keyword arguments, which are options here. Users' paths and quoted
# names may hold the same words.
_KEYWORD = re.compile(
    r"(?<!\S)(?:"
    r"(sheet|encoding|epsilon_column|id_column|each_row"
    r"|levels|between|public_counts|method|accountant)"
    r"=(?:True|'(\w+)')?|(count_share|batch_size|sample_share|l2_norm_clip)"
    r")(?=[.,]?(?!\S))"
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    if arguments is None:  # The process is ours. Searching SciPy for garbage takes a sixth of it.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # Not every terminal has an ε.
    try:
        return _run(_parsed(arguments))
    except SystemExit as stop:  # From argparse, which has said why.
        return int(stop.code or 0)
    except BrokenPipeError:  # As with `| head`. Flushing at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except tf_idp.PrivacyError as error:
        _say("refused", error)
        return REFUSED
    except OSError as error:
        _say("error", f"{error.filename}: {error.strerror}." if error.filename else error)
        return BAD_INPUT
    except (ValueError, ImportError) as error:
        _say("error", error)
        return BAD_INPUT


def _parsed(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    # argparse overlooks an optional positional argument that is apart from the one before it.
    if rest and not rest[0].startswith("-") and getattr(options, "table", "") is None:
        options.table = Path(rest.pop(0))
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tf-idp",
        description="Plan and check training with individualized differential privacy.",
        epilog=_EPILOG,
        formatter_class=Formatter,
    )
    parser.add_argument("--version", action="version", version=f"tf-idp {tf_idp.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in plan, statement, ledger, audit:
        module.add_to(commands)
    return parser


def _run(options: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("default", tf_idp.PrivacyWarning)
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        result = options.run(options)
    print(encoding.dumps(result.data) if options.json else result.words.rstrip("\n"), flush=True)
    return result.status


def _say(kind: str, message: object) -> None:
    def option(match: re.Match[str]) -> str:
        name = (match[1] or match[3]).replace("_", "-")
        return f"--{name} {match[2]}" if match[2] else f"--{name}"

    print(f"tf-idp: {kind}: {_KEYWORD.sub(option, str(message))}", file=sys.stderr)

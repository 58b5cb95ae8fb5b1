"""Runs a command, and ends as `src/cli` would: with one line that names the cause, and its exit code."""

import importlib
import json
import os
import sys

from fusee import _native

_FAILED, _BAD_FILE, _UNSUPPORTED, _BAD_INPUT, _INTERRUPTED = 1, 3, 4, 5, 130
_MODULES = {"build": "fusee._command.build", "run": "fusee._command.run", "serve": "fusee._serve.server"}


def main(command: str, text: str) -> None:
    arguments = json.loads(text)
    # The model's own threads use all cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        getattr(importlib.import_module(_MODULES[command]), command)(**arguments)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except ModuleNotFoundError as error:
        package = (
            "fusee[build]" if command == "build" else f"fusee{'' if hasattr(_native, 'Node') else '-runtime'}[serve]"
        )
        _fail(
            f"{command} needs {error.name}, which {sys.executable} lacks: pip install '{package}'",
            _UNSUPPORTED,
            arguments,
        )
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        _fail(str(error).removeprefix("fusee: "), _status_of(error), arguments)


def _status_of(error: Exception) -> int:
    if isinstance(error, FileNotFoundError | _native.BadFile):
        return _BAD_FILE
    if isinstance(error, _native.Unsupported) or isinstance(error.__cause__, _native.Unsupported):
        return _UNSUPPORTED
    return _BAD_INPUT if isinstance(error, ValueError | TypeError) else _FAILED


def _fail(message: str, status: int, arguments: dict[str, object]) -> None:
    print(f"fusee: {message}", file=sys.stderr)
    if arguments.get("as_json"):
        print(json.dumps({"error": f"fusee: {message}", "status": status}))
    sys.exit(status)

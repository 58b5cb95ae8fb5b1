"""An engine's process, which answers the driver's requests, a JSON line each."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.files import CHECKOUT


class ProcessError(Exception):
    """A child process failed; the message quotes the end of its log."""

    def __init__(self, status: int, log: Path) -> None:
        last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
        super().__init__(f"exit status {status}; {log.relative_to(CHECKOUT)} ends with:\n{last_lines}")


class Worker:
    """Runs only while it answers a request. In between it is stopped, so its spinning threads disturb nobody."""

    def __init__(
        self, module: str, arguments: list[str], environment: dict[str, str], log: Path, patience: float | None = None
    ) -> None:
        """`patience` is how many seconds an answer may take."""
        self._log = log
        self._patience = patience
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-m", module, *arguments],
                cwd=CHECKOUT,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                # A group takes in Inductor's compile workers, and the kernel hangs it up if the driver dies.
                preexec_fn=os.setpgrp,
            )

    def ask(self, request: str, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        self._signal(signal.SIGCONT)
        try:
            self._process.stdin.write(json.dumps([request, arguments]).encode() + b"\n")
            if not select.select([self._process.stdout], [], [], self._patience)[0]:
                # The fault handler then writes to the log where the process was.
                self._process.send_signal(signal.SIGABRT)
            answer = self._process.stdout.readline()
        except BrokenPipeError:
            answer = b""
        if not answer:
            raise ProcessError(self._process.wait(), self._log)
        self._signal(signal.SIGSTOP)
        return json.loads(answer)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _signal(self, number: signal.Signals) -> None:
        # Once the process has been waited for, its id may belong to another.
        if self._process.returncode is None:
            os.killpg(self._process.pid, number)


def serve(make_server: Callable[[], object]) -> None:
    """The other end of a `Worker`: each request is a call of the server's method of that name."""
    # Whatever the engines print goes to the log, and not among the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = make_server()
    for line in sys.stdin:
        request, arguments = json.loads(line)
        print(json.dumps(getattr(server, request)(**arguments)), file=answers, flush=True)

"""An engine's process, which answers the driver's requests, a JSON line each."""

import ctypes
import faulthandler
import json
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from bench.files import CHECKOUT

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1


class ProcessError(Exception):
    """A child process failed; the message quotes the end of its log."""

    def __init__(self, status: int, log: Path) -> None:
        last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
        super().__init__(f"exit status {status}; {log.relative_to(CHECKOUT)} ends with:\n{last_lines}")


class _Fork:
    """A copy of this process that serves requests, with the part of `Popen`'s interface that `Worker` uses."""

    def __init__(self, make_server: Callable[[], object], environment: dict[str, str], log: Path) -> None:
        requests, answers = os.pipe(), os.pipe()
        self.returncode: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setpgrp()
                # A long export must not outlive an interrupted run.
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                errors = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
                for target, source in enumerate((requests[0], answers[1], errors)):
                    os.dup2(source, target)
                os.close(requests[1])
                os.environ.update(environment)
                tempfile.tempdir = None  # It remembers the parent's TMPDIR.
                faulthandler.enable(2)
                serve(make_server)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        # Here too, since the first signal may come before the child has run.
        os.setpgid(self.pid, self.pid)
        os.close(requests[0])
        os.close(answers[1])
        self.stdin, self.stdout = open(requests[1], "wb", buffering=0), open(answers[0], "rb", buffering=0)

    def wait(self) -> int:
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode


class Worker:
    """Runs only while it answers a request. In between it is stopped, so its spinning threads disturb nobody."""

    def __init__(
        self,
        program: str | Callable[..., object],
        arguments: list[str],
        environment: dict[str, str],
        log: Path,
        patience: float | None = None,
    ) -> None:
        """`program` is a module to start afresh, or a server's class to run in a fork, which imports nothing again.

        `patience` is how many seconds an answer may take.
        """
        self._log = log
        self._patience = patience
        self._process: _Fork | subprocess.Popen[bytes]
        if callable(program):
            self._process = _Fork(lambda: program(*arguments), environment, log)
            return
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-X", "faulthandler", "-m", program, *arguments],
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
                os.kill(self._process.pid, signal.SIGABRT)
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


def in_child(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in a fork, so that this process keeps none of its memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def serve(make_server: Callable[[], object]) -> None:
    """The other end of a `Worker`: each request is a call of the server's method of that name."""
    # Whatever the engines print goes to the log, and not among the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = make_server()
    for line in open(0):
        request, arguments = json.loads(line)
        print(json.dumps(getattr(server, request)(**arguments)), file=answers, flush=True)

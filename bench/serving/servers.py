"""Builds the files, starts the servers, and races them."""

import contextlib
import functools
import http.client
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.files import CACHE, CHECKOUT
from bench.process import ProcessError
from bench.serving.clients import post_all

FOLDER = CACHE / "serving"
FUSEE = Path(sys.executable).with_name("fusee")


def check_call(log_name: str, *words: Any) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (log := FOLDER / f"{log_name}.log").open("w") as output:
        if status := subprocess.call([*map(str, words)], stdout=output, stderr=output):
            raise ProcessError(status, log)


@functools.cache
def built(checkpoint: str, form: str) -> Path:
    """As a user builds it, once for each run."""
    path = FOLDER / f"{Path(checkpoint).name}-{form}.fusee"
    check_call("build", FUSEE, "build", checkpoint, "-o", path, *(["--quantize", form] if form != "f32" else []))
    return path


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    port: int

    def post_all(self, path: str, bodies: list[dict[str, Any]]) -> tuple[float, list[bytearray]]:
        """In between it is stopped, so that its spinning threads disturb nobody."""
        self.process.send_signal(signal.SIGCONT)
        outcome = post_all(self.port, path, bodies)
        self.process.send_signal(signal.SIGSTOP)
        return outcome

    def is_ready(self) -> bool:
        with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as x:
            x.request("GET", "/health")
            return x.getresponse().status == 200
        return False


@contextlib.contextmanager
def started(name: str, *words: Any) -> Iterator[Server]:
    """`words` are followed by `--port`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with (log := FOLDER / f"{name}.log").open("w") as output:
        process = subprocess.Popen([*map(str, words), "--port", str(port)], cwd=CHECKOUT, stdout=output, stderr=output)
    try:
        while not Server(process, port).is_ready():
            if process.poll() is not None:
                raise ProcessError(process.returncode, log)
            time.sleep(0.01)
        yield Server(process, port)
    finally:
        process.kill()
        process.wait()


def race(label: str, rates: dict[str, Callable[[int], float]], rounds: int) -> None:
    """A rate takes the round's number. All but "fusee" and "engine" are a peer's settings, of which the best counts."""
    runs = [{name: rate(number) for name, rate in rates.items()} for number in range(rounds + 1)][1:]
    medians = {name: statistics.median(run[name] for run in runs) for name in rates}
    peer = max(rates.keys() - {"fusee", "engine"}, key=medians.__getitem__)
    ratio, share = (statistics.median(run["fusee"] / run[other] for run in runs) for other in (peer, "engine"))
    figures = f"{medians['fusee']:>9.0f}{medians[peer]:>9.0f}{ratio:>8.2f}{medians['engine']:>9.0f}{1 - share:>11.0%}"
    print(f"  {label:<26}{figures}  {peer}", flush=True)


def show_heading(title: str) -> None:
    print(f"\n{title:<28}{'Fusee':>9}{'peer':>9}{'ratio':>8}{'engine':>9}{'HTTP cost':>11}")

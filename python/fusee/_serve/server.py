"""Loads the files, and listens."""

import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn

from fusee._serve.app import Service
from fusee._serve.guard import Guard, is_loopback
from fusee._serve.metrics import Metrics
from fusee._serve.workers import EncodingWorker, GeneratingWorker
from fusee._text.encoder import Encoder
from fusee._text.generator import TextGenerator
from fusee._text.task_file import TaskFile

# After SIGTERM. A client that reads nothing must not keep the process for ever.
_SECONDS_TO_FINISH = 120


def serve(
    paths: list[str],
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    is_open: bool = False,
    threads: int | None = None,
    cache_bytes: int = 0,
    make_encoder: Callable[..., Encoder] = Encoder,
) -> None:
    """A benchmark may put another runtime behind the same server, with `make_encoder`."""
    key = api_key if api_key is not None else os.environ.get("FUSEE_API_KEY")
    if key == "":
        raise ValueError("the API key is empty.")
    if key is None and not is_open and not is_loopback(host):
        raise ValueError(f"--host {host} is open to other machines. Set FUSEE_API_KEY, or pass --no-api-key.")
    metrics, workers = Metrics(), dict[str, Any]()
    for path in paths:
        name, file = Path(path).name.removesuffix(".fusee"), TaskFile.read(path)
        if name in workers:
            raise ValueError(f"two files have the name {name!r}. Rename one.")
        if file.task["name"] == "generate":
            workers[name] = GeneratingWorker(TextGenerator(file, threads, cache_bytes=cache_bytes))
        else:
            workers[name] = EncodingWorker(make_encoder(file, threads=threads), metrics.batch_rows.observe)
    listener = _listen(host, port)
    app = Guard(Service(workers, metrics).app(key is not None), key, is_loopback(host))
    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_SECONDS_TO_FINISH,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again when it has finished.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    address = f"[{host}]" if ":" in host else host
    print(
        f"Serving {', '.join(workers)} at http://{address}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True
    )
    # What has been loaded stays, so the collector need not walk it again.
    gc.freeze()
    server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(
            f"cannot listen on {host}, port {port}: {error.strerror}. Try another --port or --host."
        ) from None

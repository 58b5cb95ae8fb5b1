"""HTTP clients that cost little, since they take their time from the server's cores."""

import asyncio
import json
import time
from collections.abc import Iterator
from typing import Any

import httptools
import uvloop

CLIENTS = 16


class _Client(asyncio.Protocol):
    """Sends its next request as soon as it has an answer, over one connection."""

    def __init__(self, pending: Iterator[tuple[bytes, bytearray]]) -> None:
        self._pending, self._parser = pending, httptools.HttpResponseParser(self)
        self.done = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._send()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.done.done():
            self.done.set_exception(error or ConnectionError("the server closed the connection"))

    def on_body(self, part: bytes) -> None:
        self._answer += part

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) != 200:
            self.done.set_exception(RuntimeError(f"the server answered {status}: {self._answer.decode()}"))
        elif self._parser.should_keep_alive():
            self._send()
        else:
            self._finish()

    def _send(self) -> None:
        request, self._answer = next(self._pending, (b"", bytearray()))
        self._transport.write(request) if request else self._finish()

    def _finish(self) -> None:
        self.done.set_result(None)
        self._transport.close()


def post_all(port: int, path: str, bodies: list[dict[str, Any]]) -> tuple[float, list[bytearray]]:
    """The seconds until the last answer, and the answers."""
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: ".encode()
    texts, answers = [json.dumps(body).encode() for body in bodies], [bytearray() for _ in bodies]
    pending = iter([(b"%b%d\r\n\r\n%b" % (head, len(x), x), answer) for x, answer in zip(texts, answers, strict=True)])

    async def work() -> None:
        while pending.__length_hint__():  # type: ignore[attr-defined]
            _, client = await asyncio.get_running_loop().create_connection(lambda: _Client(pending), "127.0.0.1", port)
            await client.done

    async def timed() -> float:
        start = time.perf_counter()
        await asyncio.gather(*(work() for _ in range(CLIENTS)))
        return time.perf_counter() - start

    return uvloop.run(timed()), answers

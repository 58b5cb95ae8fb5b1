"""The routes, and the life of a request: read it, give it to its model, and answer unless the client has left."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from fusee._serve import requests
from fusee._serve.encoding import embed, rerank
from fusee._serve.errors import as_refusal, error_body, error_response, json_response
from fusee._serve.generating import Answer, generate
from fusee._serve.interruption import Interruption
from fusee._serve.metrics import Metrics
from fusee._serve.openapi import describe
from fusee._text.task_file import Refusal

MOST_IN_HAND = 256
_SECONDS_FOR_BODY = 60
# A tokeniser keeps a cache of several megabytes for each thread.
_TOKENIZING_THREADS = 3
# nginx's status for a request whose client has left.
_CLIENT_LEFT = 499
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Service:
    """`workers` are by the models' names."""

    def __init__(self, workers: dict[str, Any], metrics: Metrics) -> None:
        self.workers, self.metrics, self.in_hand = workers, metrics, 0
        self._started = int(time.time())
        metrics.in_hand.set_function(lambda: self.in_hand)

    def app(self, has_key: bool) -> Starlette:
        endpoints = {
            "/v1/chat/completions": _Endpoint(self, "generate", requests.Chat, generate),
            "/v1/completions": _Endpoint(self, "generate", requests.Completion, generate),
            "/v1/embeddings": _Endpoint(self, "embed", requests.Embedding, embed),
            "/v1/rerank": _Endpoint(self, "rerank", requests.Rerank, rerank),
        }
        bodies = {path: endpoint.body_type for path, endpoint in endpoints.items()}
        models = {path: self._names(endpoint.task) for path, endpoint in endpoints.items()}
        shown: dict[str, Callable[..., Any]] = {
            "/health": lambda: {"status": "ok"},
            "/v1/models": lambda: {"object": "list", "data": [*map(self._card, self.workers)]},
            "/v1/models/{name}": self._card,
            "/openapi.json": lambda: describe(bodies, models, has_key),
        }
        routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in endpoints.items()]
        routes += [Route("/metrics", self.metrics.show), *(Route(path, _showing(x)) for path, x in shown.items())]
        handlers: Any = dict.fromkeys((HTTPException, Refusal), lambda _, error: error_response(error))
        return Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    def name_for(self, task: str, wanted: str | None) -> str:
        names = self._names(task)
        if wanted in names or (wanted is None and len(names) == 1):
            return wanted or names[0]
        message = f"Name a model that can {task}. This server has: {', '.join(names) or 'none'}."
        raise Refusal(message, "model", "model_not_found", 404)

    def _names(self, task: str) -> list[str]:
        return [name for name, worker in self.workers.items() if worker.file.task["name"] == task]

    def _card(self, name: str) -> dict[str, Any]:
        if name not in self.workers:
            raise Refusal(f"This server has: {', '.join(self.workers)}.", "model", "model_not_found", 404)
        task = self.workers[name].file.task
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "fusee"}
        return card | {"task": task["name"], "max_tokens": task["max_tokens"]}

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_TOKENIZING_THREADS))
        with contextlib.ExitStack() as stack:
            for worker in self.workers.values():
                worker.start()
                stack.callback(worker.stop)
            yield


def _showing(body_of: Callable[..., Any]) -> Callable[[Request], Awaitable[Response]]:
    async def show(request: Request) -> Response:
        return json_response(body_of(**request.path_params))

    return show


@dataclass
class _Endpoint:
    service: Service
    task: str
    body_type: type
    answer: Callable[[Any, str, Any], Awaitable[Any]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, start = self.service, time.perf_counter()
        service.in_hand += 1
        try:
            if service.in_hand > MOST_IN_HAND:
                raise Refusal(f"{MOST_IN_HAND} requests are in hand. Try again soon.", None, "queue_full", 429)
            body = await self._read(Request(scope, receive))
            # After the body, the only message that can come is that the connection has closed or the answer has ended.
            with Interruption(ClientDisconnect) as interrupt:
                asyncio.ensure_future(receive()).add_done_callback(interrupt)
                status = await self._respond(body, scope, receive, send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as error:
            response = error_response(error)
            status = response.status_code
            await response(scope, receive, send)
        finally:
            service.in_hand -= 1
        service.metrics.requests.labels(scope["path"], status).inc()
        service.metrics.seconds.labels(scope["path"]).observe(time.perf_counter() - start)

    async def _read(self, request: Request) -> Any:
        # A web page can send other types to any address without asking first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal("Send the header Content-Type: application/json.", status=415)
        _check_size(int(request.headers.get("content-length", 0)))
        text = await _body_of(request)
        try:
            return msgspec.json.decode(text.removeprefix(b"\xef\xbb\xbf"), type=self.body_type)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            parameter = str(error).partition("at `$.")[2].rstrip("`") or None
            raise Refusal(f"The body is not a request that this server takes: {str(error)[:500]}", parameter) from None

    async def _respond(self, body: Any, scope: Scope, receive: Receive, send: Send) -> int:
        name = self.service.name_for(self.task, body.model)
        answer = await self.answer(self.service.workers[name], name, body)
        if not isinstance(answer, Answer):
            self.service.metrics.count_tokens(name, answer["usage"])
            await json_response(answer)(scope, receive, send)
            return 200
        try:
            return await _stream(answer, send)
        finally:
            self.service.metrics.count_tokens(name, answer.usage)


def _check_size(size: int) -> None:
    if size > requests.MOST_BODY_BYTES:
        raise Refusal(f"A body may have {requests.MOST_BODY_BYTES} bytes.", status=413)


async def _body_of(request: Request) -> bytearray:
    body = bytearray()
    with Interruption(lambda: Refusal(f"The body took more than {_SECONDS_FOR_BODY} s.", status=408)) as interrupt:
        timer = asyncio.get_running_loop().call_later(_SECONDS_FOR_BODY, interrupt)
        try:
            async for part in request.stream():
                body += part
                _check_size(len(body))
        finally:
            timer.cancel()
    return body


async def _stream(answer: Answer, send: Send) -> int:
    """As server-sent events. A client that reads slowly only delays its own."""

    async def emit(data: bytes, has_more: bool = True) -> None:
        await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": has_more})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async with contextlib.aclosing(answer.chunks()) as chunks:
            async for chunk in chunks:
                await emit(msgspec.json.encode(chunk))
    except Exception as error:
        refusal = as_refusal(error)
        await emit(msgspec.json.encode(error_body(refusal)), False)
        return refusal.status
    await emit(b"[DONE]", False)
    return 200

"""Threads for each model, which join the requests that are waiting into batches. The event loop never computes."""

import abc
import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from fusee._text.encoder import Encoder, Row
from fusee._text.generator import TextGenerator

# A batch stops growing at so many tokens, beyond which it gains nothing and its activations leave the cache.
_TOKENS_PER_BATCH = 512
# So many batches may run side by side, each on a share of the cores. The event loop then holds up only one of them.
_MOST_STREAMS = 4


class _Worker(abc.ABC):
    def __init__(self, streams: int) -> None:
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._streams = [threading.Thread(target=self._work, daemon=True) for _ in range(streams)]

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        for stream in self._streams:
            stream.start()

    def stop(self) -> None:
        for _ in self._streams:
            self._inbox.put(None)
        for stream in self._streams:
            stream.join()

    @abc.abstractmethod
    def _work(self) -> None: ...

    def _deliver(self, calls: list[tuple[Callable[..., Any], Any]]) -> None:
        """All at once, since waking the loop costs more than a call."""
        if calls:
            self._loop.call_soon_threadsafe(lambda: [call(argument) for call, argument in calls])


class EncodingWorker(_Worker):
    def __init__(self, encoder: Encoder, count_batch: Callable[[int], None]) -> None:
        super().__init__(min(encoder.threads, _MOST_STREAMS))
        self.encoder, self.file, self._count_batch = encoder, encoder.file, count_batch
        self._in_hand = 0

    async def run(self, rows: list[Row]) -> list[Any]:
        """A large request goes a part at a time, so that others get their turns."""
        results: list[Any] = []
        self._in_hand += 1
        try:
            while len(results) < len(rows):
                end, tokens = len(results), 0
                while end < len(rows) and tokens < _TOKENS_PER_BATCH:
                    end, tokens = end + 1, tokens + len(rows[end].tokens)
                future = self._loop.create_future()
                self._inbox.put((rows[len(results) : end], tokens, future))
                results.extend(await future)
        finally:
            self._in_hand -= 1
        return results

    def _work(self) -> None:
        while part := self._inbox.get():
            parts, streams = [part], min(max(self._in_hand, 1), len(self._streams))
            # It leaves some requests for the other streams, and for the time that its own are being answered.
            while (
                sum(tokens for _, tokens, _ in parts) < _TOKENS_PER_BATCH and len(parts) * 2 * streams < self._in_hand
            ):
                try:
                    parts.append(self._inbox.get_nowait())
                except queue.Empty:
                    break
                if parts[-1] is None:
                    return
            outcomes = self._outcomes(parts, self.encoder.threads // streams)
            self._deliver([(_settle, outcome) for outcome in outcomes])

    def _outcomes(self, parts: list[Any], threads: int) -> list[tuple[asyncio.Future[Any], Any]]:
        rows = [row for own, _, _ in parts for row in own]
        self._count_batch(len(rows))
        try:
            results = iter(self.encoder.run(rows, threads))
        except Exception as error:
            # Only the request that is to blame may fail.
            return [(parts[0][2], error)] if len(parts) == 1 else [self._outcomes([x], threads)[0] for x in parts]
        return [(future, [next(results) for _ in own]) for own, _, future in parts]


def _settle(outcome: tuple[asyncio.Future[Any], Any]) -> None:
    future, result = outcome
    if not future.cancelled():
        future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)


@dataclass
class _Running:
    number: int
    request: Any
    news: asyncio.Queue[Any]
    # Whether its tokens are wanted before its end, and how many have been handed over.
    is_followed: bool
    seen: int = 0


class GeneratingWorker(_Worker):
    def __init__(self, generator: TextGenerator) -> None:
        super().__init__(1)
        self.generator, self.file = generator, generator.file

    async def run(self, jobs: list[Any], is_followed: bool, ended: set[int]) -> AsyncIterator[tuple[int, Any, bool]]:
        """Gives a job's number, its new tokens, and whether they are its last. Closing this cancels the jobs.

        The caller may add a number to `ended` to cancel that job.
        """
        engine, news, requests = self.generator.engine, asyncio.Queue[Any](), []
        try:
            for number, job in enumerate(jobs):
                requests.append(engine.submit(job))
                self._inbox.put(_Running(number, requests[-1], news, is_followed))
            while len(ended) < len(jobs):
                if isinstance(item := await news.get(), Exception):
                    raise item
                number, _, has_ended = item
                if number not in ended:
                    yield item
                if has_ended or number in ended:
                    ended.add(number)
                    engine.cancel(requests[number])
        finally:
            for request in requests:
                engine.cancel(request)

    def _work(self) -> None:
        engine, running = self.generator.engine, list[_Running]()
        while True:
            while not running or not self._inbox.empty():
                if (arrived := self._inbox.get()) is None:
                    return
                running.append(arrived)
            engine.advance()
            calls: list[Any] = []
            running = [each for each in running if not self._report(each, calls)]
            self._deliver(calls)

    def _report(self, each: _Running, calls: list[Any]) -> bool:
        """Returns whether it has ended."""
        engine = self.generator.engine
        try:
            if not each.is_followed and not engine.progress(each.request, 2**62)[1]:
                return False
            added, has_ended = engine.progress(each.request, each.seen)
        except Exception as error:
            calls.append((each.news.put_nowait, error))
            return True
        if (count := len(added.tokens)) or has_ended:
            calls.append((each.news.put_nowait, (each.number, added, has_ended)))
        each.seen += count
        return has_ended

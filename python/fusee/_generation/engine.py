"""`fusee.Engine`: requests that join and leave a running batch. Over a file, it needs no PyTorch."""

import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any

from fusee import _native
from fusee._generation.named_settings import named
from fusee._generation.refusing import refusing

_NOT_FOR_FILES = ("stop_strings", "streamer", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")


class Request:
    """Iterating gives the new tokens as they come. A request that nothing refers to is cancelled."""

    def __init__(self, door: Any, request: _native.EngineRequest) -> None:
        self._door, self._request = door, request

    def __iter__(self) -> Iterator[int]:
        index = 0
        with refusing():
            while (token := self._door.engine.token(self._request, index)) is not None:
                yield token
                index += 1

    def __del__(self) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Any thread may call it. The reply ends with the tokens that it has by then."""
        self._door.engine.cancel(self._request)

    def replies(self) -> list[list[int]]:
        """Waits for the end, and gives the new tokens of each of the `num_return_sequences`."""
        return [result.added for result in self._results()]

    def log_probabilities(self) -> list[list[float]]:
        """For each token of `replies()`, under the model's own distribution. Needs `log_probabilities=True`."""
        results = self._results()
        if any(len(result.log_probabilities) != len(result.added) for result in results):
            raise ValueError("fusee: submit the request with log_probabilities=True, and without beams.")
        return [result.log_probabilities for result in results]

    def _results(self) -> list[_native.SearchResult]:
        with refusing():
            return self._door.engine.results(self._request)


class _FileDoor:
    def __init__(
        self, path: Any, limits: _native.EngineLimits, target: str = "", threads: int = 0, share: bool = False
    ) -> None:
        os.stat(path)  # For Python's own errors.
        self._generator = _native.Generator(os.fsencode(path), target or "", share, threads or 0, limits)
        self.engine = self._generator.engine

    def submit(self, tokens: list[int], settings: dict[str, Any]) -> _native.EngineRequest:
        if refused := [name for name in _NOT_FOR_FILES if settings.get(name)]:
            raise ValueError(f"fusee: an engine over a file cannot honour {refused[0]}. Its settings are numbers.")
        return self.engine.submit(self._generator.job_for(tokens, named(settings)))


class Engine:
    """Serves requests from any number of threads. Whichever waits for a token makes the steps for all.

    `cache_bytes` bounds the keys, values and states. `max_batch` is the most sequences that run at a time.
    """

    def __init__(
        self, model_or_path: Any, *, cache_bytes: int | None = None, max_batch: int = 64, **options: Any
    ) -> None:
        limits = _native.EngineLimits()
        limits.most_rows = _positive("max_batch", max_batch)
        if cache_bytes is not None:
            limits.cache_bytes, limits.may_exceed_cache = _positive("cache_bytes", cache_bytes), False
        if not isinstance(model_or_path, str | os.PathLike):
            from fusee._generation.model_door import ModelDoor

            self._door: Any = ModelDoor(model_or_path, limits, options)
        elif unknown := options.keys() - {"target", "threads", "share"}:
            raise TypeError(f"fusee.Engine has no option {min(unknown)!r} for a file.")
        else:
            self._door = _FileDoor(model_or_path, limits, **options)

    def submit(self, token_ids: Sequence[int], **settings: Any) -> Request:
        """Takes the settings of `fusee.generate`. What is wrong with a request is raised here, or by that request."""
        return Request(self._door, self._door.submit(_as_list(token_ids), settings))


def _positive(name: str, value: Any) -> int:
    if type(value) is not int or not 0 < value < 2**62:
        raise ValueError(f"fusee.Engine: {name} must be a positive integer, not {value!r}.")
    return value


def _as_list(token_ids: Any) -> list[int]:
    try:
        tokens = [*map(operator.index, token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids)]
    except TypeError as error:
        raise ValueError(f"fusee: a request's token_ids must be one list of integers: {error}.") from None
    if not tokens:
        raise ValueError("fusee: the prompt is empty.")
    if (huge := max(tokens, key=abs)).bit_length() > 63:
        raise IndexError(f"fusee: index out of range: the prompt has the token {huge}.")
    return tokens

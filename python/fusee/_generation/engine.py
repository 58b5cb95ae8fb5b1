"""`fusee.Engine`: requests that join and leave a running batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fusee import _native
from fusee._core.options import OPTION_NAMES
from fusee._generation.architecture import Architecture
from fusee._generation.generator import Generator, unwrapped
from fusee._generation.jobs import Job
from fusee._generation.session import Session, refusing
from fusee._generation.steps import BATCH, PREFILL, SINGLE
from fusee._generation.whisper import is_whisper

# A request gives tokens, and has no result in transformers' form.
_ONLY_FOR_GENERATE = ("return_dict_in_generate", "assistant_model", "attention_mask")


class Request:
    """Iterating gives the new tokens as they come. A request that nothing refers to is cancelled."""

    def __init__(self, session: Session, request: _native.EngineRequest, prompt_length: int) -> None:
        self._session, self._request, self._prompt_length = session, request, prompt_length

    def __iter__(self) -> Iterator[int]:
        index = 0
        with refusing():
            while (token := self._session.engine.token(self._request, index)) is not None:
                yield token
                index += 1

    def __del__(self) -> None:
        self.cancel()

    def cancel(self) -> None:
        """Any thread may call it. The reply ends with the tokens that it has by then."""
        self._session.engine.cancel(self._request)

    def replies(self) -> list[list[int]]:
        """Waits for the end, and gives the new tokens of each of the `num_return_sequences`."""
        return [result.tokens[self._prompt_length :][: result.length] for result in self._results()]

    def log_probabilities(self) -> list[list[float]]:
        """For each token of `replies()`, under the model's own distribution. Needs `log_probabilities=True`."""
        results = self._results()
        if any(len(result.log_probabilities) != result.length for result in results):
            raise ValueError("fusee: submit the request with log_probabilities=True, and without beams.")
        return [result.log_probabilities for result in results]

    def _results(self) -> list[_native.SearchResult]:
        with refusing():
            return self._session.engine.results(self._request)


class Engine:
    """Serves requests from any number of threads. Whichever waits for a token makes the steps for all.

    `cache_bytes` bounds the keys, values and states. `max_batch` is the most sequences that run at a time.
    """

    def __init__(self, model: Any, *, cache_bytes: int | None = None, max_batch: int = 64, **options: Any) -> None:
        if unknown := options.keys() - set(OPTION_NAMES):
            raise TypeError(f"fusee.Engine has no option {min(unknown)!r}. Settings go to `submit`.")
        limits = _native.EngineLimits()
        limits.most_rows = _positive("max_batch", max_batch)
        if cache_bytes is not None:
            limits.cache_bytes, limits.may_exceed_cache = _positive("cache_bytes", cache_bytes), False
        self._model, parsed = unwrapped(model, options)
        if is_whisper(self._model):
            raise TypeError("fusee.Engine takes requests of tokens. For Whisper, use fusee.generate.")
        with refusing(), torch.no_grad():
            steps = Generator.of(self._model, parsed).steps(Architecture(self._model), PREFILL)
            for sizes in (PREFILL, SINGLE, BATCH):
                steps.warm_up(*sizes)
        self._session = Session(steps, limits)

    def submit(
        self, token_ids: Sequence[int] | torch.Tensor, *, log_probabilities: bool = False, **settings: Any
    ) -> Request:
        """Takes the settings of `fusee.generate`. What is wrong with a request is raised here, or by that request."""
        if refused := settings.keys() & {*_ONLY_FOR_GENERATE, *OPTION_NAMES}:
            raise TypeError(f"fusee: a request cannot have {min(refused)!r}.")
        tokens, session = _as_row(token_ids), self._session
        with refusing():
            job = Job.of(self._model, session.steps.architecture, tokens, torch.ones_like(tokens), settings)
            job.native.fit_to_context(session.engine)
            session.steps.architecture.check_length(job.native.longest, job.settings.values)
            if log_probabilities:
                job.native.keep_log_probabilities()
            session.check_weights(reads_contents=job.native.shares_prefixes)
            return Request(session, job.submit_to(session), job.prompts.shape[1])


def _positive(name: str, value: Any) -> int:
    if type(value) is not int or not 0 < value < 2**62:
        raise ValueError(f"fusee.Engine: {name} must be a positive integer, not {value!r}.")
    return value


def _as_row(token_ids: Any) -> torch.Tensor:
    try:
        tokens = torch.as_tensor(token_ids, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"fusee: a request's token_ids must be a list of integers: {error}") from None
    if tokens.numel() == 0:
        raise ValueError("fusee: the prompt is empty.")
    if tokens.dim() != 1 or tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise ValueError(
            f"fusee: a request's token_ids must be one list of integers, not {tokens.dtype}{[*tokens.shape]}."
        )
    return tokens[None]

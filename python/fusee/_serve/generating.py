"""Answers `/v1/chat/completions` and `/v1/completions`, whole or in chunks."""

import abc
import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from fusee._serve import requests
from fusee._serve.encoding import as_batch
from fusee._serve.workers import GeneratingWorker
from fusee._text.task_file import Refusal

# OpenAI's default for a completion, and what it gives for a token that cannot be.
_COMPLETION_TOKENS = 16
_LOWEST_LOG_PROBABILITY = -9999.0
# Below this, sampling takes the likeliest token anyway, and dividing by it may overflow.
_LOWEST_TEMPERATURE = 1e-5
_FILTERS_NOTHING = {"top_p": 1, "top_k": 0, "min_p": 0}


@dataclass
class Piece:
    """Some of a choice's reply."""

    index: int
    text: str = ""
    # For each token, OpenAI's entry for a chat.
    log_probabilities: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None


class Answer(abc.ABC):
    """Subclasses have the prompts, and the forms of the two endpoints."""

    def __init__(self, worker: GeneratingWorker, name: str, request: Any, alternatives: int | None) -> None:
        self._worker, self._generator, self._name, self._request = worker, worker.generator, name, request
        self._alternatives, self._created = alternatives, int(time.time())
        self._stops = [request.stop] if isinstance(request.stop, str) else request.stop or []
        self._id = secrets.token_hex(12)
        self.usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        if request.stream_options and not request.stream:
            raise Refusal("stream_options needs stream.", "stream_options")

    def _start(self, prompts: list[list[int]], max_tokens: int | None, continues: bool) -> None:
        settings, schema, count = self._settings(), self._schema(), self._request.n or 1
        self._count("prompt_tokens", sum(map(len, prompts)))
        self._jobs, self._texts = [], []
        for prompt in prompts:
            for number in range(count):
                seed = {} if self._request.seed is None else {"seed": self._request.seed + number}
                self._jobs.append(self._generator.job(prompt, max_tokens, settings | seed, schema))
                self._texts.append(self._generator.reply_text(self._stops, prompt if continues else []))
        if self._alternatives is not None:
            # This makes the table of bytes, outside the event loop.
            self._generator.bytes_of(0)

    def _settings(self) -> dict[str, Any]:
        """What a request leaves out is as the file has it."""
        request, names = self._request, ("temperature", *_FILTERS_NOTHING)
        settings = {name: value for name in names if (value := getattr(request, name)) is not None}
        # Clients send the values that filter nothing without meaning to sample.
        if "temperature" in settings or any(value != _FILTERS_NOTHING[name] for name, value in settings.items()):
            settings["do_sample"] = settings.get("temperature", 1) >= _LOWEST_TEMPERATURE
            settings["num_beams"] = 1
        if request.repetition_penalty is not None:
            settings["repetition_penalty"] = request.repetition_penalty
        if self._alternatives is not None:
            settings |= {"log_probabilities": True, "alternatives": self._alternatives}
        if request.logit_bias:
            count = self._generator.file.task["logit_count"]
            if not all(key.isdecimal() and len(key) < 10 and int(key) < count for key in request.logit_bias):
                raise Refusal(f"The keys of logit_bias must be tokens, from 0 to {count - 1}.", "logit_bias")
            settings["sequence_bias"] = [([int(key)], bias) for key, bias in request.logit_bias.items()]
        return settings

    def _schema(self) -> str | None:
        wanted = self._request.response_format
        if wanted is None:
            return None
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise Refusal("json_schema goes with the type json_schema.", "response_format")
        schema = msgspec.json.encode(wanted.json_schema.schema if wanted.json_schema else {"type": "object"})
        if len(schema) > requests.MOST_SCHEMA_BYTES:
            raise Refusal(f"A schema may have {requests.MOST_SCHEMA_BYTES} bytes.", "response_format")
        return None if wanted.type == "text" else schema.decode()

    def _count(self, kind: str, tokens: int) -> None:
        self.usage[kind] += tokens
        self.usage["total_tokens"] += tokens

    def _entry(self, token: int, log_probability: float) -> dict[str, Any]:
        raw = self._generator.bytes_of(token)
        log_probability = max(log_probability, _LOWEST_LOG_PROBABILITY)
        return {"token": raw.decode(errors="replace"), "logprob": log_probability, "bytes": list(raw)}

    async def _pieces(self) -> AsyncGenerator[Piece, None]:
        ended: set[int] = set()
        news: Any = self._worker.run(self._jobs, bool(self._request.stream or self._stops), ended)
        async with contextlib.aclosing(news):
            async for index, added, are_last in news:
                reply, before = self._texts[index], self._texts[index].token_count
                piece = Piece(index, reply.add(added.tokens, are_last))
                self._count("completion_tokens", count := reply.token_count - before)
                scored = zip(added.tokens[:count], added.log_probabilities, added.alternatives, strict=False)
                for token, score, others in scored:
                    top = [self._entry(*other) for other in others]
                    piece.log_probabilities.append(self._entry(token, score) | {"top_logprobs": top})
                if reply.has_stopped or are_last:
                    piece.finish_reason = "stop" if reply.has_stopped else "length"
                    ended.add(index)
                if piece.text or piece.log_probabilities or piece.finish_reason:
                    yield piece

    @abc.abstractmethod
    def _choice(self, piece: Piece, is_chunk: bool) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _head(self, is_chunk: bool) -> dict[str, Any]: ...

    def _body(self, pieces: list[Piece], is_chunk: bool) -> dict[str, Any]:
        choices = [{"index": x.index, "finish_reason": x.finish_reason} | self._choice(x, is_chunk) for x in pieces]
        return self._head(is_chunk) | {"created": self._created, "model": self._name, "choices": choices}

    async def whole(self) -> dict[str, Any]:
        replies = [Piece(index) for index in range(len(self._jobs))]
        async with contextlib.aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                reply = replies[piece.index]
                reply.text += piece.text
                reply.log_probabilities += piece.log_probabilities
                reply.finish_reason = piece.finish_reason
        return self._body(replies, False) | {"usage": self.usage}

    async def chunks(self) -> AsyncGenerator[dict[str, Any], None]:
        async with contextlib.aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                yield self._body([piece], True)
        if self._request.stream_options and self._request.stream_options.include_usage:
            yield self._body([], True) | {"usage": self.usage}


class ChatAnswer(Answer):
    def __init__(self, worker: GeneratingWorker, name: str, request: requests.Chat) -> None:
        super().__init__(worker, name, request, (request.top_logprobs or 0) if request.logprobs else None)
        if request.top_logprobs and not request.logprobs:
            raise Refusal("top_logprobs needs logprobs.", "top_logprobs")
        if request.store:
            raise Refusal("This server stores nothing.", "store")
        prompt = self._generator.tokens_of_chat([*map(_for_template, request.messages)])
        self._start([prompt], request.max_completion_tokens or request.max_tokens, continues=False)
        self._begun: set[int] = set()

    def _head(self, is_chunk: bool) -> dict[str, Any]:
        return {"id": f"chatcmpl-{self._id}", "object": "chat.completion.chunk" if is_chunk else "chat.completion"}

    def _choice(self, piece: Piece, is_chunk: bool) -> dict[str, Any]:
        message = {"content": piece.text} | ({} if piece.index in self._begun else {"role": "assistant"})
        self._begun.add(piece.index)
        scores = None if self._alternatives is None else {"content": piece.log_probabilities}
        return {"delta" if is_chunk else "message": message, "logprobs": scores}


def _for_template(message: requests.Message) -> dict[str, str]:
    text = message.content if isinstance(message.content, str) else "\n".join(part.text for part in message.content)
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": text} | ({} if message.name is None else {"name": message.name})


class CompletionAnswer(Answer):
    def __init__(self, worker: GeneratingWorker, name: str, request: requests.Completion) -> None:
        super().__init__(worker, name, request, request.logprobs)
        if request.echo:
            raise Refusal("echo is not supported.", "echo")
        prompts = [
            self._generator.tokens_of_text(x) if isinstance(x, str) else worker.file.checked_tokens(x, "prompt")
            for x in as_batch(request.prompt, "prompt", requests.MOST_CHOICES // (request.n or 1))
        ]
        room = worker.file.task["max_tokens"] - max(map(len, prompts))
        self._start(prompts, request.max_tokens or min(_COMPLETION_TOKENS, room), continues=True)
        self._offsets = [0] * len(self._jobs)

    def _head(self, is_chunk: bool) -> dict[str, Any]:
        return {"id": f"cmpl-{self._id}", "object": "text_completion"}

    def _choice(self, piece: Piece, is_chunk: bool) -> dict[str, Any]:
        entries, offsets = piece.log_probabilities, []
        for entry in entries:
            offsets.append(self._offsets[piece.index])
            self._offsets[piece.index] += len(entry["token"])
        scores = {
            "tokens": [*map(_name_of, entries)],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{_name_of(x): x["logprob"] for x in reversed(entry["top_logprobs"])} for entry in entries],
            "text_offset": offsets,
        }
        return {"text": piece.text, "logprobs": None if self._alternatives is None else scores}


def _name_of(entry: dict[str, Any]) -> str:
    """OpenAI's spelling, which tells the parts of characters apart."""
    is_whole = entry["token"].encode() == bytes(entry["bytes"])
    return entry["token"] if is_whole else "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry["bytes"])


async def generate(worker: GeneratingWorker, name: str, request: requests.Generation) -> Any:
    """A body, or an `Answer` to stream. Templates, tokenising and schemas take too long for the event loop."""
    kind: Any = ChatAnswer if isinstance(request, requests.Chat) else CompletionAnswer
    answer = await asyncio.to_thread(kind, worker, name, request)
    return answer if request.stream else await answer.whole()

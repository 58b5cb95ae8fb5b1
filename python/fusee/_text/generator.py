"""The engine over a file, with its tokeniser."""

import functools
import os
from typing import Any

from fusee import _native
from fusee._generation.named_settings import named
from fusee._text.chat_template import ChatTemplate
from fusee._text.reply import ReplyText
from fusee._text.task_file import Refusal, TaskFile

# No prompt that fits has so many characters for each token, so a longer one is refused before it is tokenised.
_MOST_CHARACTERS_PER_TOKEN = 64


class TextGenerator:
    def __init__(
        self, file: TaskFile, threads: int | None = None, target: str = "", share: bool = False, cache_bytes: int = 0
    ) -> None:
        limits = _native.EngineLimits()
        if cache_bytes:
            limits.cache_bytes, limits.may_exceed_cache = cache_bytes, False
        self.file, self._task = file, file.task
        self._generator = _native.Generator(os.fsencode(file.path), target, share, threads or 0, limits)
        self.engine = self._generator.engine
        self._tokenizer = file.tokenizer()
        self._template = ChatTemplate(file, file.chat_template) if file.chat_template else None

    def tokens_of_text(self, text: str) -> list[int]:
        self._check_length(len(text), "prompt")
        return self.file.checked_tokens(self._tokenizer.encode_batch_fast([text])[0].ids, "prompt")

    def tokens_of_chat(self, messages: list[dict[str, str]]) -> list[int]:
        if self._template is None:
            raise Refusal("This model has no chat template. Use /v1/completions.", "model")
        self._check_length(sum(len(text) for message in messages for text in message.values()), "messages")
        return self.file.checked_tokens(self._template.tokens_of(messages), "messages")

    def job(
        self, prompt: list[int], max_tokens: int | None, settings: dict[str, Any], schema: str | None = None
    ) -> Any:
        room = self._task["max_tokens"] - len(prompt)
        if (max_tokens or 1) > room:
            message = f"The prompt has {len(prompt)} tokens, which leaves {room} of the model's context for the reply."
            raise Refusal(message, "max_tokens", "context_length_exceeded")
        own = {"max_new_tokens": max_tokens or min(room, self._own_limit(prompt) or room), "num_return_sequences": 1}
        if settings.get("num_beams", self._task["num_beams"]) > 1 and (schema or settings.get("log_probabilities")):
            message = "This model searches with beams, which take no schema and give no logprobs. Set a temperature."
            raise Refusal(message, "temperature")
        job = self._generator.job_for(prompt, named(settings | own))
        if schema is not None:
            from fusee._text.grammar import SchemaMask

            if not self._task["stop_tokens"]:
                raise Refusal("This model has no token to end a reply with.", "response_format")
            job.set_mask(SchemaMask(self.byte_tokenizer, schema, self._task["logit_count"]))
        return job

    def reply_text(self, stops: list[str], context: list[int]) -> ReplyText:
        return ReplyText(self._tokenizer, self._task["stop_tokens"], stops, context)

    def bytes_of(self, token: int) -> bytes:
        return self.byte_tokenizer.decode_bytes([token]).removeprefix(
            b"\xff" * self.byte_tokenizer.is_special_token(token)
        )

    @functools.cached_property
    def byte_tokenizer(self) -> Any:
        """It takes a while to make, and only schemas and log-probabilities need it."""
        from llguidance import LLTokenizer

        size = max(self._task["logit_count"], self._tokenizer.get_vocab_size())
        try:
            return LLTokenizer(self.file.tokenizer_json, size, self._task["stop_tokens"] or None)
        except ValueError as error:
            raise Refusal("This model's tokens are not bytes, so it takes no schema and gives no logprobs.") from error

    def _own_limit(self, prompt: list[int]) -> int | None:
        if self._task["max_new_tokens"] or not (length := self._task["max_length"]):
            return self._task["max_new_tokens"]
        if length <= len(prompt):
            message = f"The prompt has {len(prompt)} tokens, but the model's max_length is {length}. Set max_tokens."
            raise Refusal(message, "max_tokens")
        return length - len(prompt)

    def _check_length(self, characters: int, parameter: str) -> None:
        if characters > _MOST_CHARACTERS_PER_TOKEN * self._task["max_tokens"]:
            message = (
                f"The input has {characters} characters, far beyond the model's {self._task['max_tokens']} tokens."
            )
            raise Refusal(message, parameter, "context_length_exceeded")

"""From messages to tokens, as transformers' `apply_chat_template` does it, but special tokens in a message stay text.

The tokeniser is told to take special tokens for text. Those that the template itself writes are replaced by aliases,
which it does know. While the template runs, those in the messages start with a lone surrogate, which no text has.
"""

import datetime
import json
import re
import secrets
from typing import Any

import jinja2
import jinja2.sandbox
from tokenizers import AddedToken

from fusee._text.task_file import Refusal, TaskFile

_FIRST_SURROGATE = 0xD800
# These only mark the replies for training. The others trim the same whitespace.
_GENERATION_TAG = re.compile(r"(?<={%)([-+]?\s*(?:end)?)generation(?=\s*[-+]?%})")


class ChatTemplate:
    def __init__(self, file: TaskFile, source: str) -> None:
        try:
            source = _GENERATION_TAG.sub(r"\1with", source)
            self._template = _environment().from_string(source, file.task["special_tokens"])
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"fusee: line {error.lineno} of the chat template is wrong: {error.message}") from None
        self._tokenizer, secret = file.tokenizer(), secrets.token_hex(8)
        specials = {id: x for id, x in self._tokenizer.get_added_tokens_decoder().items() if x.special}
        self._aliases = {x.content: f"\ue000{secret}{id}\ue001" for id, x in specials.items()}
        self._tokenizer.add_tokens(
            [
                AddedToken(self._aliases[x.content], lstrip=x.lstrip, rstrip=x.rstrip, normalized=x.normalized)
                for x in specials.values()
            ]
        )
        self._ids = {self._tokenizer.token_to_id(self._aliases[x.content]): id for id, x in specials.items()}
        self._tokenizer.encode_special_tokens = True
        choices = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        self._special, self._start_of_special = re.compile(choices), re.compile(f"(?={choices}).", re.DOTALL)
        self._starts = "".join({content[0] for content in self._aliases})
        self._restored = dict(enumerate(self._starts, _FIRST_SURROGATE))
        unknown = file.task["special_tokens"].get("unk_token")
        self._contents = {id: x.content for id, x in specials.items() if x.content != unknown}

    def tokens_of(self, messages: list[dict[str, str]]) -> list[int]:
        marked = [{key: self._start_of_special.sub(self._hidden, x[key]) for key in x} for x in messages]
        try:
            text = self._template.render(messages=marked, add_generation_prompt=True, tools=None, documents=None)
        except (jinja2.TemplateError, TypeError) as error:
            raise Refusal(f"The model's chat template refuses these messages: {error}", "messages") from error
        text = self._special.sub(lambda found: self._aliases[found[0]], text).translate(self._restored)
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return [each for token in encoding.ids for each in self._meant_by(token)]

    def _meant_by(self, token: int) -> list[int]:
        if token not in self._contents:
            return [self._ids.get(token, token)]
        # A Unigram model has special tokens among its pieces too, and finds them in plain text.
        return [piece.id for letter in self._contents[token] for piece in self._tokenizer.model.tokenize(letter)]

    def _hidden(self, found: re.Match[str]) -> str:
        return chr(_FIRST_SURROGATE + self._starts.index(found[0]))


def _environment() -> jinja2.Environment:
    """With what transformers gives a template."""

    def refuse(message: str) -> None:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    functions: dict[str, Any] = {
        "raise_exception": refuse,
        "strftime_now": lambda x: datetime.datetime.now().strftime(x),
    }
    environment.globals.update(functions)
    environment.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
    return environment

"""Embeds texts, or scores pairs of them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusee import _native
from fusee._files.loaded_model import load
from fusee._text.task_file import Refusal, TaskFile

# For each token that the model takes. A tokeniser needs hundreds of bytes for each token, also for those that it drops.
_CHARACTERS_AT_FIRST, _MOST_CHARACTERS = 8, 512


class Row(NamedTuple):
    tokens: list[int]
    # Which text of a pair each token is from. It may be empty.
    segments: list[int]


class Encoder:
    def __init__(self, file: TaskFile, threads: int | None = None, **loading: Any) -> None:
        self.file, self._task, self.threads = file, file.task, threads or _native.usable_cores()
        self.model_on: Callable[[int], Any] = functools.cache(load(file.path, **loading)._with_threads)
        self._tokenizer = file.tokenizer()
        self._tokenizer.enable_truncation(file.task["max_tokens"], direction=file.task["truncation_side"])

    def rows_of(self, texts: Sequence[str], prompt_name: str | None = None) -> list[Row]:
        prompt = self._prompt(prompt_name)
        return [self._row(self._shortened(prompt + text)) for text in texts]

    def rows_of_pairs(self, query: str, texts: Sequence[str]) -> list[Row]:
        # Which of the two is longer decides where they are cut, so the query stays whole, and shorter.
        if len(query) > (most := 2 * _CHARACTERS_AT_FIRST * self._task["max_tokens"]):
            raise Refusal(f"The query has {len(query)} characters, but may have {most}.", "query")
        query = self._prompt(None) + query
        return [self._row((query, self._shortened(text, 2 * len(query)))) for text in texts]

    def run(self, rows: Sequence[Row], threads: int | None = None) -> Any:
        """A vector or a score for each. The model skips the padding."""
        return self.model_on(threads or self.threads)(**self.padded(rows))

    def padded(self, rows: Sequence[Row]) -> dict[str, Any]:
        ids, mask, segments = np.zeros((3, len(rows), max(len(row.tokens) for row in rows)), np.int64)
        ids += self._task["pad_token_id"]
        for number, row in enumerate(rows):
            ids[number, : len(row.tokens)] = row.tokens
            mask[number, : len(row.tokens)] = 1
            segments[number, : len(row.segments)] = row.segments
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
        return {name: given[name] for name in self._task["inputs"]}

    def _prompt(self, name: str | None) -> str:
        name, prompts = name or self._task["default_prompt"], self._task["prompts"]
        if name is not None and name not in prompts:
            raise Refusal(f"The model has no prompt {name!r}. It has: {', '.join(prompts) or 'none'}.", "prompt_name")
        return prompts.get(name, "")

    def _shortened(self, text: str, least: int = 0) -> str:
        """A part that gives the same tokens as the whole: it fills the model, and twice as much changes nothing."""
        length, is_right = self._task["max_tokens"], self._task["truncation_side"] == "right"
        size = max(_CHARACTERS_AT_FIRST * length, least)
        while len(text) > 4 * size:
            if size > _MOST_CHARACTERS * length:
                raise Refusal(f"A long text has too few tokens in its first {size // 2} characters.", "input")
            part, twice = (text[:count] if is_right else text[-count:] for count in (size, 2 * size))
            one, other = (x.ids for x in self._tokenizer.encode_batch_fast([part, twice]))
            if len(one) == length and one == other:
                return part
            size *= 2
        return text

    def _row(self, given: str | tuple[str, str]) -> Row:
        (encoding,) = self._tokenizer.encode_batch_fast([given])
        if not len(encoding):
            raise Refusal("A text has no tokens.", "input")
        return Row(encoding.ids, encoding.type_ids if "token_type_ids" in self._task["inputs"] else [])

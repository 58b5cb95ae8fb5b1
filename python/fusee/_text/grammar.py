"""Keeps a reply within a JSON schema."""

import json

from llguidance import LLMatcher, LLTokenizer

from fusee._text.task_file import Refusal

# Given free whitespace, a small model may write nothing else.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
# Otherwise the tokeniser spells the text that a schema fixes, and finds special tokens in it.
_START = '%llguidance {"no_forcing": true}\nstart: %json '


class SchemaMask:
    """For one reply. The engine calls it before each token."""

    def __init__(self, tokenizer: LLTokenizer, schema: str, logit_count: int) -> None:
        grammar = _START + json.dumps(json.loads(schema) | _LAYOUT)
        self._matcher, self._logit_count = LLMatcher(tokenizer, grammar, log_level=0), logit_count
        self._check()

    def __call__(self, last_token: int | None) -> bytes:
        if last_token is not None:
            self._matcher.consume_token(last_token)
        mask = self._matcher.compute_logit_bias()
        self._check()
        return mask[: self._logit_count]

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0].split("JSON schema: ", 1)[-1][:500]
            raise Refusal(f"The schema cannot be followed: {reason}", "response_format")

"""What a file carries for its task. docs/format.md describes it."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from fusee import _native


class Refusal(ValueError):
    """A request cannot be answered as it is. `parameter` and `code` are those of OpenAI's errors."""

    def __init__(self, message: str, parameter: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.parameter, self.code, self.status = parameter, code, status


@dataclass(frozen=True)
class TaskFile:
    path: Path
    task: dict[str, Any]
    tokenizer_json: str
    chat_template: str | None

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "TaskFile":
        texts = {name: text.decode() for name, text in _native.attachments_of(os.fsencode(path)).items()}
        if not {"task.json", "tokenizer.json"} <= texts.keys():
            raise _native.Unsupported(
                f"fusee: {path} has no tokeniser. Make it with `fusee build NAME`, or export it with its tokeniser."
            )
        task = json.loads(texts["task.json"])
        if task["name"] not in ("generate", "embed", "rerank"):
            raise _native.Unsupported(f"fusee: {path} is for the task {task['name']!r}, which needs a later Fusee.")
        return TaskFile(Path(path), task, texts["tokenizer.json"], texts.get("chat_template.jinja"))

    def tokenizer(self) -> Tokenizer:
        """It neither pads nor truncates."""
        tokenizer = Tokenizer.from_str(self.tokenizer_json)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def checked_tokens(self, tokens: list[int], parameter: str) -> list[int]:
        """For tokens that a caller gives in place of text."""
        if not 0 < len(tokens) <= self.task["max_tokens"]:
            message = f"The input has {len(tokens)} tokens, but the model takes 1 to {self.task['max_tokens']}."
            raise Refusal(message, parameter, "context_length_exceeded" if tokens else None)
        if min(tokens) < 0 or max(tokens) >= self.task["vocabulary"]:
            raise Refusal(f"The model's tokens are 0 to {self.task['vocabulary'] - 1}.", parameter)
        return tokens

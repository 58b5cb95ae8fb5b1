"""Turns a reply's tokens into text as they come."""

from collections.abc import Collection, Sequence

from tokenizers import Tokenizer

_BROKEN = "\ufffd"
# A character has at most four bytes, so after so many tokens without text, there is none to wait for.
_MOST_UNFINISHED = 32


class _Decoder:
    """Decodes new tokens behind those of the last piece, which decide whether they start with a space.

    The library's `DecodeStream` fails on bytes that are no UTF-8, and repeats a context that starts within a character.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode, self._unfinished = tokenizer.decode, list[int]()
        # A letter stands for the prompt, whose last tokens may be parts of characters.
        self._context = tokenizer.encode("a", add_special_tokens=False).ids if self._decode(list(prompt[-8:])) else []

    def step(self, token: int) -> str:
        self._unfinished.append(token)
        piece = self.rest()
        if (not piece or piece.endswith(_BROKEN)) and len(self._unfinished) < _MOST_UNFINISHED:
            return ""
        self._context, self._unfinished = self._unfinished if piece else self._context, []
        return piece

    def rest(self) -> str:
        before, text = self._decode(self._context), self._decode(self._context + self._unfinished)
        # One bad byte makes some decoders replace those before it too.
        return text[len(before) :] if text.startswith(before) else self._decode(self._unfinished)


class ReplyText:
    """It gives out whole characters, and nothing that may yet turn out to be the start of a stop string.

    `context` is a prompt that the reply continues.
    """

    def __init__(
        self, tokenizer: Tokenizer, stop_tokens: Collection[int], stops: Sequence[str], context: Sequence[int] = ()
    ) -> None:
        self._decoder, self._stop_tokens, self._stops = _Decoder(tokenizer, context), stop_tokens, stops
        self._held = ""
        self.token_count = 0
        self.has_stopped = False

    def add(self, tokens: Sequence[int], are_last: bool) -> str:
        """Tokens after a stop string do not count."""
        text = self._held
        for token in tokens:
            self.token_count += 1
            if token in self._stop_tokens:
                self.has_stopped = True
                break
            searched = len(text)
            text += self._decoder.step(token)
            found = [text.find(stop, max(searched - len(stop) + 1, 0)) for stop in self._stops]
            if starts := [start for start in found if start >= 0]:
                self.has_stopped = True
                return text[: min(starts)]
        if are_last or self.has_stopped:
            return text + self._decoder.rest()
        held = max((_overlap(text, stop) for stop in self._stops), default=0)
        self._held = text[len(text) - held :]
        return text[: len(text) - held]


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that starts `stop`."""
    return next((size for size in range(min(len(stop) - 1, len(text)), 0, -1) if text.endswith(stop[:size])), 0)

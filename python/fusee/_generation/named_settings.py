"""Settings as `src/generate/named_settings.h` takes them. It needs no PyTorch."""

from collections.abc import Iterator
from typing import Any

_END_OF_WORD = -1.0
# A double holds such an integer exactly.
SEEDS = 2**53


def named(settings: dict[str, Any]) -> list[tuple[str, list[float]]]:
    return [(name, _numbers(name, value)) for name, value in settings.items()]


def _numbers(name: str, value: Any) -> list[float]:
    try:
        if value is None:
            return []
        if name == "early_stopping" and isinstance(value, str):
            return [{"never": 2.0}[value]]
        if name == "seed":
            return [float(value % SEEDS)]
        if name == "bad_words_ids":
            return [number for word in value for number in _word(word)]
        if name == "sequence_bias":
            pairs = value.items() if isinstance(value, dict) else value
            return [number for word, bias in pairs for number in (*_word(word), *_flattened(bias))]
        return list(_flattened(value))
    except (TypeError, ValueError, KeyError, OverflowError):
        raise ValueError(f"fusee: {name} cannot be {value!r}.") from None


def _word(tokens: Any) -> list[float]:
    numbers = [number for token in tokens for number in _flattened(token)]
    if min(numbers, default=0) < 0:
        raise ValueError
    return [*numbers, _END_OF_WORD]


def _flattened(value: Any) -> Iterator[float]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flattened(item)
    elif isinstance(value, int | float):
        yield float(value)
    else:
        raise TypeError

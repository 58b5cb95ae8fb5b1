"""Where an output of a graph comes from, as python/bindings/outputs.cpp spells it."""

from typing import Any

Source = tuple[Any, ...]

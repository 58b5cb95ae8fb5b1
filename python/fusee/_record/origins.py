"""Finds the user's line behind a node of Dynamo's graph."""

import functools
import os
import re

import torch
from torch import fx

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_INSIDE_TORCH = os.path.dirname(torch.__file__) + os.sep


def line_of(node: fx.Node) -> str:
    return _innermost_line(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=1024)
def _innermost_line(stack_trace: str) -> str:
    frames = _FRAME.findall(stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith(_INSIDE_TORCH)] or frames
    return ":".join(frames[-1]) if frames else "an unknown line"

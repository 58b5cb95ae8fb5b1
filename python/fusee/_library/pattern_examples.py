"""Traces a pattern's two functions on its examples, and refuses those that cannot be matched."""

from collections.abc import Callable, Sequence

import torch

from fusee import _native
from fusee._core.internals import FakeTensor, FakeTensorMode, enable_python_dispatcher
from fusee._core.options import Options
from fusee._record.patterns import PATTERNS, Pattern, check_replacement
from fusee._record.recorder import Recorder


def traced_pattern(
    name: str,
    search: Callable[..., torch.Tensor],
    replace: Callable[..., torch.Tensor],
    examples: Sequence[torch.Tensor],
) -> Pattern:
    if isinstance(examples, torch.Tensor) or not all(isinstance(example, torch.Tensor) for example in examples):
        raise TypeError(f"fusee: the examples of the pattern {name!r} must be a list of tensors, one for each input.")
    mode = FakeTensorMode()
    recorder = Recorder(mode, Options(passes=dict.fromkeys(PATTERNS.copy(), False)))
    recording = recorder.recording
    fakes = [FakeTensor(mode, torch.empty_like(example, device="meta"), example.device) for example in examples]
    for position, fake in enumerate(fakes):
        recorder.values.add_input(fake, position)
    with torch.no_grad(), mode, enable_python_dispatcher():
        try:
            with recorder.without_call_outs():
                found = search(*fakes)
        except _native.Unsupported as reason:
            raise ValueError(f"fusee: the pattern {name!r} searches for {recorder.origin}: {reason}.") from None
        with recorder:
            replacement = replace(*fakes)

    if not isinstance(found, torch.Tensor) or not _native.is_computed(recording, recorder.values[found]):
        raise ValueError(f"fusee: the pattern {name!r} must search for one tensor that is more than a view or a cast.")
    if any(map(recording.is_written, range(len(fakes)))):
        raise ValueError(f"fusee: the pattern {name!r} must not write to its inputs.")
    result = recorder.values[found]
    if not _native.resemblances(recording, result, recording, result):
        raise ValueError(f"fusee: what the pattern {name!r} searches for must depend on each of its inputs.")
    check_replacement(name, found, replacement)
    return Pattern(name, search, replace, recording, result)

"""Which device a graph runs on."""

from __future__ import annotations

import warnings
from collections.abc import Collection

import torch

from fusee import _native

_CPU = torch.device("cpu")


def common_device(devices: Collection[torch.device], host_work: str | None) -> torch.device:
    """A GPU also computes the scalars and index tables that eager makes on the CPU, but no `host_work`."""
    gpus = sorted((device for device in devices if device.type != "cpu"), key=str)
    if len(gpus) > 1:
        raise _native.Unsupported(f"its tensors are on mixed devices, {' and '.join(map(str, gpus))}")
    if gpus and host_work:
        raise _native.Unsupported(f"its tensors are on mixed devices, {gpus[0]} and cpu ({host_work})")
    return gpus[0] if gpus else _CPU


def open_device(asked: str | None, of_tensors: torch.device) -> _native.Device | None:
    """The device for the option `device` and for a graph's tensors, or None for the CPU."""
    kind, _, number = (asked or str(of_tensors)).partition(":")
    if kind == "opencl":
        if of_tensors.type != "cpu":
            raise ValueError(f"fusee: the device {asked!r} takes CPU tensors, but these are on {of_tensors}.")
        return _native.open_device(kind, int(number or 0))
    if kind != of_tensors.type or (number and int(number) != of_tensors.index):
        raise ValueError(
            f"fusee: the option 'device' is {asked!r}, but the tensors are on {of_tensors}. "
            "Move the model and its inputs, or leave the option out."
        )
    return _native.open_device(kind, of_tensors.index) if kind == "cuda" else None


def warn_of_copies(device: _native.Device, freezes: bool) -> None:
    """For a model whose weights are CPU tensors."""
    if not device.shares_memory and not freezes:
        warnings.warn(
            f"fusee: the model's weights are copied to {device.name} at each call, so that changes to them are seen. "
            "With the option 'freeze' on, they stay there.",
            UserWarning,
            stacklevel=1,
        )

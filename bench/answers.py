"""Compares an engine's outputs with eager's."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

#: Of an output's largest value, for engines in fp32.
TOLERANCE = 1e-4
#: For Fusee in narrower numbers.
LEAST_COSINE = 0.99
#: A peer whose answers are further from eager's does not count.
USABLE_COSINE = 0.9
#: Fusee's error may be this large, or as large as that of the peer that it is timed against.
ALLOWED_ERROR = 0.02


class Agreement(NamedTuple):
    """Each figure is that of the worst output."""

    #: The largest difference, as a share of the largest value.
    difference: float
    #: The L2 norm of the difference, as a share of that of eager's answer.
    error: float
    cosine: float


def compare(outputs: Sequence[np.ndarray], reference: Path) -> Agreement:
    differences, errors, cosines = [0.0], [0.0], [1.0]
    for actual, expected in zip(outputs, np.load(reference).values(), strict=True):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise ValueError(f"got {actual.dtype}{actual.shape}; eager gives {expected.dtype}{expected.shape}")
        if np.array_equal(actual, expected):
            continue
        actual, expected = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
        differences.append(np.abs(actual - expected).max() / np.abs(expected).max())
        errors.append(np.sqrt(np.square(actual - expected).sum() / np.square(expected).sum()))
        cosines.append((actual * expected).sum() / np.sqrt(np.square(actual).sum() * np.square(expected).sum()))
    return Agreement(float(np.max(differences)), float(np.max(errors)), float(np.min(cosines)))

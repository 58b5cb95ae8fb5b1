"""Compares an engine's outputs with eager's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

#: Of an output's largest value, for engines in fp32.
TOLERANCE = 1e-4
#: For Fusee in narrower numbers.
LEAST_COSINE = 0.99


def compare(outputs: Sequence[np.ndarray], reference: Path) -> tuple[float, float]:
    """The largest difference as a share of an output's largest value, and the least cosine."""
    errors, cosines = [0.0], [1.0]
    for actual, expected in zip(outputs, np.load(reference).values(), strict=True):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise ValueError(f"got {actual.dtype}{actual.shape}; eager gives {expected.dtype}{expected.shape}")
        if np.array_equal(actual, expected):
            continue
        actual, expected = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
        errors.append(np.abs(actual - expected).max() / np.abs(expected).max())
        cosines.append((actual * expected).sum() / np.sqrt(np.square(actual).sum() * np.square(expected).sum()))
    return float(np.max(errors)), float(np.min(cosines))

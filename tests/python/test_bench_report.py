"""How `python -m bench` judges int8. The times are made up."""

import numpy as np
import pytest

from bench import report
from bench.answers import compare
from bench.ceilings import Ceilings
from bench.race import Race, Result


def summary(**engines):
    """Each engine has its seconds, error and cosine."""
    results = {
        name.replace("_", "-"): Result(round_seconds=[seconds] * 3, difference=error, error=error, cosine=cosine)
        for name, (seconds, error, cosine) in engines.items()
    }
    return report.summarize(Race("made up", 1, 1, results), Ceilings(1, 1))


def test_the_error_is_that_of_the_worst_output(tmp_path):
    np.savez(tmp_path / "eager.npz", np.array([3.0, 4.0]), np.array([100.0]))
    agreement = compare([np.array([3.0, 5.0]), np.array([110.0])], tmp_path / "eager.npz")
    assert agreement == pytest.approx((1 / 4, 1 / 5, 29 / (5 * 34**0.5)))


def test_only_usable_peers_count_and_the_fastest_of_them_sets_the_error_allowed():
    ours = {"fusee_int8": (1, 0.03, 0.999), "fusee_frozen": (3, 0, 1)}
    workloads = {
        "both usable": summary(**ours, onnxruntime_int8=(8, 0.01, 1), openvino_int8=(2, 0.05, 0.99)),
        "one usable": summary(**ours, onnxruntime_int8=(8, 0.01, 1), openvino_int8=(2, 0.9, 0.5)),
        "none usable": summary(**ours, onnxruntime_int8=(8, 0.9, 0.5), openvino_int8=(0.5, 0.9, 0.5)),
    }
    rows = [workload["engines"]["fusee-int8"] for workload in workloads.values()]
    assert [row["speedup_over_fastest_peer"] for row in rows] == [2, 8, 0.5]
    assert [row["is_accurate"] for row in rows] == [True, False, True]
    assert [row["speedup_over_fp32"] for row in rows] == [3, 3, 3]
    assert report.totals(workloads) == {"fusee-int8": pytest.approx({"geometric mean": 4, "minimum": 2})}
    assert report.ranking("all", workloads).count("left out") == 1

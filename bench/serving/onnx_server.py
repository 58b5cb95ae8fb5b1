"""Fusee's server over ONNX Runtime: `python -m bench.serving.onnx_server FILE FOLDER THREADS SIZE --port N`."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bench.runtimes import disable_telemetry, onnxruntime_session
from fusee._serve.server import serve
from fusee._text.encoder import Encoder, Row
from fusee._text.task_file import TaskFile


class OnnxEncoder(Encoder):
    """It computes padding too, and so gets the rows sorted by length, `size` at a time."""

    def __init__(self, file: TaskFile, folder: Path, threads: int, size: int) -> None:
        super().__init__(file, threads)
        self._size, self.model_on = size, functools.cache(functools.partial(_session_on, folder))

    def run(self, rows: Sequence[Row], threads: int | None = None) -> Any:
        order = np.argsort([len(row.tokens) for row in rows])
        results = []
        for start in range(0, len(rows), self._size):
            results.append(super().run([rows[number] for number in order[start : start + self._size]], threads))
        return np.concatenate(results)[order.argsort()]


def _session_on(folder: Path, threads: int) -> Any:
    session = onnxruntime_session(folder, threads)
    names = [each.name for each in session.get_inputs()]
    return lambda **inputs: session.run(None, dict(zip(names, inputs.values(), strict=True)))[0]


if __name__ == "__main__":
    path, folder, threads, size, _, port = sys.argv[1:]
    # As `fusee serve` has it.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    disable_telemetry()
    serve([path], port=int(port), make_encoder=lambda x, **_: OnnxEncoder(x, Path(folder), int(threads), int(size)))

"""Exports a job's model for the peers, by the routes of `bench.prepare`."""

from pathlib import Path
from typing import Any

import torch

from bench import quantize
from bench.architectures import Inputs
from bench.files import WorkloadFiles
from bench.prepare import Preparer


class TextPreparer(Preparer):
    """The batch and the length both vary, and int8 is calibrated on real text."""

    def __init__(self, calibration: list[Inputs], files: WorkloadFiles, model: torch.nn.Module, inputs: Inputs) -> None:
        super().__init__(files, model, inputs)
        self._feeds = [{name: x.numpy() for name, x in request.items()} for request in calibration]

    def _export(self, is_dynamic: bool) -> torch.export.ExportedProgram:
        dims = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", min=2, max=512)}
        dynamic_shapes = {"inputs": (dims,) * len(self._examples)}
        return torch.export.export(self._model, self._examples, dynamic_shapes=dynamic_shapes)

    def _save_openvino(self, folder: Path, variant: str, source: Any) -> None:
        import openvino as ov

        converted = ov.convert_model(source, input=[[-1, -1]] * len(self._examples))
        ov.save_model(converted, folder / "model.xml", compress_to_fp16=False)

    def _quantized(self, folder: Path, variant: str) -> None:
        runtime = folder.name.removesuffix(f"-{variant}")
        if not (source := self._files.folder / runtime).exists():
            self.write(runtime)
        getattr(quantize, f"for_{runtime}")(source, folder, self._feeds)

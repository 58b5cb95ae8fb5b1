"""A compiled form of a graph before it is loaded: plain data, which the cache can hold."""

from dataclasses import dataclass
from typing import Any

import torch

from fusee import _native
from fusee._call_outs import CallOut
from fusee._devices import open_device, warn_of_copies
from fusee._dtypes import TORCH_DTYPES
from fusee._frozen import Packer
from fusee._options import Options
from fusee._sources import Source
from fusee._variant import Variant

HOST_VERSION = str(torch.__version__)


@dataclass
class Build:
    program: _native.Program
    # The fields of a `_native.Signature`.
    signature: dict[str, Any]
    # Where the tensors are.
    place: torch.device
    has_weights: bool
    call_outs: list[CallOut]
    # For the graph's distinct outputs, and which of those each output is.
    sources: list[Source]
    order: list[int]
    result_count: int
    # The positions of the arguments that it writes, and the grad mode that it leaves, if it changes that.
    written: list[int]
    grad_mode: bool | None

    def load(self, options: Options) -> Variant:
        device = open_device(options.device, self.place)
        if device and self.place.type == "cpu" and self.has_weights:
            warn_of_copies(device, options.freezes)
        signature = _native.Signature()
        for name, value in self.signature.items():
            setattr(signature, name, value)
        runner = _native.Runner(self.program, signature, TORCH_DTYPES, device, options.captures)
        packer = None
        if options.freezes:
            compiling = _native.CompileOptions(
                {}, device.target if device else None, host_version=HOST_VERSION if options.cache else None
            )
            frozen = [
                self.signature["inputs"][index] for index in self.signature["frozen"] if self.program.reads(index)
            ]
            packer = Packer(self.program, self.signature["inputs"], frozen, options.packed_weights, compiling, device)
        return Variant(runner, self, packer)

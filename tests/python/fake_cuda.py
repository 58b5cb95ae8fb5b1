"""Records functions as those of a CUDA model, without a GPU: their arguments are fake tensors that claim one."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch._guards import TracingContext
from torch._subclasses import FakeTensor, FakeTensorMode

from fusee import _native
from fusee._direct import model_recording as _tracer
from fusee._direct import planning as _planning
from fusee._direct.arguments import Arguments, Ones
from fusee._direct.compiled_function import as_call
from fusee._direct.planning import make_plan
from fusee._direct.witness import Witness, roots_of
from fusee._record import graph_recording as _tracing
from fusee._record.dynamo_graph import DynamoGraph


@dataclass
class Recorded:
    trace: Any = None
    nodes: tuple = ()
    # The graph's arguments, and what PyTorch gives for them.
    arguments: tuple = ()
    outputs: Any = None


class Fakes:
    def __init__(self):
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)

    def like(self, tensor, device="cuda:0"):
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return FakeTensor(self.mode, meta, torch.device(device))

    def move(self, model):
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, torch.nn.Parameter(self.like(parameter)))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, self.like(buffer))
        return model

    def record(self, fn, *args, dynamic=None, options=None):
        """Traces the one graph of `fn`."""
        recorded = Recorded()

        def backend(module, examples):
            graph = DynamoGraph(module)
            recorded.nodes = tuple(graph.calls)
            with mock.patch.object(_tracing, "_PLAIN_TENSORS", (*_tracing._PLAIN_TENSORS, FakeTensor)):
                arguments, mode = graph.as_called(examples), TracingContext.get().fake_mode
                recorded.trace = _tracing.GraphRecording(graph, arguments, mode, options=options)

            def run(*arguments):
                with self.mode:
                    recorded.arguments, recorded.outputs = (*arguments, *graph.attributes), module(*arguments)
                return recorded.outputs

            return run

        torch._dynamo.reset()
        with torch.no_grad():
            torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
        return recorded


def planned_for_cuda(traced, *args):
    """What `fusee.compile` makes of a call for sm_90, where meta tensors stand for those on CUDA."""
    fake_tensor = _tracer.fake_tensor

    def claiming_cuda(mode, real, example):
        fake = fake_tensor(mode, real, example)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            meta = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")
            return FakeTensor(mode, meta, torch.device("cuda:0")) if real.is_meta else fake

    with (
        mock.patch.object(_tracer, "fake_tensor", claiming_cuda),
        mock.patch.object(_tracing, "open_device", return_value=SimpleNamespace(target=_native.cuda_target(90))),
        # The witness names another device than the trace.
        mock.patch.object(_planning, "first_mismatch", return_value=None),
    ):
        call = as_call(args, {})
        arguments = Arguments(call, traced._dynamic_dims)
        witness = Witness(roots_of(traced.function, arguments, None), call, arguments, is_dry=True)
        return make_plan(witness, arguments, traced.options, Ones.APART)[0]

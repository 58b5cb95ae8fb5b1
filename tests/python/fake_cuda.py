"""Records functions as those of a CUDA model, without a GPU: their arguments are fake tensors that claim one."""

from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._guards import TracingContext
from torch._subclasses import FakeTensor, FakeTensorMode

from fusee import _tracing
from fusee._dynamo_graph import DynamoGraph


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
                recorded.trace = _tracing.Trace(graph, arguments, mode, options=options)

            def run(*arguments):
                with self.mode:
                    recorded.arguments, recorded.outputs = (*arguments, *graph.attributes), module(*arguments)
                return recorded.outputs

            return run

        torch._dynamo.reset()
        with torch.no_grad():
            torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
        return recorded

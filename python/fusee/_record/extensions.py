"""Lets what users have registered take part in a recording."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from fusee import _native
from fusee._aten.eager_strides import with_eager_strides
from fusee._aten.operators import describe
from fusee._core.internals import OpOverload, tree_leaves
from fusee._core.options import Options
from fusee._custom.c_kernels import CKernel
from fusee._custom.definitions import DEFINED
from fusee._custom.kernels import Kernel, Key, device_of, kernel_for, with_defaults
from fusee._record.patterns import PatternRewriter
from fusee._record.recorder import Recorder


class Extensions:
    # The `id` of each registration's handle, until that is removed.
    in_force: ClassVar[set[int]] = set()

    def __init__(self, recorder: Recorder, options: Options) -> None:
        self._recorder = recorder
        self._host_key = Key.OpenCL if (options.device or "").startswith("opencl") else Key.CPU
        self._rewriter = PatternRewriter(recorder, options.passes)
        self._is_below_python = False
        # A decomposition that calls its own operator gets what would run without it.
        self._decomposing: set[OpOverload | None] = set()

    def dispatch(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if describe(op).is_query:
            return self._recorder.dispatch(op, describe(op), args, kwargs)
        if not self._is_below_python and (kernel := kernel_for(op, Key.Python)):
            self._is_below_python = True
            try:
                with self._recorder:
                    return kernel(*args, **kwargs)
            finally:
                self._is_below_python = False
        result = self._below_python(op, args, kwargs)
        self._rewriter.visit(args, result)
        return result

    def _below_python(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        key = Key.CUDA if device_of(args, kwargs).type == "cuda" else self._host_key
        kernel = kernel_for(op, key)
        if kernel is not None and kernel.owner in self._decomposing:
            kernel = None
        about = describe(op)
        if kernel is None:
            if op in DEFINED:
                raise _native.fail_for_lack_of(op.name(), key)
        elif kernel.key == Key.Composite:
            return self._decompose(kernel, args, kwargs)
        elif isinstance(kernel.function, CKernel):
            return self._link(kernel, kernel.function, args, kwargs)
        else:
            about = dataclasses.replace(about, stand_in=kernel, is_custom=True, belongs_in_pytorch=True)
            if kernel.owner is not None:
                return self._recorder.record(op, dataclasses.replace(about, native=None), args, kwargs)
        return self._recorder.dispatch(op, about, args, kwargs)

    def _decompose(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op, recorder = kernel.op, self._recorder
        self._decomposing.add(kernel.owner)
        try:
            with recorder:
                given = kernel(*args, **kwargs)
        finally:
            self._decomposing.remove(kernel.owner)
        about = describe(op)
        if about.gives_view or about.changes_view or torch.Tag.dynamic_output_shape in op.tags:
            return given
        # The results get eager's strides and storage of their own, whatever the decomposition made of them.
        result = with_eager_strides(op, args, op(*args, **kwargs))
        if _types_of(given) != _types_of(result):
            raise RuntimeError(f"the decomposition of {op.name()} gives {_types_of(given)}, not {_types_of(result)}")
        clone = _native.find_operator("aten::clone")
        for fake, value in zip(tree_leaves(result), tree_leaves(given), strict=True):
            if fake is not value:
                recorder.values.bind(fake, recorder.recording.call(clone, [recorder.values[value]], {})[0])
        return result

    def _link(self, kernel: Kernel, function: CKernel, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op, recorder = kernel.op, self._recorder
        if op is not kernel.owner:
            with recorder:
                return dataclasses.replace(kernel, function=kernel.owner)(*args, **kwargs)  # type: ignore[arg-type]
        if not recorder.may_call_out:
            raise _native.Unsupported("it is a call of a kernel")
        with recorder:
            operands = function.operands(*with_defaults(op, args, kwargs))
        result = with_eager_strides(op, args, op(*args, **kwargs))
        fakes = tree_leaves(result)
        recorder.recording.set_origin(f"{op.name()} at {recorder.line}")
        values = function.linked.record(
            recorder.recording,
            op.name(),
            [recorder.values[operand] for operand in operands],
            [(_native.checked_dtype(fake), recorder.values.sizes(fake)) for fake in fakes],
        )
        for fake, value in zip(fakes, values, strict=True):
            recorder.values.bind(fake, value)
        return result


def _types_of(results: Any) -> list[Any]:
    return [(x.dtype, _native.example_sizes(x)) if isinstance(x, torch.Tensor) else x for x in tree_leaves(results)]

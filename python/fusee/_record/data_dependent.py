"""Pairs the numbers that a graph reads from data with PyTorch's unbacked symbols, which stand for them in fakes."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from fusee import _native
from fusee._core.internals import READ_ITEM, FakeTensor
from fusee._core.internals.symbolic import int_oo
from fusee._core.patching import patched


class RecordAgain(BaseException):
    """Ends a recording that has to be made differently. It is no `Exception`, so that a model cannot catch it."""


class DataNumbers:
    def __init__(self, mode: Any, recording: _native.Recording, values: _native.Values) -> None:
        self._mode, self._recording, self._symbols, self._values = mode, recording, values.symbols, values
        self._asserted = {id(check) for check in self._assertions()}

    def making_symbols(self) -> AbstractContextManager[None]:
        """Lets fake kernels make up a symbol for a number that they cannot work out, instead of raising."""
        return patched(self._mode, "allow_scalar_outputs", True)

    def item(self, fake: FakeTensor) -> Any:
        with self.making_symbols():
            number = READ_ITEM(fake)
        if fake.constant is None:
            self._symbols.bind_number(number, _native.number_in(self._recording, self._values[fake]))
        return number

    def forget_constants(self) -> None:
        """Fake mode computes with the values of tensors such as `torch.tensor(0)`, as if all code ran just once."""
        for references in self._mode.fake_tensor_converter.constant_storage_mapping.values():
            for reference in references:
                if (fake := reference()) is not None:
                    fake.constant = None

    def new_number(self, like: Any, value: _native.Number) -> Any:
        kind = "symfloat" if isinstance(like, float | torch.SymFloat) else "symint"
        kind = "symbool" if isinstance(like, bool | torch.SymBool) else kind
        number = getattr(self._mode.shape_env, f"create_unbacked_{kind}")()
        self._symbols.bind_number(number, value)
        return number

    def new_size(self) -> Any:
        """It gets its value from the first tensor that has it."""
        size = self._mode.shape_env.create_unbacked_symint()
        self._mode.shape_env.constrain_symbol_range(size.node.expr, 0, int_oo)
        return size

    def assert_that(self, condition: Any, message: str) -> None:
        self._recording.assert_that(self._symbols.number(condition), f"an assertion has failed: {message}")

    def check_assumptions(self) -> None:
        """PyTorch's fake kernels take some things for granted, and leave them to be checked at run time."""
        if (
            not self._recording.reads_numbers
            or len(self._asserted) == self._mode.shape_env.num_deferred_runtime_asserts
        ):
            return
        for check in self._assertions():
            if id(check) not in self._asserted and not self._symbols.is_unknown(check.expr):
                self._asserted.add(id(check))
                self.assert_that(check.expr, str(check.expr))

    def _assertions(self) -> list[Any]:
        shape_env = self._mode.shape_env
        return (
            [check for checks in shape_env.deferred_runtime_asserts.values() for check in checks] if shape_env else []
        )

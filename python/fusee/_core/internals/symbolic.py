"""The private names around SymPy, which only tracing may import."""

import sys
from types import FrameType

from fusee._core.internals.support import attribute, required

with required():
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.utils._sympy.numbers import int_oo as int_oo
    from torch.utils._sympy.printers import PythonPrinter as PythonPrinter

    attribute(ShapeEnv, "_get_user_frame")


class UnlocatedShapeEnv(ShapeEnv):
    """Does not note which line made each symbol and guard, for which PyTorch would import 400 modules."""

    def _get_user_frame(self) -> FrameType:
        return sys._getframe()

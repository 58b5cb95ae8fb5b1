"""The private names around SymPy, which only tracing may import."""

from fusee._core.internals.support import required

with required():
    from torch.utils._sympy.numbers import int_oo as int_oo
    from torch.utils._sympy.printers import PythonPrinter as PythonPrinter

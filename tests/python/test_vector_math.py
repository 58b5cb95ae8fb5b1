"""The CPU's vector forms of C's math functions, in units of the last place over their whole domains."""

import math

import numpy as np
import pytest
import torch
from agreement import compiled, cpu_only, together

pytestmark = cpu_only
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)

# The largest error that each may have, from a reference in a wider type.
UNARY = {
    **dict.fromkeys(["log", "log2", "log10", "log1p", "acos", "exp", "exp2", "sin", "cos"], 1.6),
    **dict.fromkeys(["expm1", "sinh", "cosh", "asin", "atan", "asinh", "acosh", "atanh"], 2.5),
    "tan": 3.5,
}
BINARY = {"pow": 1.0, "atan2": 2.5, "hypot": 1.5, "fmod": 0.0, "copysign": 0.0}


def edges(dtype):
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny * limits.eps, limits.tiny, 0.5, 1 - limits.eps / 2, 1, 2, 3, 2.5, limits.max, math.inf]
    return torch.tensor([*sizes, *(-float(size) for size in sizes), math.nan], dtype=dtype)


def everywhere(dtype, count=4000):
    """Any bits at all, and more densely where functions change their form, cancel or overflow."""
    overflow = math.log(torch.finfo(dtype).max)
    uniform = [(torch.rand(count, dtype=torch.float64) * 2 - 1) * size for size in (1, 10, 1.2 * overflow, 2e6, 2e12)]
    small = torch.randn(count, dtype=torch.float64)
    quarter_turns = torch.randint(1 << 19, (count,)).double() * (math.pi / 2)
    parts = [*uniform, 1 + small * 1e-3, overflow + small, quarter_turns]
    bits = torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    return torch.cat([torch.cat(parts).to(dtype), bits.nan_to_num(), edges(dtype)])


def assert_within(name, got, exact, ulps, *operands):
    got = got.numpy()
    rounded = exact.astype(got.dtype)
    unit = np.spacing(np.minimum(np.abs(rounded), np.finfo(got.dtype).max / 1.5))
    is_same = np.where(np.isnan(rounded), np.isnan(got), (got == rounded) & (np.signbit(got) == np.signbit(rounded)))
    errors = np.where(is_same, 0, np.where(got == rounded, np.inf, np.nan_to_num(np.abs(got - exact) / unit, nan=1e9)))
    at = errors.argmax()
    assert errors[at] <= ulps, f"{name}{[x[at].item() for x in operands]} is {got[at]}, {errors[at]:.2f} ulps off"


@np.errstate(all="ignore")
def check_against_numpy(bounds, *operands):
    results = compiled(together({name: getattr(torch, name) for name in bounds}))(*operands)
    for name, ulps in bounds.items():
        exact = getattr(np, name)(*(x.numpy().astype(np.longdouble) for x in operands))
        assert_within(name, results[name], exact, ulps, *operands)


@DTYPES
def test_functions_of_one_number(dtype, instruction_set):
    check_against_numpy(UNARY | ({"tanh": 3.0} if dtype == torch.float64 else {}), everywhere(dtype))


@DTYPES
def test_functions_of_two_numbers(dtype, instruction_set):
    x = everywhere(dtype)
    # These exponents take a power across its whole range.
    exponents = (torch.rand(len(x), dtype=dtype) * 2.2 - 1.1) * math.log(torch.finfo(dtype).max) / x.abs().log()
    pairs = torch.cartesian_prod(edges(dtype), edges(dtype))
    others = [x[torch.randperm(len(x))], exponents, exponents.round(), pairs[:, 1]]
    check_against_numpy(BINARY, torch.cat([x, x.abs(), x, pairs[:, 0]]), torch.cat(others))


@DTYPES
@np.errstate(all="ignore")
def test_error_and_gamma_functions(dtype):
    """Eager's f64 is the reference, whose own error counts against f64's bounds."""
    x = torch.cat([everywhere(dtype), torch.linspace(-30, 30, 9001, dtype=dtype)])
    bounds = {"erfc": 6.0} | ({"lgamma": 2.0} if dtype == torch.float32 else {"erf": 3.0})
    results = compiled(together({name: getattr(torch, name) for name in bounds}))(x)
    for name, ulps in bounds.items():
        assert_within(name, results[name], getattr(torch, name)(x.double()).numpy(), ulps, x)


@DTYPES
def test_results_that_the_dtype_can_hold_are_exact(dtype):
    def fn(base, exponent, whole):
        return base**exponent, (10**whole).log10(), (2**whole).log2(), (-whole).exp2()

    base, exponent = torch.cartesian_prod(torch.arange(-60, 61), torch.arange(5)).unbind(1)
    whole = torch.arange(11)
    powers, *logarithms, halvings = compiled(fn)(base.to(dtype), exponent.to(dtype), whole.to(dtype))
    assert torch.equal(powers, (base**exponent).to(dtype))
    assert all(torch.equal(logarithm, whole.to(dtype)) for logarithm in logarithms)
    assert torch.equal(halvings, 1 / (2**whole).to(dtype))

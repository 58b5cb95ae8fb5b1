"""Special and rare functions over their whole domains, of which OpInfo's samples see only the middle."""

import math

import mpmath
import pytest
import torch
import torch.nn.functional as F
from agreement import EXACT, agree, compiled, not_in_2_11, not_on_cuda, together
from torch import special

EDGES = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan]


def spread(largest):
    """Both signs, from tiny to `largest`."""
    sizes = torch.cat([torch.logspace(-30, 0, 61), torch.linspace(0.013, largest - 0.4, 500)]).double()
    return torch.cat([sizes, -sizes, torch.tensor(EDGES)])


def follows_fp64(table, x, digits):
    """Eager's own fp32 loses digits near zeros and poles, so its fp64 is the reference for both."""
    x = x.float().double()
    got = compiled(lambda x: [together(table)(x.to(dtype)) for dtype in (torch.float32, torch.float64)])(x)
    for name, function in table.items():
        want, label = function(x), lambda text, name=name: f"{name}: {text}"
        torch.testing.assert_close(got[0][name], want.float(), rtol=1.3e-6, atol=1e-37, equal_nan=True, msg=label)
        torch.testing.assert_close(got[1][name], want, rtol=10**-digits, atol=1e-300, equal_nan=True, msg=label)


def test_bessel_and_normal_tails():
    names = ["i0", "i0e", "i1", "i1e", "erfcx", "log_ndtr", "modified_bessel_i0", "modified_bessel_i1"]
    follows_fp64({name: getattr(special, name) for name in names}, spread(60), digits=11)


def test_inverses_of_the_normal_distribution():
    x = torch.cat([spread(1.5), 1 - torch.logspace(-7, -1, 50)])
    follows_fp64({"erfinv": torch.erfinv, "ndtri": special.ndtri}, x, digits=11)
    agree(special.ndtri, torch.logspace(-300, -1, 300, dtype=torch.float64), rtol=1e-13, atol=0)


def test_gamma_family():
    x = spread(40)
    # Next to a pole, rounding decides; eager's trigamma has nine digits, and is not infinite at its poles.
    x = x[(x > 0) | ((x - x.round()).abs() > 1e-3)]
    table = {f"polygamma {order}": lambda x, order=order: torch.polygamma(order, x) for order in (0, 1, 2, 3, 6)}
    follows_fp64(table | {"mvlgamma": lambda x: torch.mvlgamma(x.abs() + 1.25, 3)}, x, digits=8)
    poles = torch.tensor([0.0, -0.0, -1.0, -7.0, -math.inf, math.nan])
    agree(lambda x: (x.digamma(), x.polygamma(2), x.polygamma(3), x.lgamma()), poles)


def test_oscillating_and_decaying_bessel_functions():
    """Eager's fp64 has as few as 7 digits here, so mpmath is the reference, and eager's only for the edges."""
    table = {
        "bessel_j0": mpmath.j0,
        "bessel_j1": mpmath.j1,
        "bessel_y0": lambda x: mpmath.bessely(0, x),
        "bessel_y1": lambda x: mpmath.bessely(1, x),
        "modified_bessel_k0": lambda x: mpmath.besselk(0, x),
        "modified_bessel_k1": lambda x: mpmath.besselk(1, x),
        "scaled_modified_bessel_k0": lambda x: mpmath.besselk(0, x) * mpmath.exp(x),
        "scaled_modified_bessel_k1": lambda x: mpmath.besselk(1, x) * mpmath.exp(x),
        "spherical_bessel_j0": mpmath.sinc,
        "airy_ai": mpmath.airyai,
    }
    functions = together({name: getattr(special, name) for name in table})
    points = [1e-30, 1e-5, 0.3, 1.99, 2.01, 2.7, 2.75, 3.99, 4.01, 6.5, 11.0, 90.5, 500.0]
    x = torch.tensor([*points, *(-point for point in points), *EDGES], dtype=torch.float64)
    got = agree(functions, x, rtol=1e-5, atol=1e-6)
    for name, function in table.items():
        known = x[: 2 * len(points) if name == "airy_ai" else len(points)]
        want = torch.tensor([float(function(point)) for point in known.tolist()], dtype=torch.float64)
        torch.testing.assert_close(got[name][: len(want)], want, rtol=1e-11, atol=1e-300, msg=name)
    agree(functions, spread(30).float())


def test_zeta():
    s = torch.tensor([*EDGES, 0.5, 1.001, 1.5, 2, 3, 7.25, 40, 301], dtype=torch.float64)
    q = torch.tensor([*EDGES[:5], 0.01, 0.5, 3, 17.5, 1e4, -0.3, -3, -12.25], dtype=torch.float64)
    agree(
        lambda s, q: (special.zeta(s, q), special.zeta(2, q), special.zeta(s, 1.5)), s[:, None], q, rtol=1e-12, atol=0
    )


def test_incomplete_gamma():
    values = torch.cat([torch.logspace(-6, 4, 61), torch.linspace(0.5, 30, 60), torch.tensor(EDGES)]).double()
    table = {"lower": torch.igamma, "upper": torch.igammac}
    agree(together(table), values[:, None], values, rtol=1e-7, atol=1e-14)
    a = torch.logspace(2, 12, 11, dtype=torch.float64)[:, None]
    agree(together(table), a, a + a.sqrt() * torch.linspace(-4, 4, 9), rtol=1e-6, atol=0)


POLYNOMIALS = [name for name in dir(special) if "_polynomial_" in name]


@pytest.mark.parametrize("name", POLYNOMIALS)
def test_polynomials(name):
    polynomial = getattr(special, name)
    x = torch.tensor([*EDGES, 0.999, -0.73, 0.21, 0.5, 1.01, -2.5, 7], dtype=torch.float64)

    def fn(x, degrees):
        return polynomial(x[:, None], degrees), polynomial(x, 5)

    run = compiled(fn)
    for degrees in ([-1, 0, 1, 2, 3, 7, 10], [2.5, 11, 12, 40, 600, math.nan, math.inf]):
        agree(fn, x, torch.tensor(degrees, dtype=torch.float64), run=run, rtol=1e-9, atol=1e-11)


def test_polynomials_overflow_as_in_eager_and_take_huge_degrees():
    def fn(x):
        return special.chebyshev_polynomial_t(x, 30), special.chebyshev_polynomial_t(x.double(), 10**9)

    agree(fn, torch.tensor([0.0, 1, -1, 1.5, 100, -1e5]), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64], ids=str)
def test_divisors_and_multiples(dtype):
    numbers = torch.tensor([0, 1, -1, 6, -15, 144, 233, 30030, 7540113804746346429, 4660046610375530309]).to(dtype)
    agree(lambda a, b: (torch.gcd(a, b), torch.lcm(a, b)), numbers[:, None], numbers)


BF16_EDGES = [not_on_cuda("eager lacks angle"), not_in_2_11("softshrink does not round its radius")]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=BF16_EDGES)], ids=str)
def test_edges_of_rare_functions(dtype):
    table = {
        "logaddexp": torch.logaddexp,
        "logaddexp2": torch.logaddexp2,
        "xlogy": torch.xlogy,
        "xlogy of numbers": lambda a, b: (torch.xlogy(2, b), torch.xlogy(a, 0)),
        "xlog1py": special.xlog1py,
        "heaviside": torch.heaviside,
        "logit": lambda a, b: (a.logit(), a.logit(0.125)),
        "entr": lambda a, b: special.entr(a),
        "sinc": lambda a, b: a.sinc(),
        "angle": lambda a, b: (a if torch.__version__ >= "2.16" else a[2:]).angle(),  # Older ones may take -0 as 0.
        "shrink": lambda a, b: (F.hardshrink(a, 0.3), F.softshrink(a, 0.3)),
    }
    values = torch.tensor([*EDGES, 0.3, -0.3, 0.75, 200, -200], dtype=dtype)
    agree(together(table), values[:, None], values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_exponents_reach_both_ends_of_the_range(dtype):
    limits = torch.finfo(dtype)
    x = torch.tensor([*EDGES, 0.3, -3, limits.max, limits.tiny, limits.tiny * limits.eps * 3], dtype=dtype)
    agree(lambda x: (x.frexp(), x[:, None].nextafter(x)), x, **EXACT)
    mantissa, exponent = x.frexp()
    torch.testing.assert_close(compiled(torch.ldexp)(mantissa, exponent), x, equal_nan=True, **EXACT)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
@not_in_2_11("eager refuses them")
def test_real_bounds_beyond_an_integers_range_limit_nothing(dtype):
    agree(lambda x: (F.hardtanh(x), F.hardtanh(x, 1.5, 300.0)), torch.arange(0, 128, 7, dtype=dtype))

"""Complex numbers, which graphs hold as pairs of reals."""

import numpy as np
import pytest
import shipping
import torch
import torch.nn.functional as F
from agreement import (
    EXACT,
    OPERATOR_BOUND,
    Net,
    agree,
    agree_at_sizes,
    compiled,
    counting,
    cpu_only,
    launches,
    needs_fusee,
    together,
    traced,
    whole_build,
)
from shipping import command, shipped
from torch import nn


def noise(*sizes, dtype=torch.complex64):
    return torch.randn(*sizes, dtype=dtype)


def named(names):
    return {name: lambda a, b, name=name: getattr(torch, name)(a) for name in names.split()}


ARITHMETIC = named("neg abs angle sgn reciprocal square conj_physical isnan isinf isfinite isreal logical_not") | {
    "sum and difference": lambda a, b: (a + b, torch.sub(a, b[0], alpha=2 - 1j), 1 - a),
    "product and quotient": lambda a, b: (a * b, a / b, a * b.real, b.imag / a),
    "numbers": lambda a, b: (a * 2, a * 1j + (1 - 2j), a.real * 1j, (a.real > 0) + 1j, a / 3),
    "promotion": lambda a, b: (a + b.real.double(), a * b[0, 0].cdouble(), a.real.double() * b[0, 0]),
    "powers": lambda a, b: (a**2, a**-1, a**0.5, a**1.7, a**b, 2**a, a ** (1 + 1j)),
    "comparisons": lambda a, b: (a == b, a != a.conj(), a == a[0], torch.isclose(a, a + b * 1e-5)),
    "making": lambda a, b: (torch.complex(a.imag, b.real[0]), torch.polar(a.real, b.imag), torch.full_like(a, 1j)),
    "casts": lambda a, b: (a.cdouble(), a.real.cfloat(), a.imag.long().cdouble(), a.bool(), a.cdouble().cfloat()),
    "choices": lambda a, b: (torch.where(a.real > 0, a, b.imag), a.masked_fill(b.real > 0, 2j), a.tril()),
}
FUNCTIONS = named(
    "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sigmoid sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
)
MOVES = {
    "views": lambda a, b: (a.t() + 0, a[1:, ::2] + 0, a.unfold(1, 3, 2) + 0, a.diagonal() + 0, a.mH + 0),
    "as_strided": lambda a, b: (a + b).as_strided((3, 4), (2, 5), 1) + 0,
    "bytes": lambda a, b: (a.view(a.real.dtype) + 0, torch.view_as_real(a).flatten(-2).view(a.dtype) + 0),
    "joins": lambda a, b: (torch.cat([a, b.real], 1), torch.stack([a, b], -1), a.roll(2, 1), a.flip(0)),
    "padding": lambda a, b: (F.pad(a, (1, 2), value=1), F.pad(a, (2, 1), "reflect"), F.pad(a, (2, 1), "circular")),
    "indexing": lambda a, b: (a[b.real.argmax(0)], a.gather(1, b.imag.argsort()), a[:, b[0].real.argsort()]),
    "scatters": lambda a, b: (a.index_add(1, b.real.argmax(0), b), a.scatter(1, b.imag.argsort(), b)),
}
SUMS = {
    "totals": lambda a, b: (a.sum(), a.sum(1), a.mean(0), a.cumsum(1), a.trace(), a.count_nonzero()),
    "spreads": lambda a, b: (a.var(), a.std(1), torch.linalg.vector_norm(a, dim=1), a.norm(1)),
    "products": lambda a, b: (a @ b.mH, a @ b[0], torch.vdot(a[0], b[0]), torch.linalg.vecdot(a, b)),
    "layers": lambda a, b: (F.linear(a, b, b[:, 0]), F.conv1d(a[None], b[:4, :18].view(4, 6, 3), b[0, :4], padding=1)),
    "einsum": lambda a, b: torch.einsum("bix,iox->box", a.view(2, 3, -1), b.view(3, 2, -1)),
}
TABLES = {"arithmetic": ARITHMETIC, "functions": FUNCTIONS, "moves": MOVES, "sums": SUMS}


@pytest.mark.parametrize("dtype", [torch.complex64, pytest.param(torch.complex128, marks=pytest.mark.slow)])
@pytest.mark.parametrize("table", TABLES)
def test_operators(table, dtype):
    within = OPERATOR_BOUND if dtype == torch.complex64 else 1e-13
    agree(together(TABLES[table]), noise(6, 19, dtype=dtype), noise(6, 19, dtype=dtype), within=within)


@whole_build
@pytest.mark.parametrize("table", TABLES)
def test_operators_in_a_file(tmp_path, table):
    def fn(a, b):
        return together(TABLES[table])(a, b)

    args = noise(6, 19), noise(6, 19)
    shipping.agree(fn, shipped(tmp_path, fn, args), *args)


def test_the_sign_of_a_zero_picks_the_side_of_a_cut():
    z = torch.complex(torch.tensor([-4.0, -4.0, 4.0, 4.0, 0.0]), torch.tensor([0.0, -0.0, 0.0, -0.0, 0.0]))
    agree(lambda z: (z.sqrt(), z.log(), z.angle(), (z * -1).angle(), z.asin(), z.acosh(), z.atanh(), z.sgn()), z)


def test_large_and_small_numbers_are_not_squared():
    z = noise(8) * torch.tensor([[1e30], [1e-30]])
    agree(lambda z: (z.abs(), z / z.flip(1), z.sqrt(), z.log(), z.sgn()), z, rtol=1e-5, atol=0)


def test_results_that_view_an_argument():
    def fn(z, x):
        return z.real, z.imag, z.conj(), z.conj().imag, z[1:].mH, torch.view_as_real(z), torch.view_as_complex(x)[1:]

    z, x = noise(3, 5), torch.randn(4, 2)
    results = agree(fn, z, x, **EXACT)
    assert [(y.is_conj(), y.is_neg()) for y in results] == [(y.is_conj(), y.is_neg()) for y in fn(z, x)]


def test_results_that_share_new_storage():
    def fn(z):
        w = z * 2
        return w, w.real, w.conj()[1], (z + 1).conj(), (z - 1).imag

    assert agree(fn, noise(3, 5), **EXACT)[3].is_conj()


def write_through_views(z, x):
    z.real.mul_(2)
    z.conj()[1].add_(1j)
    z.conj().imag[2] = 3
    z[:, 1:3] *= z[0, 0].clone()
    z.resolve_conj()[0, 4] = 7j
    z.conj().resolve_conj().zero_()
    torch.view_as_complex(x).mul_(1j)
    return z + 0


@pytest.mark.parametrize("compile", [compiled, pytest.param(traced, marks=needs_fusee)])
def test_writes(compile):
    agree(write_through_views, noise(3, 5), torch.randn(4, 2), run=compile(write_through_views))


@whole_build
def test_writes_in_a_file(tmp_path):
    args = noise(3, 5), torch.randn(4, 2)
    shipping.agree(write_through_views, shipped(tmp_path, write_through_views, args), *args)


@pytest.mark.parametrize("compile", [compiled, pytest.param(lambda fn: traced(fn, fallback=True), marks=needs_fusee)])
@torch.no_grad()
def test_an_argument_with_the_conjugate_bit(compile):
    def fn(z):
        z[0] += 1j
        return z * 1j, z[1], z.conj(), z.imag

    run = compile(fn)
    for view in (torch.detach, torch.detach, torch.conj, torch.conj, torch.detach):
        ours = noise(3, 5)
        eagers = ours.clone()
        torch.testing.assert_close((run(view(ours)), ours), (fn(view(eagers)), eagers))


def test_sizes_that_vary_and_strides():
    calls = [(noise(rows, 7).t(), noise(7, 2 * rows)[:, ::2]) for rows in (5, 33)]
    agree_at_sizes(lambda a, b: (a * b.conj(), a @ b.t()), calls, within=OPERATOR_BOUND)


def through_control_flow(z):
    z = torch.cond(z.real.sum() > 0, lambda z: z * 1j, lambda z: z.conj() + 1, (z,))
    _, z = torch.while_loop(lambda i, z: i < 3, lambda i, z: (i + 1, z * z.sgn()), (torch.tensor(0), z))
    return z[z.imag > 0], (upper := z.triu()).nonzero(), torch.view_as_real(upper).nonzero()


@pytest.mark.parametrize("in_file", [False, pytest.param(True, marks=whole_build)], ids=["compiled", "file"])
def test_branches_loops_and_masks(tmp_path, in_file):
    z = noise(3, 5)
    run = shipped(tmp_path, through_control_flow, (z,)) if in_file else compiled(through_control_flow)
    for given in (z, -z):
        shipping.agree(through_control_flow, run, given)


def rotary(x, turns):
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns).flatten(-2).type_as(x)


@needs_fusee
@pytest.mark.parametrize("width", [6, 64])
def test_a_chain_of_operators_is_one_kernel(instruction_set, width):
    assert launches(rotary, torch.randn(3, 5, width).bfloat16(), noise(5, width // 2)) == 1
    assert launches(lambda a, b: (a * b.conj() + 1j) * a / b, noise(5, width), noise(5, width), within=1e-5) == 1


@needs_fusee
def test_an_operator_without_a_kernel_runs_in_pytorch_alone():
    def fn(z):
        w = z * 2
        w[1].cumprod_(0)
        return w.t().prod(0) + 1, torch.linalg.svd(z.conj())[2].abs()

    with pytest.warns(UserWarning, match="prod|svd"), counting() as grown:
        agree(fn, noise(4, 4), run=compiled(fn, options={"fallback": True}), within=OPERATOR_BOUND)
    assert grown["fallback_calls"] == 3 and grown["kernel_launches"] > 0


class Filter(nn.Module):
    """Has a complex weight, a buffer that it only reads, and one that it writes."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 40, dtype=torch.complex64)
        self.turns = nn.Buffer(torch.polar(torch.ones(40), torch.arange(40.0)))
        self.total = nn.Buffer(noise(40))

    def forward(self, z):
        result = self.mix(z) * self.turns.exp()
        self.total.add_(result.sum(0))
        return result + self.total


@needs_fusee
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("way", ["torch.compile", "fusee.compile", pytest.param("export", marks=whole_build)])
@torch.no_grad()
def test_weights_and_buffers(tmp_path, way, freeze):
    ours, eagers, z = Filter(), Filter(), noise(5, 8)
    eagers.load_state_dict(ours.state_dict())
    run = shipping.by_way(way, tmp_path, ours, z, freeze=freeze)
    for _ in range(3):
        shipping.assert_same(run(z), eagers(z))


@whole_build
@cpu_only
def test_a_file_takes_arrays_and_conjugated_tensors(tmp_path):
    def fn(z, w):
        return z * 1j, w.exp()

    z, w = noise(3, 4), noise(2, dtype=torch.complex128)
    loaded = shipped(tmp_path, fn, (z, w))
    for given in (z, z.conj(), noise(4, 3).t()):
        shipping.assert_same(loaded(given, w), fn(given, w))
    shipping.assert_same(loaded(z.numpy(), w.numpy()), fn(z, w))
    with pytest.raises(ValueError, match=r"'z' is f32\[3, 4, 2\], but the model takes c64\[3, 4\]"):
        loaded(torch.view_as_real(z), w)

    np.savez(tmp_path / "in.npz", z=z.numpy().astype(">c8"), w=w.numpy())
    run = "run", tmp_path / "model.fusee", "-i", tmp_path / "in.npz", "-o"
    command(*run, tmp_path / "out.npz")
    shipping.assert_same([*np.load(tmp_path / "out.npz").values()], fn(z, w))
    assert "safetensors lacks" in command(*run, tmp_path / "out.safetensors", status=5)


@whole_build
def test_weights_with_the_conjugate_bit_in_a_file(tmp_path):
    weights = dict(a=nn.Parameter(noise(4).conj()), b=nn.Buffer(noise(4).conj()), c=noise(4).conj())
    model = Net(lambda self, z: z * self.a * self.b * self.c, **weights)
    z = noise(3, 4)
    shipping.agree(model, shipped(tmp_path, model, (z,)), z)

"""fp8, the wide unsigned integers, and views as another dtype."""

import pytest
import torch
from agreement import (
    DEVICE,
    EXACT,
    OPERATOR_BOUND,
    agree,
    agree_at_sizes,
    compiled,
    cpu_only,
    needs_fusee,
    not_in_2_11,
    not_on_cuda,
    together,
)

E4M3, E5M2 = FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]


def every(dtype):
    """Each value of a type of 8 or 16 bits."""
    return torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)


def same_bits(table, *args):
    """NaN need only be NaN, if it is wider than fp8 or on a GPU. Everything else has eager's bits."""
    want, got = together(table)(*args), compiled(together(table))(*args)
    for name, expected in want.items():
        actual = got[name]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        if expected.is_floating_point() and (expected.itemsize > 1 or DEVICE != "cpu"):
            nan = expected.float().isnan()
            assert torch.equal(actual.float().isnan(), nan), name
            actual, expected = actual[~nan], expected[~nan]
        assert torch.equal(actual.flatten().view(torch.uint8), expected.flatten().view(torch.uint8)), name


def test_casts_to_fp8(instruction_set):
    halves = [every(torch.bfloat16), every(torch.float16)]
    # Every tie is a value of bf16. These are their neighbours, which round the other way.
    near = torch.cat([halves[0].float().view(torch.int32) + step for step in (-1, 1)]).view(torch.float32)
    sources = [*halves, near, near.double(), torch.arange(-70000, 70000), every(E4M3), every(E5M2)]
    sources[2:4] = [source[~source.isnan()] for source in sources[2:4]]
    table = {f"{x.dtype} to {to}": lambda xs, i=i, to=to: xs[i].to(to) for i, x in enumerate(sources) for to in FP8}
    same_bits(table, sources)


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_casts_from_fp8(dtype):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool]
    table = {str(to): lambda x, _, to=to: x.to(to) for to in floats}
    table |= {str(to): lambda _, x, to=to: x.to(to) for to in (torch.int8, torch.int64)}
    same_bits(table, every(dtype), torch.linspace(-100, 100, 99).to(dtype))


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_constants_of_fp8(dtype):
    numbers = [0.0, -0.0, 2**-17, 3 * 2**-17, 2**-10, 3 * 2**-10, 0.3, -17, 19, 447]
    table = {f"{n}": lambda x, n=n: x + torch.full((3,), n, dtype=dtype).float() for n in numbers}
    table |= {f"{n} cast": lambda x, n=n: torch.full((3,), n).to(dtype) for n in (464.0, -465.0, 61440.0, torch.inf)}
    same_bits(table, torch.full((3,), -0.0))


@needs_fusee
def test_overflow_of_older_pytorch(monkeypatch):
    monkeypatch.setattr("fusee._execute.compiled_program.E4M3_SATURATES", False)
    x = torch.tensor([1, 448, 464, 464.01, -465, torch.inf, torch.nan])
    assert compiled(lambda x: x.to(E4M3))(x).view(torch.uint8).tolist() == [0x38, 0x7E, 0x7E, 0x7F, 0xFF, 0x7F, 0x7F]


def written(x, index):
    y = x.clone()
    y[index] = x[0]
    y[:, 1] = 3
    return y


MOVES = {
    "views": lambda x, i: x.t()[1::2].reshape(-1),
    "cat": lambda x, i: torch.cat([x, x[:, :3]], 1),
    "index": lambda x, i: x[i, 2:],
    "where": lambda x, i: torch.where(i[:, None] > 2, x[:3], x[3:6]),
    "where with a number": lambda x, i: torch.where(i[:, None] > 2, x[:3], 2),
    "pad": lambda x, i: torch.nn.functional.pad(x, (1, 2)),
    "flip": lambda x, i: x.flip(0),
    "equal": lambda x, i: x[:8] == x[:8].flip(0),
    "zeros": lambda x, i: torch.zeros_like(x),
}


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_operators_on_fp8(dtype):
    table = MOVES | {
        "written": written,
        "isnan": lambda x, i: x.isnan(),
        "of rank 0": lambda x, i: i.half() * x[3, 3],
        "scaled": lambda x, i: (x[:7].to(torch.bfloat16) * 0.37).to(dtype),
    }
    same_bits(table, every(dtype).view(16, 16), torch.tensor([5, 0, 15]))


@pytest.mark.parametrize("dtype", UNSIGNED, ids=str)
@not_on_cuda("eager cannot index them")
@not_in_2_11("eager lacks `where` for them")
def test_wide_unsigned(dtype):
    x = torch.randint(0, 256, (16, 16 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    table = MOVES | {
        "product": lambda x, i: x * x,
        "times a number": lambda x, i: x * 3,
        "times a real": lambda x, i: x * 0.5,
        "bits": lambda x, i: (x & x[0]) | (x ^ x[1]),
        "sum": lambda x, i: x.sum(1),
        "from reals": lambda x, i: (x.double() * 0.9).to(dtype),
        "from integers": lambda x, i: (-i).to(dtype),
        "full": lambda x, i: torch.full((2,), 65535, dtype=dtype),
    }
    table |= {str(to): lambda x, i, to=to: x.to(to) for to in (torch.int8, torch.int64, torch.float32, *UNSIGNED)}
    if dtype != torch.uint64:
        table["sort"] = lambda x, i: x.sort().values
    same_bits(table, x, torch.tensor([5, 0, 15]))


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.skipif(DEVICE != "cuda" and torch.__version__ < "2.12", reason="eager has no scales by rows on the CPU")
def test_scaled_mm(rows, instruction_set):
    def products(a, b, one, per_row, per_column, bias):
        return {
            "by tensor": torch._scaled_mm(a, b.t(), one, one * 3, out_dtype=torch.float32),
            "by rows": torch._scaled_mm(a, b.t(), per_row, per_column, out_dtype=torch.bfloat16),
            "bias": torch._scaled_mm(a.to(E5M2), b.t(), one, one, bias, out_dtype=torch.float16),
            "to fp8": torch._scaled_mm(a, b.t(), one, one).float(),
        }

    # Small integers and powers of two, so that every sum is exact.
    a, b = (torch.randint(-8, 9, (n, 272)).to(E4M3) for n in (rows, 48))
    scales = [2.0 ** torch.randint(-4, -1, shape) for shape in ((), (rows, 1), (1, 48))]
    agree(products, a, b, *scales, torch.arange(48).half(), **EXACT)


@needs_fusee
@cpu_only
def test_compiles_for_cuda():
    from fake_cuda import Fakes

    from fusee import _native

    def all_kinds(x, w, scale, codes):
        product = torch._scaled_mm(x.to(E4M3), w.t(), scale, scale, out_dtype=torch.bfloat16)
        return (
            product,
            (x * 2).to(E5M2),
            (codes * codes).view(E4M3).half(),
            x.view(torch.uint32).float().to(codes.dtype),
        )

    fakes = Fakes()
    args = torch.ones(32, 64), torch.ones(48, 64).to(E4M3), torch.ones(()), torch.ones(9, dtype=torch.uint64)
    trace = fakes.record(all_kinds, *map(fakes.like, args)).trace
    functions = trace.program({}, _native.cuda_target(80)).device_functions
    assert not trace.missing and all(function.binary for function in functions)
    assert any("mma.sync" in function.source for function in functions)


def test_weights_in_fp8():
    layer = lambda x, weight, scale: torch.nn.functional.linear(x, weight.float()) * scale
    weight, scale = torch.randn(50, 300).to(E4M3), torch.rand(50)
    run = compiled(layer, dynamic=True)
    for rows in (2, 37):
        x = torch.randn(rows, 300)
        want = layer(x, weight, scale)
        torch.testing.assert_close(run(x, weight, scale), want, rtol=0, atol=OPERATOR_BOUND * want.abs().max().item())


def test_views_as_another_dtype(instruction_set):
    dtypes = [torch.uint8, E5M2, torch.int16, torch.bfloat16, torch.int32, torch.float32, torch.int64, torch.float64]
    data = torch.randint(0, 256, (5, 72), dtype=torch.uint8)
    table = {
        f"{a} as {b}": lambda xs, i=i, b=b: xs[i][1:].view(b).clone()
        for i, a in enumerate(dtypes)
        for b in dtypes[i % 2 :: 2]
    }
    table["bools"] = lambda xs: (xs[0] > 99).view(torch.int32) + 1
    table["in arithmetic"] = lambda xs: (xs[0].float().t().view(torch.int32) >> 23).view(torch.float32)
    same_bits(table, [data.view(dtype) for dtype in dtypes])


def test_views_as_another_dtype_share_storage():
    def clear_signs(x, y):
        x.view(torch.int32)[1:].bitwise_and_(0x7FFFFFFF)
        y[1:].view(torch.uint8)[:, 2::4] = 7
        z = x * 2
        wide = z.view(torch.int64)
        z[0] += 1
        return x[2:, 2:].view(torch.int16), y.view(torch.float32), z, wide, wide + 1, (x + 1).view(torch.int8)

    calls = [(torch.randn(rows + 1, 6)[1:], torch.arange(rows * 4, dtype=torch.int32).view(rows, 4)) for rows in (5, 7)]
    agree(clear_signs, *calls[0], **EXACT)
    agree_at_sizes(clear_signs, calls, **EXACT)


def test_views_of_symbolic_rows():
    pack = lambda x: (x.view(torch.int32) + 1, x.view(torch.uint8) + 1)
    agree_at_sizes(pack, [(torch.randint(-999, 999, (3, n), dtype=torch.int16),) for n in (6, 50)], **EXACT)

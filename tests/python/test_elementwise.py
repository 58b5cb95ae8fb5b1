"""Elementwise operators: every dtype, promotion, special values, accuracy, strides and fusion."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from agreement import EXACT, agree, agree_at_sizes, compiled, launches, needs_fusee, together

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8]
DTYPES = [torch.bool, *INTEGERS, *FLOATS]

MAGNITUDES = [0.0, 1e-45, 1e-39, 1e-20, 0.5, 1.0, 1.5, 2.5, 3.0, 20.0, 80.0, 200.0, 8388609.0, 1e20, 3e38, math.inf]
SPECIAL = torch.tensor([math.nan, *MAGNITUDES, *(-m for m in MAGNITUDES)])


def named(names, module=torch):
    return {name: getattr(module, name) for name in names.split()}


ROUNDING = named("neg abs floor ceil round trunc")
EXACT_UNARY = ROUNDING | named("sign relu square isnan isinf isfinite logical_not nan_to_num")
TRANSCENDENTAL = named("exp expm1 exp2 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan tanh erf sigmoid")
RARE = named("asin acos atan sinh cosh erfc")
ACTIVATIONS = named("silu gelu elu leaky_relu softplus hardtanh relu6 hardsigmoid hardswish mish", F) | {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "leaky_relu_slope": lambda x: F.leaky_relu(x, 0.3),
    "softplus_beta": lambda x: F.softplus(x, beta=2, threshold=3),
}
POWERS = {f"pow_{p}": lambda x, p=p: x**p for p in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7)} | {"2**x": lambda x: 2**x}
COMPARISONS = named("eq ne lt le gt ge")
LOGICAL = named("logical_and logical_or logical_xor")
BITWISE = named("bitwise_and bitwise_or bitwise_xor") | {"bitwise_not": lambda a, b: ~a}
ARITHMETIC = named("add sub mul div maximum minimum")
DIVISIONS = named("floor_divide remainder fmod") | {"div_trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc")}


def sample(dtype, *shape):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_floating_point:
        return (torch.randn(shape) * 2).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def all_pairs(values):
    return [side.contiguous() for side in torch.meshgrid(values, values, indexing="ij")]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "table", [EXACT_UNARY, TRANSCENDENTAL, RARE, ACTIVATIONS], ids=["exact", "transcendental", "rare", "activations"]
)
def test_unary_on_floats(table, dtype):
    agree(together(table), sample(dtype, 3, 37))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_powers(dtype):
    agree(together(POWERS), sample(dtype, 3, 37))


def test_float64_is_not_computed_in_float32():
    table = TRANSCENDENTAL | named("gelu silu", F) | {"scalar": lambda x: x * 0.1 + 1 / 3}
    agree(together(table), torch.rand(50, dtype=torch.float64) + 0.1, rtol=1e-13, atol=0)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic_wraps(dtype):
    table = (
        ARITHMETIC
        | COMPARISONS
        | LOGICAL
        | BITWISE
        | DIVISIONS
        | {
            "unary": lambda a, b: (-a, a.abs(), a.sign(), a.relu(), a**3),
            "shifts": lambda a, b: (a << (b & 3), a >> (b & 7)),
            "clamp": lambda a, b: a.clamp(3, 100),
        }
    )
    a, b = sample(dtype, 67), sample(dtype, 67)
    b[::3] = b[::3] % 9
    a[::5] = b[::5]
    agree(together(table), a, b.masked_fill(b == 0, 5))


def test_integers_become_floats_where_eager_makes_them():
    table = named("exp log sqrt rsqrt sin tanh sigmoid reciprocal") | {"half": lambda x: (x / 2, x * 0.5, x**0.5)}
    agree(together(table), torch.arange(-3, 20))


def test_large_integers_keep_every_bit():
    big = 2**53 + 1
    agree(lambda x: (x + big, x == big, x // 3, x % 10, x.clamp(max=big)), torch.arange(-3, 4) + big)


def test_booleans():
    table = named("add mul maximum minimum") | COMPARISONS | LOGICAL | BITWISE
    agree(together(table), *all_pairs(torch.tensor([False, True] * 3)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_binary_on_floats(dtype):
    table = ARITHMETIC | COMPARISONS | LOGICAL | named("atan2") | {"pow": lambda a, b: a.abs() ** b}
    a, b = sample(dtype, 3, 37), sample(dtype, 37)
    a[1] = b
    agree(together(table), a, b)


def test_scalar_operands():
    table = {
        "right": lambda a, b: (a + 2, a - 0.5, a * 3, a / 7, a % 1.5, a // 0.75),
        "left": lambda a, b: (1 - a, 2 / a),
        "alpha": lambda a, b: (torch.add(a, b, alpha=3), torch.sub(a, b, alpha=0.5), torch.rsub(a, b, alpha=2)),
        "compare": lambda a, b: (a > 0.5, a <= -1, a != 0),
        "three": lambda a, b: (torch.addcmul(a, a, b, value=2), torch.addcdiv(a, a, b), torch.lerp(a, b, 0.3)),
    }
    agree(together(table), torch.randn(5, 19), torch.rand(19) + 0.5)


def test_float_division_signs():
    a, b = all_pairs(torch.tensor([-7.5, -6.0, -2.0, -0.3, 0.0, 0.1, 1.0, 2.0, 6.0, 7.5]))
    agree(together(DIVISIONS), a, b)


def test_selection():
    table = {
        "where": lambda a, b, m: (torch.where(m, a, b), torch.where(m, a, 2), torch.where(m, 1.5, -1.0)),
        "where_promotes": lambda a, b, m: torch.where(m, a.double(), m.long()),
        "clamp": lambda a, b, m: (a.clamp(-1, 1), a.clamp(min=0.5), a.clamp_max(0), a.clamp(1, -1)),
        "clamp_tensor": lambda a, b, m: (a.clamp(min=b), a.clamp(-b.abs(), b.abs())),
        "masked_fill": lambda a, b, m: (a.masked_fill(m, -math.inf), a.masked_fill(~m, b[3])),
    }
    a = torch.cat([torch.randn(4, 33), SPECIAL[None]])
    agree(together(table), a, torch.randn(33), sample(torch.bool, 5, 33), **EXACT)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_promotion_against_every_dtype(dtype):
    def fn(x, others):
        return {str(y.dtype): (x + y, x < y) for y in others} | {"scalars": (x * 2, x * 0.5, x * True)}

    def small(dtype):
        return torch.randint(0, 100, (21,)).to(dtype)

    agree(fn, small(dtype), [small(other) for other in DTYPES], **EXACT)


def test_a_tensor_of_rank_zero_promotes_only_across_categories():
    def fn(half, narrow, real, whole):
        return half * real, narrow + whole, narrow * real, whole + real

    agree(fn, sample(torch.float16, 9), sample(torch.int8, 9), torch.tensor(1.5).double(), torch.tensor(3))


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_to_every_dtype(source):
    # A float outside an integer type's range has no defined cast.
    x = (torch.rand(37) * 120).to(source) if source.is_floating_point else sample(source, 37)
    x[:2] = torch.tensor([0.0, 0.75])
    agree(lambda x: {str(dtype): x.to(dtype) for dtype in DTYPES}, x, **EXACT)


def test_casts_round_to_even_and_truncate_towards_zero(instruction_set):
    def fn(x, y):
        return x.half(), x.bfloat16(), x.half().float(), x.bfloat16().float(), x.double(), x.bool(), y.int(), y.long()

    ties = torch.cat([1 + torch.arange(8) / 2**8, 1 + torch.arange(8) / 2**11, torch.tensor([65519, 65520, 6e-8])])
    agree(fn, torch.cat([SPECIAL, ties]), torch.linspace(-3, 3, 25), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_each_step_of_a_fused_chain_rounds(dtype):
    agree(lambda a, b: (a * b + a) * b - a, sample(dtype, 200), sample(dtype, 200), **EXACT)


def test_in_place_forms():
    unary = ["neg_", "abs_", "exp_", "tanh_", "sigmoid_", "relu_", "floor_", "reciprocal_", "zero_"]
    binary = ["add_", "sub_", "mul_", "div_", "pow_", "remainder_", "lt_", "clamp_min_", "copy_"]
    table = {name: lambda a, b, name=name: getattr(a.clone(), name)() for name in unary}
    table |= {name: lambda a, b, name=name: getattr(a.clone(), name)(b) for name in binary}
    table |= {
        "activations": lambda a, b: [f(a.clone(), inplace=True) for f in (F.silu, F.hardtanh, F.leaky_relu)],
        "masked_fill_": lambda a, b: a.clone().masked_fill_(b > 1, 7),
        "keeps_its_dtype": lambda a, b: (a.clone().add_(b.double()), a.half().mul_(b), b.int().add_(b.long())),
        "bitwise": lambda a, b: (a > 0).bitwise_and_(b > 1).logical_not_(),
    }
    agree(together(table), torch.randn(3, 19), torch.rand(19) + 0.5)


def test_exact_unary_on_special_values(instruction_set):
    agree(together(EXACT_UNARY), SPECIAL, **EXACT)


def test_transcendentals_on_special_values(instruction_set):
    agree(together(TRANSCENDENTAL), SPECIAL, rtol=2e-6, atol=1e-37)


def test_activations_on_special_values():
    # At the very ends eager's own answer depends on the library that it calls.
    agree(together(ACTIVATIONS), SPECIAL[~(SPECIAL.abs() > 1e30)])


def test_binary_on_special_values(instruction_set):
    agree(together(ARITHMETIC | COMPARISONS | LOGICAL), *all_pairs(SPECIAL), **EXACT)


def test_zero_keeps_its_sign():
    table = ROUNDING | {
        "sqrt": lambda x: (x * 0).sqrt(),
        "plus_zero": lambda x: x + 0.0,
        "from_zero": lambda x: 0.0 - x,
        "times_zero": lambda x: x * 0.0,
        "times_minus_zero": lambda x: x * -0.0,
    }
    x = torch.tensor([0.0, -0.0, 0.25, -0.25] * 5)
    for name, got in agree(together(table), x, **EXACT).items():
        assert torch.equal(got.signbit(), table[name](x).signbit()), name


def test_algebra_that_fails_for_nan_is_not_applied():
    agree(lambda x: (x - x, x * 0, x / x, x == x, ~(x < 1), (x + 1e20) - 1e20), SPECIAL, **EXACT)


@pytest.mark.parametrize(
    ("fn", "limit", "atol"),
    [
        (torch.exp, 88.7, 1e-37),
        (torch.tanh, 20, 0),
        (torch.erf, 10, 0),
        (torch.sigmoid, 100, 1e-37),
        (F.silu, 80, 1e-37),
        (torch.sin, 1e4, 1e-7),
        (torch.cos, 1e4, 1e-7),
        # 1 + erf(x) cancels for negative x, in eager too.
        (F.gelu, 30, 2e-6),
        (ACTIVATIONS["gelu_tanh"], 30, 2e-6),
    ],
    ids=["exp", "tanh", "erf", "sigmoid", "silu", "sin", "cos", "gelu", "gelu_tanh"],
)
def test_accuracy_against_float64(fn, limit, atol, instruction_set):
    tiny = torch.logspace(-30, 0, 5000)
    x = torch.cat([torch.linspace(-limit, limit, 100_001), torch.linspace(-4, 4, 50_000), tiny, -tiny])
    torch.testing.assert_close(compiled(lambda x: fn(x))(x).double(), fn(x.double()), rtol=1e-6, atol=atol)


def test_accuracy_of_logarithms_and_roots(instruction_set):
    x = torch.cat([torch.logspace(-44, 38, 50_000), torch.linspace(0.5, 2, 50_000)])
    fn = together(named("log log1p sqrt rsqrt"))
    torch.testing.assert_close(compiled(fn)(x), fn(x.double()), rtol=1e-6, atol=1e-44, check_dtype=False)


OPERANDS = {
    "transposed": lambda: (torch.randn(37, 19).t(), torch.randn(37, 19).t()),
    "one_transposed": lambda: (torch.randn(19, 37), torch.randn(37, 19).t()),
    "sliced": lambda: (torch.randn(20, 80)[1:, 3:77:2], torch.randn(19, 40)[:, 3:]),
    "outer": lambda: (torch.randn(19, 1), torch.randn(37)),
    "expanded": lambda: (torch.randn(5, 1, 7).expand(5, 3, 7), torch.randn(3, 1)),
    "channels_last": lambda: (torch.randn(2, 5, 7, 3).permute(0, 3, 1, 2), torch.randn(3, 1, 1)),
    "rank_six": lambda: (torch.randn(2, 3, 2, 3, 2, 5).permute(4, 2, 0, 5, 3, 1), torch.randn(2, 1, 5, 1, 3)),
    "rank_zero": lambda: (torch.tensor(1.5), torch.tensor(-2.0)),
    "empty": lambda: (torch.randn(3, 0, 5), torch.randn(5)),
    "many_tasks": lambda: (torch.randn(701, 523), torch.randn(523, 701).t()),
}


@pytest.mark.parametrize("operands", OPERANDS)
def test_operand_layouts(operands, instruction_set):
    agree(lambda a, b: ((a * b).tanh() + a, a > b), *OPERANDS[operands]())


def test_every_tail_length(instruction_set):
    calls = [(torch.randn(3, n), torch.randn(n)) for n in itertools.chain([100], range(70), [100_003])]
    agree_at_sizes(lambda a, b: ((a + b).exp(), a > b, a.half()), calls)


def test_a_tail_writes_nothing_past_its_end(instruction_set):
    def fn(buffer, part):
        part.add_(1)

    buffers = [torch.zeros(5, 64) for _ in range(40)]
    agree_at_sizes(fn, [(buffer, buffer[1:4, 3 : 5 + n]) for n, buffer in enumerate(buffers)], **EXACT)


@needs_fusee
def test_a_chain_is_one_kernel():
    def fn(a, b):
        return torch.where(a > 0, F.silu(a * b), b.exp()).t()[1:].clamp(max=3) + 1

    assert launches(fn, torch.randn(33, 70), torch.randn(33, 70)) == 1


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32], ids=str)
def test_a_bound_beyond_the_dtype_limits_nothing(dtype):
    far = 2**40 + 3

    def fn(x):
        return x.clamp(-2, 5), x.clamp(-far, far), x.clamp_min(-far), x.clamp_max(far), F.hardtanh(x, -far, far)

    x = torch.tensor([0, 3, 100], dtype=dtype)
    try:
        fn(x)
    except RuntimeError:
        pytest.skip("this version of PyTorch refuses such bounds")
    agree(fn, x)

"""Each pass fires, leaves its near misses alone, and can be switched off."""

import math

import pytest
import torch
import torch.nn.functional as F
from agreement import DEVICE, EXACT, OPERATOR_BOUND, PASSES, agree, compiled, growth, needs_fusee, together


def layer_norm(x, dim=-1):
    centred = x - x.mean(dim, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(dim, keepdim=True) + 1e-5)


def rms_norm(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-6)


def gelu(x, root=2**0.5):
    return x * 0.5 * (1.0 + torch.erf(x / root))


def gelu_tanh(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def scores(x):
    return x @ x.flip(1).mT / 8


def write_a_row(x):
    x[1] = x[0] * 2


def discard_a_result(x):
    x.exp().sum(1)
    return x + 1


# Functions of one [3, 24, 24] tensor, by the pass that must rewrite them.
SPELLINGS = {
    "remove_noops": {
        "reshapes": lambda x: (x + 1).view(-1).view(72, 24).view(3, 24, 24) * 2,
        "full_slice_scatter": lambda x: x.slice_scatter(x + 1, 1, 0, 24)[:, :100] * 2,
    },
    "fold_constants": {"literal": lambda x: x * (torch.tensor([1.0, 2.0, 3.0]).sqrt() + 1).view(3, 1, 1)},
    "merge_duplicates": {"twice": lambda x: x.exp().sum(1) * x.exp().sum(1)},
    "recognize_attention": {
        "divided": lambda x: scores(x).softmax(-1) @ x,
        "multiplied": lambda x: (x @ x.mT * 0.125).softmax(-1) @ x,
        "added_mask": lambda x: (scores(x) + x[0]).softmax(-1) @ x,
        "filled_mask": lambda x: scores(x).masked_fill(x[0] > 1, -math.inf).softmax(-1) @ x,
    },
    "recognize_layer_norm": {
        "centred": layer_norm,
        "dimension_dropped": lambda x: (x - x.mean(1)[:, None]) / (x.var(1, correction=0) + 1e-5).sqrt()[:, None],
        "var": lambda x: (x - x.mean(-1, True)) * torch.rsqrt(x.var(-1, correction=0, keepdim=True) + 1e-5),
    },
    "recognize_rms_norm": {
        "rsqrt": rms_norm,
        "dimension_dropped": lambda x: x * torch.rsqrt((x * x).sum(-1) / 24 + 1e-6).unsqueeze(-1),
        "divided": lambda x: x / torch.sqrt((x * x).mean(-1, keepdim=True) + 1e-5),
    },
    "recognize_gelu": {"erf": gelu, "tanh": gelu_tanh},
    "split_reductions": {"long": lambda x: x.abs().view(-1).expand(1000, -1).sum()},
    "reinplace": {"row": write_a_row},
    "remove_dead_code": {"unused": discard_a_result},
    "choose_layouts": {"chained": lambda x: F.linear(F.linear(x, x[0]).relu(), x[1])},
}

NEAR_MISSES = {
    "recognize_attention": {
        "other_dimension": lambda x: scores(x).softmax(1) @ x,
        "not_a_softmax": lambda x: scores(x).sigmoid() @ x,
        "weights_on_the_right": lambda x: x @ scores(x).softmax(-1),
    },
    "recognize_layer_norm": {
        "two_dimensions": lambda x: (x - x.mean(1, True)) / (x.var(2, correction=0, keepdim=True) + 1e-5).sqrt(),
        "mean_turned": lambda x: (x - x.mean(2)[:, None]) / (x.var(2, correction=0) + 1e-5).sqrt()[..., None],
        "deviation_turned": lambda x: (x - x.mean(2, True)) / (x.var(2, correction=0) + 1e-5).sqrt()[:, None],
        "unbiased": lambda x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
        "epsilon_outside": lambda x: (x - x.mean(-1, True)) / (x.std(-1, correction=0, keepdim=True) + 0.1),
    },
    "recognize_rms_norm": {
        "other_tensor": lambda x: x.flip(0) * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
        "fourth_power": lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6),
        "dimension_dropped": lambda x: x[0] * torch.rsqrt(x[0].pow(2).mean(-1) + 1e-6),
    },
    "recognize_gelu": {
        "other_root": lambda x: gelu(x, 1.41),
        "other_cubic": lambda x: gelu_tanh(x, 0.045),
        "other_gate": lambda x: x * 0.5 * (1.0 + torch.erf(x.flip(0) / 2**0.5)),
    },
    "split_reductions": {"short": lambda x: x.sum(-1)},
    "fold_constants": {"input": lambda x: x.exp()},
}


def rewrites(name, fn, **options):
    return growth(fn, torch.randn(3, 24, 24), options=options, within=OPERATOR_BOUND)[f"rewrites.{name}"]


def everything(x):
    return {f"{name}.{case}": fn(x.clone()) for name, table in SPELLINGS.items() for case, fn in table.items()}


@needs_fusee
@pytest.mark.parametrize(("name", "case"), [(name, case) for name in PASSES for case in SPELLINGS[name]])
def test_a_pass_fires(name, case):
    if name == "choose_layouts" and DEVICE != "cpu":
        pytest.skip("it keeps tokens innermost only for the CPU")
    assert rewrites(name, SPELLINGS[name][case]) > 0


@needs_fusee
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_alone(name):
    assert rewrites(name, together(NEAR_MISSES[name])) == 0


@needs_fusee
@pytest.mark.parametrize("name", PASSES)
def test_a_pass_can_be_switched_off(name):
    assert rewrites(name, together(SPELLINGS[name]), passes={name: False}) == 0


@needs_fusee
def test_switching_one_pass_off_leaves_the_rest_on():
    assert rewrites("recognize_gelu", gelu, passes={"recognize_rms_norm": False, "recognize_gelu": True}) > 0


@pytest.mark.parametrize("enabled", [True, False])
def test_all_passes_at_once(enabled):
    run = compiled(everything, options={"passes": dict.fromkeys(PASSES, enabled)})
    agree(everything, torch.randn(3, 24, 24), run=run, within=OPERATOR_BOUND)


def test_what_only_looks_like_a_no_op():
    table = {
        "ends_at_minus_one": lambda x: x[:, :-1] * 2,
        "scatter_ends_at_minus_one": lambda x: x.slice_scatter(-x[:, 1:], 1, 0, -1),
        "stepped": lambda x: x[::2] * 2,
        "square_transpose": lambda x: x.mT * 2,
        "permutes_that_do_not_cancel": lambda x: x.permute(1, 2, 0).permute(1, 2, 0) * 2,
        "reshapes_around_a_transpose": lambda x: x.view(6, 36).t().reshape(6, 6, 6) * 2,
        "pads_that_cancel_in_size": lambda x: F.pad(x, (1, -1)),
        "casts_there_and_back": lambda x: x.int().float(),
    }
    agree(together(table), torch.randn(6, 6, 6), **EXACT)


def test_what_only_looks_like_a_duplicate():
    def fn(x):
        before = x.abs()
        x[0].add_(1)
        return {
            "across_a_write": (before, x.abs()),
            "attributes": (x.amax(0), x.amax(1), x.amin(0), x[1:] * 2, x[:-1] * 2),
            "operand_order": (x - x.t(), x.t() - x),
            "zeros": (1 / torch.full_like(x, 0.0), 1 / torch.full_like(x, -0.0)),
            "literals": (torch.tensor([1, 2]), torch.tensor([1, 3]), torch.tensor([1.0, 2.0])),
            "equal_results_are_separate": (x * 2, x * 2),
        }

    agree(fn, torch.randn(7, 7), **EXACT)


def test_a_folded_result_is_fresh_on_every_call():
    def fn(x):
        total = torch.tensor([1.0, 2.0]) * 2
        return torch.arange(4) + 1, total.add_(x)

    run = compiled(fn)
    for _ in range(2):
        for result in agree(fn, torch.randn(2), run=run, **EXACT):
            result.zero_()


def test_arithmetic_on_a_parameter_is_not_folded():
    weight = torch.nn.Parameter(torch.randn(9))

    def fn(x):
        return x * (weight.abs() + 1)

    run = compiled(fn)
    for _ in range(2):
        agree(fn, torch.randn(9), run=run, **EXACT)
        weight.data.mul_(3)


def test_effects_are_not_dead_code():
    def fn(x):
        x[0].zero_()
        torch.rand_like(x)
        return torch.rand_like(x)

    def from_seed(run):
        return lambda x: (torch.manual_seed(1), run(x))[1]

    agree(from_seed(fn), torch.randn(3, 9), run=from_seed(compiled(fn)), **EXACT)


def test_a_scatter_leaves_an_operand_that_is_still_read():
    def fn(x, i):
        y = x * 2
        return x.select_scatter(x[1], 0, 0), y.index_copy(0, i, x[:1]) + y

    agree(fn, torch.randn(5, 37), torch.tensor([3]), **EXACT)


def test_values_inside_a_pattern_can_be_returned_too():
    def fn(x):
        weights, mean = scores(x).softmax(-1), x.mean(-1, keepdim=True)
        return weights @ x, weights, layer_norm(x), mean, rms_norm(x), x.pow(2), gelu(x), torch.erf(x / 2**0.5)

    agree(fn, torch.randn(3, 24, 24), within=OPERATOR_BOUND)


def test_norms_along_other_dimensions():
    agree(
        lambda x: (layer_norm(x, 1), rms_norm(x, 0), rms_norm(x, (1, 2))), torch.randn(9, 9, 9), within=OPERATOR_BOUND
    )


def test_spelled_out_attention_keeps_nan_in_a_fully_masked_row():
    # Unlike scaled_dot_product_attention, which gives zeros there.
    hidden = torch.rand(24, 24) < 0.3
    hidden[5] = True

    def fn(x, hidden):
        return [scores(x).masked_fill(hidden, fill).softmax(-1) @ x for fill in (-math.inf, -1e9, -1.0)]

    agree(fn, torch.randn(3, 24, 24), hidden, within=OPERATOR_BOUND)

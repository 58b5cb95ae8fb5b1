"""What runs in PyTorch: missing, random and custom operators, and graphs that need gradients."""

import contextlib
import gc
import warnings
import weakref

import pytest
import torch
from agreement import (
    EXACT,
    OPERATOR_BOUND,
    agree,
    agree_at_sizes,
    compiled,
    counting,
    device_options,
    growth,
    needs_fusee,
)

import fusee

FALLBACK = {"fallback": True}
expects_fallback = pytest.mark.filterwarnings("ignore:.*linalg_.*:UserWarning")


@contextlib.contextmanager
def warned_once(about):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [warning.category for warning in caught if about in str(warning.message)] == [UserWarning]


def invertible(n):
    return torch.randn(n, n) / n + torch.eye(n)


@needs_fusee
def test_a_missing_operator_runs_in_pytorch_counted_and_with_one_warning():
    def fn(x):
        return torch.linalg.pinv(torch.linalg.pinv(x * 2) + 1) - x

    torch._dynamo.reset()
    run = torch.compile(fn, backend="fusee", fullgraph=True, options=device_options())
    with warned_once("linalg_pinv"), counting() as grown:
        for _ in range(3):
            agree(fn, torch.randn(5, 19), run=run, within=OPERATOR_BOUND)
    assert (grown["graphs"], grown["fallback_calls"]) == (1, 6)
    assert grown["kernel_launches"] >= 9


@needs_fusee
@pytest.mark.parametrize(("fn", "name"), [(torch.linalg.svdvals, "linalg_svd"), (torch.linalg.pinv, "linalg_pinv")])
def test_a_missing_operator_is_an_error_with_fallback_off(fn, name):
    with pytest.raises(RuntimeError, match=f"aten.*{name}") as raised:
        compiled(lambda x: fn(x + 1))(invertible(4))
    assert "fallback" in str(raised.value)


@expects_fallback
def test_a_fallback_between_views_and_writes():
    def fn(x):
        x[0].mul_(2)
        inverse = torch.linalg.pinv(x.t()[1:, 1:])
        inverse[0].add_(1)
        x[1:, 1:] = inverse
        return inverse, inverse.t(), inverse @ inverse

    agree(fn, invertible(9), run=compiled(fn, options=FALLBACK), within=OPERATOR_BOUND)


@expects_fallback
def test_a_fallback_at_dynamic_sizes():
    def fn(x):
        return torch.linalg.pinv(x * 2) + x

    run = compiled(fn, dynamic=True, options=FALLBACK)
    for n in (5, 17, 3):
        agree(fn, invertible(n), run=run, within=OPERATOR_BOUND)


@expects_fallback
def test_an_exception_in_a_fallback_reaches_the_caller():
    def fn(x):
        return torch.linalg.pinv(x * 2) + 1

    run = compiled(fn, options=FALLBACK)
    agree(fn, invertible(4), run=run)
    with pytest.raises(torch.linalg.LinAlgError, match="non-finite"):
        run(torch.full((4, 4), torch.nan))
    agree(fn, invertible(4), run=run)


def test_random_numbers_are_eagers():
    def fn(x):
        noise = x.clone()
        noise[1].normal_()
        return x + torch.rand(5, 19), torch.rand(5, 19), torch.randn_like(x) * 2, torch.randint(9, (7,)), noise

    run, x = compiled(fn), torch.randn(5, 19)
    torch.manual_seed(1)
    got = [run(x), run(x), torch.rand(3)]
    torch.manual_seed(1)
    torch.testing.assert_close(got, [fn(x), fn(x), torch.rand(3)], **EXACT)


@torch.library.custom_op("fusee_tests::ends", mutates_args=())
def ends(x: torch.Tensor, count: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x[:count].contiguous() * scale, x[-count:].contiguous().long().clone()


@ends.register_fake
def _(x, count, scale):
    return x.new_empty(count, *x.shape[1:]), x.new_empty(count, *x.shape[1:], dtype=torch.long)


@torch.library.custom_op("fusee_tests::add_into", mutates_args=["target"])
def add_into(target: torch.Tensor, source: torch.Tensor) -> None:
    target.add_(source)


def test_a_custom_operator_with_several_results_and_a_symbolic_argument():
    def fn(x):
        first, last = ends(x.t() * 4, x.shape[1] // 2, 0.5)
        return first + last, last

    agree_at_sizes(fn, [(torch.randn(shape),) for shape in [(5, 8), (3, 19), (17, 4)]], **EXACT)


def test_a_custom_operator_that_writes_to_its_argument():
    def fn(x):
        y = x * 2
        before = y + 1
        add_into(y[1], x[0])
        add_into(x, y)
        return before, y, x + 1

    agree(fn, torch.randn(3, 19), **EXACT)


@needs_fusee
def test_random_and_custom_operators_are_not_fallbacks():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        grown = growth(lambda x: ends(x * (torch.rand_like(x) < 2), 2, 1.0), torch.randn(5, 3), options=FALLBACK)
    assert (grown["graphs"], grown["fallback_calls"]) == (1, 0)


@needs_fusee
def test_a_graph_that_needs_gradients_runs_eagerly_with_one_warning():
    torch._dynamo.reset()
    model, x = torch.nn.Linear(9, 5), torch.randn(3, 9)
    run = torch.compile(lambda x: model(x).tanh(), backend="fusee", options=device_options())
    want = torch.autograd.grad(model(x).tanh().sum(), model.weight)
    with warned_once("torch.no_grad()"), counting() as grown:
        for _ in range(2):
            torch.testing.assert_close(torch.autograd.grad(run(x).sum(), model.weight), want, **EXACT)
    assert grown["kernel_launches"] == 0

    with torch.no_grad(), counting() as grown:
        torch.testing.assert_close(run(x), model(x).tanh())
    assert grown["kernel_launches"] > 0


@needs_fusee
def test_needing_gradients_is_an_error_with_fallback_off():
    torch._dynamo.reset()
    run = torch.compile(lambda x: x.tanh(), backend="fusee", options={"fallback": False})
    with pytest.raises(RuntimeError, match=r"torch\.no_grad\(\)"):
        run(torch.randn(3, requires_grad=True))


@needs_fusee
def test_grad_mode_alone_does_not_need_gradients():
    weight = torch.randn(9, requires_grad=True)

    def switches_off(x):
        with torch.no_grad():
            return x * weight

    for fn in (lambda x: x.tanh(), switches_off):
        torch._dynamo.reset()
        run = torch.compile(fn, backend="fusee", options={"fallback": False, **device_options()})
        with counting() as grown:
            assert not agree(fn, torch.randn(9), run=run).requires_grad
        assert grown["kernel_launches"] > 0
        assert torch.is_grad_enabled()


@needs_fusee
def test_a_change_of_grad_mode_outlasts_every_call():
    def fn(x):
        torch.set_grad_enabled(False)
        return x + 1

    torch._dynamo.reset()
    run = torch.compile(fn, backend="fusee", options=device_options())
    for _ in range(2):
        with torch.enable_grad():
            run(torch.randn(3))
            assert not torch.is_grad_enabled()


@needs_fusee
def test_a_model_that_its_kernel_refers_to_is_collected():
    def use():
        with fusee.Library("collected") as library:
            op = library.define("twice(Tensor x) -> Tensor")
            library.shape_rule(op, torch.empty_like)
            library.kernel(op, "CPU", lambda x: x * 2 if run else x)
            run = fusee.compile(lambda x: op(x) + 1, fallback=False)
            with torch.no_grad(), counting() as grown:
                assert [run(torch.ones(2)).tolist() for _ in range(3)] == [[3, 3]] * 3
        assert grown["graphs"] == 1
        return weakref.ref(run)

    watched = use()
    gc.collect()
    assert watched() is None

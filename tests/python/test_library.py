"""`fusee.Library`: operators, kernels, decompositions and fallbacks."""

import ctypes
import gc
import itertools
import pathlib
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch
from agreement import DEVICE, agree, agree_at_sizes, compiled, counting, cpu_only, launches, needs_fusee, not_on_cuda

import fusee

pytestmark = needs_fusee

ROOT = pathlib.Path(__file__).parents[2]
KEY = {"cpu": "CPU", "cuda": "CUDA", "opencl": "OpenCL"}[DEVICE]
# Eager never runs on OpenCL, whose programs take the CPU's kernel if they have none of their own.
EAGER_KEY = "CUDA" if DEVICE == "cuda" else "CPU"
aten = torch.ops.aten


@pytest.fixture
def lib(request):
    with fusee.Library(request.node.originalname) as library:
        yield library


def unary(lib, name="f"):
    op = lib.define(f"{name}(Tensor x) -> Tensor")
    lib.shape_rule(op, lambda x: torch.empty_like(x))
    return op


def test_a_decomposition_is_fused_with_its_neighbours(lib):
    op = lib.define("blend(Tensor x, Tensor? y=None, float by=0.5, *, ScalarType dtype=float) -> Tensor")
    lib.decomposition(op, lambda x, y, by, *, dtype: (x * by if y is None else x * by + y).to(dtype))
    assert launches(lambda x, y: op(x.exp()) + op(x, y, 3.0).tanh(), torch.randn(5, 7), torch.randn(7)) == 1
    agree_at_sizes(lambda x: op(x, by=2.0, dtype=torch.float64), [(torch.randn(n, 3),) for n in (2, 9)])


def test_a_decomposition_makes_a_missing_operator_native_until_it_is_removed(lib):
    def fn(x):
        return aten.linalg_pinv.atol_rtol_tensor(x.tril(-1) + torch.eye(3)) + 1

    def by_series(a, **tolerances):
        return 3 * torch.eye(3) - 3 * a + a @ a

    handle = lib.decomposition("aten::linalg_pinv.atol_rtol_tensor", by_series)
    agree(fn, torch.randn(3, 3))
    handle.remove()
    with pytest.raises(RuntimeError, match="linalg_pinv"):
        compiled(fn)(torch.randn(3, 3))


def test_decompositions_of_custom_ops_keep_their_aliasing_and_strides(lib):
    @torch.library.custom_op("test_library::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    @torch.library.custom_op("test_library::bump", mutates_args=("into",))
    def bump(by: torch.Tensor, into: torch.Tensor) -> None:
        into.add_(by)

    def write(by, into):
        into.add_(by)

    same.register_fake(lambda x: x.new_empty(x.shape))
    lib.decomposition(same, lambda x: x)
    lib.decomposition(bump, write)

    def fn(x):
        y = same(x.t())
        bump(y[0], x[:, 1])
        return y

    run = compiled(fn)
    agree(fn, torch.randn(4, 3), run=run)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(torch.randn(4, 3))
    assert not [event for event in profile.events() if event.name.startswith("test_library")]


def test_a_decomposition_serves_the_writing_forms_and_may_call_its_own_operator(lib):
    with pytest.warns(UserWarning, match=r"aten::tanh, from ops/\w+\.cpp:\d+, is overridden at .*test_library.py"):
        lib.decomposition(aten.tanh, lambda x: torch.tanh(x) + 10)
    x = torch.randn(6)
    results = compiled(lambda x: (x.tanh(), x.clone().tanh_(), torch.tanh(x, out=torch.empty(6))))(x)
    torch.testing.assert_close(results, (x.tanh() + 10,) * 3)


def test_results_of_the_wrong_type_are_errors(lib):
    op = unary(lib)
    handle = lib.decomposition(op, lambda x: x[1:])
    with pytest.raises(RuntimeError, match=r"decomposition of .*::f gives .*\[2\].*not .*\[3\]"):
        compiled(lambda x: op(x))(torch.ones(3))
    handle.remove()
    lib.kernel(op, KEY, lambda x: x.double())
    with pytest.raises(RuntimeError, match="::f gave a torch.float64"):
        compiled(lambda x: op(x))(torch.ones(3))


def test_kernels_are_called_from_the_program(lib):
    ends = lib.define("ends(Tensor x, SymInt count, *, float by=2.) -> (Tensor, Tensor)")
    lib.shape_rule(ends, lambda x, count, *, by: (x.new_empty(count), x.new_empty(count)))
    lib.kernel(ends, EAGER_KEY, lambda x, count, *, by: (x[:count] * by, x[-count:].clone()))
    zero = lib.define("zero_odd(int first, Tensor(a!) x) -> ()")
    lib.kernel(zero, EAGER_KEY, lambda first, x: x[first::2].zero_())

    def fn(x):
        head, tail = ends(x + 1, x.shape[0] // 2)
        zero(1, x[1:])
        return head + tail, x * 2

    with counting() as grown:
        agree_at_sizes(fn, [(torch.randn(n),) for n in (6, 11)])
    assert (grown["graphs"], grown["fallback_calls"]) == (1, 0)


def test_the_devices_own_kernel_comes_first_and_outlives_its_handle(lib):
    def kernel(x):
        return x + 1

    watched = weakref.ref(kernel)
    lib.kernel("aten::relu", "CUDA" if KEY != "CUDA" else "OpenCL", lambda x: x + 2)
    handle = lib.kernel("aten::relu", KEY, kernel)
    run = compiled(lambda x: x.relu())
    assert run(-torch.ones(1)).item() == 0 and run(torch.ones(1)).item() == 2
    handle.remove()
    del kernel
    gc.collect()
    assert watched() is not None and run(torch.ones(1)).item() == 2
    assert compiled(lambda x: x.relu())(torch.ones(1)).item() == 1


@pytest.mark.parametrize("form", ["kernel", "out_kernel", "decomposition"])
def test_either_variant_serves_the_other(lib, form):
    op = unary(lib)
    out = lib.define("f.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
    if form == "kernel":
        lib.kernel(op, EAGER_KEY, lambda x: x * 2)
    elif form == "out_kernel":
        lib.kernel(out, EAGER_KEY, lambda x, *, out: torch.mul(x, 2, out=out))
    else:
        lib.decomposition(op, lambda x: x * 2)
    x, y = torch.randn(4), torch.zeros(2, 4)
    results = agree(lambda x, y: (op(x), out(x + 1, out=y[1]) + 1), x, y)
    torch.testing.assert_close(results, (x * 2, x * 2 + 3))
    with pytest.raises(RuntimeError, match=r"shapes \[\[4\]\]"):
        compiled(lambda x, y: out(x, out=y))(x, y)


def test_a_fallback_serves_what_has_no_kernel(lib):
    op, seen = unary(lib), []

    def fallback(called, *args, **kwargs):
        seen.append(called.name())
        return args[0] * 3 if called is op else called(*args, **kwargs)

    lib.fallback(EAGER_KEY, fallback)
    run = compiled(lambda x: op(torch.linalg.pinv(x * torch.ones(2, 2).exp())))
    x = torch.randn(2, 2)
    torch.testing.assert_close(run(x), torch.linalg.pinv(x * torch.e) * 3)
    assert seen == ["aten::linalg_pinv.atol_rtol_tensor", op.name()]


def test_the_python_key_sees_calls_as_they_are_recorded(lib):
    seen = []

    def log(op, *args, **kwargs):
        seen.append(op.name())
        return op(*args, **kwargs)

    lib.fallback("Python", log)
    lib.kernel("aten::exp", "Python", lambda x: x.clamp(max=0).exp())
    run = compiled(lambda x: (x.t() + 1).t_().exp())
    x = torch.randn(2, 3)
    for _ in range(2):
        torch.testing.assert_close(run(x), (x + 1).clamp(max=0).exp())
    assert seen == ["aten::t", "aten::add.Tensor", "aten::t_"]


def test_overrides_warn_and_are_removed_in_any_order(lib):
    op, x = unary(lib), torch.zeros(())
    for order in itertools.permutations(range(3)):
        with pytest.warns(UserWarning, match=r"kernel of .*::f, from .*py:\d+, is overridden at .*py:\d+") as caught:
            handles = {i: lib.kernel(op, EAGER_KEY, lambda x, i=i: x + i) for i in range(3)}
        assert len(caught) == 2
        for dropped in order:
            assert op(x) == max(handles)
            handles.pop(dropped).remove()
    lib.kernel(op, EAGER_KEY, lambda x: x + 5)
    with warnings.catch_warnings(), pytest.raises(UserWarning):
        warnings.simplefilter("error")
        lib.kernel(op, EAGER_KEY, lambda x: x + 6)
    with pytest.warns(UserWarning):
        handle = fusee.Library("other").kernel(op, EAGER_KEY, lambda x: x + 7)
    assert op(x) == 7
    del handle
    assert op(x) == 5


def test_the_table_and_the_error_say_which_keys_have_kernels(lib):
    op = unary(lib)
    other = "CPU" if DEVICE == "cuda" else "CUDA"
    lib.kernel(op, other, lambda x: x)
    rows = {line.split()[0]: line for line in lib.table("f").splitlines()[1:]}
    assert "shape rule, from" in rows["Meta"] and __file__ in rows[other] and rows[KEY].endswith("none")
    for call in (op, compiled(lambda x: op(x))):
        with pytest.raises(RuntimeError, match=rf"::f has no kernel for the \w+ key. .* have one: Meta, {other}"):
            call(torch.ones(2))


def test_misfits_are_refused_naming_both_places(lib):
    op = lib.define("f(Tensor x, int n, *, bool exact=False) -> Tensor")

    def wrong_type(x: torch.Tensor, n: str, *, exact): ...
    def wrong_result(x, n, *, exact) -> int: ...

    for function in (lambda x: x, lambda x, n: x, lambda x, n, m, *, exact: x, wrong_type, wrong_result, None):
        with pytest.raises(TypeError, match=r"registered at .*py:\d+, does not fit .*::f\(.*defined at .*py:\d+"):
            lib.decomposition(op, function)
    assert lib.define("f(Tensor x, int n, *, bool exact=False) -> Tensor") is op
    for schema in ("f(Tensor x) -> Tensor", "f.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)"):
        with pytest.raises(ValueError, match=r"at .*py:\d+.*at .*py:\d+"):
            lib.define(schema)


def test_what_could_not_take_effect_is_refused(lib):
    def anything(*args, **kwargs): ...

    for message, register in {
        "not a schema": lambda: lib.define("g(Tensor x"),
        "must be tensors": lambda: lib.define("g(Tensor x) -> int"),
        "gives a view": lambda: lib.define("g(Tensor(a) x) -> Tensor(a)"),
        "namespace of its own": lambda: lib.define("aten::g(Tensor x) -> Tensor"),
        "no operator 'g'": lambda: lib.decomposition("g", anything),
        "takes it apart": lambda: lib.decomposition("aten::linear", anything),
        "register_fake": lambda: lib.shape_rule("aten::relu", anything),
        "gives views": lambda: lib.kernel("aten::t", "CPU", anything),
        "The keys are": lambda: lib.kernel("aten::relu", "cpu", anything),
        "identifier": lambda: fusee.Library("a b"),
    }.items():
        with pytest.raises(ValueError, match=message):
            register()


def test_registrations_change_while_another_thread_compiles(lib):
    op, done = unary(lib), threading.Event()
    lib.decomposition(op, lambda x: x + 1)

    def register():
        while not done.wait(0.001):
            with fusee.Library("other") as other:
                other.kernel(op, KEY, lambda x: x + 1)
                other.graph_pass("passing", lambda nodes: {})

    thread = threading.Thread(target=register)
    thread.start()
    try:
        for _ in range(5):
            agree(lambda x: op(op(x) * 2), torch.randn(3))
    finally:
        done.set()
        thread.join()


C_KERNEL = """
#include <fusee/kernel.h>
extern "C" const char* shift(const FuseeTensor* arguments, const FuseeTensor* results) {
  if (arguments[0].dtype[0] != 'f' || arguments[0].dtype[1] != '3') return "only f32 will do";
  const int64_t rows = arguments[0].sizes[0], columns = arguments[0].sizes[1];
  const int64_t by = *static_cast<int64_t*>(arguments[1].data) * columns;
  for (int64_t i = 0; i < rows * columns; ++i)
    static_cast<float*>(results[0].data)[i] =
        static_cast<float*>(arguments[0].data)[(i + by) % (rows * columns)] * *static_cast<double*>(arguments[2].data);
  return nullptr;
}
"""


@not_on_cuda("a C function works on the host's memory")
def test_a_c_function_is_called_without_python(lib, tmp_path):
    command = ["c++", "-xc++", "-shared", "-fPIC", f"-I{ROOT / 'include'}", "-o", tmp_path / "shift.so", "-"]
    subprocess.run(command, input=C_KERNEL, text=True, check=True)
    op = lib.define("shift(Tensor x, SymInt by, *, float scale=2.) -> Tensor")
    out = lib.define("shift.out(Tensor x, SymInt by, *, float scale=2., Tensor(a!) out) -> Tensor(a!)")
    lib.shape_rule(op, lambda x, by, *, scale: x.new_empty(x.shape))
    lib.kernel(op, "CPU", ctypes.CDLL(str(tmp_path / "shift.so")).shift)

    def fn(x):
        return op(x.t(), x.shape[0] - 1) + out(x.t() + 1, 1, out=x.new_empty(x.t().shape))

    x = torch.randn(4, 5)
    torch.testing.assert_close(op(x.t(), 3), x.t().roll(-3, 0) * 2)
    agree_at_sizes(fn, [(x,), (torch.randn(7, 3),)])
    run, entered = compiled(fn), []
    run(x)
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_code))
    try:
        run(x)
    finally:
        sys.setprofile(None)
    assert entered and not [x for x in entered if x.co_name == "_call_out" or x.co_filename.endswith("kernels.py")]
    with pytest.raises(RuntimeError, match="::shift: only f32 will do"):
        compiled(fn)(x.double())


@cpu_only
def test_the_example_runs():
    result = subprocess.run([sys.executable, ROOT / "examples/extend.py"], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("stable_log1p: 1\nrewrites.merge_exponentials: 1\nfallback_calls: 0\n")

"""`fusee.compile`: one trace, and the check of all that it assumed."""

import collections
import concurrent.futures
import copy
import dataclasses
import inspect
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from agreement import MODEL_BOUND, agree, counting, needs_fusee, not_on_cuda, traced
from test_models import TRANSFORMERS, VOCABULARY, outputs, scrambled
from torch._dynamo.utils import counters as dynamo_counters

import fusee
from bench.workloads import text

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]
SETTINGS = types.SimpleNamespace(offset=1.0)
FACTOR = 2


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain, self.activation = torch.nn.Linear(8, 8), 0.5, F.relu

    def forward(self, x, bias=None, scale=1.0):
        y = self.activation(self.linear(x)) * scale * self.gain * FACTOR + SETTINGS.offset
        return (y if bias is None else y + bias) - int(self.training)


def traces(fn, run, *calls):
    """How many it takes to give eager's answer for all of these."""
    with counting() as grown:
        for arguments in calls:
            agree(fn, *arguments, run=run, within=MODEL_BOUND)
    return grown["graphs"]


def rows(*counts):
    return [(torch.randn(count, 8),) for count in counts]


def test_a_batch_of_one_gives_the_trace_for_all_without_dynamo():
    model, frames = Layer(), dynamo_counters["frames"]["total"]
    assert traces(model, traced(model), *rows(1, 7, 2, 300, 1)) == 1
    assert dynamo_counters["frames"]["total"] == frames


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_transformers_at_every_batch_and_length(name):
    model = scrambled(TRANSFORMERS[name]()[0])
    calls = [(text(*size, VOCABULARY),) for size in [(1, 7), (3, 40), (2, 5)]]
    run = traced(model, dict.fromkeys(calls[0][0], {0: "batch", 1: "length"}))
    # PyTorch 2.11 asks whether the batch is 1.
    assert traces(outputs(model), outputs(run), *calls) <= (1 if torch.__version__ >= "2.16" else 2)


OTHER_ARGUMENTS = {
    "x is Tensor torch.float32[*, 3, 8]": lambda x: (x.new_ones(4, 3, 8), None, 1.0),
    "with the strides": lambda x: (x.new_ones(8, 4).T, None, 1.0),
    "bias is Tensor torch.float32[*]": lambda x: (x, x[0], 1.0),
    "scale is 3.0, but was 1.0": lambda x: (x, None, 3.0),
    "scale is 1, but was": lambda x: (x, None, 1),
    "does not hold for x [0, 8]": lambda x: (x[:0], None, 1.0),
}


def test_other_arguments_trace_again_and_the_log_says_why(log):
    model, x = Layer(), torch.randn(4, 8)
    run, first = traced(model), (x, None, 1.0)
    for reason, make in OTHER_ARGUMENTS.items():
        traces(model, run, first)
        log()
        assert traces(model, run, make(x), first, make(x)) == 1
        assert reason in log()


def test_dtypes_fixed_sizes_and_signed_zeros():
    fn = lambda x, divisor: x.sum(1) / divisor
    calls = [(torch.ones(3, 4), 0.0), (torch.ones(3, 4), -0.0), (torch.ones(3, 5), 0.0), (torch.ones(3, 4).int(), 0.0)]
    assert traces(fn, traced(fn, {"x": 0}), *calls, *calls) == 4


@pytest.mark.parametrize(
    "unlike", [torch._neg_view, torch.Tensor.double, lambda x: x.t().contiguous().t(), lambda x: x[1:]]
)
def test_an_unlike_tensor_after_many_alike(unlike):
    run, x = traced(lambda x: x * 2 + x.shape[0], fallback=True), torch.randn(4, 3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for argument in [x] * 12 + [unlike(x), x]:
            assert torch.equal(run(argument), argument * 2 + argument.shape[0])


def test_a_branch_on_a_size_holds_for_its_range():
    fn = lambda x: x + 1 if len(x) > 4 else x * 2
    assert traces(lambda x: fn(x), traced(lambda x: x + 1 if x.shape[0] > 4 else x * 2), *rows(2, 9, 4, 5, 1, 64)) == 2
    assert traces(fn, traced(fn), *rows(2, 9, 2)) == 2


def test_sizes_that_were_equal_need_not_stay_so():
    fn = lambda x, y: x + y
    calls = [(*x, *y) for x, y in zip(rows(3, 5, 5, 1), rows(3, 5, 1, 5), strict=True)]
    run = traced(fn)
    assert traces(fn, run, *calls) == 3
    with pytest.raises(RuntimeError):
        run(torch.ones(2, 8), torch.ones(3, 8))


def test_an_integer_can_be_dynamic():
    fn = lambda x, count: (x[:count] * count, count + x.shape[0])
    run = traced(fn, {"count": 0})
    assert traces(fn, run, *[(torch.randn(9, 8), count) for count in (3, 5, 2)]) == 1
    assert run(torch.randn(7, 8), 4)[1] == 11


def test_slices_whose_bounds_may_lie_outside():
    table = torch.randn(6, 8)
    fn = lambda x: (table[: x.shape[0]] * 2, x[3:] + 1, x[-4:-1] + 1, x[2:5].sum(0), table[-x.shape[0] :] + 1)
    traces(fn, traced(fn), *rows(5, 6, 1, 2, 3, 9, 4))


CHANGES = {
    "a weight's values": (0, lambda model, _: model.linear.weight.data.mul_(2)),
    "a replaced weight": (0, lambda model, _: setattr(model.linear, "bias", torch.nn.Parameter(torch.randn(8)))),
    "a replaced layer": (0, lambda model, _: setattr(model, "linear", torch.nn.Linear(8, 8))),
    "a removed bias": (1, lambda model, _: setattr(model.linear, "bias", None)),
    "a weight's strides": (1, lambda model, _: setattr(model.linear.weight, "data", torch.randn(8, 8).T)),
    "an attribute": (1, lambda model, _: setattr(model, "gain", 3.0)),
    "a function": (1, lambda model, _: setattr(model, "activation", torch.tanh)),
    "eval": (1, lambda model, _: model.eval()),
    "a hook": (1, lambda model, _: model.linear.register_forward_hook(lambda *call: -call[-1])),
    "a global": (1, lambda _, patch: patch.setitem(globals(), "FACTOR", 5)),
    "a global's attribute": (1, lambda _, patch: patch.setattr(SETTINGS, "offset", 7.0)),
    "a method": (1, lambda _, patch: patch.setattr(Layer, "forward", lambda self, x: x + 1)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_to_the_model_are_seen(name, monkeypatch):
    model, (expected, change) = Layer(), CHANGES[name]
    run = traced(model)
    traces(model, run, *rows(3))
    change(model, monkeypatch)
    assert traces(model, run, *rows(3, 4)) == expected


@not_on_cuda("autocast is for the CPU here")
def test_autocast_is_part_of_a_call():
    model, x = Layer(), torch.randn(3, 8)
    run = traced(model)
    assert run(x).dtype == torch.float32
    with torch.autocast("cpu"):
        agree(model, x, run=run, within=2e-2)
    agree(model, x, run=run, within=MODEL_BOUND)


def test_each_instance_of_a_decorated_class_has_its_own_weights():
    decorated = traced(type("Decorated", (Layer,), {}), {"x": [0, 1]})
    first = decorated()
    calls = [(torch.randn(2, 3, 8),), (torch.randn(5, 7, 8),)]
    assert traces(lambda x: Layer.forward(first, x), first, *calls) == 1
    second = copy.deepcopy(first)
    second.linear.weight.neg_()
    assert traces(lambda x: Layer.forward(second, x), second, *calls) == 1
    assert traces(lambda x: Layer.forward(first, x), first, *calls) == 0


def test_writes_aliases_and_overlapping_arguments():
    def fn(state, x):
        state.add_(x)
        return state, x[1:], state * x

    run = traced(fn)
    assert traces(fn, run, (torch.randn(4, 8), torch.randn(4, 8))) == 1
    same = torch.randn(4, 8)
    agree(fn, same, same, run=run)


def test_a_buffer_is_updated_in_place():
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.nn.Buffer(torch.zeros(8))

        def forward(self, x):
            self.total += x.sum(0)
            return self.total * 2

    model, twin = Counter(), Counter()
    assert traces(twin, traced(model), *rows(2, 3, 4)) == 1
    torch.testing.assert_close(model.total, twin.total)


def test_nested_arguments_and_results():
    Pair = collections.namedtuple("Pair", "first second")
    Box = dataclasses.make_dataclass("Box", ["pair", "label"])
    run = traced(lambda box, extra: {"box": Box(Pair(box.pair.second + extra["x"][0], None), box.label), "same": extra})
    for count in (2, 5):
        x, extra = torch.randn(count, 8), {"x": [torch.randn(count, 8)]}
        result = run(Box(Pair(1, x), "text"), extra)
        assert result["same"] is extra and result["box"].label == "text" and result["box"].pair.second is None
        assert torch.equal(result["box"].pair.first, x + extra["x"][0])


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, x):
        self.calls.append(len(self.calls))
        return x * len(self.calls)


@pytest.mark.parametrize(
    ("make", "reason"),
    [(Counting, "an effect in Python"), (lambda: lambda x: x if x.sum() > 0 else -x, "depends on data")],
)
def test_what_one_trace_cannot_stand_for_goes_to_dynamo(make, reason):
    model, twin = make(), make()
    with pytest.raises(RuntimeError, match=reason):
        traced(make())(torch.ones(2))
    run = traced(model, fallback=True)
    with pytest.warns(UserWarning, match="under torch.compile"):
        for x in (torch.ones(2), -torch.ones(2), torch.ones(2)):
            assert torch.equal(run(x), twin(x))


def test_gradients_are_left_to_eager():
    model = Layer()
    with torch.enable_grad(), pytest.warns(UserWarning, match="gradients"):
        traced(model, fallback=True)(torch.randn(2, 8)).sum().backward()
    assert model.linear.weight.grad is not None


@not_on_cuda("the default device belongs to a thread")
def test_threads_share_one_trace():
    model, calls = Layer(), rows(*range(1, 20))
    run = torch.no_grad()(traced(model))
    with counting() as grown, concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: run(*call), calls))
    assert grown["graphs"] == 1
    torch.testing.assert_close(results, [model(*call) for call in calls])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dynamic_dims": {"y": 0}}, "names 'y', but the arguments are x, bias, scale"),
        ({"dynamic_dims": {"x": 2}}, "which has 2 dimensions"),
        ({"dynamic_dims": {"x": "all"}}, "not a dimension"),
        ({"dynamic_dims": {"x": {0: "n", 1: "n"}}}, "the size 'n' is 3 in x, but 8 in x"),
        ({"splitting_ops": ["nobody::nothing"]}, "no such operator"),
        ({"compile_sizes": [0]}, "integers from 1 up"),
        ({"eager_pieces": [1]}, "the pieces are 0 to 0"),
        ({"quantize": "int3"}, "The formats are"),
        ({"fast": True}, "no option 'fast'"),
    ],
)
def test_bad_options(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fusee.compile(Layer(), **keywords)(torch.randn(3, 8))


@torch.no_grad()
def test_hooks_on_the_compiled_module_run():
    model, x = torch.nn.Linear(4, 4), torch.randn(2, 4)
    compiled = traced(model)
    torch.testing.assert_close(compiled(x), model(x))
    with compiled.register_forward_pre_hook(lambda _, args: args[0] * 2):
        torch.testing.assert_close(compiled(x), model(x * 2))
    with compiled.register_forward_hook(lambda _, args, result: -result):
        torch.testing.assert_close(compiled(x), -model(x))


def test_sizes_and_integers_that_vary_become_dynamic():
    fn = lambda x, start: x[:, start:].sum(1)
    calls = [(torch.randn(batch, length), 1) for batch, length in ((2, 5), (3, 6), (1, 9), (4, 4))]
    run = traced(fn)
    assert traces(fn, run, *calls) == 2
    assert traces(fn, run, *((torch.randn(2, 9), start) for start in range(2, 7))) == 1
    assert traces(fn, traced(fn, {"x": 0}), *calls) == 4
    nested = lambda x, state: x * state["count"]
    assert traces(nested, traced(nested), *((torch.ones(2), {"count": count}) for count in range(2, 7))) == 2


@pytest.mark.parametrize("dims", [{"mask": 1}, {3: 0}])
def test_a_name_in_dynamic_dims_that_the_call_lacks(dims):
    with pytest.raises(ValueError, match="but the first call's arguments are args.0., masks"):
        traced(lambda *args, **kwargs: args[0] + 1, dims)(torch.ones(2), masks=torch.ones(2, 2))


class Encoder(torch.nn.Linear):
    def encode(self, x):
        vars(self).pop("seen", None)
        self.seen = self, list(inspect.signature(self.forward).parameters), copy.deepcopy(self)
        return self(x)

    def eval(self):
        self.mode = "its own"
        return super().eval()

    def predict(self, x):
        return self.forward(x) + super().forward(x)

    def itself(self):
        return self


def test_other_methods_use_the_compiled_forward():
    model, (x,) = Encoder(8, 8), rows(3)[0]
    run = traced(model)
    for hook in (None, lambda *call: -call[-1]):
        if hook:
            model.register_forward_hook(hook)
        for name in ("encode", "predict"):
            with counting() as grown:
                agree(getattr(model, name), x, run=getattr(run, name), within=MODEL_BOUND)
            assert grown["kernel_launches"] > 0
    itself, parameters, copied = vars(model).pop("seen")
    assert itself is model and parameters == ["input"] and run.itself() is run
    assert "forward" not in vars(model) and copied.forward.__self__ is copied
    assert run.eval() is run and model.mode == "its own" and not run.training
    torch.testing.assert_close(copy.deepcopy(run).encode(x), model(x))


def test_a_parent_saves_and_loads_as_if_nothing_were_compiled():
    def parent(wrap):
        inner = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
        return torch.nn.Sequential(wrap(inner), torch.nn.Linear(8, 2)).eval()

    plain, first, second, (x,) = parent(lambda x: x), parent(traced), parent(traced), rows(3)[0]
    saved = plain.state_dict()
    first.load_state_dict(saved)
    second.load_state_dict(first.state_dict())
    assert list(saved) == list(plain.state_dict()) == list(second.state_dict())
    torch.testing.assert_close(second(x), plain(x))


@pytest.mark.parametrize(
    "make",
    [lambda: torch.nn.Dropout(0.1), lambda: torch.nn.TransformerEncoderLayer(8, 2, 8)],
    ids=["dropout", "transformer"],
)
def test_live_dropout_warns_once(make):
    for model, count in ((make(), 1), (make().eval(), 0)):
        run = traced(model)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for width in (2, 3):
                run(torch.randn(4, width, 8))
        assert sum("dropout is live" in str(warning.message) for warning in caught) == count

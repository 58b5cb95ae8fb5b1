"""What `fusee.compile` learns from running a call for real: effects, impure calls, and code that tells fakes apart."""

import abc
import builtins
import collections
import concurrent.futures
import copy
import dataclasses
import datetime
import functools
import logging
import math
import numbers
import os
import random
import signal
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from agreement import MODEL_BOUND, Net, agree, counting, needs_fusee, not_on_cuda, traced
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fusee

pytestmark = [needs_fusee, pytest.mark.usefixtures("no_grad")]
GAIN = 2


def rows(*counts):
    return [torch.randn(count, 4) for count in counts]


def agrees(model, run, inputs=None):
    with counting() as grown:
        for x in inputs or rows(3, 3, 5, 3):
            agree(model, x, run=run, within=MODEL_BOUND)
    return grown


def goes_to_dynamo(make, reason):
    """Gives the compiled model."""
    torch._dynamo.reset()
    with pytest.raises(RuntimeError, match=reason):
        run = traced(make())
        for x in rows(3, 3, 3):
            run(x)
    twin, run = make(), traced(make(), fallback=True)
    with pytest.warns(UserWarning, match="cannot trace this call"):
        agrees(twin, run)
    return run


def reseeding(_, x):
    torch.manual_seed(len(x))
    return x + torch.rand(4)


def catching(_, x):
    try:
        return x / 2 if x.abs().max().item() > 0 else x
    except:  # noqa: E722
        return x


def counting_globally(_, x):
    global GAIN
    GAIN += 1
    return x * 2


def leaving_a_setting(_, x):
    torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark
    return x * 2


REFUSED = {
    "a seeded generator": (lambda _, x: x + torch.rand(4, generator=torch.Generator().manual_seed(1)), "Generator"),
    "seeding": (reseeding, "Python cannot see|not known to be pure"),
    "a seeded Random": (lambda _, x: x * random.Random(len(x)).random(), "Random"),
    "NumPy's generator": (lambda _, x: x * np.random.default_rng(0).random(), "not known to be pure|cannot see"),
    "the time": (lambda _, x: x * (time.time() > 0), "time.time, which is not known to be pure"),
    "the date": (lambda _, x: x * (datetime.datetime.now().year > 0), "datetime"),
    "a file": (lambda _, x: x * os.path.exists("/"), "os.stat"),
    "eval": (lambda _, x: x * eval("2"), "eval"),
    "a caught refusal": (catching, "depends on data"),
    "a global counter": (counting_globally, "changes .*GAIN"),
    "a setting": (leaving_a_setting, "not known to be pure"),
    "an address": (lambda _, x: x * (x.data_ptr() > 0), "data_ptr"),
    "a gradient": (lambda _, x: x * (x.grad is None), "grad"),
    "the class of a tensor": (lambda _, x: x * (2 if type(x) is torch.Tensor else 3), "does not do what eager does"),
    "a polynomial": (lambda _, x, f=np.poly1d([1, 2]): x * float(f(1)), "poly1d"),  # noqa: B008
    "shuffling": (lambda _, x: (random.seed(0), x[random.sample(range(3), 3)])[1], "Random"),
    "jvp": (lambda _, x: torch.func.jvp(torch.sin, (x,), (x,))[1], "takes a function"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    function, reason = REFUSED[name]
    goes_to_dynamo(lambda: Net(function), reason)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_script_module_is_refused():
    layer = torch.jit.script(nn.Linear(4, 4))
    goes_to_dynamo(lambda: nn.Sequential(layer), "ScriptModule")


def test_each_call_prints_and_logs(capsys, caplog):
    for function in (lambda x: (print("called"), x)[1], lambda x: (logging.warning("called"), x)[1]):
        torch._dynamo.reset()
        run = traced(function, fallback=True)
        with pytest.warns(UserWarning, match="print|writes to a log"):
            for x in rows(2, 2, 2):
                run(x)
    assert capsys.readouterr().out.count("called") == 3 and caplog.messages.count("called") == 3


def test_a_log_that_is_turned_on_later(caplog):
    run, (x,) = traced(lambda x: (logging.getLogger("model").info("called"), x * 2)[1], fallback=True), rows(2)
    run(x)
    with caplog.at_level(logging.INFO), pytest.warns(UserWarning, match="writes to a log"):
        run(x)
    assert "called" in caplog.messages


def test_what_does_not_run_does_no_harm():
    def function(self, x):
        if self.training:
            self.calls.append(random.random() + time.time())
        logging.debug("not shown")
        return x * 2

    model = Net(function, calls=[], unread=threading.Lock(), served=0).eval()
    run = traced(model)
    agrees(model, run)
    model.served += 1
    model.calls.append(1)
    assert agrees(model, run)["graphs"] == 0


def test_signal_handlers_and_finalizers_are_not_the_models():
    handled = []

    def function(x):
        for _ in range(3000):
            garbage = Garbage()
            garbage.itself = garbage
        return x * 2

    Garbage = type("Garbage", (), {"__del__": lambda _: time.time()})
    old = signal.signal(signal.SIGALRM, lambda *_: handled.append(time.time()))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    try:
        run, (x,) = traced(lambda x: function(x)), rows(2)
        assert torch.equal(run(x), x * 2)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, old)


def keep(self, x):
    self.last = x
    return x * 2


def keep_size(self, x):
    self.last[0] = x.shape[0]
    return x * 2


EFFECTS = {
    "a deque": (lambda self, x: (self.last.append(x.sum(0)), sum(self.last))[1], collections.deque(maxlen=2)),
    "a set": (lambda self, x: (self.last.add(len(self.last)), x * len(self.last))[1], set()),
    "a dict that grows": (lambda self, x: x * self.last.setdefault(len(self.last), len(self.last)), {}),
    "an array": (lambda self, x: x * float(np.add(self.last, 1, out=self.last)[0]), np.zeros(1)),
    "the argument": (keep, None),
    "a size that is there already": (keep_size, [3]),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_effects_happen_once_and_on_real_values(name):
    function, state = EFFECTS[name]
    make = lambda: Net(function, last=copy.deepcopy(state))
    run = goes_to_dynamo(make, "an effect in Python")
    held = run.last if isinstance(run.last, list | collections.deque) else [run.last]
    assert not any(isinstance(x, torch._subclasses.FakeTensor | torch.SymInt) for x in held)


def test_an_argument_that_is_kept_already_is_not_replaced_by_its_fake():
    (x,) = rows(3)
    model = Net(keep, last=x)
    with pytest.raises(RuntimeError, match="changes model.last"):
        traced(model)(x)
    assert model.last is x


def test_a_size_that_was_never_run_has_no_effect():
    def function(self, x):
        if x.shape[0] > 1:
            self.seen = x
        return x * 2

    model = Net(function, seen=None)
    agrees(model, traced(model), rows(1, 1))
    assert model.seen is None


def lazy_table(self, x):
    if self.table is None:
        with self.lock:
            self.table = torch.arange(4.0).cos()
    return x + self.table


def lazy_buffer(self, x):
    if not self.is_ready:
        self.table.copy_(torch.arange(4.0))
        self.is_ready = True
    return x + self.table


LAZY = {
    "an attribute": lambda: Net(lazy_table, table=None, lock=threading.Lock()),
    "a buffer": lambda: Net(lazy_buffer, table=nn.Buffer(torch.zeros(4)), is_ready=False),
    "a cached function": lambda: Net(lambda self, x: x + self.table(4), table=functools.lru_cache(torch.arange)),
    "a cached property": lambda: type("Lazy", (Net,), {"table": functools.cached_property(lambda _: torch.ones(4))})(
        lambda self, x: x + self.table
    ),
    "a lazy module": lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()).eval(),
}


@pytest.mark.parametrize("warms_up", [False, True])
@pytest.mark.parametrize("name", LAZY)
def test_a_model_that_sets_itself_up(name, warms_up):
    model, (x,) = LAZY[name](), rows(3)
    run = traced(model)
    first = fusee.warm_up(run, x) if warms_up else run(x)
    assert warms_up or torch.equal(first, model(x))
    grown = agrees(model, run)
    assert grown["kernel_launches"] >= 4 and grown["graphs"] == (not warms_up)
    assert name != "a buffer" or model.table.tolist() == [0, 1, 2, 3]


def test_a_warm_up_leaves_tensors_and_random_numbers_alone():
    model = Net(lambda self, x: self.norm(x) + self.total.add_(1) + torch.rand(4), norm=nn.BatchNorm1d(4))
    model.total, (x,) = nn.Buffer(torch.zeros(4)), rows(3)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fusee.warm_up(traced(model), x)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before)


@not_on_cuda("a bad index ends the context")
def test_a_warm_up_minds_the_sizes_but_not_the_values():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 2), Net(lambda _, x: F.one_hot(x.argmax(1), 2)))
    fusee.warm_up(run := traced(model), torch.full((3,), 99))
    assert agrees(model, run, [torch.arange(4)])["graphs"] == 0
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fusee.warm_up(traced(model[1]), torch.ones(3, 5))


@pytest.mark.parametrize("size", [3, 1], ids=["the given size", "a size that it adds"])
def test_a_warm_up_that_has_changed_the_model_says_so(size):
    def function(self, x):
        if x.shape[0] == size:
            self.steps += 1
        return x * 2

    with pytest.raises(RuntimeError, match="its state may be wrong now"):
        fusee.warm_up(traced(Net(function, steps=0)), *rows(3))


def test_random_numbers_and_running_statistics_advance_once_a_call():
    def results(wrap):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(4)
        run = wrap(lambda x: norm(x) + torch.rand(4))
        return [run(x) for x in rows(3, 3, 3)], norm.running_mean

    torch.testing.assert_close(results(traced), results(lambda function: function))


def stored_size(x):
    count = len(x)
    half = int(x.shape[0] // 2)
    return x.view(count, 2, 2)[:half] * count


# With the number of traces for four sizes.
SIZES = {
    "isinstance": (lambda x: x * (2 if isinstance(x.shape[0], int) and x.shape[0] > 4 else 1), 2),
    "an abstract class": (lambda x: x / x.shape[0] if isinstance(x.shape[0], numbers.Integral) else x, 1),
    "type": (lambda x: x * (2 if type(x.shape[0]) is int and x.shape[0] > 4 else 1), 4),
    "str": (lambda x: x * len(str(x.shape[0])), 4),
    "a shape as text": (lambda x: x * len(f"{x.shape} {x.shape[0]:3d}"), 4),
    "a key": (lambda x: x * {3: 2.0, 12: 4.0}.get(x.shape[0], 1.0), 4),
    "a member": (lambda x: x * (x.shape[:1] in {(5,)}), 4),
    "math": (lambda x: x * math.log(x.shape[0]), 4),
    "a comparison": (lambda x: x * (3 if (x.shape[0] > 4) is True else 1), 2),
    "a hash": (lambda x: x * (x.shape[0] * 6364136223846793005 % 1000), 4),
    "new": (lambda x: x.new(x.size()).fill_(1) + x, 1),
    "len and int": (stored_size, 1),
    "all but two": (lambda x: x[: x.shape[0] - 2] * 2, 1),
    "the last two": (lambda x: x[x.shape[0] - 2 :] + x[1 - x.shape[0] : 3], 1),
}


@pytest.mark.parametrize("name", SIZES)
def test_a_size_is_an_int(name):
    function, traces = SIZES[name]
    assert agrees(function, traced(function), rows(3, 5, 12, 4, 3))["graphs"] == traces
    assert not isinstance(torch.SymInt.__dict__.get("__class__"), property)


def test_an_error_that_the_model_catches():
    def function(x):
        try:
            return x.view(-1, 8) * 2
        except RuntimeError:
            return x * 3

    agrees(function, traced(function), rows(3, 4, 5, 6, 3))


def test_a_division_by_a_size_that_is_zero():
    run = traced(lambda x: x * (1 / (x.shape[0] - 5)))
    run(*rows(3))
    with pytest.raises(ZeroDivisionError):
        run(*rows(5))


@not_on_cuda("a bad index is reported at the next call")
@pytest.mark.parametrize("indices", [(1, 9, 2), (9, 1, 9)])
def test_an_error_of_the_data_that_the_model_catches(indices):
    table = nn.Embedding(5, 4)

    def function(x):
        try:
            return table(x)
        except IndexError:
            return table(x % 5)

    with pytest.warns(UserWarning, match="runs in PyTorch"):
        agrees(function, traced(function, fallback=True), [torch.tensor([index, 0]) for index in indices])


def test_backward_happens_at_each_call():
    def saliency(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            x.square().sum().backward()
        return x.grad

    goes_to_dynamo(lambda: saliency, "no trace can follow")


def test_a_hook_that_is_added_under_dynamo():
    layer = nn.ReLU()
    run = goes_to_dynamo(lambda: Net(lambda self, x: self.layer(x) if x.sum() > -99 else x, layer=layer), "on data")
    layer.register_forward_hook(lambda *call: -call[-1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        agrees(run.module, run)


def test_the_models_own_objects_are_returned_and_recognised():
    default = [1]
    model = Net(
        lambda self, x, given: (x * (1 + (given is self.default)), self.notes), default=default, notes=Net(None)
    )
    run, (x,) = traced(model, fallback=True), rows(3)
    assert all(run(x, [1])[1] is model.notes for _ in range(2))
    model.notes = Net(None)
    assert run(x, [1])[1] is model.notes
    with pytest.warns(UserWarning, match="does not do what eager does"):
        assert torch.equal(run(x, default)[0], x * 2)


def test_results_are_rebuilt_without_running_their_code():
    @dataclasses.dataclass
    class Output(collections.OrderedDict):
        logits: torch.Tensor = None

        def __post_init__(self):
            self["doubled"] = self.logits = self.logits * 2

    Pair = type("Pair", (tuple,), {"__new__": lambda kind, x: tuple.__new__(kind, (x, -x))})
    run, (x,) = traced(lambda x: (Output(x), Pair(x + 1))), rows(3)
    for output, pair in (run(x), run(x)):
        assert torch.equal(output.logits, x * 2) and output["doubled"] is output.logits
        assert type(pair) is Pair and torch.equal(pair[1], -(x + 1))


def test_a_table_that_grows_now_and_then():
    def function(self, x):
        if x.shape[0] > self.length:
            self.length, self.table = x.shape[0] * 2, torch.arange(x.shape[0] * 2.0)[:, None]
        return x + self.table[: x.shape[0]]

    make = lambda: Net(function, length=0, table=None)
    assert agrees(make(), traced(make()), rows(3, 4, 9, 12, 40, 5))["kernel_launches"] == 6


@not_on_cuda("the default device belongs to a thread")
def test_a_model_may_wait_for_a_thread_that_calls_another():
    member, (x,) = traced(torch.sin), rows(3)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="cannot trace"):
        ensemble = traced(lambda x: pool.submit(member, x).result(60) * 2, fallback=True)
        for _ in range(3):
            torch.testing.assert_close(ensemble(x), x.sin() * 2)


PATCHES = {
    "a functional": lambda patch: patch.setattr(F, "gelu", lambda x, **_: x.relu()),
    "what a functional calls": lambda patch: patch.setattr(torch, "relu", torch.tanh),
    "a layer's method": lambda patch: patch.setattr(nn.ReLU, "forward", lambda _, x: -x),
    "a method of tensors": lambda patch: patch.setattr(torch.Tensor, "sin", torch.Tensor.cos, raising=False),
    "math": lambda patch: patch.setattr(math, "pi", 3.0),
    "a builtin": lambda patch: patch.setattr(builtins, "round", math.floor),
    "a global over a builtin": lambda patch: patch.setitem(globals(), "round", math.floor),
    "a function's code": lambda patch: patch.setattr(doubled, "__code__", (lambda x: x * 3).__code__),
    "a setting that it reads": lambda patch: patch.setattr(torch.backends.cudnn, "benchmark", True),
}


def doubled(x):
    return x * 2


@pytest.mark.parametrize("name", PATCHES)
def test_patches_are_seen(name, monkeypatch):
    function = lambda self, x: doubled(self.layers(x).sin()) * math.pi + round(1.6) + torch.backends.cudnn.benchmark
    model = Net(function, layers=nn.Sequential(nn.GELU(), nn.ReLU()))
    run = traced(model)
    agrees(model, run)
    PATCHES[name](monkeypatch)
    assert agrees(model, run)["graphs"] == 1


@pytest.mark.parametrize("name", ["what a functional calls", "a method of tensors", "a global over a builtin"])
def test_patches_that_dynamo_would_miss(name, monkeypatch):
    run = goes_to_dynamo(lambda: lambda x: F.relu(x).sin() + round(1.6) + (time.time() < 0), "time")
    PATCHES[name](monkeypatch)
    with pytest.warns(UserWarning, match="torch.compile cannot see"):
        agrees(run.function, run)


@pytest.mark.parametrize("check", [isinstance, lambda value, base: issubclass(type(value), base)])
def test_a_class_that_is_registered_later(check):
    base, value = abc.ABCMeta("Base", (), {}), type("Plain", (), {})()
    model = Net(lambda _, x: x * 2 if check(value, base) else x + 1)
    run = traced(model)
    agrees(model, run)
    base.register(type(value))
    assert agrees(model, run)["graphs"] == 1


@pytest.mark.parametrize("name", ["__name__", "__qualname__"])
def test_a_class_that_is_renamed(name):
    kind = type("Short", (), {})
    model = Net(lambda _, x: x * len(kind.__name__) + len(kind.__qualname__))
    run = traced(model)
    agrees(model, run)
    setattr(kind, name, "MuchLonger")
    assert agrees(model, run)["graphs"] == 1


def test_a_subclass_that_is_added():
    base = type("Base", (), {})
    kinds = [type("First", (base,), {})]
    run = goes_to_dynamo(lambda: lambda x: x * len(base.__subclasses__()), "subclasses")
    kinds.append(type("Second", (base,), {}))
    agrees(run.function, run)


def test_a_buffer_that_leaves_the_state_dict():
    model = Net(lambda self, x: x * (2 + len(self.state_dict())))
    model.register_buffer("table", torch.ones(1))
    run = traced(model)
    agrees(model, run)
    model.register_buffer("table", model.table, persistent=False)
    assert agrees(model, run)["graphs"] == 1


def test_a_distribution_is_watched():
    prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4), validate_args=False)
    run = traced(prior.log_prob)
    agrees(prior.log_prob, run)
    prior.loc = torch.ones(4)
    assert agrees(prior.log_prob, run)["graphs"] == 0


def test_whether_two_tensors_are_one():
    model = Net(lambda self, x, y: (x + y + self.own) * (1 + (x is y)), own=nn.Buffer(torch.randn(3, 4)))
    run, (x, y) = traced(model), rows(3, 3)
    for call in ((x, y), (x, x), (y, x), (y, y), (model.own, x)):
        torch.testing.assert_close(run(*call), model(*call))
    model.function = lambda self, x, y: x * (1 + (x is self.own))
    run(x, y)
    with pytest.raises(RuntimeError, match="does not do what eager does"):
        run(model.own, y)


def test_an_attribute_of_an_argument():
    run, (x,) = traced(lambda x: x * getattr(x, "gain", 1)), rows(3)
    run(x)
    x.gain = 2
    with pytest.raises(RuntimeError, match="x.gain"):
        run(x)


@not_on_cuda("it changes the default device")
def test_the_default_device_and_other_modes():
    run, (x,) = traced(lambda x: (x @ x.T, torch.ones(2)), fallback=True), rows(3)
    assert run(x)[1].device.type == "cpu"
    with pytest.warns(UserWarning), torch.device("meta"):
        assert [run(x)[1].device.type for _ in range(2)] == ["meta"] * 2
    with pytest.warns(UserWarning, match="a mode or a transform"), FlopCounterMode(display=False) as counter:
        run(x)
    assert counter.get_total_flops() == 72
    torch.testing.assert_close(torch.vmap(lambda x: run(x)[0])(x[None]), (x @ x.T)[None])


def test_changes_to_arguments_are_made_at_each_call():
    class Cache:
        def __init__(self):
            self.keys, self.handle = [torch.ones(2, 4)], threading.Lock()

    def function(features, cache):
        cache.keys[0] = cache.last = torch.cat([cache.keys[0], features.pop("x")])
        features["y"] = cache.keys[0].sum(0)
        return features

    run, ours, theirs = traced(function), Cache(), Cache()
    ours.handle = theirs.handle = None
    with counting() as grown:
        for x in rows(2, 3, 2, 4, 5):
            features = {"x": x}
            assert run(features, ours) is features and ours.last is ours.keys[0]
            torch.testing.assert_close((features, ours.keys), (function({"x": x}, theirs), theirs.keys))
    assert grown["graphs"] == 2
    reading = traced(lambda cache: cache.keys[0] * 2)
    assert [reading(Cache()).sum() for _ in range(2)] == [16, 16]
    with pytest.raises(RuntimeError, match="handle"):
        traced(lambda cache: cache.keys[0] * cache.handle.locked())(Cache())

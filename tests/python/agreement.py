"""What "the same as eager" means: values, dtypes, strides, aliasing, mutation and errors.

BACKEND=eager runs the tests against PyTorch itself, which checks the tests' own logic.
DEVICE=opencl runs them on OpenCL, against eager on the CPU. With DEVICE=cuda their tensors and eager are on CUDA.
`--way` sends the tests of operators through `fusee.compile` or a file, instead of `torch.compile`: see conftest.py.
"""

import collections
import contextlib
import copy
import os

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

BACKEND = os.environ.get("BACKEND", "fusee")
DEVICE = os.environ.get("DEVICE", "cpu")
assert DEVICE in ("cpu", "opencl", "cuda"), f"DEVICE is {DEVICE!r}, not cpu, opencl or cuda"
if BACKEND == "fusee":
    from as_file import AsFile

    import fusee

WAYS = ["torch.compile", "fusee.compile", "file"]
# The one that `compiled` takes. A fixture sets it for each test.
WAY = WAYS[0]

INSTRUCTION_SETS = list(fusee._native.instruction_sets()) if BACKEND == "fusee" else ["host"]
# These differ from the rest only in matmuls of bf16 and of bytes, which have tests of their own.
INSTRUCTION_SETS = [name for name in INSTRUCTION_SETS if not name.endswith(("amx", "bf16", "vnni", "dot"))]
PASSES = [
    "remove_noops",
    "fold_constants",
    "merge_duplicates",
    "recognize_attention",
    "recognize_layer_norm",
    "recognize_rms_norm",
    "recognize_gelu",
    "split_reductions",
    "reinplace",
    "remove_dead_code",
    "choose_layouts",
]

# Float32 sums depend on their order, so their error is bounded as a share of the largest output.
OPERATOR_BOUND = 1e-5
MODEL_BOUND = 1e-4
EXACT = {"rtol": 0, "atol": 0}

needs_fusee = pytest.mark.skipif(BACKEND != "fusee", reason="looks at Fusee itself, not only at its answers")
whole_build = pytest.mark.skipif(
    BACKEND != "fusee" or not hasattr(fusee._native, "build_model"),
    reason="needs a build with the cache, files and tuning",
)
# A file holds copies of the weights, and its results share no memory with its arguments.
not_as_file = pytest.mark.only_by("torch.compile", "fusee.compile")
cpu_only = pytest.mark.skipif(DEVICE != "cpu", reason="is about the CPU's kernels or threads")


class Net(torch.nn.Module):
    """Its `forward` is `function`, which is given the module too."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        return self.function(self, *args)


def not_on_cuda(reason):
    return pytest.mark.skipif(DEVICE == "cuda", reason=reason)


def not_in_2_11(reason):
    return pytest.mark.skipif(torch.__version__ < "2.12", reason=f"in PyTorch 2.11, {reason}")


def device_options():
    return {"device": "opencl"} if DEVICE == "opencl" else {}


def compiled(fn, **kwargs):
    """`fn` as one graph under the backend, with no operator handed back to PyTorch.

    Threads need `fullgraph=False`: in PyTorch 2.11 they race on that switch, which then stays on for later tests.
    """
    if WAY == "fusee.compile":
        return torch.no_grad()(traced(fn, **kwargs.get("options", {})))
    if WAY == "file":
        options = {
            name: value for name, value in kwargs.get("options", {}).items() if name not in ("capture", "fallback")
        }
        return AsFile(fn, kwargs.get("dynamic", False), options)
    torch._dynamo.reset()
    options = {"fallback": False, **device_options(), **kwargs.pop("options", {})}
    if BACKEND == "fusee":
        kwargs["options"] = options
    run = torch.no_grad()(torch.compile(fn, backend=BACKEND, **{"fullgraph": True} | kwargs))

    def synchronized(*args, **kwargs):
        result = run(*args, **kwargs)
        fusee.synchronize()
        return result

    return synchronized if (BACKEND, DEVICE) == ("fusee", "cuda") else run


def traced(target, dynamic_dims=None, **options):
    """`fusee.compile`, with no operator handed back to PyTorch."""
    return fusee.compile(target, dynamic_dims, **{"fallback": False, **device_options(), **options})


def moved(tree, device):
    """Each tensor on `device`, with its strides and its offset."""

    def move(x):
        storage = x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
        return storage.to(device).as_strided(x.shape, x.stride(), x.storage_offset())

    return tree_map_only(torch.Tensor, lambda x: x if x.device.type == device else move(x), tree)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def labelled(result, args):
    """Every tensor that a call can affect, under a name for failure messages."""
    groups = dict(result) if isinstance(result, dict) else {"result": result}
    groups["argument"] = args
    return {f"{name}[{i}]": tensor for name, group in groups.items() for i, tensor in enumerate(tensors(group))}


def sharing(group):
    """For each named tensor, the name of the first one that shares its storage."""
    owners = {}
    return {name: owners.setdefault(t.untyped_storage().data_ptr(), name) for name, t in group.items() if t.numel()}


def layout(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1 and tensor.numel()]


def largest(tensor):
    """The largest finite magnitude, or 0 if there is none."""
    return tensor.nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def bits(tensor):
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).cpu().numpy().tobytes()


def assert_matches(got, want, name="result", within=None, **tolerance):
    """`within` bounds the error as a share of the largest value; otherwise as `assert_close`."""
    if within is not None and (want.is_floating_point() or want.is_complex()):
        tolerance = {"rtol": 0, "atol": within * largest(want)}
    torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text: f"{name}: {text}", **tolerance)
    # A file's results are always row-major, and share no memory.
    if WAY != "file":
        assert layout(got) == layout(want), f"{name}: strides are {got.stride()}, but {want.stride()} in eager"


def agree(fn, *args, run=None, **tolerance):
    """Runs `fn` eagerly and compiled (or `run`), each on its own copy of `args`. Returns the compiled result.

    Where `fusee.compile` answers with its witness, which is eager, both run again until compiled code does.
    """
    run = run or compiled(fn)
    for _ in range(4):
        with counting() if BACKEND == "fusee" else contextlib.nullcontext({}) as grown:
            result = _agree_once(fn, args, run, tolerance)
        if not grown.get("witness_calls"):
            return result
    raise AssertionError("each call is answered by a witness, and none by compiled code")


def _agree_once(fn, args, run, tolerance):
    want_args, got_args = copy.deepcopy(args), copy.deepcopy(args)
    with torch.no_grad():
        want = labelled(fn(*want_args), want_args)
    result = run(*got_args)
    got = labelled(result, got_args)
    assert list(got) == list(want)
    failures = []
    for name in want:
        try:
            assert_matches(got[name], want[name], name, **tolerance)
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, "\n\n".join(failures)
    assert WAY == "file" or sharing(got) == sharing(want)
    return result


def together(table):
    """One function, and so one compile, for a table of named functions of the same arguments."""
    return lambda *args: {name: fn(*args) for name, fn in table.items()}


def agree_at_sizes(fn, calls, **tolerance):
    """One function compiled with `dynamic=True` serves every tuple of arguments in `calls`."""
    run = compiled(fn, dynamic=True)
    for args in calls:
        try:
            agree(fn, *args, run=run, **tolerance)
        except AssertionError as failure:
            raise AssertionError(f"at sizes {[tuple(t.shape) for t in tensors(args)]}: {failure}") from None


def agree_on_threads(fn, args, counts, dynamic=False, **tolerance):
    """`fn` agrees with eager, and gives the same bits, on each number of threads in `counts`.

    On a GPU the calls are instead a capture and its replays.
    """
    run = compiled(fn, dynamic=dynamic, options={"capture": DEVICE != "cpu"})
    before, seen = torch.get_num_threads(), {}

    def recording(*args):
        with counting() if BACKEND == "fusee" else contextlib.nullcontext({}) as grown:
            result = run(*args)
        for name, tensor in () if grown.get("witness_calls") else labelled(result, args).items():
            same = seen.setdefault(name, bits(tensor)) == bits(tensor)
            assert same or BACKEND != "fusee", f"{name} differs on {counts[0]} and {torch.get_num_threads()} threads"
        return result

    try:
        for count in counts:
            torch.set_num_threads(count)
            agree(fn, *args, run=recording, **tolerance)
    finally:
        torch.set_num_threads(before)


def refuses(fn, good, bad, error=(IndexError, RuntimeError)):
    """`bad` raises, as it does in eager, and the compiled function still works afterwards. Returns the message."""
    run = compiled(fn)
    agree(fn, *good, run=run)
    with pytest.raises((IndexError, RuntimeError)):
        fn(*moved(copy.deepcopy(bad), "cpu"))  # After a bad index, eager could not use CUDA again.
    with pytest.raises(error if BACKEND == "fusee" else (IndexError, RuntimeError)) as raised:
        run(*copy.deepcopy(bad))
    agree(fn, *good, run=run)
    return str(raised.value)


@contextlib.contextmanager
def counting():
    """Yields a dictionary that afterwards holds how much each of Fusee's counters grew."""
    before, grown = fusee.counters(), collections.defaultdict(int)
    yield grown
    grown.update({name: total - before.get(name, 0) for name, total in fusee.counters().items()})


def growth(fn, *args, options=None, **tolerance):
    """How much each counter grows while `fn` is compiled and called once. Checks its values too."""
    with counting() as grown:
        agree(fn, *args, run=compiled(fn, options=options or {}), **tolerance)
    return grown


def launches(fn, *args, **tolerance):
    """How many kernels one call of `fn` launches, once compiled. Checks its values too."""
    run = compiled(fn)
    agree(fn, *args, run=run, **tolerance)
    with counting() as grown:
        run(*args)
    return grown["kernel_launches"]

"""What calls ask of the driver. `test_cuda_driver.py` runs these in a process of their own, with the mock loaded."""

import ctypes
import math
import os
import re
import weakref

import pytest
import torch

import fusee
from fusee import _native
from fusee._core.dtypes import TORCH_DTYPES

driver = ctypes.CDLL(os.environ["MOCK_CUDA"])
driver.mock_take_events.restype = ctypes.c_char_p
driver.mock_has_context.restype = ctypes.c_bool
F32, I64 = _native.DType.f32, _native.DType.i64
WIDTH = 64


class Host:
    """PyTorch's side of CUDA, with CPU tensors as the device's memory."""

    def __init__(self):
        self.stream = 0
        self.allowance = math.inf
        self.allocated = []

    def empty(self, sizes, strides, dtype):
        self.allowance -= 1
        if self.allowance < 0:
            raise torch.OutOfMemoryError("CUDA out of memory")
        tensor = torch.empty_strided(sizes, strides, dtype=dtype)
        self.allocated.append(weakref.ref(tensor))
        return tensor

    def held(self):
        return sum(reference() is not None for reference in self.allocated)


@pytest.fixture(autouse=True)
def host(monkeypatch):
    host = Host()
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", host.empty, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: host.stream, raising=False)
    for name in ("_cuda_exchangeDevice", "_cuda_maybeExchangeDevice"):
        monkeypatch.setattr(torch._C, name, lambda index: 0, raising=False)
    yield host
    driver.mock_capture(None)
    assert not driver.mock_has_context()


class Events:
    """What the driver was asked since the last look."""

    def __init__(self):
        lines = [line.split() for line in driver.mock_take_events().decode().splitlines()]
        self.all = [(word, *map(int, numbers)) for word, *numbers in lines]
        self.kinds = [event[0] for event in self.all]
        self.early = [bool(event[1]) for event in self.of("kernel")]
        self.arguments = [event[2:] for event in self.of("kernel")]

    def of(self, kind):
        return [event[1:] for event in self.all if event[0] == kind]

    def users(self, tensor):
        return [index for index, arguments in enumerate(self.arguments) if tensor.data_ptr() in arguments]


class Model:
    """Takes the number of rows, then `x`, then the other inputs."""

    def __init__(self):
        self.recording = _native.Recording(F32)
        self.rows = self.recording.add_size(2, 4)
        self.signature = _native.Signature()
        self.signature.sizes = [0]
        self.call_out = lambda *description: None
        self.x = self.input(F32, [self.rows, WIDTH], [WIDTH, 1])

    def input(self, dtype, sizes, strides):
        self.signature.inputs = [*self.signature.inputs, len(self.signature.inputs) + 1]
        return self.recording.add_input(dtype, sizes, strides)

    def op(self, name, *arguments):
        return self.recording.call(_native.find_operator(f"aten::{name}"), list(arguments), {})[0]

    def chain(self, value):
        """Four launches of one kernel."""
        for _ in range(4):
            value = self.op("_softmax", value, 1, False)
        return value

    def load(self, output, capture=True, **options):
        device = _native.open_device("cuda", 0)
        graph = self.recording.finish([(output, [output.example_sizes[1], 1])])
        program = _native.compile(graph, _native.CompileOptions({}, device.target, **options))
        for function in program.device_functions:
            parameters = re.search(rf"{function.name}\((.*)\) {{", function.source)[1]
            driver.mock_declare(function.name.encode(), parameters.count(",") + 1)
        self.runner = _native.Runner(program, self.signature, TORCH_DTYPES, device, capture)
        self.program, self.loading = program, Events()
        return self

    def __call__(self, x, *others, capture=_native.CAPTURE_BY_SIZES):
        (result,) = self.runner.run((len(x), x, *others), self.call_out, capture)
        return result, Events()


def chain(capture=True):
    model = Model()
    return model.load(model.chain(model.x), capture)


def rows(count=4):
    return torch.randn(count, WIDTH)


def floats_at(address, count):
    return list((ctypes.c_float * count).from_address(address))


@pytest.mark.skipif(not hasattr(_native, "build_model"), reason="needs a build with files")
def test_a_file_uploads_its_weights_once_and_its_inputs_at_each_call(tmp_path):
    layer, x, path = torch.nn.Linear(WIDTH, 8, bias=False), rows(), tmp_path / "model.fusee"
    fusee.export(layer, (x,), None, path, target="sm_90")
    for name, parameters in re.findall(rb"(fusee_\w+)\((.*)\) {", path.read_bytes()):
        driver.mock_declare(name, parameters.count(b",") + 1)
    Events()
    loaded = fusee.load(path)
    ((_, weight, _, size),) = Events().of("upload")
    assert (loaded.target, floats_at(weight, size // 4)) == ("sm_90", layer.weight.flatten().tolist())
    for _ in range(3):
        x = rows()
        result, events = loaded(x), Events()
        ((_, given, _, _),), ((_, _, taken, size),) = events.of("upload"), events.of("download")
        assert floats_at(given, x.numel()) == x.flatten().tolist() and size == result.nbytes
        assert {weight, given, taken} <= set(events.arguments[0]) and events.kinds[-1] == "wait"


def test_a_timed_call_has_an_event_after_each_kernel_and_none_starts_early():
    model, x = chain(), rows()
    _, seconds = model.runner.run_timed((len(x), x), model.call_out)
    events = Events()
    assert seconds == pytest.approx([1e-3] * 4) and not any(events.early)
    assert events.kinds == ["event"] + ["kernel", "event"] * 4 + ["wait"]


def test_an_unknown_device():
    with pytest.raises(RuntimeError, match="no device cuda:3"):
        _native.open_device("cuda", 3)


def test_plain_launches_hold_no_memory_between_calls(host):
    host.stream, x = 77, rows()
    result, events = chain(capture=False)(x)
    assert events.kinds == ["kernel"] * 4 and events.early == [False, True, True, True]
    assert {launch[0] for launch in events.of("kernel")} == {77}
    assert (events.users(x), events.users(result)) == ([0], [3])
    assert host.held() == 1


def test_a_kernel_is_allowed_the_shared_memory_that_it_needs(monkeypatch):
    monkeypatch.setenv("FUSEE_MATMUL", "generated")
    model, weight = Model(), torch.empty(2048, 2048, dtype=torch.bfloat16)
    operand = model.input(_native.DType.bf16, [2048, 2048], [2048, 1])
    model.load(model.op("mm", operand, model.op("t", operand)))
    assert max(function.shared_bytes for function in model.program.device_functions) > 48 * 1024
    assert model(rows(), weight)[1].users(weight)


def test_a_replay_patches_only_what_moved():
    model, x, other = chain(), rows(), rows()
    first, events = model(x)
    assert events.kinds == ["instantiate", "replay"] + ["kernel"] * 4 and events.early == [False, True, True, True]
    second, events = model(x)
    assert events.of("patch") == [(3,)] and (events.users(first), events.users(second)) == ([], [3])
    third, events = model(other)
    assert events.kinds == ["patch", "patch", "replay"] + ["kernel"] * 4
    assert (events.users(x), events.users(other), events.users(third)) == ([], [0], [3])


def test_sizes_share_an_arena_and_graphs_are_bounded(host):
    model = chain()
    model(rows(2))
    large = model(rows(500))[1]
    small = model(rows(2))[1]
    assert "instantiate" not in small.kinds and host.held() == 1
    assert set(small.arguments[1]) & set(large.arguments[1]) - set(range(4096))
    kinds = [kind for count in range(3, 103) for kind in model(rows(count))[1].kinds]
    assert kinds.count("instantiate") == 100 and kinds.count("destroy") == 70


def test_a_smaller_batch_replays_the_graph_of_a_captured_size():
    model = chain()
    assert "instantiate" in model(rows(512), capture=0)[1].kinds
    events = model(rows(301), capture=0)[1]
    assert events.kinds == ["patch"] * 4 + ["replay"] + ["kernel"] * 4
    assert all(301 in arguments and 512 not in arguments for arguments in events.arguments)
    assert model(rows(600), capture=_native.NO_CAPTURE)[1].kinds == ["kernel"] * 4


def test_each_stream_has_its_own_arena(host):
    model, x, arenas = chain(), rows(), []
    for host.stream in (5, 6, 5, 6):
        events = model(x)[1]
        assert {launch[0] for launch in events.of("kernel")} == {host.stream}
        arenas.append(events.arguments[1])
    assert arenas[:2] == arenas[2:] and arenas[0] != arenas[1]


def test_a_call_out_lies_between_two_graphs():
    model, seen = Model(), []
    layout = [model.rows, WIDTH], [WIDTH, 1]
    (value,) = model.recording.call_out(0, "outside", [(model.chain(model.x), layout[1])], [], [(F32, *layout)])
    model.call_out = lambda arguments, index, operands, results, *_: seen.extend([*operands, *results])
    events = model.load(model.chain(value))(rows())[1]
    assert events.kinds.count("replay") == 2 and events.early == [False, True, True, True] * 2
    (operand, *_), (result, _, *description) = seen
    assert operand in events.arguments[3] and result in events.arguments[4]
    assert description == [4 * WIDTH * 4, ((4, WIDTH), (WIDTH, 1), torch.float32)]


def test_a_misaligned_input_is_staged_and_written_back():
    model, x = Model(), torch.randn(4 * WIDTH + 1)[1:].view(4, WIDTH)
    model.recording.write(model.x, model.chain(model.x))
    events = model.load(model.chain(model.x))(x)[1]
    (_, staged, source, size), back = events.of("copy")
    assert (source, size, staged % 16) == (x.data_ptr(), x.nbytes, 0) and back == (0, source, staged, size)
    assert events.kinds[0] == events.kinds[-1] == "copy" and not events.users(x) and staged in events.arguments[0]


def test_host_inputs_are_sent_without_waiting():
    model = Model()
    scale, bias = model.input(F32, [], []), model.input(F32, [WIDTH], [1])
    model.signature.host_inputs = [1, 2]
    model.load(model.chain(model.op("add.Tensor", model.op("mul.Tensor", model.x, scale), bias)))
    scale, bias = torch.tensor(2.5), torch.randn(WIDTH)
    events = model(rows(), scale, bias)[1]
    ((_, small, *_),), ((_, large, source, _),) = events.of("fill"), events.of("upload")
    assert floats_at(small, 1) == [2.5] and floats_at(large, WIDTH) == bias.tolist() and source != bias.data_ptr()
    assert {small, large} <= set(events.arguments[0]) and "wait" not in events.kinds
    events = model(rows(), scale.fill_(3), bias)[1]
    assert floats_at(small, 1) == [3] and "upload" not in events.kinds


def test_a_host_output_is_waited_for():
    model = Model()
    model.signature.host_outputs = [0]
    result, events = model.load(model.chain(model.x))(rows())
    ((_, to, staged, size),) = events.of("download")
    assert (to, size) == (result.data_ptr(), result.nbytes) and staged in events.arguments[3]
    assert events.kinds[-2:] == ["download", "wait"]


def test_a_fault_is_raised_once_by_any_later_call():
    model, other = Model(), chain()
    model.recording.set_origin("the lookup")
    model.load(model.op("index_select", model.x, 0, model.input(I64, [3], [1])))
    x, indices = rows(), torch.zeros(3, dtype=torch.int64)
    result, events = model(x, indices)
    known = {x.data_ptr(), indices.data_ptr(), result.data_ptr()}
    # Besides these, the kernel that checks has only its fault and the arena.
    words = [address for address in events.arguments[0] if address > 4096 and address not in known]
    for address in words:
        ctypes.c_int32.from_address(address).value = 1
    with pytest.raises(IndexError, match="the lookup.*earlier call"):
        other(x)
    assert Events().kinds == ["wait"]
    assert "wait" not in other(x)[1].kinds


def test_inside_a_users_capture_launches_are_plain(host):
    model, weights = Model(), torch.randn(WIDTH)
    constant = model.recording.add_constant(F32, [WIDTH], weights.numpy().tobytes())
    model.load(model.chain(model.op("mul.Tensor", model.x, constant)))
    ((_, address, *_),) = model.loading.of("upload")
    host.stream = 9
    driver.mock_capture(ctypes.c_void_p(9))
    events = model(rows())[1]
    assert set(events.kinds) == {"kernel"} and address in events.arguments[0]
    del model
    assert host.held() == 1 and floats_at(address, WIDTH) == weights.tolist()


def test_a_full_device_leaves_the_program_usable(host):
    model = chain()
    model(rows())
    host.allowance = 1  # The output, but not a larger arena.
    with pytest.raises(torch.OutOfMemoryError):
        model(rows(100))
    host.allowance, x = math.inf, rows()
    result, events = model(x)
    assert (events.users(x), events.users(result)) == ([0], [3])

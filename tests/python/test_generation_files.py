"""Files from `fusee.export(task="generate")`, through `fusee.Engine` and the C interface."""

import functools
import pathlib
import subprocess
import sys

import pytest
import torch
from agreement import cpu_only, needs_fusee, whole_build
from shipping import QUICK, shipped
from test_engine import ENDLESS, eager_reply, prompt
from test_generate import generate, load
from test_generated_architectures import DECODERS, build
from test_runtime_library import TOKENS, output_of, project  # noqa: F401

import fusee

pytestmark = [needs_fusee, cpu_only, whole_build, pytest.mark.usefixtures("no_grad")]
FORMATS = pathlib.Path(__file__).with_name("formats")


def exported(folder, model, **options):
    fusee.export(model, path=folder / "model.fusee", task="generate", **QUICK | options)
    return folder / "model.fusee"


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    model = load("gemma3")
    return model, exported(tmp_path_factory.mktemp("generation"), model, **ENDLESS)


def assert_serves(engine, model):
    jobs = [(prompt(length), count) for length, count in [(1, 30), (70, 9), (5, 80)]]
    requests = [engine.submit(tokens, max_new_tokens=count, **ENDLESS) for tokens, count in jobs]
    assert [list(request) for request in requests] == [eager_reply(model, *job) for job in jobs]


def test_an_engine_over_a_file(windowed):
    model, path = windowed
    engine, tokens = fusee.Engine(path, threads=1), prompt(6)
    assert_serves(engine, model)
    first = eager_reply(model, tokens, 3)
    for settings in (
        {"num_beams": 3, "num_return_sequences": 2, "early_stopping": "never"},
        {"bad_words_ids": [first[:2]], "sequence_bias": {(5,): 2.0}},
        {"do_sample": True, "seed": 4, "top_p": 0.9},
    ):
        want = generate(model, torch.tensor([tokens]), 9, **ENDLESS, **settings)[:, 6:].tolist()
        assert engine.submit(tokens, max_new_tokens=9, **settings).replies() == want


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "bloom", "gpt_oss", "lfm2", "mamba2", "minicpm3"])
def test_other_architectures(kind, tmp_path):
    model = build(kind, **DECODERS[kind] | ({"max_position_embeddings": 32} if kind == "llama" else {}))
    assert_serves(fusee.Engine(exported(tmp_path, model)), model)


@pytest.mark.slow
def test_a_file_is_calibrated_as_generate_is(tmp_path):
    model, tokens = build("mistral", hidden_size=128), prompt(9)
    submit = lambda engine: engine.submit(tokens, max_new_tokens=5, log_probabilities=True).log_probabilities()
    path = exported(tmp_path, model, quantize="int4")
    torch.testing.assert_close(
        submit(fusee.Engine(path)), submit(fusee.Engine(model, quantize="int4")), rtol=0, atol=1e-4
    )


def test_a_stored_file_needs_no_pytorch():
    """It is a Mistral with one layer, and these are the tokens of `model.generate`."""
    code = f"import sys, fusee; reply = fusee.Engine({str(FORMATS / 'version-2-generate.fusee')!r}).submit({TOKENS})\n"
    code += "print(list(reply), 'torch' in sys.modules)"
    assert output_of(sys.executable, "-c", code).strip() == "[25, 79, 98, 32, 25, 77, 5, 5, 5, 8, 39, 59] False"


def test_the_example(windowed, project):  # noqa: F811
    model, path = windowed
    printed = output_of(project / "generate", path, 12, *TOKENS)
    assert [int(line) for line in printed.split()] == eager_reply(model, TOKENS, 12)


def test_the_c_interface(windowed, project, tmp_path):  # noqa: F811
    lines = dict(line.split(": ", 1) for line in output_of(project / "chat", windowed[1]).splitlines())
    assert lines.pop("masked") == "3 13 15 1" and lines.pop("cancelled") == "-1" and lines.pop("create") == "0 "
    for name, (status, words) in {
        "threads": (5, "cannot run on -1 threads"),
        "name": (5, "no setting 'temprature'"),
        "fraction": (5, "max_new_tokens cannot be 0.5"),
        "empty": (5, "the prompt is empty"),
        "range": (1, "the token 1048576"),
        "index": (2, "number of replies, 1"),
    }.items():
        assert lines[name].startswith(f"{status} ") and words in lines[name]
    shipped(tmp_path, torch.nn.ReLU(), (torch.ones(2),))
    done = subprocess.run([project / "chat", tmp_path / "model.fusee"], capture_output=True, text=True)
    assert "create: 4 fusee: this file was not made for generation" in done.stdout


def test_what_it_refuses(windowed, tmp_path):
    model, path = windowed
    export = functools.partial(fusee.export, model, path=tmp_path / "model.fusee")
    for message, call in {
        "no task 'chat'": lambda: export(task="chat"),
        "takes no example": lambda: export((torch.ones(1),), task="generate"),
        "is for CPUs": lambda: export(task="generate", target="sm_90"),
        "no option 'quantize' for a file": lambda: fusee.Engine(path, quantize="int8"),
        "no setting 'stop_strings'": lambda: fusee.Engine(path).submit([3], stop_strings=None),
        "top_k cannot be 'many'": lambda: fusee.Engine(path).submit([3], top_k="many"),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_a_daemon_thread_at_the_exit():
    code = f"""
import fusee, threading
engine = fusee.Engine({str(FORMATS / "version-2-generate.fusee")!r}, threads=1)
started = threading.Event()
def serve():
    while True:
        for _ in engine.submit([3], max_new_tokens=400):
            started.set()
threading.Thread(target=serve, daemon=True).start()
started.wait()
"""
    assert output_of(sys.executable, "-c", code + "print('ended')").strip() == "ended"

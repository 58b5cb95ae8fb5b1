"""Starts a model in forked processes that share caches in the working folder, and prints what became of each."""

import ctypes
import importlib
import json
import os
import resource
import signal
import sys
import traceback
from pathlib import Path

import torch

import fusee

SOURCE = """
import torch

def activation(x):
    return x.{}()

class Model(torch.nn.Linear):
    def forward(self, x):
        return activation(super().forward(x))  # {}
"""
COLD, WARM = 10, 11
CAPABILITY_VERSION = 0x20080522


def first_call(**options):
    torch.manual_seed(os.getpid())
    model, x = importlib.import_module("edited_model").Model(16, 16), torch.randn(3, 16)
    before = fusee.counters()
    torch.testing.assert_close(fusee.compile(model, fallback=False, **options)(x), model(x))
    return WARM if all(fusee.counters()[name] == before[name] for name in ("graphs", "kernels_compiled")) else COLD


def fork(cache, prepare=lambda: None):
    if pid := os.fork():
        return pid
    try:
        os.environ["FUSEE_CACHE_DIR"] = cache
        importlib.import_module("edited_model")
        prepare()
        os._exit(first_call())
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def outcome(pid):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return signal.Signals(-code).name if code < 0 else {COLD: "right, cold", WARM: "right, warm"}.get(code, "wrong")


def start(cache, prepare=lambda: None):
    return outcome(fork(cache, prepare))


def files_in(cache):
    suffixes = {file.suffix for file in Path(cache).iterdir()}
    return "an unfinished file" if ".fusee-unfinished" in suffixes else "entries" if suffixes else "no files"


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))


def die_in_a_write():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    fill_the_disk()


def lose_the_right_to_write():
    """Modes hold for root too once it has given up its capabilities."""
    os.chmod(os.environ["FUSEE_CACHE_DIR"], 0o555)
    header, none = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0


def after_edit(*parts):
    Path("edited_model.py").write_text(SOURCE.format(*parts))
    return start("edits")


torch.set_grad_enabled(False)
torch.set_num_threads(1)
Path("edited_model.py").write_text(SOURCE.format("sin", ""))
# The children inherit the imports of one compile.
first_call(cache=False)
del sys.modules["edited_model"]
Path("empty").mkdir()
report = {
    "racing": [outcome(pid).split(",")[0] for pid in [fork("race") for _ in range(8)]],
    "after the race": start("race"),
    "a killed writer": [start("killed", die_in_a_write), files_in("killed"), start("killed"), start("killed")],
    "a full disk": [start("full", fill_the_disk), files_in("full"), start("full")],
    "a read-only folder": [
        start("empty", lose_the_right_to_write),
        files_in("empty"),
        start("race", lose_the_right_to_write),
    ],
    "an edited source": [after_edit("sin", ""), start("edits"), after_edit("cos", ""), after_edit("cos", "a comment")],
}
print(json.dumps(report))

"""`seeds.py FOLDER` writes what each fuzzer starts from, with the real writers of the formats."""

import io
import json
import re
import struct
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan

sys.path[:0] = [str(Path(__file__).parents[1] / "python"), str(Path(__file__).parents[2])]

from shipping import exported  # noqa: E402
from test_import import Running  # noqa: E402

import fusee  # noqa: E402


def programs():
    any_size, x = {0: torch.export.Dim.AUTO}, torch.randn(6, 4)
    yield exported(Running(), (torch.randn(5, 3), torch.zeros(2, 3)))
    for fn in (
        lambda x: {"a": F.layer_norm(x.T.reshape(-1, 2), [2]), "b": [x[1:, None] * x.shape[0] ** 0.5, None]},
        lambda x: torch.cond(
            x.sum() > 0, lambda x: x.softmax(0), lambda x: x @ torch.ones(4, 4), (x * torch.tensor(2.0),)
        ),
        lambda x: F.max_pool2d(F.conv2d(x[None, None], torch.ones(2, 1, 3, 3), padding=1), 2).permute(1, 0, 3, 2),
        lambda x: torch.cat(x.split(2, 1)).amax(0) if x.shape[0] % 3 == 0 else x,
        lambda x: x[x > 0][: x.argmax().item()].unique(),
        lambda x: torch.while_loop(lambda y: y.max() > 1, lambda y: (y / 2,), (x,)),
        lambda x: scan(lambda total, row: (total + row, total * row), x[0].clone(), x),
    ):
        yield exported(fn, (x,), None, (any_size,))


def written(write, *args, **kwargs):
    file = io.BytesIO()
    write(file, *args, **kwargs)
    return file.getvalue()


def without_metadata(node):
    """It is most of the text, and little of it is read."""
    return {key: {} if key == "metadata" else value for key, value in node.items()}


def seeds():
    array = np.arange(6).reshape(2, 3)
    for each in (array, np.asfortranarray(array.astype(">f4")), np.array(True)):
        yield "tensor_files", written(np.save, each)
    yield "tensor_files", written(np.savez, a=array, b=array.T)
    yield "tensor_files", written(np.savez_compressed, a=array)
    yield "tensor_files", safetensors.numpy.save({"a": array, "b": array.astype("e")}, {"key": "value"})
    yield "expressions", b"math.ceil(L['x'].a[0].size()[1] / 2.5) ** 2 if not 1 <= L['n'] % 3 < 2 else -max(1, L['n'])"
    for program in programs():
        archive = zipfile.ZipFile(io.BytesIO(written(lambda file, program=program: torch.export.save(program, file))))
        ends = ("model.json", "weights_config.json", "constants_config.json")
        texts = [archive.read(name) for end in ends for name in archive.namelist() if name.endswith(end)]
        parts = [json.loads(text, object_hook=without_metadata) for text in texts]
        yield "archive", json.dumps(parts, separators=(",", ":")).encode()
        for text in {*re.findall(r'"expr_str": ?"([^"]*)"', texts[0].decode()), *parts[0].get("guards_code", [])}:
            yield "expressions", text.encode()
        with tempfile.TemporaryDirectory() as folder:
            fusee.export(program, path=f"{folder}/model.fusee", target="avx2,opencl,sm_90")
            file = Path(folder, "model.fusee").read_bytes()
        yield "model_file", file
        # Each table begins on a multiple of 64, with the distance to its root.
        for start in range(64, len(file) - 4, 64):
            if file[start + 1 : start + 4] == bytes(3) and file[start] in range(16, 100, 4):
                (back,) = struct.unpack_from("<i", file.ljust(start + 128), start + file[start])
                if 16 < back <= file[start]:
                    yield "model_file", file[start : start + 30_000]


for number, (parser, contents) in enumerate(seeds()):
    folder = Path(sys.argv[1], parser)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"seed-{number}").write_bytes(contents)

"""What the tests of `.fusee` files share."""

import copy
import json
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from agreement import OPERATOR_BOUND, compiled, largest, traced, whole_build
from torch.utils._pytree import tree_leaves

import fusee

CHECKOUT = pathlib.Path(__file__).parents[2]
# `make gpu-check` installs nothing beside Python, and puts the command on the path instead.
COMMAND = shutil.which(pathlib.Path(sys.executable).with_name("fusee")) or shutil.which("fusee")
# Compiling for both of the default targets would take twice as long.
QUICK = {"target": "native"}


class Function(torch.nn.Module):
    """Has the function's arguments, by their names."""

    def __init__(self, fn):
        super().__init__()
        self.forward = fn


def as_module(model):
    return model if isinstance(model, torch.nn.Module) else Function(model)


def command(*words, status=0, **settings):
    done = subprocess.run([COMMAND, *map(str, words)], capture_output=True, errors="replace", timeout=300, **settings)
    assert done.returncode == status, done.stderr
    return done.stdout if status == 0 else done.stderr


def inspected(path):
    return json.loads(command("inspect", path, "--json"))


@torch.no_grad()
def exported(model, args=(), kwargs=None, dynamic_shapes=None, **settings):
    return torch.export.export(
        as_module(model), *copy.deepcopy((args, kwargs)), dynamic_shapes=dynamic_shapes, **settings
    )


def saved(path, *arguments, **settings):
    torch.export.save(exported(*arguments, **settings), path)
    return path


def shipped(folder, model, args=(), kwargs=None, dynamic_shapes=None, decomposed=False, **options):
    program = exported(model, args, kwargs, dynamic_shapes)
    fusee.export(
        program.run_decompositions() if decomposed else program, path=folder / "model.fusee", **QUICK | options
    )
    return fusee.load(folder / "model.fusee")


WAYS = ["torch.compile", "fusee.compile", *(pytest.param(name, marks=whole_build) for name in ("export", "build"))]


def by_way(way, folder, model, x, **options):
    """The model as one of the ways in compiles it. For `fusee build`, the options are those of quantisation."""
    if way == "torch.compile":
        return compiled(model, options=options)
    if way == "fusee.compile":
        return traced(model, **options)
    if way == "export":
        return shipped(folder, model, (x,), **options)
    flags = [f"--quantize={options['quantize']}", "--target=native"]
    flags += [word for pattern in options.get("keep_exact", ()) for word in ("--keep-exact", pattern)]
    for number, call in enumerate(options.get("calibration", ())):
        np.savez(folder / f"call{number}.npz", *call)
        flags += ["--calibration", folder / f"call{number}.npz"]
    command("build", saved(folder / "model.pt2", model, (x,)), *flags)
    return fusee.load(folder / "model.fusee")


def leaves(tree):
    """Also of the results that stand for dicts."""
    found = tree_leaves(tree)
    return [part for leaf in found for part in (leaves(list(leaf.values())) if isinstance(leaf, dict) else [leaf])]


def assert_same(got, want, within=OPERATOR_BOUND):
    for ours, eagers in zip(leaves(got), leaves(want), strict=True):
        if isinstance(eagers, torch.Tensor):
            bound = within * largest(eagers) if eagers.is_floating_point() or eagers.is_complex() else 0
            torch.testing.assert_close(torch.as_tensor(ours), eagers, rtol=0, atol=bound, equal_nan=True)
        else:
            assert (type(ours), ours) == (type(eagers), eagers)


@torch.no_grad()
def agree(model, loaded, *args, within=OPERATOR_BOUND, **kwargs):
    """In the results, and in the arguments afterwards."""
    ours, eagers = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    assert_same((loaded(*ours[0], **ours[1]), ours), (model(*eagers[0], **eagers[1]), eagers), within)


def small_bert():
    import transformers as hf
    from test_models import SMALL, VOCABULARY, scrambled

    return scrambled(hf.BertModel(hf.BertConfig(**SMALL, vocab_size=VOCABULARY)))


def any_text(longest=512):
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=longest)}
    return {"input_ids": sizes, "attention_mask": sizes}

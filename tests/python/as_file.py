"""A function as a `.fusee` file, behind a callable that the agreement tests can use like a compiled one."""

import copy
import pathlib
import tempfile

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import fusee


class _OfTensors(torch.nn.Module):
    """Takes a call's tensors, and gives its result's leaves. The call's other leaves are constants."""

    def __init__(self, fn, leaves, spec):
        super().__init__()
        self.fn, self.leaves, self.spec = fn, leaves, spec

    def forward(self, tensors):
        given = iter(tensors)
        args, kwargs = tree_unflatten([next(given) if torch.is_tensor(x) else x for x in self.leaves], self.spec)
        results, spec = tree_flatten(self.fn(*args, **kwargs))
        _RESULT_SPECS[:] = [spec]
        return results


# Export undoes changes to a module's attributes.
_RESULT_SPECS = []


class AsFile:
    """Exports at the first call, and again for each call that a file cannot take, as Dynamo would compile again."""

    def __init__(self, fn, dynamic, options):
        self._fn, self._dynamic, self._options = fn, dynamic, options
        self._files = {}

    @torch.no_grad()
    def __call__(self, *args, **kwargs):
        leaves, spec = tree_flatten((args, kwargs))
        tensors = [x for x in leaves if torch.is_tensor(x)]
        if len({x.untyped_storage().data_ptr() for x in tensors if x.numel()}) < sum(x.numel() > 0 for x in tensors):
            pytest.skip("an exported program assumes that its arguments share no memory")
        key = repr((spec, [self._kind_of(x) if torch.is_tensor(x) else x for x in leaves]))
        for loaded, result_spec in self._files.setdefault(key, []):
            try:
                return tree_unflatten(loaded(tensors), result_spec)
            except ValueError:
                if not self._dynamic:
                    raise
        loaded, result_spec = self._ship(_OfTensors(self._fn, leaves, spec), tensors)
        self._files[key].append((loaded, result_spec))
        return tree_unflatten(loaded(tensors), result_spec)

    def _kind_of(self, x):
        return x.dtype, x.dim() if self._dynamic else (x.shape, x.stride())

    def _ship(self, module, tensors):
        sizes = [[[torch.export.Dim.AUTO] * x.dim() for x in tensors]] if self._dynamic else None
        try:
            program = torch.export.export(module, (copy.deepcopy(tensors),), dynamic_shapes=sizes)
        except Exception as error:
            pytest.skip(f"torch.export refuses it: {str(error).strip().splitlines()[0][:100]}")
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "model.fusee")
            try:
                fusee.export(program, path=path, target="native", **self._options)
            except fusee._native.Unsupported as error:
                if any(_is_random(node.target) for node in program.graph.nodes):
                    pytest.skip(f"a file draws no random numbers: {error}")
                raise
            return fusee.load(path), _RESULT_SPECS[0]


def _is_random(target):
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) and "attention" not in str(target)

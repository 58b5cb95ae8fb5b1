"""A file holds its weights once, whatever its targets."""

import pytest
import torch
from agreement import cpu_only, needs_fusee, whole_build
from shipping import exported
from torch import nn

import fusee

pytestmark = [needs_fusee, cpu_only, whole_build]


@pytest.mark.parametrize("form", [None, "bf16", "fp8", "int8", "int4"])
def test_all_widths_of_vectors_share_the_packed_weights(tmp_path, form):
    # Without `quantize`, the convolution takes Winograd's algorithm.
    model = nn.Sequential(nn.Conv2d(64, 256, 3), nn.Flatten(2), nn.Linear(16 * 16, 4096))
    program = exported(model, (torch.randn(1, 64, 18, 18),))

    def size(*targets):
        fusee.export(program, path=tmp_path / "model.fusee", freeze=True, quantize=form, target=targets)
        return (tmp_path / "model.fusee").stat().st_size

    # The smallest packed matrix has 78 kB, and the code for a target less than 25 kB.
    assert size("avx512", "avx2", "neon") - size("avx512") < 60_000

"""Files take what a tokeniser gives, and `fusee.export` the examples that users have."""

import numpy as np
import pytest
import torch
import transformers as hf
from agreement import needs_fusee, whole_build
from shipping import QUICK

import fusee

pytestmark = [needs_fusee, whole_build, pytest.mark.usefixtures("no_grad")]


class Pooled(torch.nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return (super().forward(input_ids) * attention_mask[..., None]).sum(1)


def batch(rows, length):
    return hf.BatchEncoding(
        {"input_ids": torch.randint(9, (rows, length)), "attention_mask": torch.randint(2, (rows, length))}
    )


@pytest.mark.parametrize("way", ["a batch of 1", "examples"])
def test_sizes_vary(way, tmp_path):
    model, path = Pooled(9, 4), tmp_path / "model.fusee"
    if way == "examples":
        fusee.export(model, path=path, examples=[batch(1, 15), batch(2, 3)], **QUICK)
    else:
        sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
        fusee.export(model, batch(1, 5), path=path, dynamic_shapes=dict.fromkeys(batch(1, 1), sizes), **QUICK)
    for given in (batch(1, 3), batch(6, 20)):
        torch.testing.assert_close(fusee.load(path)(given), model(**given))


def test_integers_of_any_dtype_that_fit(tmp_path):
    add = Pooled(1, 1)
    add.forward = lambda small, flags: small + flags
    fusee.export(
        add, (torch.ones(3, dtype=torch.int8), torch.ones(3, dtype=torch.bool)), path=tmp_path / "a.fusee", **QUICK
    )
    loaded = fusee.load(tmp_path / "a.fusee")
    for dtype in (np.int8, np.int16, np.int32, np.int64):
        assert loaded(np.array([-128, 0, 5, 0, -1], dtype)[::2], np.array([1, 0, 1], dtype)).tolist() == [-127, 5, 0]
    assert loaded(np.array([True, False, True]), np.ones(3, np.uint8)).tolist() == [2, 1, 2]
    for small, flags, message in [
        (np.uint8(200), 1, "'small' has the value 200"),
        (1, 2, "'flags' has the value 2"),
        (0.5, 1, "Convert"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaded(np.full(3, small), np.full(3, flags))

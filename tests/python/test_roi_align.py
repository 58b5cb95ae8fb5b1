"""torchvision's `roi_align`, with fixed and adaptive grids of samples."""

import pytest
import torch
from agreement import OPERATOR_BOUND, agree, agree_at_sizes, compiled
from torchvision.ops import roi_align

both_grids = pytest.mark.parametrize("ratio", [2, -1], ids=["fixed", "adaptive"])


def boxes(count, images, side):
    """Some reach outside the image, and some are thinner than a pixel."""
    corners = torch.rand(count, 2) * side * 1.2 - side * 0.2
    return torch.cat([torch.randint(images, (count, 1)), corners, corners + torch.rand(count, 2) ** 3 * side], 1)


@both_grids
@pytest.mark.parametrize("count", [1, 40], ids=["few", "many"])
def test_all_options(ratio, count):
    def fn(x, rois):
        return roi_align(x, rois, (3, 2), 0.5, ratio), roi_align(x, rois, 2, 0.25, ratio, aligned=True)

    agree(fn, torch.randn(2, 19, 20, 31), boxes(count, 2, 60), within=OPERATOR_BOUND)


@both_grids
def test_boxes_that_are_empty_reversed_or_outside(ratio):
    rois = torch.tensor([[0, 2, 2, 2, 2], [0, 5, 6, 1, 2], [0, -9, -9, -4, -4], [0, 7, 7, 8, 8], [0, -1, -1, 40, 0]])
    x = torch.randn(1, 8, 8, 3, dtype=torch.float64).permute(0, 3, 1, 2)
    agree(lambda x, rois: [roi_align(x, rois, 2, 1.0, ratio, aligned) for aligned in (False, True)], x, rois.double())


@both_grids
def test_any_number_of_boxes(ratio):
    calls = [(torch.randn(2, 5, side, side + 3), boxes(count, 2, side)) for count, side in [(6, 9), (0, 12), (30, 7)]]
    agree_at_sizes(lambda x, rois: roi_align(x, rois, 3, 1.0, ratio), calls, within=OPERATOR_BOUND)


@both_grids
def test_a_number_of_boxes_that_depends_on_data(ratio):
    def fn(x, corners, scores):
        return roi_align(x, [corners[scores > 0.5]], 3, 1.0, ratio)

    run, x, corners = compiled(fn), torch.randn(1, 5, 30, 30), boxes(20, 1, 30)[:, 1:]
    for scores in (torch.rand(20), torch.zeros(20), torch.eye(20)[3], torch.ones(20)):
        agree(fn, x, corners, scores, run=run, within=OPERATOR_BOUND)


def test_a_box_in_an_image_that_is_not_there_raises():
    run, x = compiled(lambda x, rois: roi_align(x, rois, 2, 1.0, 2)), torch.randn(2, 3, 4, 4)
    run(x, torch.tensor([[1.0, 0, 0, 1, 1]]))
    with pytest.raises(IndexError, match="roi_align"):
        run(x, torch.tensor([[2.0, 0, 0, 1, 1]]))

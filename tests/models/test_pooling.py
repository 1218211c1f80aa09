import pytest
import torch
import torchvision

from sbg.models.pooling import pool_all_levels, pool_single_level, roi_align


def plain(features, boxes, stride, aligned):
    return torchvision.ops.roi_align(features, [boxes], 7, 1 / stride, 2, aligned)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("shape", [(9, 13), (1, 1)])
def test_values_and_gradients_equal_torchvisions(aligned, shape):
    torch.manual_seed(0)
    features = torch.randn(1, 5, *shape, requires_grad=True)
    # Some boxes lie outside the map, and some are smaller than one of its pixels.
    starts = torch.rand(200, 2) * 160 - 30
    boxes = torch.cat([starts, starts + torch.rand(200, 2) ** 3 * 120], dim=1)
    ours, theirs = roi_align(features, boxes, 8, aligned), plain(features, boxes, 8, aligned)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)
    upstream = torch.randn_like(theirs)
    gradients = [torch.autograd.grad(pooled, features, upstream)[0] for pooled in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("strides", "expected"),
    [((4, 8, 16, 32), [4, 4, 8, 16, 32, 32]), ((8, 32), [8, 8, 8, 8, 32, 32]), ((16,), [16] * 6)],
)
def test_a_box_is_read_from_the_level_that_suits_its_size(strides, expected):
    maps = [torch.full((1, 2, 1024 // stride, 1024 // stride), float(stride)) for stride in strides]
    boxes = torch.tensor([[0, 0, side - 1, side - 1] for side in (5.0, 111, 112, 224, 448, 1000)])
    assert pool_single_level(maps, boxes, strides, False).mean(dim=(1, 2, 3)).tolist() == expected


@pytest.mark.parametrize("count", [0, 3])
def test_all_levels_are_stacked_along_channels(count):
    maps, boxes = [torch.randn(1, 2, 16, 16), torch.randn(1, 3, 8, 8)], torch.rand(count, 4).cumsum(1) * 15
    expected = torch.cat([plain(maps[0], boxes, 4, True), plain(maps[1], boxes, 8, True)], dim=1)
    torch.testing.assert_close(pool_all_levels(maps, boxes, (4, 8), True), expected)

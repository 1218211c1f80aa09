"""The reader of `torch.save`'s files gives what `torch.load` gives, and holds no tensor."""

import tracemalloc

import numpy as np
import pytest
import torch

from sbg.core.torch_file import load_torch_file
from sbg.importing import import_results
from support.forks import draw_images, write_results

both_formats = pytest.mark.parametrize("zipped", [True, False])


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_every_kind_of_tensor_and_array_is_read_as_it_was_saved(tmp_path, zipped, protocol):
    whole = torch.arange(60.0).reshape(3, 4, 5) / 4
    kinds = torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool
    tensors = [
        *(
            whole,
            whole[1],
            whole.permute(2, 0, 1),
            whole[:, 1:3, ::2],
            whole[2, 3, 4],
            whole[:0],
            whole[0, 0].expand(2, 5),
        ),
        *(whole.to(kind) for kind in kinds),
        torch.nn.Parameter(whole),
        torch.empty(0, 4),
    ]
    arrays = [np.arange(6).reshape(2, 3).T, np.array([1.5], ">f4"), np.array(["a", "bc"]), np.empty((0, 4))]
    plain = {"size": torch.Size([3, 4]), "number": np.int64(7), "path": np.str_("a.jpg"), "set": {1}}
    contents = [tensors, arrays, plain, np.array([{}]), torch.device("cpu")]
    torch.save(contents, tmp_path / "file", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    read_tensors, read_arrays, read_plain, *_ = load_torch_file(tmp_path / "file")
    for read, tensor in zip(read_tensors, tensors, strict=True):
        expected = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()
        np.testing.assert_array_equal(np.asarray(read), expected, strict=True)
    for read, array in zip(read_arrays, arrays, strict=True):
        np.testing.assert_array_equal(np.asarray(read), array)
    assert read_plain == plain


@both_formats
def test_memory_does_not_grow_with_the_scores(tmp_path, monkeypatch, zipped):
    monkeypatch.setattr("sbg.importing.files._PART_BYTES", 1 << 20)
    peaks, sizes = [], []
    for count in (10, 100):
        images = [
            image | {"logits": np.pad(image["logits"], ((0, 0), (0, 10_000)), constant_values=-20)}
            for image in draw_images("test", count)
        ]
        file = write_results(tmp_path / str(count), images, zipped=zipped)
        tracemalloc.start()
        import_results(file, file.with_name("cache.zarr"), split="test")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        sizes.append(file.stat().st_size)
    assert peaks[1] - peaks[0] < (sizes[1] - sizes[0]) / 10

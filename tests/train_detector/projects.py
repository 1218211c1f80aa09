"""Small projects for either library."""

from importlib.util import find_spec

import pytest

from sbg.datasets.synthetic import write_scenes

needs_detectron2 = [
    pytest.mark.detectron2,
    pytest.mark.skipif(find_spec("detectron2") is None, reason="detectron2 is not installed"),
]
KINDS = ["torchvision", pytest.param("detectron2", marks=needs_detectron2)]


def write_project(folder, kind, train=20, val=8, test=4):
    """An SGDet project on drawn scenes with the tiny backbone. Returns its settings file."""
    write_scenes(folder / "my scenes", train=train, val=val, test=test)
    config = folder / "sbg.toml"
    config.write_text(
        f'[data]\npath = "my scenes"\n\n[model]\ntask = "sgdet"\n\n'
        f'[detector]\nkind = "{kind}"\nbackbone = "tiny"  # no download\n'
    )
    return config

import tomllib

import yaml

from tests.manual.pages import ROOT

CONDA_NAMES = {
    "huggingface-hub": "huggingface_hub",
    "matplotlib": "matplotlib-base",
    "torch": "pytorch",
    "xxhash": "python-xxhash",
}


def test_the_conda_environment_has_every_dependency():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    bounds = (requirement.split(">=") for requirement in required)
    assert {f"{CONDA_NAMES.get(name, name)}>={version}" for name, version in bounds} <= set(listed)


def test_h5py_is_one_that_imports_with_numpy_2():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = dict(requirement.split(">=") for requirement in required)["h5py"]
    assert tuple(map(int, oldest.split("."))) >= (3, 11)

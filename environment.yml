# sbg's dependencies together with detectron2, which is not on PyPI:
#   conda env create -f environment.yml && conda activate sbg && pip install --no-deps .
# For a GPU, change detectron2's build from cpu* to cuda*.
name: sbg
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6=cpu*
  - click>=8.2
  - filelock>=3.24
  - h5py>=3.11
  - huggingface_hub>=1.5
  - ijson>=3.2
  - jinja2>=3.1
  - matplotlib-base>=3.8
  - networkx>=3.2
  - numcodecs>=0.14
  - numpy>=2.0.2
  - pandas>=2.2
  - pillow>=10.3
  - platformdirs>=4.0
  - pycocotools>=2.0.8
  - pydantic>=2.7.4
  - python-xxhash>=3.4
  - pytorch>=2.10
  - pyyaml>=6.0
  - rich>=14.1
  - safetensors>=0.4.3
  - scipy>=1.13
  - timm>=1.0.9
  - tomlkit>=0.12
  - torchmetrics>=1.9
  - torchvision>=0.25
  - transformers>=5.17
  - zarr>=3.1.3
  # To install and test
  - hypothesis
  - pip
  - pytest

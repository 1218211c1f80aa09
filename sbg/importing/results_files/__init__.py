"""Reading the results files that relation models save with `torch.save`."""

from sbg.core.torch_file import is_torch_file
from sbg.importing.results_files.reader import read_results

__all__ = ["is_torch_file", "read_results"]

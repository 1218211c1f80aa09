"""Label embeddings from a GloVe text file."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from sbg.errors import UserError


def read_word_vectors(path: Path, classes: Sequence[str]) -> dict[int, Tensor]:
    """The vector of each class that has one: that of its name, else the mean over the words of its name."""
    if not path.is_file():
        raise UserError(f"{path}: no such file; mend model.word_vectors, or remove it")
    names = {label: name.lower() for label, name in enumerate(classes) if label}
    words = {label: name.replace("_", " ").replace("-", " ").split() for label, name in names.items()}
    found = _read_rows(path, {*names.values(), *(word for parts in words.values() for word in parts)})
    vectors = {}
    for label, name in names.items():
        if (
            known := [found[name]]
            if name in found
            else [found[word] for word in words[label] if word in found]
        ):
            vectors[label] = torch.stack(known).mean(dim=0)
    if not vectors:
        raise UserError(f"{path}: no class name is among its words; name a GloVe text file in their language")
    return vectors


def _read_rows(path: Path, wanted: set[str]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, start=1):
            word, _, values = line.partition(" ")
            if word not in wanted or word in found:
                continue
            problem = f"{path}, line {number}: not a word and its vector; name a whole GloVe text file"
            try:
                found[word] = vector = torch.tensor([float(value) for value in values.split()])
            except ValueError:
                raise UserError(problem) from None
            if not 0 < len(vector) == len(next(iter(found.values()))) or not vector.isfinite().all():
                raise UserError(problem)
    return found

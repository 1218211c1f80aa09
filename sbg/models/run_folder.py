"""Finding the checkpoint in the folder of a Scene-Graph-Benchmark run."""

from pathlib import Path, PureWindowsPath

from sbg.core.errors import UserError


def checkpoint_file(path: Path) -> Path:
    """Return `path`, or for a folder the file that Scene-Graph-Benchmark itself would load from it.

    A run that stops early writes no `model_final.pth`. Its file `last_checkpoint` has the path of the newest
    checkpoint on the machine that trained, so only the name in that path is used.
    """
    if not path.is_dir():
        return path
    listing, name = path / "last_checkpoint", "model_final.pth"
    if listing.is_file():
        name = PureWindowsPath(listing.read_text(encoding="utf-8-sig", errors="replace").strip()).name
    if not (path / name).is_file():
        cause = f"which {listing.name} names" if listing.is_file() else f"and no file {listing.name}"
        raise UserError(f"{path}: this folder has no {name}, {cause}; name the file of the checkpoint")
    return path / name

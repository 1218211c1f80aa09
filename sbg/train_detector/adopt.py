"""Pointing a settings file at the detector that was trained for it."""

from pathlib import Path

import tomlkit

from sbg.files import replacing


def adopt_detector(config: Path, weights: Path) -> None:
    """Set `weights` under [detector] in the settings file `config`, and keep its comments and layout."""
    folder, weights = config.absolute().parent, weights.absolute()
    entry = weights.relative_to(folder) if weights.is_relative_to(folder) else weights
    document = tomlkit.parse(config.read_text(encoding="utf-8-sig"))
    document.setdefault("detector", tomlkit.table())["weights"] = entry.as_posix()
    with replacing(config.resolve()) as scratch:
        scratch.write_text(tomlkit.dumps(document), encoding="utf-8")

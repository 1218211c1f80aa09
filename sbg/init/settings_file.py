"""Writing `sbg.toml`, without losing what the user wrote there."""

from pathlib import Path
from typing import Any

import tomlkit

from sbg.core.files import replacing
from sbg.settings import SECTIONS, DataSettings, Settings, load_settings


def save_settings(settings: Settings, path: Path | str) -> None:
    """Write `settings`, with every path inside the file's folder made relative to it.

    In an existing settings file, only the entries that differ are changed, so its comments and layout stay.
    Any other file is refused. A new file gets the entries that are not at their default, and those that
    people look for.
    """
    path = Path(path)
    folder = path.absolute().parent
    wanted = _as_written(settings, folder)
    if path.exists():
        present, shown = _as_written(load_settings(path), folder), set()
        document = tomlkit.parse(path.read_bytes().decode("utf-8-sig"))
    else:
        present, shown = (
            _as_written(Settings(data=DataSettings(path=Path())), folder),
            _shown_entries(settings),
        )
        document = tomlkit.document()
        wanted["model.task"] = settings.model.task if "model.task" in shown else None
    for entry in wanted | present:
        section, _, name = entry.rpartition(".")
        if (value := wanted.get(entry)) is None:
            (document.get(section, {}) if section else document).pop(name, None)
        elif entry in shown or value != present.get(entry):
            (document.setdefault(section, tomlkit.table()) if section else document)[name] = value
    # The new text holds all that the user wrote, so the file need not be unchanged.
    with replacing(path.resolve(), lambda _: True) as scratch:
        scratch.write_bytes(tomlkit.dumps(document).encode())


def set_detector_weights(config: Path, weights: Path) -> None:
    """Set `weights` under [detector] in the settings file `config`, and keep its comments and layout."""
    save_settings(load_settings(config).override("detector", weights=weights.absolute()), config)


def _as_written(settings: Settings, folder: Path) -> dict[str, Any]:
    """Return every entry by its dotted name, with the value that a file in `folder` would hold."""

    def portable(entry: Path) -> str:
        return (entry.relative_to(folder) if entry.is_relative_to(folder) else entry).as_posix()

    fields = settings.as_fields(portable)
    if "://" not in settings.cache:
        fields["cache"] = portable(Path(settings.cache))
    sections = {section: fields.pop(section) or {} for section in SECTIONS}
    return fields | {
        f"{section}.{name}": entries[name] for section, entries in sections.items() for name in entries
    }


def _shown_entries(settings: Settings) -> set[str]:
    model, shown = settings.model, {"version", "cache", "results", "data.path", "extract.feature_width"}
    if model.checkpoint is not None:
        return shown | ({"model.task"} if "task" in model.model_fields_set else set())
    return shown | {
        "detector.kind",
        "model.name",
        "model.task",
        "model.preset",
        "model.weights",
        "train.seed",
    }

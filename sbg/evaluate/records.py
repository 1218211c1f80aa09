"""The identity of a row of the table, the record of one of its seeds, and the labels that tables show."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from sbg.cache_schema import Lineage
from sbg.core.errors import UserError
from sbg.corrections.declared import Setting
from sbg.metrics.scores import Scores

Strength = float | Literal["val"] | None
"""The strength of a row: a number, `val` for the best one on val, or None for the correction's own."""


class Source(BaseModel):
    """Where the code of a row comes from.

    Attributes:
        kind: `baseline` or `generator` for the classes of sbg, and `own` for a class of the user.
        class_name: the name of the class.
        file: the file of the user's class, relative to the folder of the results.
        code: a digest of the user's Python files. Code without a file cannot be compared with any other code,
            so it gets a new random value in each run.
    """

    model_config = ConfigDict(frozen=True)

    kind: Literal["baseline", "generator", "own"]
    class_name: str
    file: str | None = None
    code: str = ""


class RowKey(BaseModel):
    """The identity of one seed of a row. `settings` are those that were requested, before any fit."""

    model_config = ConfigDict(frozen=True)

    name: str
    settings: dict[str, Setting]
    strength: Strength = None
    seed: int | None
    source: Source

    @property
    def request(self) -> tuple[Any, ...]:
        """What the user asked for: the file, the name, the class and the settings."""
        return self.source.file, self.name, self.source.class_name, frozenset(self.settings.items())

    @property
    def row(self) -> tuple[Any, ...]:
        """A key that is equal for those seeds and relation models whose scores may be averaged."""
        return *self.request[1:], self.source.code, self.strength


class Record(BaseModel):
    """One seed of a row, with all that any command needs to know about it.

    Attributes:
        scores: the rank of every annotated relation.
        curve: the scores at the strengths of the trade-off figure. Only a row's first seed has them.
        lineage: the settings that were used, and the digests of the splits and files that the row depends on.
        command: the command that scored the row, or None if it was scored from Python.
        remarks: all notes on the row.
        caveats: the notes that limit a comparison with other rows.
        fitted_splits: the splits that the row was fitted or tuned on.
        history: the points of the training figure.
    """

    model_config = ConfigDict(frozen=True)

    key: RowKey
    scores: InstanceOf[Scores] = Field(exclude=True)
    curve: dict[float, InstanceOf[Scores]] = Field(default={}, exclude=True)
    lineage: Lineage = Lineage()
    command: str | None = None
    remarks: list[str] = []
    caveats: list[str] = []
    fitted_splits: list[str] = []
    history: list[dict[str, float]] = []
    parameters: int | None = None
    fit_seconds: float | None = None


def labels_of(keys: Sequence[RowKey]) -> list[str]:
    """Return the label of each key, such as `ours (power=2)@0.5`. Only the seeds of one row share a label.

    A label is the row's name, followed by what tells the row from others of that name, and by its strength.
    """
    for further in ((), ("file",), ("file", "code")):  # These are shown only if nothing else differs.
        labels = [_label(key, [other for other in keys if other.name == key.name], further) for key in keys]
        if len(set(labels)) == len({(label, key.row) for label, key in zip(labels, keys, strict=True)}):
            return labels
    raise UserError(
        "two different rows would have the same label in the table; "
        "give them different names, or strengths that differ within their first six digits"
    )


def _label(key: RowKey, namesakes: Sequence[RowKey], further: Sequence[str]) -> str:
    def facts(key: RowKey) -> dict[str, Any]:
        sources = {name: getattr(key.source, name) for name in further}
        return {"class": key.source.class_name, **sources, **key.settings}

    own, others = facts(key), list(map(facts, namesakes))
    names = dict.fromkeys(name for other in others for name in other)
    differing = (name for name in names if any(other.get(name) != own.get(name) for other in others))
    details = ", ".join(f"{name}={own.get(name)}" for name in differing)
    strength = f"{key.strength:g}" if isinstance(key.strength, float) else key.strength
    return key.name + (f" ({details})" if details else "") + (f"@{strength}" if strength else "")


def split_strength(option: str) -> tuple[str, Strength]:
    """Divide a `--method` such as `reweight@val` or `mine.py:Mine@0.5` into the method and the strength."""
    method, at, strength = option.rpartition("@")
    if not at or ":" in strength:  # The path of a file may contain @.
        return option, None
    try:
        return method, "val" if strength == "val" else float(strength)
    except ValueError:
        raise UserError(
            f"{option}: {strength!r} is not a strength; give a number or `val`, as in {method}@0.5"
        ) from None

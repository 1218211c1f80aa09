"""`sbg.toml`: the data set, model, task and paths of one experiment."""

import tomllib
from pathlib import Path
from typing import Any, Literal, Self

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from sbg.errors import UserError
from sbg.files import replacing

SETTINGS_VERSION = 1

Task = Literal["predcls", "sgcls", "sgdet"]
DetectorKind = Literal["torchvision", "detectron2", "maskrcnn-benchmark", "none"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class DataSettings(Section):
    path: Path
    format: str | None = None
    splits: Path | None = None
    images: Path | None = None
    flip: bool = False


class DetectorSettings(Section):
    kind: DetectorKind = "torchvision"
    backbone: str | None = None
    """A timm model name, or `tiny` for a small network that needs no download. Default: the preset's."""
    weights: Path | None = None
    """A trained detector. Without one, kind `torchvision` is a bare backbone."""
    config: Path | None = None
    """A detectron2 config, or the `config.yml` of a Scene-Graph-Benchmark detector."""


class ModelSettings(Section):
    name: Literal["transformer", "motif", "vctree", "frequency"] = "transformer"
    label: str | None = None
    """What tables call this model. Default: its name."""
    task: Task = "predcls"
    """If it is left out, a checkpoint's config decides."""
    preset: Literal["small", "paper"] = "small"
    pixels: bool = True
    """False keeps the picture from the relation model, which then reads labels and boxes alone."""
    frequency_term: bool | None = None
    """Whether counts of predicates by class pair are added to the logits. Default: with preset `paper`."""
    word_vectors: Path | None = None
    """A GloVe text file, from which the label embeddings start."""
    weights: Path = Path("model.safetensors")
    checkpoint: Path | None = None
    """A whole Scene-Graph-Benchmark checkpoint, used in place of `weights`."""
    checkpoint_config: Path | None = None
    dictionary: Path | None = None
    """The class and predicate names of `checkpoint`, for use without a data set."""
    effect: Literal["none", "TDE"] | None = None
    """For a checkpoint of the causal predictor. Default: what its config says."""


class TrainSettings(Section):
    """Entries that are left out come from the preset."""

    seed: NonNegativeInt = 0
    iterations: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    """Images in a step, over all processes together."""
    learning_rate: PositiveFloat | None = None
    rtpb: bool = False
    """Train against RTPB's resistance bias."""


class ExtractSettings(Section):
    features: Literal["model", "backbone"] = "model"
    feature_width: PositiveInt | Literal["full"] = 256
    image_features: bool = False
    pairs: Literal["all", "annotated"] = "all"
    keep_best: PositiveInt | None = None
    mixed_precision: bool = True
    """On a GPU, use float16 if a trial on val shows that it moves no metric by more than 0.1 points."""


class Settings(Section):
    version: int = SETTINGS_VERSION
    cache: str = "cache.zarr"
    results: Path = Path("results")
    data: DataSettings | None = None
    detector: DetectorSettings = Field(default_factory=DetectorSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    extract: ExtractSettings = Field(default_factory=ExtractSettings)

    def require_data(self) -> DataSettings:
        if self.data is None:
            raise UserError("the settings have no [data] section; run `sbg init DATA`")
        return self.data

    def override(self, section: str, **values: Any) -> Self:
        """A copy in which those of `values` that are not None replace the entries of `section`."""
        fields = _entries(self)
        given = {name: value for name, value in values.items() if value is not None}
        fields[section] = (fields[section] or {}) | given
        try:
            return self.model_validate(fields)
        except ValidationError as error:
            raise UserError(_first_problem(error)) from None


def load_settings(path: Path | str = "sbg.toml") -> Settings:
    """Read a settings file. Its relative paths start at its own folder, so a project can be moved."""
    path = Path(path)
    if not path.is_file():
        raise UserError(f"{path}: no such file; run `sbg init DATA` here, or name one with --config")
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: not TOML in UTF-8 ({error}); mend it or run `sbg init` again") from None
    if fields.get("version", SETTINGS_VERSION) != SETTINGS_VERSION:
        raise UserError(f"{path}: version {fields['version']} comes from a newer sbg; upgrade sbg")
    try:
        settings = Settings.model_validate(fields)
    except ValidationError as error:
        raise UserError(f"{path}: {_first_problem(error)}; mend that entry") from None
    folder = path.absolute().parent
    fields = _map_paths(_entries(settings), lambda entry: folder / entry.expanduser())
    if "://" not in settings.cache:
        fields["cache"] = str(folder / Path(settings.cache).expanduser())
    return Settings.model_validate(fields)


def save_settings(settings: Settings, path: Path) -> None:
    """Write `settings`, with every path inside the file's folder made relative to it."""
    folder = path.absolute().parent

    def portable(entry: Path) -> str:
        return (entry.relative_to(folder) if entry.is_relative_to(folder) else entry).as_posix()

    fields = _map_paths(_entries(settings, exclude_none=True), portable)
    if settings.model.checkpoint is None:
        fields["model"]["task"] = settings.model.task
    if "://" not in settings.cache:
        fields["cache"] = portable(Path(settings.cache))
    with replacing(path) as scratch:
        scratch.write_text(tomli_w.dumps(fields), encoding="utf-8")


def _entries(settings: Settings, exclude_none: bool = False) -> dict[str, Any]:
    """All entries, defaults included, but for a task that nobody chose: a checkpoint may yet name it."""
    exclude = None if "task" in settings.model.model_fields_set else {"model": {"task"}}
    return settings.model_dump(exclude=exclude, exclude_none=exclude_none)


def _map_paths(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map_paths(entry, change) for name, entry in value.items()}
    return change(value) if isinstance(value, Path) else value


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'][:2]))}: {problem['msg'].lower()}"

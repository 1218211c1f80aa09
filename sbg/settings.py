"""`sbg.toml`: the data set, model, task and paths of one experiment."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationError,
)

from sbg.core.boxes import BoxFormat
from sbg.core.errors import UserError

SETTINGS_VERSION = 1
DEFAULT_CONFIG = Path("sbg.toml")
NO_DEBIASING = "none"
PRETRAINED_TRANSFORMER = "vit_small_patch14_dinov2.lvd142m"
"""The backbone that `sbg init` enters for SGCls and SGDet under preset `small`."""

Task = Literal["predcls", "sgcls", "sgdet"]
DetectorKind = Literal["torchvision", "detectron2", "maskrcnn-benchmark", "transformers", "none"]
Exif = Literal["raw", "upright"]
BoxScale = PositiveInt | Literal["pixels"]
Size = tuple[PositiveInt, PositiveInt]
"""Width and height."""
Seed = Annotated[int, Field(ge=0, le=2**32)]

SECTIONS = ("data", "detector", "model", "train", "extract", "bgan")
# The sections whose entries are also options of a command.
_OPTION_SECTIONS = ("train", "extract")


def _upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a settings file, with the earlier `rtpb = true` as `debias = "rtpb"`."""
    train = fields.get("train")
    if not isinstance(train, dict) or not isinstance(train.get("rtpb"), bool):
        return fields
    train = dict(train)
    if train.pop("rtpb"):
        if train.get("debias", "none") not in ("none", "rtpb"):
            raise UserError(
                f"train.rtpb and train.debias = {train['debias']!r} ask for two methods; "
                "remove one of the two entries"
            )
        train["debias"] = "rtpb"
    return fields | {"train": train}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class DataSettings(Section):
    """The data set. `sbg init` writes this section."""

    path: Path
    """The folder of the data set, or its annotation file."""
    format: str | None = None
    """The format of the annotations. By default, sbg recognises it from the files."""
    splits: Path | None = None
    """A split file, which replaces the data set's own split."""
    images: Path | None = None
    """The folder of the images, if they are not beside the annotations or in `images/`."""
    flip: bool = False
    """Whether half of the training images are mirrored. Keep it off if a predicate says "left" or "right".
    `sbg init` turns it on only for the vocabularies of VG150, GQA-200 and GQA."""
    exif: Exif | None = None
    """Whether the boxes were drawn on the stored pixels (`raw`) or after the EXIF rotation (`upright`).
    By default, sbg compares the width and height in the annotations with those of each file."""
    box_format: BoxFormat | None = None
    """The format of the boxes, if it is not the usual one for these files."""
    box_scale: BoxScale | None = None
    """The longer side of the image in which the boxes were measured, or `"pixels"` for the image's own size.
    By default, it is the N of an h5 file's array `boxes_N`, and `"pixels"` in every other format."""
    first_class: Literal[0, 1] | None = None
    """The number of the first real class, if it is not the usual one for these files."""
    first_predicate: Literal[0, 1] | None = None
    """The number of the first real predicate, if it is not the usual one for these files."""
    top_classes: PositiveInt | None = None
    """For the format `vg`: how many of the most frequent classes are kept. The default is 150."""
    top_predicates: PositiveInt | None = None
    """For the format `vg`: how many of the most frequent predicates are kept. The default is 50."""
    class_aliases: Path | None = None
    """For the format `vg`: a text file in which the first class name of each line replaces the others."""
    predicate_aliases: Path | None = None
    """For the format `vg`: a text file in which the first predicate of each line replaces the others."""
    image_sizes: dict[str, Size] | None = None
    """The true sizes of the images for which Visual Genome lists a wrong size, by file name. Without this
    entry, each command measures the images."""
    image_digests: Path | None = None
    """The file in which `sbg init` recorded the digests of the images. With it, sbg finds the same
    duplicates on a machine that lacks the image files."""
    allow_overlap: bool | None = None
    """Whether to keep the images that seem to be in two splits. Every table then carries a warning."""

    @property
    def name(self) -> str:
        """What tables call the data set: the name of its folder or file."""
        return self.path.resolve().name


class DetectorSettings(Section):
    """The detector, which gives the relation model its feature maps, and in SGDet its boxes."""

    kind: DetectorKind = "torchvision"
    """The library that runs the detector. With `none`, the model reads only labels and boxes."""
    backbone: str | None = None
    """A timm model, or `tiny` for a small network that needs no download. By default, the preset decides."""
    weights: Path | None = None
    """A trained detector, or a folder that transformers wrote. Without it, the kind `torchvision` is only a
    backbone."""
    config: Path | None = None
    """A detectron2 config, or the `config.yml` of a Scene-Graph-Benchmark detector."""
    images_at_once: PositiveInt | None = None
    """How many images of a training batch are in memory together. It changes neither the batch nor the
    schedule. The default is 1 with the preset `paper`, and otherwise 2."""
    name: str | None = None
    """For the kind `transformers`: the name of a model on the Hugging Face hub."""
    synonyms: dict[str, str] | None = None
    """For the kind `transformers`: a table from the detector's labels to the data set's classes."""
    min_score: float | None = Field(default=None, ge=0, le=1)
    """For the kind `transformers`: the lowest score of an object. The default depends on the detector."""


class ModelSettings(Section):
    """The relation model."""

    # The name is looked up only where a model is built, because stages 2 and 3 need no model.
    name: str = "transformer"
    """The architecture: `transformer`, `motif`, `vctree`, `frequency`, or one that you have registered."""
    label: str | None = None
    """The name of the model in tables. By default it is `name`, followed by any debiasing method."""
    task: Task = "predcls"
    """What the model is given. If this entry is left out, the config of a checkpoint decides."""
    preset: Literal["small", "paper"] = "small"
    """The size of the model and its training: `small` for a CPU, and `paper` for a GPU."""
    pixels: bool = True
    """Whether the relation model sees the image. If not, it reads only labels and boxes. The generator can
    still see the image, with `features = "backbone"` under `[extract]`."""
    frequency_term: bool | None = None
    """Whether a trainable table of predicate counts for each pair of classes is added to the logits. By
    default it is added only with the preset `paper`."""
    word_vectors: Path | None = None
    """A GloVe text file. The label embeddings take its width and start from it. A name of several words
    gets the mean of their vectors."""
    weights: Path = Path("model.safetensors")
    """The file that `sbg train-sgg` writes."""
    checkpoint: Path | None = None
    """A whole Scene-Graph-Benchmark checkpoint, which is used in place of `weights`."""
    checkpoint_config: Path | None = None
    """The YAML config of `checkpoint`, if it is not beside it."""
    dictionary: Path | None = None
    """A file with the names of the classes and predicates of `checkpoint`, for use without a data set."""
    effect: Literal["none", "TDE"] | None = None
    """Whether a checkpoint of the causal predictor applies TDE. By default, its config decides."""


class TrainSettings(Section):
    """The training of the relation model. The preset decides what is left out."""

    seed: NonNegativeInt = 0
    """The seed of the relation model, and of the detector."""
    iterations: PositiveInt | None = None
    """The number of training steps."""
    batch_size: PositiveInt | None = None
    """The number of images in a step, over all processes together."""
    learning_rate: PositiveFloat | None = None
    """The learning rate after the warm-up."""
    debias: str = NO_DEBIASING
    """A published debiasing method: `rtpb`, `ietrans`, `fgpl`, `cogtree`, `gcl` or `cfa`."""
    plain_weights: Path | None = None
    """A model that was trained on the same data without debiasing. IETrans, FGPL and CogTree need one, and
    otherwise train it first."""


class ExtractSettings(Section):
    """What `sbg extract` stores."""

    features: Literal["model", "backbone"] = "model"
    """Which union feature is stored: the relation model's own, or one that is pooled from the backbone."""
    feature_width: PositiveInt | Literal["full"] = 256
    """The width to which each stored feature is reduced, or `"full"` to store it whole."""
    image_features: bool = False
    """Whether a feature of each whole image is stored too."""
    pairs: Literal["all", "annotated"] = "all"
    """Which pairs are stored. With only the annotated pairs, there are accuracies but no recalls."""
    keep_best: PositiveInt | None = None
    """In SGDet, how many of the best pairs of each image are stored. By default, all are."""
    batch_size: PositiveInt = 8
    """The number of images that a GPU takes at once."""
    mixed_precision: bool = True
    """Whether a GPU may use float16. It does so only if that hardly changes the logits on a few images."""


class BganSettings(Section):
    """The generators that `sbg run` trains. Any setting of the recipe may stand here too.

    Without `recipe`, such a setting applies to both recipes. Runs with `--name` start from it as well.
    """

    # The recipe checks the other entries, because importing it needs torch.
    model_config = ConfigDict(extra="allow")

    recipe: str | None = None
    """`balanced`, which is the default, or `paper`."""
    name: str | None = None
    """The name of the generator's row in tables. The default is `sbg-` and the recipe."""
    seed: Seed | Annotated[list[Seed], Field(min_length=1)] | None = None
    """One seed, or a list of seeds. The default is 0."""

    @property
    def recipe_name(self) -> str:
        return self.recipe or "balanced"

    @property
    def method(self) -> str:
        """The row of the project's generator."""
        return self.name or f"sbg-{self.recipe_name}"

    @property
    def seeds(self) -> list[int]:
        return self.seed if isinstance(self.seed, list) else [self.seed or 0]


class Settings(Section):
    """All the settings of one project, as `load_settings` reads them from `sbg.toml`."""

    version: int = SETTINGS_VERSION
    """The format version of this file."""
    cache: str = "cache.zarr"
    """The cache, as a folder or an `s3://` address."""
    results: Path = Path("results")
    """The folder that `sbg eval` writes."""
    data: DataSettings | None = None
    detector: DetectorSettings = Field(default_factory=DetectorSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    extract: ExtractSettings = Field(default_factory=ExtractSettings)
    bgan: BganSettings = Field(default_factory=BganSettings)

    _path: Path | None = PrivateAttr(default=None)
    _overridden: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def path(self) -> Path | None:
        """The file that these settings were read from."""
        return self._path

    @property
    def overridden(self) -> dict[str, Any]:
        """The values that options have replaced, for the cache, `[train]` and `[extract]`, by dotted name."""
        return dict(self._overridden)

    def entries(self) -> dict[str, Any]:
        """Return the entries of all sections by dotted name, as JSON would hold them."""
        sections = {
            name: value for name, value in self.model_dump(mode="json").items() if isinstance(value, dict)
        }
        return {
            f"{section}.{name}": value
            for section, entries in sections.items()
            for name, value in entries.items()
        }

    def as_fields(self, change_path: Callable[[Path], Any] = Path) -> dict[str, Any]:
        """Return all entries by section, with `change_path` applied to each path.

        An unset task is left out, so that a checkpoint can name it.
        """

        def changed(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: changed(entry) for name, entry in value.items()}
            return change_path(value) if isinstance(value, Path) else value

        exclude = None if "task" in self.model.model_fields_set else {"model": {"task"}}
        return changed(self.model_dump(exclude=exclude))

    @property
    def has_hub_detector(self) -> bool:
        """Whether a detector of transformers gives the objects. It is not part of the model's weights."""
        return self.detector.kind == "transformers"

    @property
    def training_task(self) -> Task:
        """The task that is trained. Behind a hub detector, the model learns from true boxes and labels."""
        return "predcls" if self.has_hub_detector and self.model.task == "sgdet" else self.model.task

    @property
    def needs_detector(self) -> bool:
        """Whether `sbg train-detector` must run before a relation model can be trained."""
        is_needed = self.training_task == "sgdet" or self.detector.kind == "detectron2"
        return is_needed and not (self.detector.weights or self.model.checkpoint)

    @property
    def frozen_outputs(self) -> Path:
        """The folder in which the stages keep what a costly frozen network gave for each image."""
        return self.model.weights.with_name("frozen-outputs")

    def with_cache(self, cache: str | None) -> Self:
        """Return these settings with the cache that an option names."""
        if not cache or _place(cache) == _place(self.cache):
            return self
        changed = self.model_copy(update={"cache": cache})
        changed._overridden = {"cache": self.cache} | self._overridden
        return changed

    def require_data(self) -> DataSettings:
        if self.data is None:
            raise UserError("the settings have no [data] section; run `sbg init DATA`")
        return self.data

    def override(self, section: str, **values: Any) -> Self:
        """Return a copy with other values in one section.

        Args:
            section: the name of the section, such as `"model"`.
            **values: the new entries. A value of None changes nothing.

        Raises:
            UserError: if an entry is unknown, or if its value is not allowed.
        """
        fields = self.as_fields()
        if section not in SECTIONS:
            raise UserError(f"the settings have no section {section!r}; choose one of {', '.join(SECTIONS)}")
        given = {name: value for name, value in values.items() if value is not None}
        fields[section] = (fields[section] or {}) | given
        try:
            changed = self.model_validate(fields)
        except ValidationError as error:
            raise UserError(_first_problem(error)) from None
        before = {
            f"{section}.{name}": getattr(getattr(self, section), name)
            for name in given
            if section in _OPTION_SECTIONS
        }
        changed._path, changed._overridden = self._path, before | self._overridden
        return changed


def load_settings(path: Path | str = "sbg.toml") -> Settings:
    """Read a settings file. Its relative paths start at its own folder, so a project can be moved.

    Args:
        path: the settings file.

    Raises:
        UserError: if the file is missing, or if it has a wrong entry.
    """
    path = Path(path)
    if not path.is_file():
        raise UserError(
            f"{path}: no such file; run `sbg init DATA` here, or name your settings with --config"
        )
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not TOML in UTF-8 ({error}); fix that line") from None
    if fields.get("version", SETTINGS_VERSION) != SETTINGS_VERSION:
        raise UserError(f"{path}: version {fields['version']} comes from a newer sbg; upgrade sbg")
    try:
        settings = Settings.model_validate(_upgraded(fields))
    except ValidationError as error:
        raise UserError(f"{path}: {_first_problem(error)}; fix that entry") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    folder = path.absolute().parent
    fields = settings.as_fields(lambda entry: folder / entry.expanduser())
    if "://" not in settings.cache:
        fields["cache"] = str(folder / Path(settings.cache).expanduser())
    settings = Settings.model_validate(fields)
    settings._path = path.absolute()
    return settings


def _place(cache: str) -> Path | str:
    return cache.rstrip("/") if "://" in cache else Path(cache).resolve()


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'][:2]))}: {problem['msg'].lower()}"

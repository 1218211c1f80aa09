"""The metadata of a cache: one header for the whole cache, and one manifest for each split."""

from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from sbg.cache_schema.lineage import Lineage
from sbg.core.digests import digest

FORMAT_VERSION = 4
"""The newest format version. Only a cache whose train split came from annotations gets this version."""
BACKGROUND = "__background__"
CLASSIFIER = "classifier"
"""The `model` of a generator that corrects a classifier."""
FITTED_SPLITS = ("train", "val")
"""The splits that models and corrections learn from. Every other split is a test split."""
DATASET_KEY = "dataset"
"""The entry of a split's lineage that names its data set. This label makes nothing out of date."""

Task = Literal["predcls", "sgcls", "sgdet"]
ScoreKind = Literal["softmax", "sigmoid"]

Coverage = Literal["all", "best", "sampled", "annotated"]
"""Which pairs a split holds.

`all` means every candidate pair that the model offers, which is a sparse set for a one-stage model. `best`
means each image's best candidates, with an upper bound on the scores of the others. `sampled` and
`annotated` pairs were chosen with the ground truth, so ranking them would overstate recall.
"""

_COVERAGE_WORDS = {
    "all": "all candidate pairs",
    "best": "only each image's best pairs",
    "sampled": "a sample of the pairs",
    "annotated": "only annotated pairs",
}

Names = tuple[str, ...]


class Vocabulary(NamedTuple):
    """The names of the classes and of the predicates. Both lists have the background first."""

    classes: Names
    predicates: Names


class Header(BaseModel):
    """The facts that hold for every split of one cache.

    Attributes:
        format_version: the version of the cache's format.
        model: the model's name in tables.
        default_name: the model's name in tables if the project gives the model no label.
        task: `predcls`, `sgcls` or `sgdet`.
        classes: the names of the object classes, with the background at index 0.
        predicates: the names of the predicates. The background is at index 0, even if `has_background` is
            False.
        score_kind: how logits become probabilities, `softmax` or `sigmoid`.
        has_background: whether the logits have a first column for "no relation". They have P + 1 columns if
            so, and P columns otherwise, where P is the number of predicates.
        feature_width: the number of entries of a stored union feature, or 0 if there are no union features.
        feature_source: `model` if the union features are the relation model's own, or `backbone` if they were
            pooled from the backbone.
        precision: the precision in which the model ran, `float32` or `mixed`. Logits are stored as float32 in
            both cases.
        fingerprints: the digests of what the cache was made from, by name, such as `model` and `data`. An
            imported cache has none.
        tables: the name of the Zarr group that holds the arrays for the whole cache, or None if there are no
            such arrays.
        lineage: the settings and inputs that all splits share, for a cache that `sbg extract` made.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = 2
    model: str
    default_name: str | None = None
    task: Task
    classes: tuple[str, ...]
    predicates: tuple[str, ...]
    score_kind: ScoreKind = "softmax"
    has_background: bool = True
    feature_width: int = 0
    feature_source: Literal["model", "backbone"] = "model"
    precision: Literal["float32", "mixed"] = "float32"
    fingerprints: dict[str, str] = {}
    tables: str | None = None
    lineage: Lineage | None = None

    def difference(self, other: "Header") -> str | None:
        """Describe the first difference that keeps outputs with the header `other` out of this cache.

        Returns:
            A phrase that can follow "was made with", or None if the headers are compatible.
        """
        cached, new = self._identity(), other._identity()
        for name in cached | new:
            if cached.get(name) != new.get(name):
                if name in ("classes", "predicates"):
                    return f"a different list of {name}"
                fact = "value of has_background" if name == "has_background" else name.replace("_", " ")
                return f"a different {fact} (the cache has {cached.get(name)}, not {new.get(name)})"
        return None

    def _identity(self) -> dict[str, Any]:
        # If a fingerprint identifies the model, the model's name is only a label and is not compared.
        names = {"model"} if "model" in self.fingerprints else set()
        facts = self.model_dump(
            exclude={"format_version", "default_name", "tables", "lineage", "fingerprints", *names}
        )
        return facts | {f"{name} fingerprint": value for name, value in self.fingerprints.items()}

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.classes, self.predicates)

    @property
    def num_predicates(self) -> int:
        """P, the number of predicates without the background."""
        return len(self.predicates) - 1

    @property
    def logit_width(self) -> int:
        """The number of columns of the logits: P + 1 with a background column, and P without one."""
        return self.num_predicates + self.has_background


class Manifest(BaseModel):
    """The list of a split's parts, with their totals. It is written last, and marks the split as finished.

    Attributes:
        source: a digest of the data and settings that the split was made from.
        ground_truth: a digest of the image sizes and annotations. It is equal in all caches that have the
            same images in the same order.
        parts: the names of the parts, in order.
        arrays: the names of the arrays that each part has.
        tables: the group that holds the training statistics which were derived from this split or given with
            it.
        lineage: the settings and inputs that belong to this split alone.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    coverage: Coverage
    source: str
    ground_truth: str
    parts: tuple[str, ...]
    arrays: tuple[str, ...]
    images: int
    pairs: int
    relations: int
    stored_bytes: int
    tables: str | None = None
    lineage: Lineage | None = None

    def __str__(self) -> str:
        kind = _COVERAGE_WORDS[self.coverage] + ("" if self.has_logits else ", without logits")
        return (
            f"{self.images:,} images, {self.relations:,} relations, "
            f"{self.pairs:,} pairs ({kind}), {self.stored_bytes / 1e6:,.1f} MB"
        )

    @property
    def has_logits(self) -> bool:
        """Whether the split has logits. A train split that was imported from annotations has none."""
        return "logits" in self.arrays

    @property
    def notes(self) -> list[str]:
        """The notes that are shown with every table of this split."""
        return list(self._settings.get("notes", ()))

    @property
    def warnings(self) -> list[str]:
        """The reasons why any table that depends on this split may be wrong."""
        return list(self._settings.get("warnings", ()))

    @property
    def dataset(self) -> str | None:
        """The name of the data set that the split was extracted or imported from, if it was recorded."""
        return self._settings.get(DATASET_KEY)

    @property
    def allows_overlap(self) -> bool:
        """Whether the user has stated that the split's images only look like those of other splits."""
        return bool(self._settings.get("allow_overlap") or self._settings.get("data.allow_overlap"))

    @property
    def _settings(self) -> dict[str, Any]:
        return self.lineage.settings if self.lineage else {}

    @property
    def digest(self) -> str:
        """A digest of the split's whole content. The bundles' names are enough, since each holds a digest."""
        return digest([self.coverage, self.bundles])

    @property
    def bundles(self) -> tuple[str, ...]:
        """The names of all Zarr groups that belong to the split."""
        return (*self.parts, self.tables) if self.tables else self.parts

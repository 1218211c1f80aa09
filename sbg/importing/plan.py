"""Deciding what an import will change in a cache, or why it is refused. This module writes nothing.

The plan depends on everything that the cache will hold after the import, so the order of the imports does not
matter.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sbg.cache_schema import Cache, Coverage, Header, Lineage
from sbg.cache_schema.header import FITTED_SPLITS, FORMAT_VERSION, Vocabulary
from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.part import Array
from sbg.core.conventions import flag
from sbg.core.errors import CacheError
from sbg.importing.annotations import ImportedAnnotations
from sbg.importing.numbering import Matches, find_matches, in_model_numbers, merged_names
from sbg.overlap.rule import find_shared
from sbg.overlap.splits import describe_overlap, must_be_apart, shared_rows

NOT_PUBLISHED = (
    "This split is therefore not the published test set. "
    "Compare its figures only with figures for the same images."
)

# A part of a test split may serve as val, as in GQA-200. A val with this share of test or more is a mistake.
_NEARLY_ALL = 0.9

Images = Sequence[AnnotatedImage]
UNNAMED_MODEL = "model"


@dataclass(frozen=True)
class StagedSplit:
    """A split of a model's outputs that is not yet visible to readers. A plan needs none of its parts.

    Attributes:
        header: what the outputs and the user state. A class or predicate without a stated name has its number
            as a name.
        source: a digest of the outputs, or an empty string if it is not known.
        parts: the number of images in each stored part, by the name of the part.
        cache_tables: the projection of the features, for a cache that has no outputs yet.
        seen_triplets: the training triplets that the user gave, if any.
    """

    name: str
    header: Header
    images: Images
    drop_shared: bool
    allow_overlap: bool
    source: str
    parts: dict[str, int]
    cache_tables: Mapping[str, Array]
    seen_triplets: Array | None
    coverage: Coverage = "all"
    lineage: Lineage = field(default_factory=Lineage)


@dataclass
class Plan:
    """What the cache will hold after the import.

    Attributes:
        dropped: for each new split, the indices of the images that are dropped because another split has
            them.
        notes, warnings: for each split, the lines to show with its tables.
        annotations: the data set that split train comes from, or None if train does not come from
            annotations.
        train: that data set's training images in the model's numbers, without the images of imported splits.
    """

    header: Header
    dropped: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    warnings: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    annotations: ImportedAnnotations | None = None
    train: list[AnnotatedImage] = field(default_factory=list)


def plan_import(cache: Cache | None, new: Sequence[StagedSplit], given: ImportedAnnotations | None) -> Plan:
    """Plan how to add the `new` splits, and the `given` annotations if there are any, to `cache`."""
    finished = cache.splits() if cache else []
    has_model_train = "train" in finished and not (cache and cache.has_annotations_as_train())
    if given and (
        has_model_train
        or (cache and cache.header.fingerprints)
        or any(split.name == "train" for split in new)
    ):
        raise CacheError(
            "split train comes from the model's outputs, and annotations may not replace those outputs; "
            "remove --annotations, or choose another --cache"
        )
    stored = ImportedAnnotations.from_cache(cache) if cache else None
    annotations = given or stored
    # A cache with only an import of annotations, finished or not, states nothing about the model.
    header = stated_header(cache) if cache and (new or set(finished) - {"train"}) else None
    for split in new:
        header = joined_header(header, split.header, cache.location if cache else "")

    imported: dict[str, Images] = {
        name: cache.annotations(name)
        for name in finished
        if cache and name not in (split.name for split in new) and not (annotations and name == "train")
    }
    allowing = {name for name in imported if cache and cache.manifest(name).allows_overlap}
    allowing |= {split.name for split in new if split.allow_overlap}
    plan = Plan(header or Header(model=UNNAMED_MODEL, task="predcls", classes=(), predicates=()))
    for split in new:
        _separate(plan, split, imported, allowing)
        imported[split.name] = split.images
    if annotations:
        stated = header.vocabulary if header else None
        if annotations.model_names:
            origins = "the imported results", "the dictionary"
            stated = (
                merged_names(stated, annotations.model_names, origins) if stated else annotations.model_names
            )
        plan.annotations = replace(annotations, model_names=stated)
        _derive_train(
            plan, plan.annotations, imported, allowing, {split.name for split in new if split.drop_shared}
        )
    return plan


def _separate(plan: Plan, split: StagedSplit, imported: dict[str, Images], allowing: set[str]) -> None:
    """Refuse or drop the images of `split` that are also in an `imported` split."""
    others = {
        name: _without(images, plan.dropped[name])
        for name, images in imported.items()
        if must_be_apart(split.name, name) and (split.drop_shared or allowing.isdisjoint((split.name, name)))
    }
    shared = {name: rows for name, images in others.items() if (rows := shared_rows(split.images, images))}
    if not shared:
        return
    if split.drop_shared:
        related = [row for row, image in enumerate(split.images) if len(image.relations)]
        splits = [[image for image in images if len(image.relations)] for images in others.values()]
        positions = find_shared([split.images[row] for row in related], splits)
        if len(positions) < len(related):
            _drop(plan, split.name, split.images, {related[position] for position in positions}, list(shared))
            return
    other, rows = next(iter(shared.items()))
    fix = f"say {flag('allow_overlap')} if the images only look alike"
    if len(rows) < sum(len(image.relations) > 0 for image in split.images) and not split.drop_shared:
        fix = f"leave the shared images out of {split.name} with {flag('drop_shared')}, or {fix}"
    if {split.name, other} == {"val", "test"}:
        fix += ". To make val from part of the test file, give only that file to `sbg import --hold-out N`"
    raise CacheError(f"the splits overlap: {describe_overlap(split.name, split.images, rows, other)}; {fix}")


def _drop(plan: Plan, split: str, images: Images, rows: set[int], others: list[str]) -> None:
    plan.dropped[split] |= rows
    places = " or ".join(others)
    line = f"Split {split} lacks the {len(rows):,} of its {len(images):,} images that are in {places}"
    if split not in FITTED_SPLITS:
        plan.notes[split].append(f"{line}. {NOT_PUBLISHED}")
    elif split == "train" and others != ["val"]:
        plan.warnings[split].append(f"{line}. If the model was trained on them, these figures are too high.")
    else:
        plan.notes[split].append(f"{line}.")


def _derive_train(
    plan: Plan,
    annotations: ImportedAnnotations,
    imported: dict[str, Images],
    allowing: set[str],
    dropping: set[str],
) -> None:
    """Convert the data set to the model's numbers, and remove every imported image from its train split."""
    matches = {
        name: find_matches(images, annotations.images, annotations.splits)
        for name, images in imported.items()
    }
    names, known = in_model_numbers(
        annotations.model_names, annotations.names, annotations.images, annotations.splits, imported, matches
    )
    plan.header = plan.header.model_copy(update=names._asdict() | {"format_version": FORMAT_VERSION})
    _require_unswapped(annotations.splits, imported, matches)
    train = [image for image, split in zip(known, annotations.splits, strict=True) if split == "train"]

    # A val split is often taken from the training images. So is a test split, if the data set has no splits.
    has_splits = len(train) < len(known)
    apart, trained_on = [], []
    for name, images in imported.items():
        if name != "val" and has_splits:
            elsewhere = {row for row, other in matches[name] if annotations.splits[other] != "train"}
            rows = shared_rows(images, train) - elsewhere - plan.dropped[name]
            if name in dropping and rows and len(rows | plan.dropped[name]) < len(images):
                _drop(plan, name, images, rows, ["the annotations' train split"])
            elif annotations.allow_overlap or name in allowing:
                continue
            elif rows and annotations.drop_shared:
                trained_on.append(name)
            elif rows:
                raise CacheError(
                    "the splits overlap: "
                    f"{describe_overlap(name, images, rows, 'the train split of the annotations')}; "
                    "if the model was trained on other images, "
                    "list those images with `sbg import --annotations DATA --splits FILE`. "
                    f"Otherwise, leave the shared images out with {flag('drop_shared')}, "
                    f"or keep them with {flag('allow_overlap')} if they only look alike"
                )
        apart.append([image for image in _without(images, plan.dropped[name]) if len(image.relations)])

    shared = find_shared(train, apart)
    if len(shared) == len(train):
        raise CacheError(
            f"every training image of the annotations is also in {' or '.join(imported)}; "
            "give annotations that include the data set's train split"
        )
    if trained_on:
        _drop(plan, "train", train, shared, trained_on)
    elif shared:
        plan.notes["train"].append(
            f"Split train lacks {len(shared):,} images of the annotations, which were imported."
        )
    plan.train = _without(train, shared)


def _require_unswapped(splits: list[str], imported: dict[str, Images], matches: dict[str, Matches]) -> None:
    """Refuse an imported test that is the data set's val, and an imported val that is the data set's test."""
    if "test" not in splits:
        return
    for name, other in (("test", "val"), ("val", "test")):
        count = len({row for row, match in matches.get(name, ()) if splits[match] == other})
        is_swapped = (
            count > len(imported[name]) / 2
            if name == "test" and count
            else count >= _NEARLY_ALL * splits.count("test")
        )
        if is_swapped:
            raise CacheError(
                f"{count:,} of the {len(imported[name]):,} images that were imported as {name} "
                f"are in the {other} split of the annotations, so val and test seem to be swapped; "
                f"import that file with --split {other} into a new cache, "
                "or list your own splits with `sbg import --annotations DATA --splits FILE`"
            )


def _without(images: Images, rows: set[int]) -> list[AnnotatedImage]:
    return [image for row, image in enumerate(images) if row not in rows]


def stated_header(cache: Cache) -> Header | None:
    """Return the header as the model's outputs in `cache` have stated it.

    Return None if the cache holds only annotations, because annotations say nothing about the model, or if it
    holds only what a killed import has left. The names that sbg took from the annotations are left out, since
    a later import may correct them.
    """
    if cache.is_unfinished_import():
        return None
    if not cache.has_annotations_as_train():
        return cache.header
    lineage = cache.manifest("train").lineage
    settings = lineage.settings if lineage else {}
    if cache.splits() != ["train"]:
        names = settings.get("model_names") or cache.header.vocabulary
        return cache.header.model_copy(update=Vocabulary(*map(tuple, names))._asdict())
    if "model_names" not in settings:
        raise CacheError(
            f"{cache.location}: an earlier version of sbg stored only part of the imported annotations; "
            "run `sbg import --annotations DATA` again, and then repeat this import"
        )
    return None


def joined_header(existing: Header | None, new: Header, location: str) -> Header:
    """Return `existing`, completed with the names that `new` adds. Refuse the outputs of another model."""
    if existing is None:
        return new
    facts = {}
    if not existing.fingerprints:
        facts = merged_names(existing.vocabulary, new.vocabulary, (location, "these outputs"))._asdict()
        if UNNAMED_MODEL in (existing.model, new.model):
            facts["model"] = existing.model if new.model == UNNAMED_MODEL else new.model
    joined = existing.model_copy(update=facts)
    if difference := joined.difference(new.model_copy(update=facts)):
        raise CacheError(f"{location} was made with {difference}; choose another --cache")
    return joined

"""`sbg import`: choosing the reader for a file, and passing what it reads to `CacheWriter`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sbg.cache_schema import Cache, Manifest
from sbg.cache_schema.header import FITTED_SPLITS
from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.split_writer import check_split_name
from sbg.core.console import note
from sbg.core.digests import digest, digest_bytes
from sbg.core.errors import CacheError
from sbg.core.loops import long_loop
from sbg.core.torch_file import is_torch_file
from sbg.datasets import Dataset, read_dictionary
from sbg.importing.annotations import ImportedAnnotations, read_annotations
from sbg.importing.commit import commit
from sbg.importing.npz import read_npz
from sbg.importing.outputs import Outputs
from sbg.importing.plan import NOT_PUBLISHED, plan_import
from sbg.importing.results_files.reader import read_results
from sbg.importing.writer import CacheWriter

# Writing a part takes about four times its size in memory.
_PART_BYTES = 32 << 20


def import_results(
    file: Path | str,
    cache: Path | str,
    *,
    split: str,
    name: str | None = None,
    dictionary: Path | str | None = None,
    annotations: Dataset | Path | str | None = None,
    hold_out: int = 0,
    drop_shared: bool = False,
    allow_overlap: bool = False,
    **options: Any,
) -> dict[str, Manifest]:
    """Write a results file or an `.npz` file to a cache, as one split.

    This is the function behind `sbg import FILE`. If the import is refused, the cache stays as it was.

    Args:
        file: a results file that `torch.save` wrote, such as `eval_results.pytorch`, or an `.npz` file.
        cache: the folder or the `s3://` address of the cache. The cache is created if it does not exist.
        split: the split that the file holds, such as `val` or `test`.
        name: the model's name in tables. The default is the name that the cache already has.
        dictionary: a file with the names of the model's classes and predicates.
        annotations: a data set, its path, or an `sbg.toml` that names one. Its training images become split
            train. It also gives the ground truth if the file has none.
        hold_out: the number of images at the start of the file that go to split val instead of `split`.
        drop_shared: whether to leave out the images that another split has. Without it, such images cause a
            refusal.
        allow_overlap: whether to keep such images, because they only look alike. Every table then shows a
            warning.
        **options: keywords of `CacheWriter`, which describes them. They are `task`, `score_kind`,
            `feature_width`, `allow_low_scores`, `probabilities`, `background`, `box_format`, `gt_box_format`,
            `first_class`, `first_predicate` and `coverage`. They take priority over what sbg infers from the
            file, except that `task` may not contradict a results file. An `.npz` file needs `task`.

    Returns:
        The manifest of each split that was written, by the name of the split.

    Raises:
        CacheError: if the file is damaged or in an unknown format, seems to follow a convention that was not
            declared, does not fit the cache, or shares images with a split that must be kept apart from it.
        UserError: if the annotations or the dictionary cannot be read.
    """
    check_split_name(split)
    if hold_out and split in FITTED_SPLITS:
        raise CacheError(
            f"--hold-out makes a val split from part of a test split, but --split is {split}; "
            "remove --hold-out, or import a test split"
        )
    path = Path(file)
    dataset = _as_dataset(annotations) if annotations else None
    given = ImportedAnnotations.from_dataset(dataset, None, drop_shared, allow_overlap) if dataset else None
    writers: list[CacheWriter] = []
    try:
        outputs = _read(path, Path(dictionary) if dictionary else None, dataset, split, options)
        selections = _select(outputs.count, split, hold_out)
        source = [digest_bytes(path), outputs.options, [image.digest for image in outputs.ground_truth]]
        for split_name, rows in selections.items():
            notes = [
                *_hold_out_notes(split_name, hold_out, outputs.count),
                *(f"Split {split_name}: {line}" for line in outputs.notes),
            ]
            writer = CacheWriter(
                cache,
                split=split_name,
                model=name,
                source=digest([source, rows.start, rows.stop, drop_shared, allow_overlap]),
                notes=notes,
                # If the file lists an image twice, the image stays in test and is dropped from val.
                drop_shared=drop_shared or split_name != split,
                allow_overlap=allow_overlap,
                part_bytes=_PART_BYTES,
                **outputs.options,
            )
            writers.append(writer)
            writer.add(**outputs.image(rows[0]))
        if outputs.ground_truth:
            _refuse_early(
                cache,
                writers,
                [outputs.ground_truth[rows.start : rows.stop] for rows in selections.values()],
                given,
            )
        for writer, (split_name, rows) in zip(writers, selections.items(), strict=True):
            for row in long_loop(rows[1:], f"Writing {split_name}"):
                writer.add(**outputs.image(row))
        manifests = commit(cache, [writer.stage() for writer in writers], given)
    except CacheError as error:
        raise CacheError(f"{path}: {error}") from None
    finally:
        for writer in reversed(writers):
            writer.discard()  # A committed split stays.
    note(f"{path} holds {outputs.options['task']} results.")
    _show_notes(manifests)
    return manifests


def import_annotations(
    data: Dataset | Path | str,
    cache: Path | str,
    *,
    dictionary: Path | str | None = None,
    drop_shared: bool = False,
    allow_overlap: bool = False,
) -> Manifest:
    """Write the training images of a data set to a cache, as a split train without logits.

    This is the function behind `sbg import --annotations`. It also gives names to the classes and predicates
    that the cache knows only by number. It replaces a train split that was imported in the same way. It may
    be called before or after the other imports.

    Args:
        data: a data set, its path, or an `sbg.toml` that names one.
        cache: the folder or the `s3://` address of the cache. The cache is created if it does not exist.
        dictionary: a file with the names of the model's classes and predicates.
        drop_shared: whether to leave out the training images that are in the cache's test split. Without it,
            such images cause a refusal.
        allow_overlap: whether to keep such images, because they only look alike. Every table then shows a
            warning.

    Returns:
        The manifest of split train.

    Raises:
        CacheError: if the cache was extracted or has a train split of the model's outputs, the annotations'
            classes and predicates cannot be matched to the model's, the splits overlap, or val and test seem
            to be swapped.
        UserError: if the data set or the dictionary cannot be read.
    """
    names = read_dictionary(dictionary) if dictionary else None
    given = ImportedAnnotations.from_dataset(_as_dataset(data), names, drop_shared, allow_overlap)
    manifests = commit(cache, [], given)
    _show_notes(manifests)
    return manifests["train"]


def _as_dataset(data: Dataset | Path | str) -> Dataset:
    return data if isinstance(data, Dataset) else read_annotations(data)


def _read(
    path: Path, dictionary: Path | None, dataset: Dataset | None, split: str, options: dict[str, Any]
) -> Outputs:
    """Choose the reader by the first bytes of the file, or by the suffix if the file is empty."""
    with path.open("rb") as file:
        head = file.read(512)
    options = {name: value for name, value in options.items() if value is not None or name == "feature_width"}
    if is_torch_file(head) or (not head and path.suffix in (".pytorch", ".pth", ".pt")):
        return read_results(path, dictionary, dataset, split, options)
    if (head.startswith(b"PK") and b".npy" in head) or (not head and path.suffix == ".npz"):
        return read_npz(path, dictionary, options)
    raise CacheError(
        "sbg does not read this format; it reads only results files that `torch.save` wrote and .npz files. "
        "Load the file in Python and give each image to `sbg.CacheWriter`, as docs/guides/own-model.md shows"
    )


def _select(count: int, split: str, hold_out: int) -> dict[str, range]:
    """Return the positions of the file's images that go to each split."""
    if hold_out >= count:
        raise CacheError(
            f"the file has {count:,} images, so --hold-out {hold_out} leaves no image to test on; "
            "choose a smaller number"
        )
    return {split: range(hold_out, count)} | ({"val": range(hold_out)} if hold_out else {})


def _hold_out_notes(split: str, hold_out: int, count: int) -> list[str]:
    line = (
        f"Split {split} lacks the first {hold_out:,} of the file's {count:,} images, "
        f"because those images became split val. {NOT_PUBLISHED}"
    )
    return [line] if hold_out and split != "val" else []


def _refuse_early(
    cache: Path | str,
    writers: Sequence[CacheWriter],
    ground_truths: Sequence[Sequence[AnnotatedImage]],
    annotations: ImportedAnnotations | None,
) -> None:
    """Run the commit's checks of the ground truth now, so that a refusal comes before the long work."""
    splits = [writer.describe(images) for writer, images in zip(writers, ground_truths, strict=True)]
    plan_import(Cache(cache), splits, annotations)


def _show_notes(manifests: dict[str, Manifest]) -> None:
    for manifest in manifests.values():
        for line in (*manifest.notes, *manifest.warnings):
            note(line)

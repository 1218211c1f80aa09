"""Merging what several imports state about one model into the header of the cache."""

from sbg.cache_schema import Cache, Header
from sbg.core.errors import CacheError
from sbg.importing.numbering import Vocabulary

UNNAMED_MODEL = "model"


def names_of(header: Header) -> Vocabulary:
    return Vocabulary(header.classes, header.predicates)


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
        names = settings.get("model_names") or names_of(cache.header)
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
        facts = names_of(existing).merged(names_of(new), (location, "these outputs"))._asdict()
        if UNNAMED_MODEL in (existing.model, new.model):
            facts["model"] = existing.model if new.model == UNNAMED_MODEL else new.model
    joined = existing.model_copy(update=facts)
    if difference := joined.difference(new.model_copy(update=facts)):
        raise CacheError(f"{location} was made with {difference}; choose another --cache")
    return joined

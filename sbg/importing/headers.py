"""Joining what several imports state about one model into the header of its cache."""

from sbg.cache_schema import Cache, Header
from sbg.errors import CacheError
from sbg.importing.numbering import Vocabulary

UNNAMED_MODEL = "model"


def names_of(header: Header) -> Vocabulary:
    return Vocabulary(header.classes, header.predicates)


def stated_header(cache: Cache) -> Header | None:
    """What the outputs in `cache` have stated. None if it holds only annotations, which show no model.

    The names that sbg took from the annotations are left out, since a further import may correct them.
    """
    if not cache.has_annotations_as_train():
        return cache.header
    lineage = cache.manifest("train").lineage
    settings = lineage.settings if lineage else {}
    if cache.splits() != ["train"]:
        names = settings.get("model_names") or names_of(cache.header)
        return cache.header.model_copy(update=Vocabulary(*map(tuple, names))._asdict())
    if "model_names" not in settings:
        raise CacheError(
            f"{cache.location}: an earlier sbg imported its annotations and kept too little of them; run "
            "`sbg import --annotations DATA` again first"
        )
    return None


def joined_header(held: Header | None, new: Header, location: str) -> Header:
    """`held`, completed with the names that `new` adds. Outputs of another model are refused."""
    if held is None:
        return new
    facts = {}
    if not held.fingerprints:
        facts = names_of(held).merged(names_of(new), (location, "these outputs"))._asdict()
        if UNNAMED_MODEL in (held.model, new.model):
            facts["model"] = held.model if new.model == UNNAMED_MODEL else new.model
    joined = held.model_copy(update=facts)
    if difference := joined.difference(new.model_copy(update=facts)):
        raise CacheError(f"{location} was made with {difference}; choose another --cache, or delete this one")
    return joined

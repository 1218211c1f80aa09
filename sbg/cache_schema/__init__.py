"""The Zarr cache that joins the three stages. docs/reference/cache.md gives its format."""

from sbg.cache_schema.cache import Cache
from sbg.cache_schema.header import Coverage, Header, Manifest
from sbg.cache_schema.lineage import Lineage
from sbg.cache_schema.part import Part
from sbg.cache_schema.record import make_record
from sbg.cache_schema.split_writer import SplitWriter
from sbg.cache_schema.tables import FrequencyTable, Projection
from sbg.core.errors import CacheError

__all__ = [
    "Cache",
    "CacheError",
    "Coverage",
    "FrequencyTable",
    "Header",
    "Lineage",
    "Manifest",
    "Part",
    "Projection",
    "SplitWriter",
    "make_record",
]

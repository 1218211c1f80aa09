"""The Zarr cache that joins the three stages. docs/cache.md gives its format."""

from sbg.cache_schema.errors import CacheError, DamageError
from sbg.cache_schema.header import Coverage, Header, Manifest
from sbg.cache_schema.part import ImageRecord, Part

__all__ = ["CacheError", "Coverage", "DamageError", "Header", "ImageRecord", "Manifest", "Part"]

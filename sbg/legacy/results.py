"""The rows of earlier releases' results, which watched only the file that defines a correction's class."""

from collections.abc import Mapping
from typing import Any


def watched_files(record: Mapping[str, Any]) -> dict[str, str]:
    """The digest of each file that shaped a row."""
    source = record.get("source")
    return {source["file"]: source["digest"]} if source else record.get("files", {})

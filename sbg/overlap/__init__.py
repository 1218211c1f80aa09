"""Finding which images are the same, so that no table is scored on an image that was trained or tuned on.

docs/concepts/overlap.md explains the rule.
"""

from sbg.overlap.groups import group_look_alikes
from sbg.overlap.paths import PathIndex
from sbg.overlap.rule import find_copies, find_same_images, find_shared

__all__ = [
    "PathIndex",
    "find_copies",
    "find_same_images",
    "find_shared",
    "group_look_alikes",
]

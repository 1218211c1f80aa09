"""How a split is cut into parts, and how large it will be."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from sbg.cache_schema import Coverage, Header, Lineage
from sbg.cache_schema.split_writer import PART_BYTES
from sbg.core.digests import digest
from sbg.core.errors import UserError
from sbg.datasets import Scene, fingerprint
from sbg.models.sampling import PairBudget
from sbg.settings import ExtractSettings

USUAL_DETECTIONS = 80


@dataclass(frozen=True)
class SplitPlan:
    """The plan for extracting one split.

    The parts depend on the annotations and not on the model's outputs, so all processes agree on them.
    """

    name: str
    scenes: Sequence[Scene]
    header: Header
    options: ExtractSettings
    part_images: int
    lineage: Lineage

    def __post_init__(self) -> None:
        if self.options.keep_best and self.header.task != "sgdet":
            raise UserError(
                "--keep-best is for sgdet only; "
                "to make a small cache for predcls or sgcls, use --pairs annotated"
            )
        if self.options.pairs == "annotated" and self.header.task == "sgdet":
            raise UserError(
                "--pairs annotated is for predcls and sgcls only; "
                "to make a small cache for sgdet, use --keep-best"
            )

    @property
    def coverage(self) -> Coverage:
        if self.options.pairs == "annotated":
            return "annotated"
        if self.name == "train":
            return "sampled"
        return "best" if self.options.keep_best else "all"

    @cached_property
    def source(self) -> str:
        """A digest of everything that affects the parts, including the images' order, except the header."""
        keep_best = self.options.keep_best if self.coverage == "best" else None
        shape = [self.coverage, keep_best, self.options.image_features, self.part_images]
        is_upright = self.lineage.settings.get("data.exif") == "upright"
        return digest([shape, self.lineage.inputs, is_upright, fingerprint(self.scenes)])

    def parts(self) -> list[Sequence[Scene]]:
        parts, start, size = [], 0, 0
        for stop, scene in enumerate(self.scenes, start=1):
            size += self.image_bytes(scene)
            if size >= PART_BYTES or stop - start == self.part_images or stop == len(self.scenes):
                parts.append(self.scenes[start:stop])
                start, size = stop, 0
        return parts

    def image_bytes(self, scene: Scene, detections: int = USUAL_DETECTIONS) -> int:
        """Estimate the bytes that one image takes before compression. Compression saves about a tenth."""
        objects = detections if self.header.task == "sgdet" else len(scene.boxes)
        candidates = objects * (objects - 1)
        caps = {
            "sampled": PairBudget().total,
            "annotated": len(scene.relations),
            "best": self.options.keep_best,
        }
        pairs = min(candidates, caps.get(self.coverage) or candidates)
        return pairs * (16 + 4 * self.header.logit_width + 2 * self.header.feature_width) + 64 * objects

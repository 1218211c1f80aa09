"""The trained part of a scene graph model, from objects to relation logits."""

from torch import Tensor, nn

from sbg.models.batch import Context, ObjectBatch
from sbg.models.config import RelationConfig
from sbg.models.context.base import ContextStage, best_classes
from sbg.models.context.motif import MotifContext
from sbg.models.context.transformer import TransformerContext
from sbg.models.context.vctree import VCTreeContext
from sbg.models.detectors.base import Detector
from sbg.models.features import CompactFeatures, PyramidFeatures
from sbg.models.frequency import FrequencyTerm
from sbg.models.geometry import BOX_LAYOUT_WIDTH, PAIR_LAYOUT_WIDTH, box_layout, pair_layout
from sbg.models.heads import CausalHead, GatedHead

_FEATURES: dict[str, type[PyramidFeatures | CompactFeatures]] = {
    "pyramid": PyramidFeatures,
    "compact": CompactFeatures,
}
_CONTEXTS: dict[str, type[MotifContext | VCTreeContext | TransformerContext]] = {
    "motif": MotifContext,
    "causal": MotifContext,
    "vctree": VCTreeContext,
    "transformer": TransformerContext,
}


class RelationModel(nn.Module):
    """Motif, VCTree, Transformer or the causal predictor. The detector only gives the shape of the maps."""

    def __init__(self, config: RelationConfig, detector: Detector) -> None:
        super().__init__()
        self.config = config
        self.object_width, self.union_width = config.hidden_width, config.feature_width
        self.context: ContextStage = _CONTEXTS[config.name](config)
        self.features = _FEATURES[config.features](config, detector)
        self.head = CausalHead(config) if config.name == "causal" else GatedHead(config)
        self.frequency = _frequency_term(config)

    def pool_boxes(self, maps: list[Tensor], boxes: Tensor) -> Tensor:
        """`ObjectBatch.pooled` for one image. It depends on no trained weight."""
        return self.features.pool_boxes(maps, boxes)

    def encode(self, objects: ObjectBatch) -> Context:
        return self.context(objects, self.features.box_features(objects))

    def score(self, objects: ObjectBatch, context: Context, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """(n, P + 1) logits and (n, `union_width`) union features of n > 0 pairs of rows of `objects`."""
        union = self.features.union_features(objects, context, pairs)
        logits = self.head(objects, context, pairs, union)
        if self.frequency is not None and self.config.effect != "TDE":
            logits = logits + self.frequency(context.labels[pairs])
        return logits, union


class FrequencyBaseline(nn.Module):
    """Predicts from the counts of the two classes alone. Its union feature is the pair's layout."""

    object_width, union_width = BOX_LAYOUT_WIDTH, PAIR_LAYOUT_WIDTH

    def __init__(self, config: RelationConfig) -> None:
        super().__init__()
        self.config = config
        self.frequency = _frequency_term(config)

    def pool_boxes(self, maps: list[Tensor], boxes: Tensor) -> Tensor:
        return boxes[:, :0]

    def encode(self, objects: ObjectBatch) -> Context:
        labels = (
            ContextStage.given_labels(objects) if objects.logits is None else best_classes(objects.logits)
        )
        layout = box_layout(objects.boxes, objects.sizes)
        return Context(logits=objects.logits, labels=labels, label_vectors=layout[:, :0], edges=layout)

    def score(self, objects: ObjectBatch, context: Context, pairs: Tensor) -> tuple[Tensor, Tensor]:
        assert self.frequency is not None
        return self.frequency(context.labels[pairs]), pair_layout(objects.boxes, objects.sizes, pairs)


def build_relation_model(config: RelationConfig, detector: Detector) -> RelationModel | FrequencyBaseline:
    return FrequencyBaseline(config) if config.name == "frequency" else RelationModel(config, detector)


def _frequency_term(config: RelationConfig) -> FrequencyTerm | None:
    if config.frequency_keys is None:
        return None
    return FrequencyTerm(config.frequency_keys, config.num_classes, config.num_predicates)

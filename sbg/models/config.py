"""The architecture of a relation model: its widths, depths and options."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class RelationConfig:
    """The settings that determine what a relation model computes, apart from the detector.

    The defaults are those of Scene-Graph-Benchmark, which preset `paper` follows.

    Attributes:
        name: The name under which the model is registered.
        num_classes: The number of classes, including the background.
        num_predicates: The number of predicates, including the background.
        features: The kind of box and union features. `pyramid` pools 7 × 7 cells from an FPN and draws the
            boxes as masks. `compact` pools a few averages from any feature maps, and reads the layout and the
            labels through an MLP.
        pixels: Whether `compact` features read the feature maps at all.
        all_levels: Whether `pyramid` features pool a union box from every level of the FPN.
        feature_width: The width of box features and union features.
        pooling_width: The width of the pair vector that the union feature gates.
        hidden_width: The width of the object context and the edge context.
        embedding_width: The width of label embeddings.
        object_layers: The depth of the object context's encoder.
        edge_layers: The depth of the edge context's encoder.
        heads: The Transformer's number of attention heads.
        key_width: The width of the Transformer's queries and keys, for each head.
        value_width: The width of the Transformer's values, for each head.
        inner_width: The width of the Transformer's feed-forward layers.
        dropout: The dropout probability.
        frequency_keys: The number of class pairs that have their own row in the frequency term, or None for a
            model without that term.
        classifies: Whether the model has an object classifier. PredCls never runs one.
        refines_labels: If true, the classifier adds to the detector's logits instead of replacing them, and
            the edge context is trained on the true labels. Both help when there are few images.
        effect: With `TDE`, the causal predictor subtracts its counterfactual logits.
        late_nms_threshold: The IoU from which late NMS gives two detections different classes.
        require_overlap: Whether two detections must overlap to form a pair.
    """

    name: str
    num_classes: int
    num_predicates: int
    features: Literal["pyramid", "compact"] = "pyramid"
    pixels: bool = True
    all_levels: bool = True
    feature_width: int = 4096
    pooling_width: int = 4096
    hidden_width: int = 512
    embedding_width: int = 200
    object_layers: int = 1
    edge_layers: int = 1
    heads: int = 8
    key_width: int = 64
    value_width: int = 64
    inner_width: int = 2048
    dropout: float = 0.2
    frequency_keys: int | None = None
    classifies: bool = True
    refines_labels: bool = False
    effect: Literal["none", "TDE"] = "none"
    late_nms_threshold: float = 0.5
    require_overlap: bool = False

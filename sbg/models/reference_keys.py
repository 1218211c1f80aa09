"""Scene-Graph-Benchmark's names for a relation model's tensors, and the architecture that they imply."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sbg.core.errors import UserError
from sbg.models.config import RelationConfig
from sbg.models.relation import RelationModel

RELATION_PREFIX = "roi_heads.relation."

# These are applied in order to a key, after `RELATION_PREFIX` is removed.
_RENAMES = [
    (r"^box_feature_extractor\.", "features.box_mlp."),
    (r"^union_feature_extractor\.feature_extractor\.pooler\.reduce_channel\.0", "features.merge_levels"),
    (r"^union_feature_extractor\.feature_extractor\.", "features.union_mlp."),
    (r"^union_feature_extractor\.rect_conv", "features.mask_convs"),
    (r"_mlp\.fc6", "_mlp.1"),
    (r"_mlp\.fc7", "_mlp.3"),
    (r"^predictor\.freq_bias\.obj_baseline\.weight", "frequency.rows"),
    (r"^predictor\.context_layer\.", "context."),
    (r"^predictor\.", "head."),
    (r"^head\.post_emb", "head.roles"),
    (r"^head\.post_cat(\.0)?", "head.pair"),
    (r"^head\.up_dim", "head.widen"),
    (r"^head\.rel_compress", "head.gated_logits"),
    (r"^head\.ctx_compress", "head.context_logits"),
    (r"^head\.vis_compress", "head.visual_logits"),
    (r"^head\.spt_emb", "head.geometry"),
    (r"^head\.untreated_spt", "head.average_geometry"),
    (r"\.untreated_edg_feat", ".average_edge_input"),
    (r"\.obj_embed1", ".input_embedding"),
    (r"\.obj_embed2", ".edge_embedding"),
    (r"\.(pos|bbox)_embed", ".position"),
    (r"\.decoder_rnn", ".decoder"),
    (r"\.obj_embed\.", ".embedding."),
    (r"\.(out_obj|out)\.", ".classifier."),
    # VCTree
    (r"\.obj_ctx_rnn\.multi_layer_lstm", ".object_encoder.layers"),
    (r"\.edge_ctx_rnn\.multi_layer_lstm", ".edge_encoder.layers"),
    (r"\.treeLSTM_foreward\.treeLSTM", ".upward"),
    (r"\.treeLSTM_backward\.treeLSTM", ".downward"),
    (r"\.decoderLSTM", ".cell"),
    (r"\.px\.", ".carry."),
    (r"\.ioff?ux", ".input_gates"),
    (r"\.(ioffuh_left|iofuh)", ".state_gates.0"),
    (r"\.ioffuh_right", ".state_gates.1"),
    (r"\.bi_freq_prior\.weight", ".links.class_prior"),
    (r"\.obj_reduce", ".links.features"),
    (r"\.emb_reduce", ".links.embedding"),
    (r"\.box_embed", ".links.geometry"),
    (r"\.overlap_embed", ".links.overlap"),
    (r"\.score_pre", ".links.merge"),
    (r"\.score_sub", ".links.as_column"),
    (r"\.score_obj", ".links.as_row"),
    (r"\.vision_prior", ".links.vision"),
    # Motif
    (r"\.obj_ctx_rnn", ".object_encoder.lstm"),
    (r"\.edge_ctx_rnn", ".edge_encoder.lstm"),
    (r"\.input_linearity", ".input_gates"),
    (r"\.state_linearity", ".state_gates"),
    (r"\.lin_obj(_h)?\.", ".object_encoder.project."),
    (r"\.lin_edge(_h)?\.", ".edge_encoder.project."),
    # Transformer
    (r"\.context_obj\.layer_stack", ".object_encoder.layers"),
    (r"\.context_edge\.layer_stack", ".edge_encoder.layers"),
    (r"\.slf_attn\.w_qs", ".queries"),
    (r"\.slf_attn\.w_ks", ".keys"),
    (r"\.slf_attn\.w_vs", ".values"),
    (r"\.slf_attn\.fc", ".merge_heads"),
    (r"\.slf_attn\.layer_norm", ".attention_norm"),
    (r"\.pos_ffn\.w_1", ".expand"),
    (r"\.pos_ffn\.w_2", ".contract"),
    (r"\.pos_ffn\.layer_norm", ".output_norm"),
]
# This matches the running means that no output depends on, and the duplicates of VCTree's decoder weights.
_UNUSED = re.compile(r"num_batches_tracked|untreated_|avg_post_ctx|decoderLSTM\.embed_(out_)?layer")

_CONTEXT = "predictor.context_layer."
# The first of these keys that a checkpoint has identifies the predictor.
_PREDICTOR_BY_KEY = {
    "predictor.vis_compress.weight": "causal",
    _CONTEXT + "bi_freq_prior.weight": "vctree",
    _CONTEXT + "lin_obj.weight": "transformer",
    _CONTEXT + "lin_obj_h.weight": "motif",
}


def infer_config(state: Mapping[str, Tensor], heads: int = 8, **fields: Any) -> RelationConfig:
    """Infer the relation model's config from the tensors of a whole checkpoint.

    Args:
        state: The checkpoint's state dict, without the prefix `module.`.
        heads: The Transformer's number of attention heads, which the shapes do not show.
        **fields: The other fields that the shapes do not show: `effect`, `late_nms_threshold` and
            `require_overlap`.
    """
    tensors = _relation_tensors(state)
    name = next((name for key, name in _PREDICTOR_BY_KEY.items() if key in tensors), None)
    if name is None:
        raise UserError("the predictor is not Motif, VCTree, Transformer or the causal predictor")

    def shape(key: str) -> torch.Size:
        if key not in tensors:
            raise UserError(f"the checkpoint lacks the tensor {RELATION_PREFIX}{key}")
        return tensors[key].shape

    def depth(encoder: str) -> int:
        found = (
            re.search(rf"{encoder}\.(?:layers\.|lstm\.weight_ih_l)(\d+)", _rename(key)) for key in tensors
        )
        return 1 + max((int(match[1]) for match in found if match), default=0)

    num_classes, embedding_width = shape(_CONTEXT + "obj_embed1.weight")
    if name == "transformer":
        layer = _CONTEXT + "context_obj.layer_stack.0."
        fields |= {
            "heads": heads,
            "key_width": shape(layer + "slf_attn.w_ks.weight")[0] // heads,
            "value_width": shape(layer + "slf_attn.w_vs.weight")[0] // heads,
            "inner_width": shape(layer + "pos_ffn.w_1.weight")[0],
        }
    return RelationConfig(
        name=name,
        num_classes=num_classes,
        num_predicates=shape(f"predictor.{'rel' if name == 'motif' else 'ctx'}_compress.weight")[0],
        all_levels=any("reduce_channel" in key for key in tensors),
        feature_width=shape("box_feature_extractor.fc7.weight")[0],
        pooling_width=shape(f"predictor.post_cat{'.0' if name == 'causal' else ''}.weight")[0],
        hidden_width=shape("predictor.post_emb.weight")[1],
        embedding_width=embedding_width,
        object_layers=depth("object_encoder"),
        edge_layers=depth("edge_encoder"),
        frequency_keys=num_classes**2 if "predictor.freq_bias.obj_baseline.weight" in tensors else None,
        **fields,
    )


def load_relation_weights(model: RelationModel, state: Mapping[str, Tensor]) -> None:
    """Copy the tensors `roi_heads.relation.*` of `state` into `model`.

    Raises:
        UserError: If a tensor is missing, is unknown or has the wrong shape.
    """
    model_state = model.state_dict()
    unloaded = {name for name in model_state if not name.endswith(("num_batches_tracked", "frequency.keys"))}
    for key, tensor in _relation_tensors(state).items():
        name = _rename(key)
        if model.config.name == "vctree":
            name = name.replace("head.context_logits", "head.gated_logits")
        if name not in unloaded:
            if _UNUSED.search(key):
                continue
            raise UserError(
                f"the tensor {RELATION_PREFIX}{key} is not part of the {model.config.name} predictor"
            )
        # The shared row of the frequency term stays unused, since every class pair has its own row.
        target = model_state[name][:-1] if name == "frequency.rows" else model_state[name]
        shape = torch.Size([target.numel()]) if name.endswith("class_prior") else target.squeeze().shape
        if tensor.squeeze().shape != shape:
            raise UserError(
                f"the tensor {RELATION_PREFIX}{key} has shape {list(tensor.shape)}, "
                f"but the model needs {list(shape)}"
            )
        target.copy_(tensor.reshape(target.shape))
        unloaded.remove(name)
    # Training without EFFECT_ANALYSIS keeps no averages, and only TDE reads them.
    if model.config.effect != "TDE":
        unloaded -= {"head.average_geometry", "context.average_edge_input"}
    if unloaded:
        raise UserError(
            f"the checkpoint lacks {len(unloaded)} tensor(s) of the relation model, "
            f"such as the one that sbg calls {min(unloaded)}"
        )


def _relation_tensors(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        key.removeprefix(RELATION_PREFIX): tensor
        for key, tensor in state.items()
        if key.startswith(RELATION_PREFIX)
    }


def _rename(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key

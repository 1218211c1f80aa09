"""Small detectors of transformers with random weights, saved as a hub model's folder is."""

import string

import torch
import transformers as hf

LABELS = ("N/A", "person", "dining table", "toaster")
_LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "num_queries": 12,
}
_SIZE = {"shortest_edge": 64, "longest_edge": 128}
_SQUARE = {"height": 64, "width": 64}


def _resnet(stages):
    return hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, out_indices=stages)


def _swin():
    return hf.SwinConfig(
        image_size=64, embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4]
    )


def _clip_tokenizer():
    letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase + ",."]
    tokens = ["!", *letters, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return hf.CLIPTokenizer(vocab=vocabulary, merges=[], pad_token="!", model_max_length=16)


def _bert_tokenizer():
    """One token for each letter. Grounding DINO knows BERT's numbers of the special tokens."""
    tokens = [f"[unused{index}]" for index in range(1030)]
    for index, token in {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 1012: ".", 1029: "?"}.items():
        tokens[index] = token
    tokens += ["[MASK]", *(start + letter for start in ("", "##") for letter in string.ascii_lowercase)]
    return hf.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def _detr(names):
    config = hf.DetrConfig(backbone_config=_resnet([4]), init_std=0.5, **_DECODER, **names)
    return hf.DetrForObjectDetection(config), hf.DetrImageProcessor(size=_SIZE)


def _yolos(names):
    config = hf.YolosConfig(
        image_size=[64, 64], num_detection_tokens=12, initializer_range=0.2, **_LAYERS, **names
    )
    network = hf.YolosForObjectDetection(config)
    # Or all its boxes and labels would be one.
    torch.nn.init.normal_(network.vit.embeddings.detection_tokens, std=10)
    return network, hf.YolosImageProcessor(size=_SIZE)


def _rt_detr(names):
    config = hf.RTDetrConfig(
        backbone_config=_resnet([2, 3, 4]),
        encoder_in_channels=[8, 16, 16],
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
        **_DECODER,
        **names,
    )
    return hf.RTDetrForObjectDetection(config), hf.RTDetrImageProcessor(size=_SQUARE)


def _owl_entries():
    return {
        "text_config": {"vocab_size": 60, "max_position_embeddings": 16, **_LAYERS},
        "vision_config": {"image_size": 64, "patch_size": 16, **_LAYERS},
        "projection_dim": 32,
        "initializer_factor": 0.02,
    }


def _owlvit(names):
    processor = hf.OwlViTProcessor(hf.OwlViTImageProcessor(size=_SQUARE), _clip_tokenizer())
    return hf.OwlViTForObjectDetection(hf.OwlViTConfig(**_owl_entries())), processor


def _owlv2(names):
    processor = hf.Owlv2Processor(hf.Owlv2ImageProcessor(size=_SQUARE), _clip_tokenizer())
    return hf.Owlv2ForObjectDetection(hf.Owlv2Config(**_owl_entries())), processor


def _grounding_dino(names):
    config = hf.GroundingDinoConfig(
        backbone_config=_swin(),
        text_config={"model_type": "bert", "vocab_size": 1100, **_LAYERS},
        max_text_len=16,
        num_feature_levels=3,
        **_DECODER,
    )
    processor = hf.GroundingDinoProcessor(hf.GroundingDinoImageProcessor(size=_SIZE), _bert_tokenizer())
    return hf.GroundingDinoForObjectDetection(config), processor


def _omdet_turbo(names):
    config = hf.OmDetTurboConfig(
        backbone_config=_swin(),
        text_config={"model_type": "clip_text_model", "vocab_size": 60, **_LAYERS},
        image_size=64,
        apply_layernorm_after_vision_backbone=False,
        encoder_in_channels=[16, 32, 64],
        vision_features_channels=[16] * 3,
        text_projection_in_dim=32,
        text_projection_out_dim=32,
        class_embed_dim=32,
        d_model=16,
        encoder_hidden_dim=16,
        decoder_hidden_dim=16,
        encoder_dim_feedforward=32,
        decoder_dim_feedforward=32,
        task_encoder_hidden_dim=16,
        decoder_num_layers=1,
        num_queries=12,
    )
    images = hf.DetrImageProcessor(size=_SQUARE, do_pad=False)
    return hf.OmDetTurboForObjectDetection(config), hf.OmDetTurboProcessor(images, _clip_tokenizer())


CLOSED = {"detr": _detr, "yolos": _yolos, "rt_detr": _rt_detr}
OPEN = {"owlvit": _owlvit, "owlv2": _owlv2, "grounding-dino": _grounding_dino, "omdet-turbo": _omdet_turbo}


def save_detector(family, folder, labels=LABELS):
    """`labels` are those of a family that has its own."""
    torch.manual_seed(0)
    for part in (CLOSED | OPEN)[family]({"id2label": dict(enumerate(labels))}):
        part.save_pretrained(folder)
    return folder

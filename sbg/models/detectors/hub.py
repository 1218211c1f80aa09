"""Pretrained object detectors of the transformers library, from the Hugging Face hub or a folder."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torchvision.ops import box_convert

from sbg.core.errors import UserError, refuse_detector_file
from sbg.models.boxes import clip_boxes
from sbg.models.detectors.base import rows_by_shape
from sbg.models.detectors.downloads import load_or_download
from sbg.models.detectors.found import Found

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
# These families use a softmax, which gives a wrong box a higher score than the sigmoids of later families do.
_SOFTMAX_FAMILIES, _CONFIDENT_SOFTMAX_SCORE = ("detr", "table-transformer", "yolos"), 0.8
# A narrower image is squeezed to this aspect ratio, or a processor would shrink its short side to nothing.
_MAX_ASPECT_RATIO = 8


class HubDetector(nn.Module):
    """A frozen detector with its own labels, such as DETR, RT-DETR or YOLOS. `load_hub_detector` loads one.

    Attributes:
        name: The detector's name on the hub, or its folder.
        labels: The names of the things that the detector can find.
        confident_score: The score from which a detection is usually right. It depends on the model family,
            because families calibrate their scores differently.
    """

    confident_score = 0.5

    def __init__(self, name: str, network: Any, processor: Any, labels: Sequence[str]) -> None:
        super().__init__()
        self.name, self.network, self.processor, self.labels = name, network, processor, tuple(labels)

    @property
    def has_fixed_canvas(self) -> bool:
        """Whether the processor pads every image to the same size."""
        processor = getattr(self.processor, "image_processor", self.processor)
        return bool(getattr(processor, "do_pad", False) and getattr(processor, "pad_size", None))

    def limit_size(self, short_side: int) -> None:
        """Limit the short side of resized images, for speed. A network with a fixed input size keeps it."""
        size = getattr(self.processor, "image_processor", self.processor).size
        if size.shortest_edge and size.longest_edge and size.shortest_edge > short_side:
            size.longest_edge = size.longest_edge * short_side // size.shortest_edge
            size.shortest_edge = short_side

    def detect(self, image: Image, min_score: float) -> Found:
        """Return the objects of an RGB `image` that reach `min_score`, best first and without duplicates."""
        return self.detect_all([image], min_score)[0]

    @torch.no_grad()
    def detect_all(self, images: Sequence[Image], min_score: float) -> list[Found]:
        """Run `detect` on each image. The network takes the images in batches where it can."""
        resized = [_limit_aspect_ratio(image) for image in images]
        results, detections = self._detect(resized, min_score), []
        for image, scaled, found in zip(images, resized, results, strict=True):
            boxes, scores, labels = (found[key].cpu() for key in ("boxes", "scores", "labels"))
            stretch = torch.tensor([image.width / scaled.width, image.height / scaled.height] * 2)
            boxes = clip_boxes(boxes.float() * stretch, image.size)
            has_area = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
            kept = (scores >= min_score) & has_area & (labels < len(self.labels))
            candidates = Found(boxes, labels.long(), scores.float())[kept]
            detections.append(candidates[candidates.scores.argsort(descending=True, stable=True)].merged())
        return detections

    def _detect(self, images: Sequence[Image], min_score: float) -> Iterable[dict[str, Tensor]]:
        """Return the `boxes`, `scores` and `labels` of transformers' post-processing for each image.

        Only inputs of one shape share a batch, because padding would change an image's detections.
        """
        inputs, canvases = zip(*map(self._inputs, images), strict=True)
        results: dict[int, dict[str, Tensor]] = {}
        for rows in rows_by_shape(tensors["pixel_values"] for tensors in inputs):
            batch = {name: torch.cat([inputs[row][name] for row in rows]) for name in inputs[rows[0]]}
            found = self.processor.post_process_object_detection(
                self.network(**batch), threshold=min_score, target_sizes=[canvases[row][::-1] for row in rows]
            )
            results.update(zip(rows, found, strict=True))
        return [results[row] for row in range(len(images))]

    def _inputs(self, image: Image, **text: Any) -> tuple[Any, tuple[float, float]]:
        """Return the network's inputs, and the width and height of their canvas in the pixels of `image`.

        A processor may pad the image at its right and bottom. The boxes are then fractions of the padded
        canvas, because the processor scales the training boxes in that way.
        """
        inputs = self.processor(images=image, return_tensors="pt", **text)
        width, height = image.size
        if (mask := inputs.get("pixel_mask")) is not None:
            is_image = mask[0].bool()
            width *= is_image.shape[1] / int(is_image[0].sum())
            height *= is_image.shape[0] / int(is_image[:, 0].sum())
        return inputs.to(self.network.device), (width, height)


class PromptedDetector(HubDetector):
    """An open-vocabulary detector that encodes each label separately: OWL-ViT, OWLv2 or OmDet-Turbo."""

    confident_score = 0.2

    def _detect(self, images: Sequence[Image], min_score: float) -> Iterable[dict[str, Tensor]]:
        prompts = list(map(_prompt, self.labels))
        for image in images:
            inputs, (width, height) = self._inputs(image, text=[prompts], truncation=True)
            yield self.processor.post_process_grounded_object_detection(
                self.network(**inputs), threshold=min_score, target_sizes=[(height, width)]
            )[0]


class GroundingDetector(HubDetector):
    """Grounding DINO, which reads all labels as one caption and scores each box against each token.

    transformers' post-processing gives back phrases that may mix labels, so the tokens are read here:
    a label's score is that of its best token.
    """

    confident_score = 0.3

    def _detect(self, images: Sequence[Image], min_score: float) -> Iterable[dict[str, Tensor]]:
        return map(self._ground, images)

    def _ground(self, image: Image) -> dict[str, Tensor]:
        boxes, scores = [], []
        for prompts, spans in self._captions():
            inputs, canvas = self._inputs(image, text=". ".join(prompts) + ".")
            outputs = self.network(**inputs)
            by_token = outputs.logits[0].sigmoid()
            scores.append(torch.stack([by_token[:, span].amax(dim=1) for span in spans], dim=1))
            boxes.append(
                box_convert(outputs.pred_boxes[0], "cxcywh", "xyxy") * by_token.new_tensor(canvas * 2)
            )
        best, labels = torch.block_diag(*scores).max(dim=1)
        return {"boxes": torch.cat(boxes), "scores": best, "labels": labels}

    def _captions(self) -> Iterator[tuple[list[str], list[slice]]]:
        """Yield the labels in groups that fit the network's token limit, with each label's span of tokens."""
        prompts: list[str] = []
        spans: list[slice] = []
        for prompt in map(_prompt, self.labels):
            length = len(self.processor.tokenizer.tokenize(prompt))
            # A caption is [CLS], each label with a full stop, and [SEP].
            start = spans[-1].stop + 1 if spans else 1
            if spans and start + length + 2 > self.network.config.max_text_len:
                yield prompts, spans
                prompts, spans, start = [], [], 1
            prompts.append(prompt)
            spans.append(slice(start, start + length))
        yield prompts, spans


def _limit_aspect_ratio(image: Image) -> Image:
    longest = _MAX_ASPECT_RATIO * min(image.size)
    return image.resize((min(image.width, longest), min(image.height, longest)))


def _prompt(label: str) -> str:
    """Turn a label into a prompt.

    Full stops and question marks are removed, because Grounding DINO ends a phrase there.
    """
    return " ".join(label.lower().translate(str.maketrans("_.?", "   ")).split()) or "-"


def load_hub_detector(name: str | Path, prompts: Sequence[str] = ()) -> HubDetector:
    """Load any object detection model of transformers, frozen and on the CPU.

    No code or kernel that comes with the model is loaded.

    Args:
        name: A name on the hub, from which the model is downloaded once, or a folder that `save_pretrained`
            wrote.
        prompts: Class names without the background. They become an open-vocabulary detector's `labels`.
    """
    refuse_detector_file(name)
    is_folder = Path(name).is_dir()
    if is_folder and not Path(name, "config.json").is_file():
        raise UserError(f"{name}: this folder has no config.json; name a folder that `save_pretrained` wrote")
    if not is_folder and (isinstance(name, Path) or not _is_hub_name(name)):
        raise UserError(
            f"detector {name}: this is neither a folder nor a valid name on the Hugging Face hub; "
            f"check the path, or give a hub name such as {DEFAULT_DETECTOR}"
        )
    return load_or_download(str(name), partial(_load, str(name), prompts))


def _load(name: str, prompts: Sequence[str], local_files_only: bool) -> HubDetector:
    import transformers

    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": local_files_only}
    entries, _ = transformers.PreTrainedConfig.get_config_dict(name, **options)
    if (family := entries.get("model_type", "")) not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"detector {name}: transformers {transformers.__version__} has no model type {family!r}, "
            "and sbg runs no code that comes with a model; upgrade transformers, or name another model"
        )
    config = transformers.CONFIG_MAPPING[family]
    is_open_vocabulary = config in transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING
    if not is_open_vocabulary and config not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
        raise UserError(
            f"{name} is a {family} model, not an object detector; name a detector such as {DEFAULT_DETECTOR}"
        )
    if is_open_vocabulary and not prompts:
        raise UserError(f"detector {name} has an open vocabulary, so it needs class names to look for")

    processors: Any = transformers.AutoProcessor if is_open_vocabulary else transformers.AutoImageProcessor
    networks = (
        transformers.AutoModelForZeroShotObjectDetection
        if is_open_vocabulary
        else transformers.AutoModelForObjectDetection
    )
    processor = processors.from_pretrained(name, **options)
    # A config may name a kernel on the hub as its attention, and `use_kernels=False` does not prevent that.
    network, loaded = networks.from_pretrained(
        name,
        use_kernels=False,
        attn_implementation="eager",
        dtype=torch.float32,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(key for key in loaded["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise UserError(
            f"detector {name}: the weights lack the tensor {missing[0]}; "
            "name a model that was trained for object detection"
        )
    if is_open_vocabulary:
        kind = GroundingDetector if hasattr(network.config, "max_text_len") else PromptedDetector
        detector: HubDetector = kind(name, network, processor, prompts)
    else:
        names = network.config.id2label
        labels = [names.get(index, "N/A") for index in range(max(names) + 1)]
        detector = HubDetector(name, network, processor, labels)
        if family in _SOFTMAX_FAMILIES:
            detector.confident_score = _CONFIDENT_SOFTMAX_SCORE
    return detector.eval().requires_grad_(False)


def _is_hub_name(name: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True

"""The pixel check: a vision-language model looks at each person who is predicted to sit or to stand.

A model that reads only labels and boxes predicts "sitting on" for anybody in front of a couch.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from sbg.core.console import note
from sbg.core.devices import pick_device
from sbg.core.errors import UserError
from sbg.core.scene_graph import SceneGraph
from sbg.models.downloads import load_or_download

MODEL = "google/siglip-base-patch16-224"
_NOTICE = (
    "This model is a download of 0.8 GB. It checks in the image whether people sit or stand. "
    "Give --no-pixel-check to turn the check off."
)
_POSTURES = ("sitting", "standing")
_PEOPLE = frozenset({"person", "man", "woman", "boy", "girl", "child", "kid", "guy", "lady", "player"})
_CROP_SCALE = 1.1
# SigLIP was trained on texts that were padded to this many tokens.
_TEXT_LENGTH = 64


class PixelCheck:
    """Finds the relations whose posture the image contradicts. The model is loaded when it is first needed.

    Args:
        name: the name of a SigLIP model on the Hugging Face hub, or its folder.

    Attributes:
        has_failed: whether the model could not be loaded. The check then contradicts nothing.
    """

    def __init__(self, name: str = MODEL) -> None:
        self.name, self.has_failed = name, False
        self._loaded: tuple[Any, Tensor] | None = None

    def contradicted(self, image: Image.Image, graph: SceneGraph, rows: NDArray[np.intp]) -> list[int]:
        """Return the pairs whose predicate names another posture than the image shows.

        `rows` and the result are indices into `graph.pairs`.
        """
        columns, claims = graph.columns, {}
        for row in rows.tolist():
            subject, verb = int(graph.pairs[row, 0]), graph.predicates[columns[row] + 1].partition(" ")[0]
            label = graph.classes[graph.labels[subject]]
            if verb in _POSTURES and graph.stand_ins.get(label, label).casefold() in _PEOPLE:
                claims[row] = subject, verb
        if not (claims and self._load()):
            return []
        people = sorted({subject for subject, _ in claims.values()})
        seen = dict(zip(people, self.postures(image, graph.boxes[people]), strict=True))
        return [row for row, (subject, verb) in claims.items() if seen[subject] != verb]

    @torch.no_grad()
    def postures(self, image: Image.Image, boxes: NDArray[np.float32]) -> list[str]:
        """Return "sitting" or "standing" for the person in each of the (N, 4) `boxes`."""
        assert self._loaded is not None
        network, prompts = self._loaded
        crops = np.stack([_square_crop(image, box, network.config.image_size) for box in boxes])
        pixels = torch.from_numpy(crops).to(prompts.device).permute(0, 3, 1, 2) / 127.5 - 1
        similarities = network(pixel_values=pixels).pooler_output @ prompts.T
        return [_POSTURES[index] for index in similarities.argmax(dim=1).tolist()]

    def _load(self) -> bool:
        """Load the model if necessary, and return whether it is available.

        A failure is only a note, because `sbg predict` should still give graphs without a network.
        """
        if self._loaded is None and not self.has_failed:
            try:
                self._loaded = load_or_download(self.name, "the model", self._read, _NOTICE)
            except UserError as error:
                self.has_failed = True
                note(f"The pixel check is left out: {error}.")
        return not self.has_failed

    @torch.no_grad()
    def _read(self, local_files_only: bool) -> tuple[Any, Tensor]:
        """Return the image encoder, and the (postures, width) unit embeddings of the prompts."""
        from transformers import PreTrainedTokenizerFast, SiglipModel

        options: dict[str, Any] = {"local_files_only": local_files_only}
        network: Any = SiglipModel.from_pretrained(self.name, dtype=torch.float32, **options).eval()
        # SigLIP's own tokenizer class would need the package sentencepiece.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(self.name, **options)
        texts = [f"a photo of a person {posture}" for posture in _POSTURES]
        tokens = tokenizer(texts, padding="max_length", max_length=_TEXT_LENGTH, return_tensors="pt")
        prompts = functional.normalize(network.text_model(input_ids=tokens["input_ids"]).pooler_output)
        return network.vision_model.to(pick_device()), prompts.to(pick_device())


def _square_crop(image: Image.Image, box: NDArray[np.float32], side: int) -> NDArray[np.uint8]:
    """Cut out a (side, side, 3) square around `box`. It is black where the image ends."""
    centre, half = (box[:2] + box[2:]) / 2, max(_CROP_SCALE * (box[2:] - box[:2]).max() / 2, 1)
    left, top = np.floor(centre - half).clip(0, np.array(image.size) - 1).astype(int).tolist()
    right, bottom = np.ceil(centre + half).clip((left + 1, top + 1), image.size).astype(int).tolist()
    scale = side / max(right - left, bottom - top)
    size = max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale))
    return np.asarray(ImageOps.pad(image.crop((left, top, right, bottom)).resize(size), (side, side)))

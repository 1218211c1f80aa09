"""What the generators of both recipes share: how they are applied, and their files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from sbg.cache_schema import Header
from sbg.cache_schema.header import FITTED_SPLITS
from sbg.corrections.base import Correction
from sbg.corrections.changes import ChangedPredicates
from sbg.corrections.splits import Split
from sbg.errors import UserError
from sbg.pairs import Layout, Pairs
from sbg.train_bgan.bgan import Batch
from sbg.train_bgan.recipes import Recipe

PAIRS_PER_CHUNK = 4096


class Generator(Correction, nn.Module, ABC):
    """Predicts a bias for each pair.

    A bias moves probability only among `columns` of the logits. Predicates without training rows are not
    among them, so they keep the probability that the model gave them.

    Attributes:
        changes: what it did to the best predicates of val, at each of some strengths; empty without a val.
    """

    kinds: ClassVar[dict[str, type["Generator"]]] = {}
    """The class of each recipe, by the recipe's name."""
    stored_names: ClassVar[dict[str, str]] = {}
    """The beginnings of state dict keys that files know by another name."""
    earlier_settings: ClassVar[dict[str, Any]] = {}
    """What a file that lacks a setting was trained with, where that is not today's default."""

    recipe: Recipe
    seed: int
    strength: float = 1.0
    changes: Sequence[ChangedPredicates] = ()
    moves_background = False
    counts: Tensor
    columns: Tensor
    projection_mean: Tensor
    projection_matrix: Tensor

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.kinds.setdefault(cls.recipe.name, cls)

    def __init__(self, recipe: Recipe | None = None, seed: int = 0) -> None:
        super().__init__()
        self.recipe, self.seed = recipe or self.recipe, seed
        # Shared with its copies at other strengths, which then share their predictions.
        self._memo_key = object()

    def read_tables(self, train: Split) -> dict[str, Tensor]:
        """What it keeps of the cache. These become buffers, so a saved generator needs no cache."""
        return {"counts": train.counts} | train.tables("projection")

    def initialise(self, header: Header, tables: Mapping[str, Tensor]) -> Self:
        """Make the untrained networks, drawn from the seed."""
        self.header, self.table_names, self.history, self.remarks = header, tuple(tables), [], []
        for name, table in tables.items():
            self.register_buffer(name, table)
        self.recipe = self.recipe.sized_for(int(self.counts.sum()))
        if not header.feature_width:
            self.recipe = self.recipe.model_copy(update={"region": "none"})
            self.remarks.append("The cache has no union features, so it was trained without.")
        columns = self.counts.nonzero()[:, 0] + header.has_background
        columns = functional.pad(columns, (int(self.moves_background), 0))
        self.register_buffer("columns", columns, persistent=False)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            self.build()
        return self.eval()

    @abstractmethod
    def encode(self, pairs: Pairs) -> Batch:
        """Gather the networks' inputs from `pairs`."""

    @abstractmethod
    def predict(self, inputs: Batch) -> Batch:
        """The networks' outputs: the costly part, which no strength changes."""

    @abstractmethod
    def correct(self, prediction: Batch) -> Tensor:
        """(pairs, columns) scores for one unit of probability."""

    def column_indices(self) -> Tensor:
        """(P + 1,) the index of the background and of each predicate in `columns`; -1 if it has none."""
        indices = self.columns.new_full((len(self.header.predicates),), -1)
        predicates = self.columns + (not self.header.has_background)
        return indices.index_copy(0, predicates, torch.arange(len(predicates), device=indices.device))

    @property
    def feature_arrays(self) -> frozenset[str]:  # type: ignore[override]
        is_blind = self.recipe.region == "none" or (self.header and not self.header.feature_width)
        return frozenset() if is_blind else frozenset({f"{self.recipe.region}_features"})

    @property
    def settings(self) -> dict[str, Any]:
        splits = [name for name in FITTED_SPLITS if self.lineage and name in self.lineage.splits]
        return self.recipe.model_dump() | {"splits": "+".join(splits)}

    def check_model(self, classes: Sequence[str], predicates: Sequence[str], fingerprint: str | None) -> None:
        """Refuse any vocabulary or model but the one that this generator was trained for."""
        fix = "run `sbg train-bgan` on this model's cache"
        if (tuple(classes), tuple(predicates)) != (self.header.classes, self.header.predicates):
            raise UserError(f"{self.method} was trained for another vocabulary; {fix}")
        if fingerprint != self.header.fingerprints.get("model"):
            raise UserError(f"{self.method} was trained for another model ({self.header.model}); {fix}")

    def project(self, features: Tensor) -> Tensor:
        """A model's full (pairs, width) union features, exactly as the cache would have stored them."""
        is_projected = "projection_matrix" in self.table_names
        width = len(self.projection_matrix) if is_projected else self.header.feature_width
        if features.ndim != 2 or features.shape[1] != width:
            raise UserError(f"the union features have shape {tuple(features.shape)}; give (pairs, {width})")
        if is_projected:
            features = (features.float() - self.projection_mean) @ self.projection_matrix
        return features.half()

    def forward(
        self,
        logits: Tensor,
        features: Tensor | None = None,
        *,
        pairs: Tensor | None = None,
        boxes: Tensor | None = None,
        labels: Tensor | None = None,
        size: Sequence[float] | Tensor | None = None,
    ) -> Tensor:
        """Correct one image's pairs inside a model's own loop. The arguments are those of `CacheWriter.add`.

        Args:
            logits, features: (n, P + 1) or (n, P), and the full (n, width) union features.
            pairs, boxes, labels, size: (n, 2) indices into the model's (N, 4) boxes in pixels and (N,)
                classes, and the image's width and height. Recipe `balanced` needs them.

        Returns:
            (n, P) scores on the device of `logits`, column 0 for predicate 1, to use in place of the
            predicate probabilities.
        """
        device, width = logits.device, self.header.logit_width
        if logits.ndim != 2 or logits.shape[1] != width:
            raise UserError(f"the logits have shape {tuple(logits.shape)}; give (pairs, {width})")
        self._follow(device)
        layout = stored = None
        if all(each is not None for each in (pairs, boxes, labels, size)):
            pairs, boxes, labels, size = (torch.as_tensor(x).to(device) for x in (pairs, boxes, labels, size))
            layout = Layout(pairs.long(), labels.long(), boxes.float() / size.repeat(2), labels.long() * 0)
        with torch.autocast(device.type, enabled=False):
            if features is not None and self.feature_arrays:
                stored = self.project(features.to(device))
            return self.score(Pairs(logits.float(), stored, layout))

    def score(self, pairs: Pairs) -> Tensor:
        if self._memo_key not in pairs.memo or torch.compiler.is_compiling():
            pairs.memo[self._memo_key] = self._predictions(pairs)
        scores, totals, predictions = pairs.memo[self._memo_key]
        if not predictions:
            return scores[:, self.header.has_background :]
        corrected = torch.cat([self.correct(prediction) for prediction in predictions]).mul_(totals)
        if len(self.columns) < self.header.num_predicates + self.moves_background:
            return scores.index_copy(1, self.columns, corrected)[:, self.header.has_background :]
        return corrected[:, self.moves_background :]

    def _predictions(self, pairs: Pairs) -> tuple[Tensor, Tensor, list[Batch]]:
        """What no strength changes: the model's scores, their sums over `columns`, and `predict`."""
        logits = pairs.logits
        scores = logits.softmax(dim=1) if self.header.score_kind == "softmax" else logits.sigmoid()
        self._follow(scores.device)
        chunks: Iterable[Pairs] = [pairs]
        if not torch.compiler.is_compiling():  # A graph for any number of pairs cannot loop over them.
            starts = range(0, len(scores), PAIRS_PER_CHUNK)
            chunks = (pairs.select(slice(start, start + PAIRS_PER_CHUNK)) for start in starts)
        totals = scores.index_select(1, self.columns).sum(dim=1, keepdim=True)
        return scores, totals, [self.predict(self.encode(chunk)) for chunk in chunks]

    def _follow(self, device: torch.device) -> None:
        if self.counts.device != device:
            self.to(device)

    def _logits(self, pairs: Pairs) -> Tensor:
        """(pairs, columns) values whose softmax is each column's fraction of their probability."""
        logits = pairs.logits.index_select(1, self.columns)
        return logits if self.header.score_kind == "softmax" else functional.logsigmoid(logits)

    def _features(self, pairs: Pairs) -> Tensor:
        """(pairs, feature width) from the recipe's region."""
        if self.recipe.region == "image" and pairs.image_features is not None:
            layout = self._layout(pairs)
            return pairs.image_features[layout.images[layout.pair_indices[:, 0]]]
        if pairs.features is None:
            raise UserError(f"{self.method} was trained with union features; give them with the logits")
        return pairs.features

    def _layout(self, pairs: Pairs) -> Layout:
        if pairs.layout is None:
            raise UserError(f"{self.method} also reads the objects; give pairs, boxes, labels and size")
        return pairs.layout

    def _stored_keys(self) -> dict[str, str]:
        """The name in the file of each key of the state dict."""
        stored = {key: key for key in self.state_dict()}
        for prefix, stored_prefix in self.stored_names.items():
            stored |= {
                key: stored_prefix + key.removeprefix(prefix) for key in stored if key.startswith(prefix)
            }
        return stored

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        state = self.state_dict()
        tensors = {stored: state[key] for key, stored in self._stored_keys().items()}
        changes = {"changes": [each._asdict() for each in self.changes]} if self.changes else {}
        return tensors, {"recipe": self.recipe.model_dump(), "tables": self.table_names} | changes

    @classmethod
    def _from_state(cls, tensors: dict[str, Tensor], fields: dict[str, Any]) -> Any:
        """On the CPU, in eval mode and with its weights frozen."""
        if "recipe" not in fields:
            return None
        kind = cls.kinds[fields["recipe"]["name"]] if cls is Generator else cls
        if kind.recipe.name != fields["recipe"]["name"]:
            return None
        generator = kind(kind.recipe.model_validate(kind.earlier_settings | fields["recipe"]), fields["seed"])
        generator.initialise(Header(**fields["header"]), {name: tensors[name] for name in fields["tables"]})
        generator.load_state_dict({key: tensors[stored] for key, stored in generator._stored_keys().items()})
        generator.changes = [ChangedPredicates(**each) for each in fields.get("changes", ())]
        generator.is_fitted = True
        return generator.requires_grad_(False)

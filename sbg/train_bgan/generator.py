"""The base class of both recipes' generators, which applies, saves and loads them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from sbg.cache_schema import Header
from sbg.cache_schema.header import FITTED_SPLITS
from sbg.core.errors import UserError
from sbg.corrections.base import Correction
from sbg.corrections.changes import ChangedPredicates
from sbg.corrections.graph_rules import GraphRules
from sbg.corrections.splits import Split
from sbg.pairs import Pairs
from sbg.train_bgan.bgan import Batch
from sbg.train_bgan.legacy import upgraded_name, upgraded_recipe
from sbg.train_bgan.recipes import Recipe

# On a CPU, the networks are fastest while their activations fit the processor's cache.
_PAIRS_PER_CHUNK = {"cpu": 1024, "cuda": 16384}


class Generator(Correction, nn.Module, ABC):
    """A correction that predicts a bias for each pair. It is also a `torch.nn.Module`.

    `train_bgan` trains a generator, and `sbg.load_generator` loads a saved one. To apply it inside your
    model's loop, call `generator(logits, features, pairs=pairs, boxes=boxes, labels=labels, size=size)`. The
    arguments and the (n, P) result are those of `Correction.score_image`. The generator moves to the device
    of `logits`. `with_strength` returns a copy that favours R (below 1) or mR (above 1).

    The generator can be part of a larger module. It then stays in eval mode and in float32, whatever happens
    to that module, and `state_dict` includes its strength. `torch.compile`, `torch.export` and the export to
    ONNX capture it whole.

    A bias moves probability only among the `columns` of the logits. Predicates without training relations are
    not among these columns, so they keep the probability that the model gave them.

    Args:
        recipe: The settings of the recipe. None stands for the defaults of the subclass.
        seed: The seed of the initial weights and of training.

    Attributes:
        recipe: The settings of the recipe. After `fit`, they include the values that depend on the data.
        seed: The seed of the initial weights and of training.
        strength: How strongly the bias is applied. It is 1 after training, or 0 if training fell back to the
            uncorrected model.
        counts: (P,) the number of training relations of each predicate.
        columns: The indices of the columns of the logits that the bias changes.
        moves_background: Whether the background is among `columns`.
        changes: How the generator changed the best predicates on val, at each of several strengths. It is
            empty if there was no val split.
        graph_rules: The rules that `sbg predict` needs, learned from the cache. It is None if they were not
            recorded.
    """

    kinds: ClassVar[dict[str, type["Generator"]]] = {}
    """The class of each recipe, by the recipe's name."""

    recipe: Recipe
    seed: int
    strength: float = 1.0
    changes: Sequence[ChangedPredicates] = ()
    graph_rules: GraphRules | None = None
    moves_background = False
    curve_strengths = (0, 0.5, 1, 2, 4)
    counts: Tensor
    columns: Tensor

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.kinds.setdefault(cls.recipe.name, cls)

    def __init__(self, recipe: Recipe | None = None, seed: int = 0) -> None:
        super().__init__()
        self.recipe, self.seed = recipe or self.recipe, seed
        self.header = None  # type: ignore[assignment]
        # Copies at other strengths have the same key, and so they reuse this generator's predictions.
        self._memo_key = object()

    def fit_on(self, train: Split, val: Split | None = None) -> Self:
        self.is_fitted = False
        super().fit_on(train, val)
        self._set_requested_strength()
        return self

    def _set_requested_strength(self) -> None:
        """Make the row's settings those of the recipe as it was used, which do not depend on the seed.

        The strength is 0 after training fell back to `none`. It counts as 1, so that such a seed is still
        averaged with the other seeds.
        """
        self._before_fit = {} if self.strength else {"strength": 1.0}

    def train(self, mode: bool = True) -> Self:
        """Set the mode during the fit. Afterwards, a parent's `train()` must not turn on dropout."""
        return super().train(mode and not self.is_fitted)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """After the fit, follow a parent to its device but not to its precision, which changes scores."""

        def without_cast(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(without_cast if self.is_fitted else fn, recurse)

    def get_extra_state(self) -> Tensor:
        """Put the strength into `state_dict`."""
        return torch.tensor(self.strength, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.strength = float(state)

    def _derived_state(self) -> set[str]:
        """Return the entries of `state_dict` that a file leaves out, because its other contents give them."""
        return {"_extra_state", "columns"}

    def read_tables(self, train: Split) -> dict[str, Tensor]:
        """Return the cache's tables that the generator keeps as buffers, so that its file needs no cache."""
        return {"counts": train.counts} | train.tables("projection")

    def initialise(self, header: Header, tables: Mapping[str, Tensor]) -> Self:
        """Create the untrained networks, with initial weights that are drawn from the seed."""
        self.header, self.table_names, self.history, self.remarks = header, tuple(tables), [], []
        for name, table in tables.items():
            self.register_buffer(name, table)
        self.recipe = self.recipe.sized_for(int(self.counts.sum()))
        if not header.feature_width:
            self.recipe = self.recipe.model_copy(update={"region": "none"})
            self.remarks.append("The cache has no union features, so the generator was trained without them.")
        columns = self.counts.nonzero()[:, 0] + header.has_background
        columns = functional.pad(columns, (int(self.moves_background), 0))
        self.register_buffer("columns", columns)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            self.build()
        return self.eval()

    @abstractmethod
    def encode(self, pairs: Pairs) -> Batch:
        """Gather the networks' inputs from `pairs`."""

    @abstractmethod
    def predict(self, inputs: Batch) -> Batch:
        """Run the networks. This is the costly part of scoring, and it does not depend on the strength."""

    @abstractmethod
    def correct(self, prediction: Batch) -> Tensor:
        """Return the (pairs, columns) scores, for pairs whose probabilities in `columns` sum to 1."""

    def column_indices(self) -> Tensor:
        """Return the (P + 1,) index in `columns` of the background and each predicate, or -1 if absent."""
        indices = self.columns.new_full((len(self.header.predicates),), -1)
        predicates = self.columns + (not self.header.has_background)
        return indices.index_copy(0, predicates, torch.arange(len(predicates), device=indices.device))

    @property
    def feature_arrays(self) -> frozenset[str]:  # type: ignore[override]
        has_no_width = self.header is not None and not self.header.feature_width
        reads_no_features = self.recipe.region == "none" or has_no_width
        return frozenset() if reads_no_features else frozenset({f"{self.recipe.region}_features"})

    @property  # type: ignore[misc]
    def settings(self) -> dict[str, Any]:
        splits = [name for name in FITTED_SPLITS if self.lineage and name in self.lineage.splits]
        return self.recipe.model_dump() | {"splits": "+".join(splits)}

    def caveats(self) -> list[str]:
        return []

    forward = Correction.score_image

    def score(self, pairs: Pairs) -> Tensor:
        if torch.compiler.is_compiling():
            scores, totals, predictions = self._predictions(pairs)
        else:
            if self._memo_key not in pairs.memo:
                pairs.memo[self._memo_key] = self._predictions(pairs)
            scores, totals, predictions = pairs.memo[self._memo_key]
        if not predictions:
            return scores[:, self.header.has_background :]
        corrected = torch.cat([self.correct(prediction) for prediction in predictions]).mul_(totals)
        if len(self.columns) < self.header.num_predicates + self.moves_background:
            return scores.index_copy(1, self.columns, corrected)[:, self.header.has_background :]
        return corrected[:, self.moves_background :]

    def _predictions(self, pairs: Pairs) -> tuple[Tensor, Tensor, list[Batch]]:
        """Return the model's scores, their sums over `columns`, and the result of `predict` for each chunk.

        None of these depend on the strength.
        """
        logits = pairs.logits
        scores = logits.softmax(dim=1) if self.header.score_kind == "softmax" else logits.sigmoid()
        if self.counts.device != scores.device:
            self.to(scores.device)
        inputs = self.encode(pairs)
        chunks = [inputs]
        if not torch.compiler.is_compiling():  # A graph for any number of pairs cannot loop over them.
            size = _PAIRS_PER_CHUNK.get(scores.device.type, _PAIRS_PER_CHUNK["cpu"])
            starts = range(0, len(scores), size)
            chunks = [{name: rows[start : start + size] for name, rows in inputs.items()} for start in starts]
        totals = scores.index_select(1, self.columns).sum(dim=1, keepdim=True)
        return scores, totals, [self.predict(chunk) for chunk in chunks]

    def _scoring_device(self, logits: Tensor) -> torch.device:
        return logits.device

    def _logits(self, pairs: Pairs) -> Tensor:
        """Return (pairs, columns) logits whose softmax is each column's share of the columns' probability."""
        logits = pairs.logits.index_select(1, self.columns)
        return logits if self.header.score_kind == "softmax" else functional.logsigmoid(logits)

    def _features(self, pairs: Pairs) -> Tensor:
        """Return the (pairs, feature width) features of the recipe's `region`."""
        if self.recipe.region == "image" and pairs.image_features is not None:
            layout = self._layout(pairs)
            return pairs.image_features[layout.images[layout.pair_indices[:, 0]]]
        if pairs.features is None:
            raise UserError(
                f"{self.method} was trained with union features; pass these features together with the logits"
            )
        return pairs.features

    @classmethod
    def from_bytes(cls, data: bytes, origin: str) -> Self:
        generator = super().from_bytes(data, origin)
        generator._set_requested_strength()
        return generator

    def _state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        fields: dict[str, Any] = {"recipe": self.recipe.model_dump(), "tables": self.table_names}
        if self.changes:
            fields["changes"] = [change._asdict() for change in self.changes]
        if self.graph_rules:
            fields["graph_rules"] = self.graph_rules.model_dump()
        derived = self._derived_state()
        return {name: tensor for name, tensor in self.state_dict().items() if name not in derived}, fields

    @classmethod
    def _from_state(cls, tensors: dict[str, Tensor], fields: dict[str, Any]) -> Any:
        """Rebuild a generator on the CPU, in eval mode and with its weights frozen."""
        if "recipe" not in fields:
            return None
        kind = cls.kinds[fields["recipe"]["name"]] if cls is Generator else cls
        if kind.recipe.name != fields["recipe"]["name"]:
            return None
        generator = kind(kind.recipe.model_validate(upgraded_recipe(fields["recipe"])), fields["seed"])
        generator.initialise(Header(**fields["header"]), {name: tensors[name] for name in fields["tables"]})
        derived = {name: generator.state_dict()[name] for name in generator._derived_state()}
        generator.load_state_dict(derived | {upgraded_name(name): tensor for name, tensor in tensors.items()})
        generator.changes = [
            ChangedPredicates(*(change[name] for name in ChangedPredicates._fields))
            for change in fields.get("changes", ())
        ]
        if "graph_rules" in fields:
            generator.graph_rules = GraphRules(**fields["graph_rules"])
        generator.is_fitted = True
        return generator.requires_grad_(False)

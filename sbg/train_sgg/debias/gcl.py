"""Group collaborative learning (Dong et al., 2022), as its authors' code computes it.

The background has rank 0, and the predicates follow from the commonest to the rarest. Classifier g knows the
predicates of groups 0 to g. The last classifier knows all predicates, and is the model's own classifier.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from sbg.core.errors import UserError
from sbg.models.layers import FrequencyTerm, GatedHead, pair_linear
from sbg.train_sgg.method import Batch, Method, Outputs, Setup

_GROUP_RATIO, _LEAST_BOUND = 4, 200
_LEAST_RATE = 0.01
_UNKNOWN_WEIGHT = 0.1


def classifier_widths(counts: Sequence[int]) -> list[int]:
    """Return the number of logits of each classifier, from the predicates' `counts` in descending order.

    A group holds the predicates down to a quarter of its first count. If that quarter is below 200, the group
    takes all remaining predicates.
    """
    widths, bound = [], counts[0] // _GROUP_RATIO
    for rank, count in enumerate(counts, start=1):
        if 0 < count < bound and bound >= _LEAST_BOUND:
            widths.append(rank)
            bound = count // _GROUP_RATIO
    return [*widths, len(counts) + 1]


def sampling_rates(counts: Tensor, widths: Sequence[int]) -> Tensor:
    """Return the (classifiers, P + 1) chance that a relation of each rank trains each classifier.

    The predicates that a classifier knows are undersampled to their median count. All relations of the other
    predicates are used, as background.
    """
    rates = torch.ones(len(widths), len(counts) + 1)
    for row, width in zip(rates, widths, strict=True):
        known_counts = counts[: width - 1].double()
        thinned = (known_counts[known_counts > 0].quantile(0.5) / known_counts).clamp(_LEAST_RATE, 1)
        row[1:width] = torch.where(known_counts > 0, thinned, 0)
    return rates


def collaborative_loss(logits: Sequence[Tensor], ranks: Tensor, weights: Tensor) -> Tensor:
    """Return the sum of each classifier's cross-entropy and its divergence from every earlier classifier.

    A divergence is computed on the predicates that the earlier classifier knows.

    Args:
        logits: the (n, width) logits of each classifier, with the columns in the order of the ranks.
        ranks: (n,) the rank of each pair's label.
        weights: (classifiers, n) the number of pairs that each pair stands for, for each classifier.
    """
    loss = logits[0].new_zeros(())
    teachers: list[tuple[Tensor, Tensor, Tensor]] = []
    for classifier_logits, pair_weights in zip(logits, weights, strict=True):
        targets = torch.where(ranks < classifier_logits.shape[1], ranks, 0)
        losses = functional.cross_entropy(classifier_logits, targets, reduction="none")
        for probabilities, log_probabilities, relevance in teachers:
            student = classifier_logits[:, 1 : 1 + probabilities.shape[1]].log_softmax(dim=1)
            losses = losses + relevance * (probabilities * (log_probabilities - student)).sum(dim=1)
        loss = loss + (losses * pair_weights).sum() / pair_weights.sum().clamp(min=1e-12)
        taught = classifier_logits[:, 1:].log_softmax(dim=1)
        teachers.append((taught.exp(), taught, torch.where(targets > 0, 1, _UNKNOWN_WEIGHT)))
    return loss


class Gcl(Method, name="gcl"):
    """Training with GCL's additional classifiers.

    The earlier classifiers share one copy of each of the model's last layers, in which their outputs lie side
    by side.

    Attributes:
        order, ranks: (P + 1,) the predicate of each rank, and the rank of each predicate.
    """

    shard_images = 12

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        relation = setup.examples.model.relation
        if not isinstance(head := relation.head, GatedHead):
            raise UserError(
                "the debiasing method gcl needs a model whose last layers are a `GatedHead`, "
                f"but {relation.config.name} has another head; "
                "choose another train.debias, or set model.name to motif, vctree or transformer"
            )
        counts, order = setup.predicate_counts()[1:].sort(descending=True, stable=True)
        self.order = nn.Buffer(functional.pad(order + 1, (1, 0)), persistent=False)
        self.ranks = nn.Buffer(self.order.argsort(), persistent=False)
        self.widths = classifier_widths(counts.tolist())
        self.rates = nn.Buffer(sampling_rates(counts, self.widths), persistent=False)

        self.gated_logits = self.context_logits = self.frequency = None
        if not (total := sum(earlier := self.widths[:-1])):
            return
        self.gated_logits = nn.Linear(head.gated_logits.in_features, total)
        if head.context_logits is not None:
            self.context_logits = nn.Linear(head.context_logits.in_features, total)
        if (term := relation.frequency) is not None:
            self.frequency = FrequencyTerm(len(term.keys), term.num_classes, total)
            rows = [term.rows[:, self.order[:width]].log_softmax(dim=1) for width in earlier]
            self.frequency.load_state_dict({"keys": term.keys, "rows": torch.cat(rows, dim=1)})

    def loss(self, batch: Batch, outputs: Outputs) -> Tensor:
        ranks, last = self.ranks[batch.labels], outputs.logits.index_select(1, self.order)
        rarest = int(ranks.max())
        # A batch trains no classifier beyond the first that knows all its predicates.
        used = (
            1 + sum(width <= rarest for width in self.widths)
            if self.training and rarest
            else len(self.widths)
        )
        # Pairs are not drawn, but weighted by their chance of being drawn. A background pair would be drawn
        # for one classifier, so its weight is split evenly among the classifiers.
        weights = torch.where(ranks > 0, self.rates[:used, ranks], 1 / used) * batch.weights
        if self.training:
            loss = collaborative_loss([*self._earlier_logits(batch, outputs), last][:used], ranks, weights)
        else:
            loss = collaborative_loss([last], ranks, weights[-1:])
        return loss * batch.weights.mean()

    def _earlier_logits(self, batch: Batch, outputs: Outputs) -> Sequence[Tensor]:
        if self.gated_logits is None:
            return []
        head, context = outputs.relation.head, outputs.context
        assert isinstance(head, GatedHead)
        roles, gated = head.pair_features(context, batch.pairs, outputs.union_features)
        logits = self.gated_logits(gated)
        if self.context_logits is not None:
            logits = logits + pair_linear(self.context_logits, roles, batch.pairs)
        if self.frequency is not None:
            logits = logits + self.frequency(context.labels[batch.pairs])
        return logits.split(self.widths[:-1], dim=1)

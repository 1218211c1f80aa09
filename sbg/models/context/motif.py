"""The Motif context (Zellers et al., 2018): LSTMs that walk over the objects from right to left."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from sbg.models.batch import Context, ObjectBatch
from sbg.models.config import RelationConfig
from sbg.models.context.base import ContextStage, best_classes, position_layers
from sbg.models.geometry import box_geometry


def walking_order(objects: ObjectBatch) -> Tensor:
    """(N,) the rows of each image's objects from right to left; ties keep their order."""
    centres = 0.5 * (objects.boxes[:, 0] + objects.boxes[:, 2])
    rightmost = objects.pad(centres).amax(dim=1)
    # The offset rounds nearly equal centres together, as it did when the checkpoints were trained.
    keys = centres / (rightmost + 1)[objects.images] + 4 * objects.present.sum(dim=1)[objects.images]
    order = keys.argsort(descending=True, stable=True)
    return order[objects.images[order].argsort(stable=True)]


class Encoder(nn.Module):
    """A bidirectional LSTM over rows that are in walking order."""

    def __init__(self, config: RelationConfig, inputs: int, depth: int) -> None:
        super().__init__()
        dropout = config.dropout if depth > 1 else 0
        self.lstm = nn.LSTM(inputs, config.hidden_width, depth, dropout=dropout, bidirectional=True)
        self.project = nn.Linear(2 * config.hidden_width, config.hidden_width)

    def forward(self, objects: ObjectBatch, *inputs: Tensor) -> Tensor:
        padded = objects.pad(torch.cat(inputs, dim=1))
        packed = pack_padded_sequence(padded, objects.counts, batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return self.project(objects.unpad(states))


class Decoder(nn.Module):
    """A highway LSTM that labels the objects in turn, each knowing the label of the one before."""

    def __init__(self, config: RelationConfig, inputs: int, classifier: nn.Linear) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.num_classes + 1, config.embedding_width)
        self.input_gates = nn.Linear(inputs + config.embedding_width, 6 * config.hidden_width)
        self.state_gates = nn.Linear(config.hidden_width, 5 * config.hidden_width)
        self.dropout = nn.Dropout(config.dropout)
        self.classifier = classifier

    def forward(self, objects: ObjectBatch, inputs: Tensor) -> Tensor:
        """(N, C + 1) logits; `objects` and `inputs` are in walking order."""
        assert objects.logits is not None
        split = inputs.shape[1]
        weight, width = self.input_gates.weight, self.config.hidden_width
        # Only the previous label's share of the gates has to wait for its turn.
        known_gates = objects.pad(nn.functional.linear(inputs, weight[:, :split], self.input_gates.bias))
        label_weight = weight[:, split:].T
        priors = objects.pad(objects.logits)
        true_labels = None if objects.labels is None else objects.pad(objects.labels)

        hidden = cell = known_gates.new_zeros(len(objects.counts), width)
        mask = self.dropout(torch.ones_like(hidden))
        previous = torch.zeros(len(hidden), dtype=torch.long, device=hidden.device)
        logits = []
        for step, known in enumerate(known_gates.unbind(1)):
            gates, carried = (known + self.embedding(previous) @ label_weight).split([5 * width, width], 1)
            write, forget, update, read, highway = (gates + self.state_gates(hidden)).chunk(5, dim=1)
            cell = write.sigmoid() * update.tanh() + forget.sigmoid() * cell
            highway = highway.sigmoid()
            hidden = mask * (highway * read.sigmoid() * cell.tanh() + (1 - highway) * carried)
            logits.append(self.classifier(hidden) + (priors[:, step] if self.config.refines_labels else 0))
            # A refining decoder would learn to lean on true labels that it never has in use.
            taught = None if true_labels is None or self.config.refines_labels else true_labels[:, step]
            previous = best_classes(logits[-1], taught) + 1
        return objects.unpad(torch.stack(logits, dim=1))


class MotifContext(ContextStage):
    """Also the context of the causal predictor, for which it keeps the average input of the edge encoder."""

    average_edge_input: Tensor

    def __init__(self, config: RelationConfig) -> None:
        super().__init__(config)
        self.position = position_layers()
        self.object_encoder = Encoder(config, self.input_width, config.object_layers)
        self.edge_encoder = Encoder(config, self.edge_input_width, config.edge_layers)
        if config.classifies:
            self.decoder = Decoder(config, self.input_width + config.hidden_width, self.make_classifier())
        if config.name == "causal":
            self.register_buffer(
                "average_edge_input", torch.zeros(config.embedding_width + config.feature_width)
            )

    def forward(self, objects: ObjectBatch, features: Tensor) -> Context:
        order = walking_order(objects)
        in_turn = {
            name: rows[order]
            for name in ("boxes", "logits", "labels", "boxes_per_class")
            if (rows := getattr(objects, name)) is not None
        }
        walked = self._walk(replace(objects, **in_turn), features[order])
        back = order.argsort()
        return Context(**{name: None if rows is None else rows[back] for name, rows in vars(walked).items()})  # type: ignore[arg-type]

    def _walk(self, objects: ObjectBatch, features: Tensor) -> Context:
        embedded = self.expected_rows(objects, self.input_embedding.weight)
        inputs = torch.cat([features, embedded, self.position(box_geometry(objects.boxes, objects.sizes))], 1)
        encoded = self.object_encoder(objects, inputs)
        if objects.logits is None:
            logits, labels = None, self.given_labels(objects)
        else:
            logits = self.decoder(objects, torch.cat([inputs, encoded], dim=1))
            labels = self.choose_labels(objects, logits, "motif")
        label_vectors = self.edge_embedding(labels)
        counterfactual = None
        if self.config.effect == "TDE":
            counterfactual = self.edge_encoder(
                objects, self.average_edge_input.expand(len(labels), -1), encoded
            )
        return Context(
            logits=logits,
            labels=labels,
            label_vectors=label_vectors,
            edges=self.edge_encoder(objects, label_vectors, features, encoded),
            counterfactual_edges=counterfactual,
        )

"""A generated PredCls cache of VG150's shape: 150 classes, 50 predicates, 12 boxes an image on average."""

from dataclasses import replace

import numpy as np

from sbg.cache_schema import Cache, Header, Part, SplitWriter, make_record
from sbg.cache_schema.images import AnnotatedImage
from sbg.cache_schema.tables import training_tables
from sbg.models.sampling import all_pairs

PART_IMAGES = 256
HEADER = Header(
    model="generated",
    task="predcls",
    classes=tuple(map(str, range(151))),
    predicates=tuple(map(str, range(51))),
    feature_width=256,
)
FREQUENCIES = 1 / np.arange(1, 51) ** 1.5 / (1 / np.arange(1, 51) ** 1.5).sum()


def draw_record(rng, number):
    boxes = 2 + rng.negative_binomial(4, 4 / 14)
    pairs = all_pairs(boxes)
    related = rng.choice(len(pairs), min(len(pairs), 1 + rng.poisson(6)), replace=False)
    predicates = 1 + rng.choice(50, len(related), p=FREQUENCIES)
    logits = np.log(np.append(30, FREQUENCIES)) + rng.normal(size=(len(pairs), 51))
    logits[related, 0] -= 4
    features = rng.standard_normal((len(pairs), 256), dtype=np.float32)
    features[related, predicates] += 2
    return make_record(
        HEADER,
        image_id=number,
        size=(500, 500),
        gt_boxes=np.sort(rng.uniform(0, 499, (boxes, 2, 2)), axis=1).reshape(boxes, 4),
        gt_labels=rng.integers(1, 151, boxes),
        gt_relations=np.column_stack([pairs[related], predicates]),
        pairs=pairs,
        logits=logits,
        union_features=features,
    )


def write_cache(path, images):
    """A cache with `images[split]` images in each split. A split repeats four parts, to be drawn quickly."""
    rng = np.random.default_rng(0)
    drawn = {
        split: [[draw_record(rng, row) for row in range(min(count, PART_IMAGES))] for _ in range(4)]
        for split, count in images.items()
    }
    train = (
        drawn["train"][number // PART_IMAGES % 4][number % PART_IMAGES] for number in range(images["train"])
    )
    annotated = (AnnotatedImage((1, 1), each.gt_boxes, each.gt_labels, each.gt_relations) for each in train)
    cache = Cache.open_or_create(path, HEADER, training_tables(50, annotated))
    for split, count in images.items():
        writer, names = SplitWriter(cache, split, "generated"), []
        for position, start in enumerate(range(0, count, PART_IMAGES)):
            part = Part.join(drawn[split][position % 4][: count - start])
            ids = tuple(f"{split}{start + row}" for row in range(len(part)))
            names.append(writer.write(position, replace(part, image_ids=ids)))
        writer.finish(names, "all")
    return cache

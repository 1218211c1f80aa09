"""Turning a split into batches of training examples.

Reading random pairs from a cache is slow. So whole parts are read into a pool in memory, and batches are
drawn from the pool. A split that fits into one pool is read only once.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from sbg.cache_schema import Part
from sbg.cache_schema.part import Array
from sbg.core.errors import CannotFitError
from sbg.core.loops import long_loop
from sbg.corrections.splits import Split, foreground_rows
from sbg.pairs import Pairs
from sbg.train_bgan.bgan import Batch
from sbg.train_bgan.generator import Generator

_POOL_BYTES, _GPU_POOL_BYTES = 2 << 30, 8 << 30
_PAIRS_PER_CHUNK = 4096
_IMAGES_PER_BATCH, _ROWS_PER_MIXED_BATCH = 16, 256


@dataclass(frozen=True, eq=False)
class Pool:
    """The training examples of some images of a split, held in memory.

    Attributes:
        examples: Tensors with one row for each example. They hold the networks' inputs, the `labels`, which
            index the generator's `columns`, and the `relation_counts`, which give the number of annotated
            relations in each example's image.
        image_sizes: (images,) the number of examples of each image that has any, in order.
        share: The fraction of the split's images that were read for this pool.
    """

    examples: Batch
    image_sizes: Array
    share: float

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.examples.values())


def shuffled_rows(pool: Pool, rng: np.random.Generator, size: int) -> Iterable[Array]:
    """Return the row indices for one shuffled pass over the pool, in batches of `size` examples."""
    rows = len(pool.examples["labels"])
    return np.resize(rng.permutation(rows), (max(1, rows // size), size))


def whole_images(pool: Pool, rng: np.random.Generator) -> Iterable[Array]:
    """Return the row indices for one pass over the pool, in batches of all the pairs of 16 images."""
    batches = max(1, len(pool.image_sizes) // _IMAGES_PER_BATCH)
    images = rng.permutation(len(pool.image_sizes))[: batches * _IMAGES_PER_BATCH]
    sizes = pool.image_sizes[images]
    order = np.arange(sizes.sum()) + np.repeat(pool.image_sizes.cumsum()[images] - sizes.cumsum(), sizes)
    return np.split(order, sizes.cumsum()[_IMAGES_PER_BATCH - 1 : -1 : _IMAGES_PER_BATCH])


def mixed_rows(
    pool: Pool, rng: np.random.Generator, foreground_share: float, iterations: int
) -> Iterable[Array]:
    """Return the row indices for batches of 256 pairs with a fixed share of foreground pairs.

    The pairs are drawn with replacement. Such batches use few of the background pairs, so reading a pool
    takes longer than training on it. A pool therefore serves its whole share of the `iterations` at once, and
    no part of the cache is read twice.
    """
    batches = math.ceil(iterations * pool.share)
    is_foreground = pool.examples["labels"].cpu().numpy() > 0
    wanted = round(_ROWS_PER_MIXED_BATCH * foreground_share)
    drawn = [
        rng.choice(np.flatnonzero(is_kind) if is_kind.any() else len(is_kind), (batches, count))
        for is_kind, count in ((is_foreground, wanted), (~is_foreground, _ROWS_PER_MIXED_BATCH - wanted))
    ]
    return np.hstack(drawn)


class TrainingPools:
    """The pools of a train split. Only one pool is in memory at a time.

    Args:
        encode: A function that returns the networks' inputs for some pairs.

    Attributes:
        pool: The pool that is in memory. `__init__` reads the first pool.
    """

    def __init__(self, generator: Generator, train: Split, encode: Callable[[Pairs], Batch]) -> None:
        self._train, self._rng = train, np.random.default_rng(generator.seed)
        budget = pool_bytes(train.device)
        self._read = partial(read_pool, generator, train, encode=encode, budget=budget)
        self._parts: Iterator[Part] = long_loop(
            self._shuffled_parts(), "Reading training pairs", train.num_parts
        )
        if (first := self._read(self._parts)) is None:
            fix = (
                "the detections miss the annotated boxes, "
                "so train the detector for longer with `sbg train-detector --iterations N --force`"
                if train.header.task == "sgdet"
                else "extract or import the train split again, with the pairs that have annotated relations"
            )
            raise CannotFitError(f"no pair of the train split has a predicate to learn from; {fix}")
        self.pool, self._is_only_pool = first, first.nbytes < budget

    def batches(self, draw: Callable[[Pool, np.random.Generator], Iterable[Array]]) -> Iterator[Batch]:
        """Yield batches endlessly. `draw` returns the row indices of each batch to take from a pool."""
        while True:
            drawn = list(draw(self.pool, self._rng))
            rows = torch.from_numpy(np.concatenate(drawn)).to(self._train.device)
            for indices in rows.split(list(map(len, drawn))):
                yield {name: values.index_select(0, indices) for name, values in self.pool.examples.items()}
            if not self._is_only_pool:
                del self.pool  # This frees the pool's memory before the next pool is read.
                self.pool = self._next_pool()

    def _next_pool(self) -> Pool:
        while (pool := self._read(self._parts)) is None:
            self._parts = self._shuffled_parts()
        return pool

    def _shuffled_parts(self) -> Iterator[Part]:
        return self._train.parts(self._rng.permutation(self._train.num_parts).tolist())


def pool_bytes(device: torch.device) -> int:
    """Return how many bytes of a train split may be in memory at a time.

    On a GPU, the budget is at most a quarter of the free memory, since a pool is copied as it grows. The
    budget is a power of two, so that small changes in the free memory change no result.
    """
    if device.type != "cuda":
        return _POOL_BYTES
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    quarter = (torch.cuda.mem_get_info(device)[0] + unused) // 4
    return min(1 << max(quarter.bit_length() - 1, 0), _GPU_POOL_BYTES)


@torch.no_grad()
def read_pool(
    generator: Generator, split: Split, parts: Iterable[Part], encode: Callable[[Pairs], Batch], budget: int
) -> Pool | None:
    """Read `parts` of `split` until their examples fill `budget` bytes. Return None without examples."""
    device, column_indices = split.device, generator.column_indices().cpu().numpy()
    storage: Batch = {}
    used, num_images, image_sizes = 0, 0, []
    for part in parts:
        if generator.moves_background:
            rows, predicates = np.arange(len(part.pairs)), part.pair_labels
        else:
            rows, predicates = foreground_rows(part)
        labels = column_indices[predicates]
        rows, labels = rows[labels >= 0], labels[labels >= 0]
        images = part.images_of("pair")[rows]
        image_sizes.append(np.bincount(images))
        num_images += len(part)
        arrays = {"labels": labels, "relation_counts": np.diff(part.gt_relation_offsets).clip(min=1)[images]}
        pairs = Pairs.from_part(part, split.header, device)
        for start in range(0, len(rows), _PAIRS_PER_CHUNK):
            chunk = slice(start, start + _PAIRS_PER_CHUNK)
            examples = encode(pairs.select(torch.from_numpy(rows[chunk]).to(device)))
            examples |= {name: torch.from_numpy(array[chunk]).to(device) for name, array in arrays.items()}
            _append(storage, used, examples)
            used += len(rows[chunk])
        if sum(values[:used].nbytes for values in storage.values()) >= budget:
            break
    if not used:
        return None
    sizes = np.concatenate(image_sizes)
    examples = {name: values[:used] for name, values in storage.items()}
    return Pool(examples, sizes[sizes > 0], num_images / split.num_images)


def _append(storage: Batch, used: int, chunk: Batch) -> None:
    """Write `chunk` after the `used` rows of `storage`, which grows by half when it is full.

    Joining a list of chunks instead would hold every row twice, and the allocator does not return freed
    memory to the system.
    """
    for name, values in chunk.items():
        end = used + len(values)
        kept = storage.get(name, values[:0])
        if end > len(kept):
            storage[name] = values.new_empty(end + end // 2, *values.shape[1:])
            storage[name][:used] = kept[:used]
        storage[name][used:end] = values

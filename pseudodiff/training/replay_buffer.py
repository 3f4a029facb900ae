"""The replay buffer of `ParallelLoader`, and the packed batch format that it stores."""

import math
import random
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pseudodiff.training.data_loader import MIN_REPLAY_BATCHES

CHUNK_SIZE = 16  # data sets that are sampled together
MAX_REUSE = 6  # mean number of training steps that use a data set
# Without replay, the unused chunks of this many steps are collected first, so that several have the same layout.
MIN_UNUSED_STEPS = 3


class TensorLayout(NamedTuple):
    shape: tuple[int, ...]  # without the leading axis over data sets
    dtype: torch.dtype


class Chunk(NamedTuple):
    layout_key: str
    matrix: Tensor  # [datasets, values], at most CHUNK_SIZE rows of a packed batch


def map_leaves(transform: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `transform` to each leaf of nested named tuples and dictionaries, in order."""
    if isinstance(tree, dict):
        return {name: map_leaves(transform, value) for name, value in tree.items()}
    if isinstance(tree, tuple) and not isinstance(tree, TensorLayout):
        return type(tree)(*(map_leaves(transform, value) for value in tree))
    return transform(tree)


def pack_batch(batch: Any) -> tuple[Tensor, Any]:
    """Return one float32 matrix [datasets, values], which transfers much faster than many tensors, and its layout.

    The layout is `batch` with each tensor replaced by its `TensorLayout`.
    """
    columns = []

    def record_layout(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        columns.append(leaf.reshape(len(leaf), -1).float())
        return TensorLayout(tuple(leaf.shape[1:]), leaf.dtype)

    layout = map_leaves(record_layout, batch)
    return torch.cat(columns, 1), layout


def unpack_batch(matrix: Tensor, layout: Any) -> Any:
    """Invert `pack_batch`, for any rows of its matrix."""
    offset = 0

    def restore_tensor(leaf: Any) -> Any:
        nonlocal offset
        if not isinstance(leaf, TensorLayout):
            return leaf
        start = offset
        offset += math.prod(leaf.shape)
        return matrix[:, start:offset].reshape(len(matrix), *leaf.shape).to(leaf.dtype).contiguous()

    return map_leaves(restore_tensor, layout)


class ReplayBuffer:
    """The most recent packed batches, up to `capacity_bytes`, with a limit on their reuse.

    While it stores fewer chunks than `MIN_REPLAY_BATCHES` steps use, each data set is sampled at most once. Above that
    size, sampling is uniform, and each added data set increases the sample budget by `MAX_REUSE`.
    """

    def __init__(self, capacity_bytes: float, chunks_per_step: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.chunks_per_step = chunks_per_step
        self.layouts: dict[str, Any] = {}
        self.chunks = deque[Chunk]()  # oldest first
        self.matrices_by_layout = defaultdict[str, deque[Tensor]](deque)
        self.unused_chunks = deque[Chunk]()  # oldest first; empty while replay is enabled
        self.stored_bytes = 0
        self.stored_dataset_count = 0
        self.added_dataset_count = 0  # includes evicted data sets
        self.sample_budget = 0  # data sets that replay may still return
        self.has_evicted = False

    @property
    def is_replay_enabled(self) -> bool:
        return len(self.chunks) >= MIN_REPLAY_BATCHES * self.chunks_per_step

    def add_batch(self, matrix: Tensor, layout: Any) -> None:
        """Store a result of `pack_batch`, and evict the oldest chunks that exceed the capacity."""
        if not len(matrix):
            return
        layout_key = repr(layout)
        self.layouts[layout_key] = layout
        for rows in matrix.split(CHUNK_SIZE):
            chunk = Chunk(layout_key, rows)
            self.chunks.append(chunk)
            self.unused_chunks.append(chunk)
            self.matrices_by_layout[layout_key].append(rows)
        self.stored_bytes += matrix.nbytes
        self.stored_dataset_count += len(matrix)
        self.added_dataset_count += len(matrix)
        while self.stored_bytes > self.capacity_bytes and len(self.chunks) > 1:
            self._remove_oldest_chunk()

        if self.is_replay_enabled:
            self.unused_chunks.clear()
            # The cap prevents the budget of evicted data sets from being spent on the stored ones.
            self.sample_budget = min(
                self.sample_budget + MAX_REUSE * len(matrix), MAX_REUSE * self.stored_dataset_count
            )

    def _remove_oldest_chunk(self) -> None:
        chunk = self.chunks.popleft()
        self.matrices_by_layout[chunk.layout_key].popleft()
        if self.unused_chunks and self.unused_chunks[0] is chunk:
            self.unused_chunks.popleft()
        self.stored_bytes -= chunk.matrix.nbytes
        self.stored_dataset_count -= len(chunk.matrix)
        self.has_evicted = True

    def can_sample(self) -> bool:
        """Whether `sample_batch` may be called. If not, more batches must be added first."""
        if self.is_replay_enabled:
            return self.sample_budget >= self.chunks_per_step * CHUNK_SIZE
        # A buffer that is at its capacity may never hold the chunks of MIN_UNUSED_STEPS steps.
        min_chunks = 1 if self.has_evicted else MIN_UNUSED_STEPS * self.chunks_per_step
        return len(self.unused_chunks) >= min_chunks

    def sample_batch(self, rng: random.Random) -> Any:
        """Return up to `chunks_per_step` distinct chunks of one layout, as one unpacked batch."""
        if self.is_replay_enabled:
            layout_key = rng.choice(self.chunks).layout_key
            candidates = self.matrices_by_layout[layout_key]
            matrices = rng.sample(candidates, min(self.chunks_per_step, len(candidates)))
            self.sample_budget -= sum(map(len, matrices))
        else:
            layout_key = self.unused_chunks[0].layout_key
            matrices = self._extract_unused_matrices(layout_key)
        return unpack_batch(torch.cat(matrices), self.layouts[layout_key])

    def _extract_unused_matrices(self, layout_key: str) -> list[Tensor]:
        """Remove up to `chunks_per_step` of the oldest chunks with this layout from `unused_chunks`."""
        matrices: list[Tensor] = []
        remaining_chunks = deque[Chunk]()
        for chunk in self.unused_chunks:
            if chunk.layout_key == layout_key and len(matrices) < self.chunks_per_step:
                matrices.append(chunk.matrix)
            else:
                remaining_chunks.append(chunk)
        self.unused_chunks = remaining_chunks
        return matrices

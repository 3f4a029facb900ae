"""The data loaders of training: determinism, limits on batch reuse, and the packed batch format."""

import os
import random
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from pseudodiff.training.data_loader import MIN_REPLAY_BATCHES, N_PREFETCHED_BATCHES, ThreadLoader
from pseudodiff.training.parallel_loader import ParallelLoader, WorkerGroup
from pseudodiff.training.replay_buffer import CHUNK_SIZE, MAX_REUSE, ReplayBuffer, pack_batch, unpack_batch

CHUNK_BYTES = 4 * CHUNK_SIZE  # of `pack_ids` with width 1


class NestedBatch(NamedTuple):
    features: dict
    mask: torch.Tensor
    is_simulated: bool


def generate_id(generator):
    return int(torch.randint(2**62, (), generator=generator))


def sample_ids(n_steps, *, reuse, seed=0, first_step=0, progress=0.5):
    with closing(ThreadLoader(generate_id, reuse, "cpu", seed, first_step)) as loader:
        return [loader.sample_batch(progress) for _ in range(n_steps)]


def test_thread_loader_is_determined_by_seed_and_first_step():
    expected = sample_ids(200, reuse=3)
    assert sample_ids(200, reuse=3) == expected
    assert set(sample_ids(200, reuse=3, seed=1)).isdisjoint(expected)
    assert set(sample_ids(200, reuse=3, first_step=1)).isdisjoint(expected)


@pytest.mark.parametrize("reuse", [1, 4])
def test_thread_loader_reuses_batches_only_after_buffer_fills(reuse):
    ids = sample_ids(MIN_REPLAY_BATCHES + 100 * reuse, reuse=reuse)
    assert len(set(ids[:MIN_REPLAY_BATCHES])) == MIN_REPLAY_BATCHES
    assert len(set(ids)) == MIN_REPLAY_BATCHES + 100


def test_thread_loader_does_not_replay_at_end_of_training():
    assert len(set(sample_ids(200, reuse=4, progress=0.99))) == 200


def test_thread_loader_continues_after_failed_batches():
    n_failures = 2 * N_PREFETCHED_BATCHES
    calls = []

    def generate_batch(generator):
        calls.append(generator)
        if len(calls) <= n_failures:
            raise torch.linalg.LinAlgError("singular matrix")
        return "batch"

    with closing(ThreadLoader(generate_batch, 1, "cpu", 0, 0)) as loader:
        for _ in range(n_failures):
            with pytest.raises(torch.linalg.LinAlgError):
                loader.sample_batch(0)
        assert loader.sample_batch(0) == "batch"


@pytest.mark.parametrize("rows", [slice(None), [3, 1]])
def test_pack_and_unpack_preserve_structure_dtypes_and_values(rows):
    values = torch.randn(5, 2, 3, generator=torch.Generator().manual_seed(0))
    batch = NestedBatch({"values": values.mT, "index": torch.arange(5)}, values[:, 0] > 0, is_simulated=False)
    matrix, layout = pack_batch(batch)
    assert matrix.shape == (5, 6 + 1 + 3)
    assert matrix.dtype == torch.float32

    actual = unpack_batch(matrix[rows], layout)
    assert isinstance(actual, NestedBatch)
    assert actual.is_simulated is False
    assert list(actual.features) == ["values", "index"]
    expected_features = {name: tensor[rows] for name, tensor in batch.features.items()}
    torch.testing.assert_close(actual.features, expected_features, rtol=0, atol=0)
    torch.testing.assert_close(actual.mask, batch.mask[rows])


def pack_ids(batch_index, width=1):
    """A packed chunk of data sets with consecutive IDs. Each `width` is a different layout."""
    ids = torch.arange(CHUNK_SIZE) + CHUNK_SIZE * batch_index
    return pack_batch({"id": ids[:, None].expand(-1, width)})


def sample_until_blocked(buffer, rng):
    """The IDs of all data sets that `buffer` returns before it needs another batch."""
    ids = []
    while buffer.can_sample():
        batch_ids = buffer.sample_batch(rng)["id"][:, 0].tolist()
        assert len(set(batch_ids)) == len(batch_ids) <= buffer.chunks_per_step * CHUNK_SIZE
        ids += batch_ids
    return ids


@pytest.mark.parametrize("chunks_per_step", [1, 3])
def test_replay_buffer_limits_reuse(chunks_per_step):
    buffer = ReplayBuffer(1e9, chunks_per_step)
    rng = random.Random(0)

    def add_and_sample(batch_indices):
        ids = []
        for batch_index in batch_indices:
            buffer.add_batch(*pack_ids(batch_index, width=1 + batch_index % 2))
            ids += sample_until_blocked(buffer, rng)
        return ids

    n_initial_batches = MIN_REPLAY_BATCHES * chunks_per_step - 1
    initial_ids = add_and_sample(range(n_initial_batches))
    assert len(set(initial_ids)) == len(initial_ids) > 0.9 * n_initial_batches * CHUNK_SIZE
    replayed_ids = add_and_sample(range(n_initial_batches, n_initial_batches + 40))
    assert len(replayed_ids) == MAX_REUSE * 40 * CHUNK_SIZE


@pytest.mark.parametrize(("capacity_chunks", "expected_reuse"), [(2, 1), (MIN_REPLAY_BATCHES, MAX_REUSE)])
def test_replay_buffer_evicts_oldest_chunks_with_their_budget(capacity_chunks, expected_reuse):
    buffer = ReplayBuffer(capacity_chunks * CHUNK_BYTES, 1)
    for batch_index in range(200):
        buffer.add_batch(*pack_ids(batch_index))
    ids = sample_until_blocked(buffer, random.Random(0))
    assert buffer.stored_bytes == capacity_chunks * CHUNK_BYTES
    assert min(ids) >= (200 - capacity_chunks) * CHUNK_SIZE
    assert len(ids) == expected_reuse * capacity_chunks * CHUNK_SIZE


def test_replay_buffer_ignores_empty_batches():
    buffer = ReplayBuffer(1e9, 1)
    matrix, layout = pack_ids(0)
    for _ in range(10):
        buffer.add_batch(matrix[:0], layout)
    assert not buffer.can_sample()


def generate_batch_with_nan(generator):
    values = torch.rand(CHUNK_SIZE + 1, 4, generator=generator)
    values[0, 0] = torch.nan
    return {"values": values}


def raise_value_error(generator):
    raise ValueError("invalid prior")


def stop_process(generator):
    os._exit(1)


def create_parallel_loader(generate_batch):
    return closing(ParallelLoader([WorkerGroup(generate_batch, "cpu", 1, 1.0)], 1, "cpu", (0, 0)))


def test_parallel_loader_waits_for_worker_and_cleans_up():
    use_counts = Counter()
    with create_parallel_loader(generate_batch_with_nan) as loader:
        (buffer,) = loader.buffers
        for _ in range(20 * MIN_REPLAY_BATCHES):
            values = loader.sample_batch(1.0)["values"]
            assert values.shape == (CHUNK_SIZE, 4)
            assert values.isfinite().all()
            use_counts.update(map(tuple, values.tolist()))
            if buffer.added_dataset_count < MIN_REPLAY_BATCHES * CHUNK_SIZE:
                assert max(use_counts.values()) == 1
            assert use_counts.total() <= MAX_REUSE * buffer.added_dataset_count
    assert not any(thread.is_alive() for thread in loader.threads)
    assert not Path(loader.temporary_directory.name).exists()


@pytest.mark.parametrize(
    ("generate_batch", "error_type", "message"),
    [(raise_value_error, ValueError, "invalid prior"), (stop_process, ChildProcessError, "was terminated")],
)
def test_parallel_loader_raises_if_worker_fails(generate_batch, error_type, message):
    with create_parallel_loader(generate_batch) as loader, pytest.raises(error_type, match=message):
        loader.sample_batch(0)

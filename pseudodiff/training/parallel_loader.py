"""The multiprocess data loader: worker processes fill replay buffers with simulations, to saturate a GPU."""

import logging
import multiprocessing
import os
import random
import shutil
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import nullcontext
from itertools import count
from multiprocessing.process import BaseProcess
from pathlib import Path
from queue import Queue
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from pseudodiff._memory import get_available_memory
from pseudodiff.training.data_loader import BatchGenerator, derive_seed
from pseudodiff.training.replay_buffer import ReplayBuffer, pack_batch

BUFFER_MEMORY_FRACTION = 0.35  # of the device's available memory, for all replay buffers together
WORKER_MEMORY_FRACTION = 0.22  # of a GPU's total memory, for each worker that simulates on it
MAX_CONSECUTIVE_FAILURES = 20  # of one worker's simulations, after which the error ends the run

logger = logging.getLogger("pseudodiff")


class WorkerGroup(NamedTuple):
    """Worker processes that run the same batch generator and fill the same replay buffer."""

    generate_batch: BatchGenerator  # must be picklable
    device: str  # on which the workers simulate
    n_workers: int
    step_fraction: float  # of the training steps that use this group's batches


def _initialize_worker(temporary_directory: str, device: str) -> None:
    """Limit the worker's threads and GPU memory. If the parent is killed, delete `temporary_directory` and exit."""

    def stop_after_parent_exits() -> None:
        cast(BaseProcess, multiprocessing.parent_process()).join()
        shutil.rmtree(temporary_directory, ignore_errors=True)
        os._exit(1)

    torch.set_num_threads(1)
    if device != "cpu":
        torch.cuda.set_per_process_memory_fraction(WORKER_MEMORY_FRACTION, torch.device(device).index or 0)
    Thread(target=stop_after_parent_exits, daemon=True).start()


@torch.no_grad()
def _write_batch(group: WorkerGroup, seed: int, path: Path) -> Any:
    """Generate a batch, write its finite data sets to `path` as a packed matrix, and return its layout.

    A file is used because shared memory would need an open file descriptor for each queued tensor.
    """
    generator = torch.Generator(group.device).manual_seed(seed)
    matrix, layout = pack_batch(group.generate_batch(generator))
    is_finite = matrix.isfinite().all(1)
    np.save(path, matrix[is_finite].cpu().numpy())
    return layout


class ParallelLoader:
    """Samples batches from the workers' simulations. The sequence depends on their speed, so it is not deterministic.

    `sample_batch` blocks if a batch would exceed the reuse limit of `ReplayBuffer`.
    """

    def __init__(
        self, groups: Sequence[WorkerGroup], chunks_per_step: int, device: str, seed_keys: tuple[int, ...]
    ) -> None:
        self.groups = groups
        self.device = device
        self.seed_keys = seed_keys
        self.rng = random.Random(hash(seed_keys))
        available_bytes = get_available_memory() if device == "cpu" else torch.cuda.mem_get_info(device)[0]
        self.buffers = [
            ReplayBuffer(BUFFER_MEMORY_FRACTION * available_bytes * group.step_fraction, chunks_per_step)
            for group in groups
        ]
        self.results = Queue[tuple[int, Tensor, Any] | Exception]()  # (group index, matrix, layout), or an error
        # On a separate CUDA stream, host-to-device copies do not wait for the current training step.
        self.copy_stream = None if device == "cpu" else torch.cuda.Stream(device)
        self.stop_event = Event()
        self.temporary_directory = TemporaryDirectory()
        self.threads = [
            Thread(target=self._run_worker, args=(group_index, worker_index), daemon=True)
            for group_index, group in enumerate(groups)
            for worker_index in range(group.n_workers)
        ]
        for thread in self.threads:
            thread.start()

    def _run_worker(self, group_index: int, worker_index: int) -> None:
        """Submit jobs to one worker process until `close`, and queue their results for the training thread."""
        group = self.groups[group_index]
        directory = self.temporary_directory.name
        path = Path(directory, f"{group_index}-{worker_index}.npy")
        context = multiprocessing.get_context("spawn")
        failure_count = 0
        with ProcessPoolExecutor(1, context, _initialize_worker, (directory, group.device)) as executor:
            for batch_index in count():
                if self.stop_event.is_set():
                    return
                seed = derive_seed(*self.seed_keys, group_index, worker_index, batch_index)
                try:
                    layout = executor.submit(_write_batch, group, seed, path).result()
                    matrix = self._load_matrix(path)
                except Exception as error:
                    failure_count += 1
                    is_transient = isinstance(error, torch.linalg.LinAlgError | torch.OutOfMemoryError)
                    if is_transient and failure_count < MAX_CONSECUTIVE_FAILURES:
                        logger.info("Skipped a failed simulation: %s", error)
                        continue
                    self.results.put(error)
                    return
                failure_count = 0
                self.results.put((group_index, matrix, layout))

    def _load_matrix(self, path: Path) -> Tensor:
        """Copy the matrix in `path` to the training device, and delete the file."""
        matrix = torch.from_numpy(np.load(path))
        path.unlink()
        with nullcontext() if self.copy_stream is None else torch.cuda.stream(self.copy_stream):
            return matrix.to(self.device)  # blocking, so the result is ready for any stream

    def sample_batch(self, progress: float) -> Any:
        """Return a batch of a randomly chosen worker group. Unlike in `ThreadLoader`, `progress` has no effect."""
        # The group is chosen first, so that the mixture does not depend on the relative speed of the groups.
        (buffer,) = self.rng.choices(self.buffers, [group.step_fraction for group in self.groups])
        while not self.results.empty() or not buffer.can_sample():
            self._store_next_result()
        return buffer.sample_batch(self.rng)

    def _store_next_result(self) -> None:
        """Wait for the next batch of any worker and add it to its buffer. Raise the worker's error if it failed."""
        result = self.results.get()
        if isinstance(result, BrokenExecutor):
            message = "A worker process was terminated, possibly for lack of memory. Repeat the call to resume."
            raise ChildProcessError(message) from result
        if isinstance(result, Exception):
            raise result
        group_index, matrix, layout = result
        self.buffers[group_index].add_batch(matrix, layout)

    def close(self) -> None:
        self.stop_event.set()
        for thread in self.threads:
            thread.join()
        self.temporary_directory.cleanup()
        dataset_counts = [buffer.added_dataset_count for buffer in self.buffers]
        logger.info("Simulated data sets by worker group: %s.", dataset_counts)

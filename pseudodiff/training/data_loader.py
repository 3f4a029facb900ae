"""The default data loader: prefetches batches in a thread, and replays them if they cost more than a training step."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import Any

import torch

BatchGenerator = Callable[[torch.Generator], Any]  # returns one batch, on the device of its argument

MIN_REPLAY_BATCHES = 50  # a smaller replay buffer is not sampled, because the network would overfit to it
MAX_REPLAY_BATCHES = 200
N_PREFETCHED_BATCHES = 4
MAX_REPLAY_PROGRESS = 0.97  # replay stops here, because the network would overfit to the last batches


def derive_seed(*keys: int) -> int:
    """Hash a sequence of integers to a seed. The result is the same in every process."""
    return hash(keys) % 2**63


def create_generator(*keys: int, device: str = "cpu") -> torch.Generator:
    """Create a random number generator whose seed is derived from `keys`."""
    return torch.Generator(device).manual_seed(derive_seed(*keys))


class ThreadLoader:
    """A deterministic sequence of batches, given `seed` and `first_step`. A batch is used `reuse` times on average."""

    def __init__(self, generate_batch: BatchGenerator, reuse: int, device: str, seed: int, first_step: int) -> None:
        self.reuse = reuse
        self.replay_generator = create_generator(seed, 2 * first_step + 1)
        self.executor = ThreadPoolExecutor(1)
        generators = (create_generator(seed, first_step, index, device=device) for index in count())
        self.futures = (self.executor.submit(generate_batch, generator) for generator in generators)
        self.prefetched = deque(islice(self.futures, N_PREFETCHED_BATCHES))
        self.replay_buffer = deque[Any](maxlen=MAX_REPLAY_BATCHES if reuse > 1 else 1)
        self.remaining_replays = 0

    def sample_batch(self, progress: float) -> Any:
        """Return a new or a replayed batch. `progress` is the completed fraction of the training run."""
        if self.remaining_replays:
            self.remaining_replays -= 1
            index = int(torch.randint(len(self.replay_buffer), (), generator=self.replay_generator))
            return self.replay_buffer[index]
        if progress <= MAX_REPLAY_PROGRESS and len(self.replay_buffer) >= MIN_REPLAY_BATCHES:
            self.remaining_replays = self.reuse - 1
        future = self.prefetched.popleft()
        self.prefetched.append(next(self.futures))  # before `result`, which can raise an error that training skips
        batch = future.result()
        self.replay_buffer.append(batch)
        return batch

    def close(self) -> None:
        self.executor.shutdown(cancel_futures=True)

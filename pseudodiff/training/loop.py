"""The training loop of every model, with its learning rate schedule and periodic validation."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pseudodiff._progress import create_persistent_progress_bar
from pseudodiff.training.data_loader import BatchGenerator, ThreadLoader, create_generator
from pseudodiff.training.parallel_loader import ParallelLoader, WorkerGroup
from pseudodiff.training.state import TrainingState

CHECKPOINT_INTERVAL_SECONDS = 20.0
N_VALIDATION_INTERVALS = 12
MIN_STEPS_BETWEEN_VALIDATIONS = 30
MAX_FAILED_STEPS = 200
N_GPU_WORKERS = 2  # processes that simulate large data sets on the training device
LARGE_BATCH_STEP_FRACTION = 0.3

# The linear warmup ends after WARMUP_STEPS or at a progress of 1 / WARMUP_SLOPE, whichever is first.
WARMUP_STEPS = 60
WARMUP_SLOPE = 25
DECAY_FRACTION = 0.7  # the learning rate decays linearly over this final fraction of the run
MIN_LEARNING_RATE_FACTOR = 0.02

# Seed keys of the validation generators. They are negative, so that they differ from those of every training step.
VALIDATION_DATA_SEED_KEY = -3
VALIDATION_LOSS_SEED_KEY = -2

PROGRESS_BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


@dataclass(frozen=True)
class Task:
    """The data and the losses of a training run. A batch has the type that `compute_losses` accepts."""

    generate_batch: BatchGenerator
    compute_losses: Callable[[Any, Any, torch.Generator], dict[str, Tensor]]  # (network, batch, generator) -> scalars
    generate_validation_batches: Callable[[torch.Generator], list[Any]]
    reuse: int = 1  # mean uses of a batch in `ThreadLoader`; above 1 if generating a batch costs more than a step
    generate_large_batch: BatchGenerator | None = None  # fast enough only on a GPU; used if there are workers


@dataclass(frozen=True)
class Schedule:
    """The length and learning rate of a run, which ends after `steps` or `max_time` seconds, whichever is first.

    The field names are stored keys of `Model.settings`.
    """

    steps: int | None
    max_time: float | None
    learning_rate: float  # the peak value
    seed: int
    workers: int = 0  # CPU processes that generate batches

    @property
    def chunks_per_step(self) -> int:
        """The batch size of `ParallelLoader`, in chunks."""
        return max(1, 3 * self.workers // 4)

    def compute_progress(self, step: int, seconds: float) -> float:
        """The completed fraction of the run. It exceeds 1 after the end."""
        step_progress = step / self.steps if self.steps else 0
        time_progress = seconds / self.max_time if self.max_time else 0
        return max(step_progress, time_progress)

    def compute_learning_rate(self, step: int, seconds: float) -> float:
        """The learning rate of a warmup-stable-decay schedule."""
        warmup_factor = max((step + 1) / WARMUP_STEPS, WARMUP_SLOPE * self.compute_progress(step + 1, seconds))
        decay_factor = max(MIN_LEARNING_RATE_FACTOR, (1 - self.compute_progress(step, seconds)) / DECAY_FRACTION)
        return self.learning_rate * min(1, warmup_factor, decay_factor)


def run_training(state: TrainingState, task: Task, schedule: Schedule, device: str) -> None:
    """Train until `schedule` ends. `state.best_model` then has the weights with the lowest validation loss."""
    with closing(_create_loader(task, schedule, state.record.step, device)) as loader:
        _run_steps(state, task, schedule, device, loader)


def _create_loader(task: Task, schedule: Schedule, first_step: int, device: str) -> ThreadLoader | ParallelLoader:
    if not schedule.workers:
        return ThreadLoader(task.generate_batch, task.reuse, device, schedule.seed, first_step)
    if task.generate_large_batch is None or device == "cpu":
        groups = [WorkerGroup(task.generate_batch, "cpu", schedule.workers, 1.0)]
    else:
        groups = [
            WorkerGroup(task.generate_batch, "cpu", schedule.workers, 1 - LARGE_BATCH_STEP_FRACTION),
            WorkerGroup(task.generate_large_batch, device, N_GPU_WORKERS, LARGE_BATCH_STEP_FRACTION),
        ]
    return ParallelLoader(groups, schedule.chunks_per_step, device, (schedule.seed, first_step))


@torch.no_grad()
def _evaluate_losses(
    network: nn.Module, task: Task, batches: list[Any], generator: torch.Generator
) -> dict[str, float]:
    """The mean of each loss term over `batches`. A term counts as 0 in a batch that lacks it."""
    values_by_term = defaultdict(list)
    for batch in batches:
        for name, loss in task.compute_losses(network, batch, generator).items():
            values_by_term[name].append(float(loss))
    return {name: sum(values) / len(batches) for name, values in values_by_term.items()}


def _run_steps(
    state: TrainingState, task: Task, schedule: Schedule, device: str, loader: ThreadLoader | ParallelLoader
) -> None:
    record = state.record
    start_time = time.monotonic() - record.seconds
    validation_data_generator = create_generator(schedule.seed, VALIDATION_DATA_SEED_KEY, device=device)
    validation_batches = task.generate_validation_batches(validation_data_generator)
    training_losses: list[float] = []  # the finite losses since the last validation

    def run_validation() -> None:
        generator = create_generator(schedule.seed, VALIDATION_LOSS_SEED_KEY, device=device)
        loss_terms = _evaluate_losses(state.ema_model, task, validation_batches, generator)
        state.record_validation(loss_terms, training_losses)
        training_losses.clear()

    validation_start_time = time.monotonic()
    if not record.history:
        run_validation()
    # This duration is reserved, so that the last validation ends within `max_time`.
    validation_seconds = time.monotonic() - validation_start_time

    failure_count = 0
    loss_generator = create_generator(schedule.seed, 2 * record.step, device=device)
    last_checkpoint_seconds = record.seconds
    progress = schedule.compute_progress(record.step, record.seconds)
    with create_persistent_progress_bar(
        total=1.0, initial=min(progress, 1), desc="Training", bar_format=PROGRESS_BAR_FORMAT
    ) as progress_bar:
        while progress < 1:
            try:
                loss_terms = task.compute_losses(state.model, loader.sample_batch(progress), loss_generator)
            except torch.linalg.LinAlgError:
                failure_count += 1  # one degenerate simulation must not abort a long run
                if failure_count > MAX_FAILED_STEPS:
                    raise
                continue
            loss = torch.stack(list(loss_terms.values())).sum()
            state.update_weights(loss, schedule.compute_learning_rate(record.step, record.seconds))
            if loss.isfinite():
                training_losses.append(loss.item())

            record.seconds = time.monotonic() - start_time
            previous_interval = int(progress * N_VALIDATION_INTERVALS)
            progress = min(schedule.compute_progress(record.step, record.seconds + validation_seconds), 1)
            is_new_interval = int(progress * N_VALIDATION_INTERVALS) > previous_interval
            if is_new_interval and (progress == 1 or len(training_losses) >= MIN_STEPS_BETWEEN_VALIDATIONS):
                run_validation()
                progress_bar.set_postfix(step=record.step, validation=record.history[-1]["validation"], refresh=False)
            if record.seconds - last_checkpoint_seconds > CHECKPOINT_INTERVAL_SECONDS or record.step == 1:
                state.save_checkpoint()
                last_checkpoint_seconds = record.seconds
            progress_bar.update(progress - progress_bar.n)

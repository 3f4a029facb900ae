"""The state of a training run, and its storage in a `.resume` checkpoint."""

import copy
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from pseudodiff._errors import InputError, Parameter
from pseudodiff._models.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from pseudodiff._models.migrations import migrate_resume_checkpoint
from pseudodiff.training.optimizer import create_optimizers

MAX_GRADIENT_NORM = 2.0
MIN_EMA_UPDATE_RATE = 0.003  # 1 minus the final decay of the exponential moving average (EMA) of the weights

_OVERWRITE = Parameter("overwrite", True)


@dataclass
class TrainingRecord:
    """The step count, elapsed time and validation history. The field names are stored keys of `.resume` files."""

    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)  # one row per validation

    @property
    def best_row(self) -> dict[str, float]:
        """The first row of `history` with the lowest validation loss."""
        return min(self.history, key=lambda row: row["validation"])


class TrainingState:
    """The networks, optimizers and record that are needed to resume an interrupted run."""

    def __init__(
        self,
        network: nn.Module,
        identity: dict[str, Any],
        resume_path: Path | None,
        device: str,
        *,
        overwrite: bool = False,
    ) -> None:
        """Resume from `resume_path` if that file has the same `identity` (settings and data), else copy `network`.

        A file with another identity raises `InputError`, unless `overwrite` is set.
        """
        self.model = copy.deepcopy(network).to(device)
        self.ema_model = copy.deepcopy(self.model)
        self.best_model = copy.deepcopy(self.model)  # `ema_model` at the lowest validation loss
        # The keys are the prefixes of the parameter names in `.resume` files.
        self._stored_models = nn.ModuleDict({"live": self.model, "average": self.ema_model, "best": self.best_model})
        self.optimizers = create_optimizers(self.model)
        self.record = TrainingRecord()
        self.identity = identity
        self.resume_path = resume_path
        if resume_path is None or not resume_path.exists():
            return
        checkpoint = read_checkpoint(resume_path)
        if checkpoint.header.get("identity") == identity:
            self._restore_checkpoint(migrate_resume_checkpoint(checkpoint))
        elif not overwrite:
            raise InputError(
                f"{resume_path} holds an interrupted run with other settings or data. Repeat the original call to "
                f"resume it, or pass {_OVERWRITE} to discard it.",
                parameters=[_OVERWRITE],
            )

    def save_checkpoint(self) -> None:
        """Write the state to `resume_path`, if set. Optimizer tensors are named `<optimizer>/<parameter>/<name>`."""
        if self.resume_path is None:
            return
        tensors = dict(self._stored_models.state_dict())
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for parameter_index, parameter_state in optimizer.state_dict()["state"].items():
                for name, tensor in parameter_state.items():
                    tensors[f"{optimizer_index}/{parameter_index}/{name}"] = tensor
        write_checkpoint(self.resume_path, tensors, {"identity": self.identity, "record": asdict(self.record)})

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.record = TrainingRecord(**checkpoint.header["record"])
        model_tensors = {}
        state_dicts = [optimizer.state_dict() for optimizer in self.optimizers]
        for key, tensor in checkpoint.tensors.items():
            if "/" in key:
                optimizer_index, parameter_index, name = key.split("/")
                state_dicts[int(optimizer_index)]["state"].setdefault(int(parameter_index), {})[name] = tensor
            else:
                model_tensors[key] = tensor
        self._stored_models.load_state_dict(model_tensors)
        for optimizer, state_dict in zip(self.optimizers, state_dicts, strict=True):
            optimizer.load_state_dict(state_dict)

    def update_weights(self, loss: Tensor, learning_rate: float) -> None:
        """Backpropagate `loss`, take one optimizer step and update `ema_model`."""
        parameters = list(self.model.parameters())
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        loss.backward()
        self.record.step += 1
        gradient_norm = nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
        if not gradient_norm.isfinite():
            return  # one degenerate simulation must not abort a long run
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
        ema_decay = 1 - max(MIN_EMA_UPDATE_RATE, 10 / (self.record.step + 9))
        update_ema = get_ema_multi_avg_fn(ema_decay)
        update_ema(list(self.ema_model.parameters()), parameters, None)

    def record_validation(self, loss_terms: dict[str, float], training_losses: list[float]) -> None:
        """Append the validation `loss_terms` of `ema_model` to the history, and update `best_model`.

        `training_losses` are those of the steps since the previous validation.
        """
        validation_loss = sum(loss_terms.values())
        training_loss = sum(training_losses) / len(training_losses) if training_losses else validation_loss
        row = {
            "step": self.record.step,
            "seconds": self.record.seconds,
            "validation": validation_loss,
            **loss_terms,
            "training": training_loss,
        }
        self.record.history.append(row)
        if self.record.best_row is row:
            self.best_model.load_state_dict(self.ema_model.state_dict())

"""Saving the loader's position with each checkpoint, and going straight back to it."""

import json
import math
from pathlib import Path
from typing import Any

import transformers

from etl.errors import InputError
from etl.integrations.shards import Endless
from etl.torch import Loader

STATE_FILE = "etl_loader.json"


class _LoaderPosition(transformers.TrainerCallback):
    """The training loader, and its position at the last optimizer step. Trainer may have read further since."""

    def __init__(self) -> None:
        self.loader: Loader | None = None
        self.state: dict[str, Any] = {}
        # The epoch in progress and its batches, those before a resume included. None while following a build.
        self.epoch: tuple[int, int] | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.loader is None:
            return
        self.state = self.loader.state_dict()
        if self.epoch is None:
            state.epoch = state.global_step / state.max_steps
        else:
            epoch, steps = self.epoch
            state.epoch = epoch + (self.loader.step / steps if self.loader.epoch == epoch else 1.0)


class Resuming(transformers.Trainer):
    """Trainer's own way to resume reads and drops the batches that were trained on, and counts them by a batch size
    that may have changed. Here it is told that an epoch begins, and that this epoch holds what the loader has left.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._position = _LoaderPosition()
        # This callback goes first, so that the others see the right epoch.
        self.callback_handler.callbacks.insert(0, self._position)
        self._resume_from: str | None = None
        self._resumed_step: int | None = None

    def _inner_training_loop(
        self, batch_size: int | None = None, args: Any = None, resume_from_checkpoint: str | None = None, **rest: Any
    ) -> Any:
        self._resume_from = resume_from_checkpoint
        return super()._inner_training_loop(batch_size, args, resume_from_checkpoint, **rest)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        loader = dataloader.loader if isinstance(dataloader, Endless) else dataloader
        self._position.loader = self._position.epoch = self._resumed_step = None
        epochs, updates, *middle, max_steps = super().set_initial_training_values(args, dataloader)
        if not isinstance(loader, Loader):
            return epochs, updates, *middle, max_steps
        if self._resume_from is not None and not args.ignore_data_skip:
            self._resumed_step = done = _restore(loader, Path(self._resume_from))
            if loader is dataloader:
                left = math.ceil(loader.steps_left / args.gradient_accumulation_steps)
                if args.max_steps > 0:
                    epochs = loader.epoch + 1 + math.ceil(max(0, max_steps - done - left) / updates)
                else:
                    # On other ranks or another batch size, the steps so far are not what these rows would take now.
                    max_steps += done - ((loader.epoch + 1) * updates - left)
        self._position.loader, self._position.state = loader, loader.state_dict()
        return epochs, updates, *middle, max_steps

    def _init_training_state(self, max_steps: int, updates: int, epochs: int, *rest: Any) -> tuple[int, int]:
        epoch, skipped = super()._init_training_state(max_steps, updates, epochs, *rest)
        if (loader := self._position.loader) is None:
            return epoch, skipped
        if self.state.global_step >= max_steps:
            return epochs, 0
        return (epoch if self._resumed_step is None or self.train_dataset.follows else loader.epoch), 0

    def _run_epoch(self, **loop: Any) -> None:
        loader = loop["train_dataloader"]
        if isinstance(loader, Loader):
            loader.set_epoch(loop["epoch"])
            left = loader.steps_left
            self._position.epoch = loop["epoch"], loader.step + left
            loop["steps_in_epoch"] = left
            loop["num_update_steps_per_epoch"] = math.ceil(left / self.args.gradient_accumulation_steps)
        super()._run_epoch(**loop)

    def _save_checkpoint(self, model: Any, trial: Any, **options: Any) -> Any:
        # The loader's state is written first, so that no checkpoint is complete, or pushed to the Hub, without it.
        if self._position.loader is not None and self.args.should_save:
            folder = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
            folder.mkdir(parents=True, exist_ok=True)
            saved = {"global_step": self.state.global_step, "loader": self._position.state}
            (folder / STATE_FILE).write_text(json.dumps(saved, indent=2))
        return super()._save_checkpoint(model, trial, **options)


def _restore(loader: Loader, checkpoint: Path) -> int:
    """Move the loader to a checkpoint's position. Returns its optimizer step."""
    path = checkpoint / STATE_FILE
    remedy = "Set `ignore_data_skip=True` to resume the model and read the data from the start of an epoch."
    try:
        saved = json.loads(path.read_text())
        state, step = saved["loader"], int(saved["global_step"])
    except FileNotFoundError:
        raise InputError(f"{checkpoint} has no {STATE_FILE}, so it was not trained on `Shards`. {remedy}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). {remedy}") from None
    try:
        loader.load_state_dict(state)
    except InputError as error:
        raise InputError(f"{path}: {error}\n{remedy}") from None
    return step

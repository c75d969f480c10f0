"""Hugging Face's Trainer on our Loader, whose position is saved with each checkpoint. See docs/trainers.md."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply

from etl.errors import EtlError, InputError
from etl.integrations.shards import Endless, Shards
from etl.reader.tokens import UNTRAINED
from etl.torch import Loader

__all__ = ["STATE_FILE", "Shards", "ShardsMixin", "ShardsTrainer"]

STATE_FILE = "etl_loader.json"
# Trainer has no public way to resume other than by skipping batches.
_HOOKS = ("_inner_training_loop", "_init_training_state", "_run_epoch", "_get_num_items_in_batch", "_save_checkpoint")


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


class ShardsMixin(transformers.Trainer):
    """Lets a Trainer take `Shards` as a dataset; any other goes its usual way. List it first among the bases."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not all(hasattr(transformers.Trainer, name) for name in _HOOKS):
            raise EtlError(
                f"transformers {transformers.__version__} has a training loop that shard-etl does not know. "
                "It is tested with 5.16 and 5.27."
            )
        super().__init__(*args, **kwargs)
        self._position = _LoaderPosition()
        # This callback goes first, so that the others see the right epoch.
        self.callback_handler.callbacks.insert(0, self._position)
        self._eval_loaders: dict[Shards, Loader] = {}
        self._resume_from: str | None = None
        self._resumed_step: int | None = None
        self._in_filler = False
        self._eval_rows = 0

    def get_train_dataloader(self) -> Any:
        shards = self.train_dataset
        if not isinstance(shards, Shards):
            return super().get_train_dataloader()
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        loader = self._open(shards, self._train_batch_size, seed=seed, shuffle=True)
        if not shards.follows and not len(loader):
            raise InputError(f"{shards} has no rows to train on.")
        return Endless(loader) if shards.follows else loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        named = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        shards = self.eval_dataset if named is None else named
        return self._eval_loader(shards) if isinstance(shards, Shards) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Shards):
            return self._eval_loader(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, Loader):
            return int(dataloader.state_dict()["dataset"]["rows"])
        return int(super().num_examples(dataloader))

    def _eval_loader(self, shards: Shards) -> Loader:
        if self.args.batch_eval_metrics:
            raise InputError("`batch_eval_metrics` works only on accelerate's own loaders. Turn it off for `Shards`.")
        # Loaders are kept, so that all evaluations of a run read one version.
        if shards not in self._eval_loaders:
            self._eval_loaders[shards] = self._open(shards, self.args.eval_batch_size, shuffle=False)
        return self._eval_loaders[shards]

    def _open(self, shards: Shards, batch_size: int, **defaults: Any) -> Loader:
        _check_collator(self.data_collator)
        ranks_given = shards.options.get("world_size") is not None
        if not ranks_given and self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise InputError(
                f"{shards}: with tensor, context or sequence parallelism, give it the data-parallel `rank` and "
                "`world_size`."
            )
        self._set_signature_columns_if_needed()
        accepted = self._signature_columns if self.args.remove_unused_columns else None
        loader = shards.loader(batch_size, accepted=accepted, **defaults)
        if not ranks_given and loader.world_size != self.args.world_size:
            raise InputError(
                f"{shards}: the launcher started {loader.world_size} processes, and Trainer counts "
                f"{self.args.world_size}, so they would not share gradients. Without GPUs, set `use_cpu=True`."
            )
        data = shards.dataset(loader.version)
        if data.manifest.packing and getattr(getattr(self.model, "config", None), "use_cache", False):
            raise InputError(f"{shards} is packed, and with `use_cache` its documents see each other. Turn that off.")
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        if hasattr(tokenizer, "get_vocab"):
            tokens = []
            with suppress(InputError):  # there is no such feature, or its ids came without a tokenizer
                tokens = data.vocabulary("input_ids")
            _check_tokens(shards, tokens, tokenizer)
        return loader

    # Resuming. Trainer's own way reads and drops the batches that were trained on, and counts them by a batch size that
    # may have changed. Here it is told that an epoch begins, and that this epoch holds what the loader has left.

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

    # Filler rows. A rank that has one must run the step, so that collectives match, and give it no weight.

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        counted = [
            {"labels": torch.full_like(batch["labels"], UNTRAINED)}
            if _is_filler(batch) and "labels" in batch
            else batch
            for batch in batch_samples
        ]
        items = super()._get_num_items_in_batch(counted, device)
        return items.clamp(min=1) if torch.is_tensor(items) and any(map(_is_filler, batch_samples)) else items

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._in_filler = _is_filler(inputs)
        try:
            return super().training_step(model, _with_a_loss(inputs), *args, **kwargs)
        finally:
            self._in_filler = False

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        if not self._in_filler:
            return loss
        return (loss[0] * 0, *loss[1:]) if isinstance(loss, tuple) else loss * 0

    # Evaluation. Trainer gathers tensors of one size from all ranks, and ours differ by a row.

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        averaged, self.gather_function = self.args.average_tokens_across_devices, self._gather_rows
        # Each rank's loss is then that of its own rows, by whose number it is weighed.
        self.args.average_tokens_across_devices = False
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = averaged

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(inputs, "filler"):
            self._eval_rows = 0 if inputs.filler else transformers.trainer_pt_utils.find_batch_size(inputs)
        return super().prediction_step(model, _with_a_loss(inputs), *args, **kwargs)

    def _gather_rows(self, data: Any) -> Any:
        """All ranks' real rows. A loss comes repeated to the nominal batch size, and leaves with one entry a row."""
        counts = self.accelerator.gather(torch.tensor([self._eval_rows], device=self.args.device))
        positions = torch.arange(int(counts.max()), device=counts.device)
        real = (positions < counts[:, None]).flatten()

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.ndim == 0:
                return self.accelerator.gather(tensor)
            return self.accelerator.gather(tensor[positions % len(tensor)])[real]

        return recursively_apply(gather, data)


class ShardsTrainer(ShardsMixin, transformers.Trainer):
    """`transformers.Trainer`, which also takes `Shards` as a dataset."""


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


def _is_filler(batch: Any) -> bool:
    return bool(getattr(batch, "filler", False))


def _with_a_loss(batch: Any) -> Any:
    """A filler row has no trained token, and a mean over none is NaN, which no weight turns into zero."""
    labels, ids = (batch.get("labels"), batch.get("input_ids")) if _is_filler(batch) else (None, None)
    if labels is None or ids is None or labels.shape != ids.shape or (labels != UNTRAINED).any():
        return batch
    return batch.holding(batch | {"labels": ids})


def _check_collator(collator: Any) -> None:
    padders = (
        transformers.DefaultDataCollator,
        transformers.DataCollatorWithPadding,
        transformers.DataCollatorForSeq2Seq,
    )
    only_pads = collator is transformers.default_data_collator or type(collator) in padders
    causal = type(collator) is transformers.DataCollatorForLanguageModeling and not collator.mlm
    if not (only_pads or causal):
        name = getattr(collator, "__name__", type(collator).__name__)
        raise InputError(
            f"`Shards` come in whole batches, so the `data_collator` ({name}) would never run. "
            "Do its work in `Shards(..., transform=...)`."
        )


def _check_tokens(shards: Shards, tokens: list[str | None], tokenizer: Any) -> None:
    trainer_tokens = {number: token for token, number in tokenizer.get_vocab().items()}
    for number, token in enumerate(tokens):
        if token is not None and trainer_tokens.get(number) != token:
            raise InputError(
                f"{shards} was built with another tokenizer: its id {number} is {token!r}, and the trainer's is "
                f"{trainer_tokens.get(number)!r}. Build it with the model's tokenizer."
            )

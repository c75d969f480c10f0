"""Hugging Face's Trainer, and TRL's trainers, on our Loader. docs/trainers.md is the manual."""

from collections.abc import Collection
from functools import partial
from typing import Any

import transformers

from etl.dataset import Dataset
from etl.errors import EtlError, InputError
from etl.integrations.shards import Endless, Shards, Step, WholeBatches
from etl.integrations.trainer import trl_batches
from etl.integrations.trainer.checks import check_collator, check_labels, check_tokens
from etl.integrations.trainer.inputs import collated, without_stand_ins
from etl.integrations.trainer.packing import Packing
from etl.integrations.trainer.resume import STATE_FILE, Resuming
from etl.integrations.trainer.trl_hooks import TrlHooks
from etl.integrations.trainer.weights import Weighting
from etl.torch import Loader

__all__ = ["STATE_FILE", "Shards", "ShardsMixin", "ShardsSeq2SeqTrainer", "ShardsTrainer"]

# Trainer has no public way to resume other than by skipping batches.
_HOOKS = ("_inner_training_loop", "_init_training_state", "_run_epoch", "_get_num_items_in_batch", "_save_checkpoint")


class ShardsMixin(Resuming, Packing, Weighting, TrlHooks):
    """Lets a Trainer take `Shards` as a dataset; any other goes its usual way. List it first among the bases."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not all(hasattr(transformers.Trainer, name) for name in _HOOKS):
            raise EtlError(
                f"transformers {transformers.__version__} has a training loop that shard-etl does not know. "
                "It is tested with 5.16 and 5.27."
            )
        super().__init__(*args, **kwargs)
        self._eval_loaders: dict[Shards, Loader | WholeBatches] = {}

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
        loader = dataloader.loader if isinstance(dataloader, WholeBatches) else dataloader
        if isinstance(loader, Loader):
            state = loader.state_dict()
            return int(state["mix"]["epoch_rows"] if state["mix"] else state["dataset"]["rows"])
        return int(super().num_examples(dataloader))

    def _eval_loader(self, shards: Shards) -> Loader | WholeBatches:
        if self.args.batch_eval_metrics:
            raise InputError("`batch_eval_metrics` works only on accelerate's own loaders. Turn it off for `Shards`.")
        # Loaders are kept, so that all evaluations of a run read one version.
        if shards not in self._eval_loaders:
            loader = self._open(shards, self.args.eval_batch_size, shuffle=False)
            if getattr(self, "calculate_KL", False) and loader.world_size > 1:
                # A row's KTO loss depends on the rest of its batch, so the batches must not depend on the ranks.
                alone = Shards(shards.uri, shards.split, **shards.options)
                alone.options |= {"rank": 0, "world_size": 1, "version": loader.version}
                whole = self._open(alone, self.args.eval_batch_size, shuffle=False)
                self._eval_loaders[shards] = WholeBatches(whole, loader.rank, loader.world_size)
            else:
                self._eval_loaders[shards] = loader
        return self._eval_loaders[shards]

    def _open(self, shards: Shards, batch_size: int, **defaults: Any) -> Loader:
        ranks_given = shards.options.get("world_size") is not None
        if not ranks_given and self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise InputError(
                f"{shards}: with tensor, context or sequence parallelism, give it the data-parallel `rank` and "
                "`world_size`."
            )
        if shards.options.get("max_tokens") is None:
            defaults["pad_to_multiple_of"] = getattr(self.data_collator, "pad_to_multiple_of", None)
        # They depend on the version, which is known once the loader is open.
        steps: list[Step] = []
        loader = shards.loader(batch_size, accepted=self._accepted(), steps=steps, **defaults)
        if not ranks_given and loader.world_size != self.args.world_size:
            raise InputError(
                f"{shards}: the launcher started {loader.world_size} processes, and Trainer counts "
                f"{self.args.world_size}, so they would not share gradients. Without GPUs, set `use_cpu=True`."
            )
        data = shards.dataset(loader.version)
        self._check(shards, data)
        if data.manifest.packing:
            self._untried_pack = repr(shards)
        paired = any(column.below for column in data.manifest.columns)
        masks = self._trl_trainer in (None, "SFTTrainer") and not paired
        steps.append(partial(without_stand_ins, model=self.model, paired=paired, masks=masks))
        steps.append(partial(collated, model=self.model))
        if self._trl_trainer == "KTOTrainer":
            steps.append(partial(trl_batches.kto_inputs, paired=paired, with_kl=self.calculate_KL))
        return loader

    def _accepted(self) -> Collection[str] | None:
        if self._trl_trainer is not None:
            return trl_batches.ENTRIES[self._trl_trainer]
        self._set_signature_columns_if_needed()
        return self._signature_columns if self.args.remove_unused_columns else None

    def _check(self, shards: Shards, data: Dataset) -> None:
        if self._trl_trainer is not None:
            trl_batches.check_rows(self._trl_trainer, shards, data, self.args.max_length)
        if self._trl_trainer is None or self._own_collator:
            check_collator(self.data_collator, data)
        check_labels(shards, data)
        check_tokens(shards, data, self.processing_class)


class ShardsTrainer(ShardsMixin, transformers.Trainer):
    """`transformers.Trainer`, which also takes `Shards` as a dataset."""


class ShardsSeq2SeqTrainer(ShardsMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer`, which also takes `Shards` as a dataset."""

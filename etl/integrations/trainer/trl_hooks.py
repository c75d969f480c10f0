"""Getting `Shards` past TRL's trainers, which expect a `datasets` table and batches of one size."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object, recursively_apply

from etl.errors import InputError
from etl.integrations.gather import gather_rows
from etl.integrations.shards import Shards, WholeBatches
from etl.integrations.trainer.trl_batches import ENTRIES, check_settings
from etl.integrations.trainer.weights import is_filler


class TrlHooks(transformers.Trainer):
    """These do nothing for a trainer that is not TRL's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ancestors = [kind.__name__ for kind in type(self).__mro__ if kind.__module__.startswith("trl.")]
        self._trl_trainer = next((name for name in ancestors if name in ENTRIES), None)
        self._stand_for: tuple[Any, Shards] | None = None
        self._gathers_alone = False
        if self._trl_trainer is None:
            super().__init__(*args, **kwargs)
            return
        if any(isinstance(value, Shards) for value in args):
            raise InputError("Pass `Shards` to a trainer of TRL by name, as `train_dataset=` or `eval_dataset=`.")
        self._own_collator = kwargs.get("data_collator") is not None
        if isinstance(shards := kwargs.get("train_dataset"), Shards):
            import datasets

            given = [value for value in (*args, *kwargs.values()) if isinstance(value, transformers.TrainingArguments)]
            check_settings((vars(given[0]) if given else {}) | {"formatting_func": kwargs.get("formatting_func")})
            # TRL checks the type and looks at the first row. `_prepare_dataset` then puts the shards back.
            kwargs["train_dataset"] = table = datasets.Dataset.from_dict({"input_ids": [[0]]})
            self._stand_for = table, shards
        super().__init__(*args, **kwargs)
        if self._stand_for is not None:
            self.train_dataset = shards

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if self._stand_for is not None and dataset is self._stand_for[0]:
            return self._stand_for[1]
        return dataset if isinstance(dataset, Shards) else super()._prepare_dataset(dataset, *args, **kwargs)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        tables = {name: table for name, table in datasets.items() if not isinstance(table, Shards)}
        super()._reject_skip_prepare_without_labels(tables, *args)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._gathering(inputs):
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with self._gathering(inputs):
            return super().prediction_step(model, inputs, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, WholeBatches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self._gathers_alone = True
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self._gathers_alone = False
        ranks, self._metrics["eval"] = gather_object([dict(self._metrics["eval"])]), defaultdict(list)
        for name, values in (item for metrics in ranks for item in metrics.items()):
            self._metrics["eval"][name] += values
        return output

    @contextmanager
    def _gathering(self, batch: Any) -> Iterator[None]:
        """TRL gathers its metrics, and KTO its KL term, inside the loss. A stand-in has no part in them."""
        if self._trl_trainer is None or not hasattr(batch, "filler") or self.args.world_size == 1:
            yield
            return
        gather: Callable[[Any], Any] = partial(gather_rows, real=not is_filler(batch))
        metrics = self._metrics
        if self._gathers_alone:
            gather = partial(recursively_apply, torch.atleast_1d)
            if is_filler(batch):
                self._metrics: Any = defaultdict(lambda: defaultdict(list))
        self.accelerator.gather = gather
        try:
            yield
        finally:
            del self.accelerator.gather
            self._metrics = metrics

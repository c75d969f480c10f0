"""An axolotl plugin that streams `datasets` and `test_datasets` from built datasets. docs/trainers.md is the manual."""

import math
from typing import Any

from axolotl.common.datasets import TrainDatasetMeta
from axolotl.core.trainers.base import AxolotlTrainer
from axolotl.integrations.base import BasePlugin

from etl.integrations.axolotl_config import check, check_rows, shards_of
from etl.integrations.huggingface import ShardsMixin


class AxolotlShardsTrainer(ShardsMixin, AxolotlTrainer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # axolotl always makes a collator, which only pads under the keys that the plugin allows.
        super().__init__(*args, **(kwargs | {"data_collator": None}))


class ShardsPlugin(BasePlugin):
    """`plugins: [etl.integrations.axolotl.ShardsPlugin]`"""

    def register(self, cfg: Any) -> None:
        check(cfg)

    def get_input_args(self) -> str:
        return "etl.integrations.axolotl_config.ShardsArguments"

    def load_datasets(self, cfg: Any, preprocess: bool = False) -> TrainDatasetMeta:
        train, test = shards_of(cfg)
        # Before the model is loaded, so that a wrong path costs seconds. The ranks are not yet a group.
        loader = train.loader(cfg.micro_batch_size, rank=0, world_size=cfg.world_size or 1)
        check_rows(train, loader.version, cfg.sequence_len)
        if test:
            check_rows(test, test.dataset().version, cfg.sequence_len)
        steps = cfg.max_steps or math.ceil(cfg.num_epochs * math.ceil(len(loader) / cfg.gradient_accumulation_steps))
        return TrainDatasetMeta(train_dataset=train, eval_dataset=test, total_num_steps=steps)

    def get_trainer_cls(self, cfg: Any) -> type[AxolotlShardsTrainer]:
        return AxolotlShardsTrainer

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        # The total has served for warm-up and logging. As a limit it would be wrong after a resume on other ranks.
        trainer.args.max_steps = cfg.max_steps or -1

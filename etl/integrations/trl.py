"""TRL's trainers, which also take `Shards` as a dataset. docs/trainers.md is the manual."""

import trl

from etl.integrations.huggingface import Shards, ShardsMixin

__all__ = ["Shards", "ShardsDPOTrainer", "ShardsKTOTrainer", "ShardsRewardTrainer", "ShardsSFTTrainer"]


class ShardsSFTTrainer(ShardsMixin, trl.SFTTrainer):
    """For a `text` or `chat` feature named `input_ids`, packed or not."""


class ShardsDPOTrainer(ShardsMixin, trl.DPOTrainer):
    """For a paired `preference` feature."""


class ShardsKTOTrainer(ShardsMixin, trl.KTOTrainer):
    """For a `preference` feature, paired or not."""


class ShardsRewardTrainer(ShardsMixin, trl.RewardTrainer):
    """For a paired `preference` feature, and a feature `margin` if there is one."""

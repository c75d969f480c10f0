"""With several ranks, axolotl puts the model on GPU number LOCAL_RANK, even where there is none. This undoes that."""

from axolotl.integrations.base import BasePlugin


class OnCpus(BasePlugin):
    def load_datasets(self, cfg, preprocess=False):
        cfg.device_map = {"": "cpu"}

    def get_training_args(self, cfg):
        return {"use_cpu": True}

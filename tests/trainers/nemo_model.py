"""A small NeMo CTC model and a quiet trainer, for the jobs and the benchmark that run in NeMo's environment."""

import lightning.pytorch as lightning
from nemo.collections.asr.models import EncDecCTCModel, EncDecCTCModelBPE
from omegaconf import OmegaConf

_MODULES = "nemo.collections.asr.modules"


def configuration(labels=None, width=64, blocks=2):
    """Laid out as NeMo's own files are. It has no dither or dropout, so that a run repeats exactly."""
    layer = {"filters": width, "repeat": 1, "kernel": [5], "dilation": [1], "dropout": 0.0, "residual": False}
    model = {
        "sample_rate": 16_000,
        "labels": labels,
        "log_prediction": False,
        "preprocessor": {
            "_target_": f"{_MODULES}.AudioToMelSpectrogramPreprocessor",
            "sample_rate": "${model.sample_rate}",
            "features": 64,
            "dither": 0.0,
        },
        "encoder": {
            "_target_": f"{_MODULES}.ConvASREncoder",
            "feat_in": 64,
            "activation": "relu",
            "jasper": [layer | {"stride": [stride]} for stride in [2, *[1] * blocks]],
        },
        "decoder": {
            "_target_": f"{_MODULES}.ConvASRDecoder",
            "feat_in": width,
            "num_classes": -1,
            "vocabulary": "${model.labels}",
        },
        "optim": {"name": "adamw", "lr": 0.01, "sched": {"name": "CosineAnnealing", "warmup_steps": 3}},
    }
    trainer = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return OmegaConf.create({"model": model, "trainer": trainer | {"enable_model_summary": False}})


def assemble(config, callbacks=(), **options):
    """The trainer and the model, as NeMo's scripts make them."""
    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(**(dict(config.trainer) | options), callbacks=list(callbacks))
    kind = EncDecCTCModelBPE if "tokenizer" in config.model else EncDecCTCModel
    return trainer, kind(config.model, trainer)


def with_export(config, settings):
    return OmegaConf.merge(config, OmegaConf.load(settings))

"""What test_nemo.py runs in NeMo's environment: `python -m tests.trainers.nemo_jobs JOB FOLDER`.

FOLDER holds the dataset as `out`. Each rank writes what it saw to `JOB-RANK.json` there.
"""

import json
import os
import sys
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import lightning.pytorch as lightning
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from nemo.utils.exp_manager import exp_manager

from etl.integrations.nemo import SpeechData, SpeechLoader, labels
from tests.trainers.forks import KEPT, on_ranks
from tests.trainers.nemo_model import assemble, configuration, with_export

SECONDS = 12


class InterruptedRunError(Exception):
    pass


class Watch(lightning.Callback):
    """Notes each clip, as a checksum of its samples and the text of its tokens."""

    def __init__(self, stop_at=None):
        self.seen = {"train": [], "validation": [], "losses": [], "rates": []}
        self.stop_at = stop_at

    def on_train_batch_start(self, trainer, model, batch, number):
        if trainer.global_step == self.stop_at:
            raise InterruptedRunError
        self.seen["train"].append(self.clips(model, batch))
        self.seen["rates"].append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, model, outputs, batch, number):
        self.seen["losses"].append(outputs["loss"].item())

    def on_validation_start(self, trainer, model):
        self.seen["validation"] = []

    def on_validation_batch_start(self, trainer, model, batch, number, dataloader_idx=0):
        self.seen["validation"].append(self.clips(model, batch))

    def on_train_end(self, trainer, model):
        self.seen["planned"] = trainer.lr_scheduler_configs[0].scheduler.max_steps
        self.seen["wer"] = float(trainer.callback_metrics.get("val_wer", "nan"))

    @staticmethod
    def clips(model, batch):
        def text(ids):
            if hasattr(model, "tokenizer"):
                return model.tokenizer.ids_to_text(ids)
            return "".join(model.decoder.vocabulary[number] for number in ids)

        return [
            [zlib.crc32((audio[:samples] * 32768).short().numpy()), text(ids[:count].tolist())]
            for audio, samples, ids, count in zip(*batch[:4], strict=True)
        ]


def fit(folder, config=None, stop_at=None, manager=None, **options):
    watch = Watch(stop_at)
    # In another order than the dataset's ids, as a pretrained model's would be.
    trainer, model = assemble(config or configuration(sorted(labels(folder / "out"))), [watch], **options)
    if manager:
        exp_manager(trainer, manager)
    with suppress(InterruptedRunError):
        trainer.fit(model, datamodule=SpeechData(folder / "out", max_seconds=SECONDS))
    return trainer, model, watch.seen


def train(folder):
    _, model, by_epochs = fit(folder, max_epochs=12)
    model.save_to(folder / "model.nemo")
    restored = type(model).restore_from(folder / "model.nemo")
    heard = restored.transcribe([str(folder / f"clips/{n}.wav") for n in range(8)], verbose=False)
    subword = configuration([])
    subword.model.tokenizer = {"dir": str(folder / "tokenizer"), "type": "bpe"}
    return {
        "epochs": by_epochs,
        "heard": [hypothesis.text for hypothesis in heard],
        "steps": fit(folder, max_steps=50)[2],
        "accumulated": fit(folder, max_epochs=2, accumulate_grad_batches=4)[2],
        "subword": fit(folder, subword, max_steps=50)[2],
    }


def resume(folder):
    """Runs that are cut off, mid-epoch and at an epoch's end, and that NeMo's experiment manager takes up again."""
    found = {}
    for name, limit in (("epochs", {"max_epochs": 3}), ("steps", {"max_steps": 40})):
        trainer, _, found[name] = fit(folder, **limit)
        for place, every, stop_at in (
            ("within", {"every_n_train_steps": 5, "every_n_epochs": 0}, 25),
            ("last step", {"every_n_train_steps": trainer.num_training_batches, "every_n_epochs": 0}, None),
            ("between", {}, None),
        ):
            manager = {
                # NeMo looks for the monitor's name anywhere in a checkpoint's path.
                "explicit_log_dir": str(folder / f"run-{len(found)}"),
                "create_tensorboard_logger": False,
                "resume_if_exists": True,
                "resume_ignore_no_checkpoint": True,
                "checkpoint_callback_params": {"monitor": "step", "mode": "max", "save_nemo_on_train_end": False}
                | every,
            }
            stops = (stop_at or trainer.num_training_batches, None)
            found[f"{name} {place}"] = [fit(folder, None, stop, manager, **limit)[2] for stop in stops]
    return found


def ranks(folder):
    return fit(folder, max_epochs=2, devices=2, strategy="ddp")[2]


def evaluated(folder, reduction, **options):
    """The metrics of a model as it starts, and its weights after an epoch. Seven clips leave a rank of eight none."""
    config = configuration(sorted(labels(folder / "seven")))
    config.model.ctc_reduction = reduction
    started = {"strategy": "ddp", "devices": int(os.environ["WORLD_SIZE"]), "plugins": [TorchElasticEnvironment()]}
    trainer, model = assemble(config, max_epochs=1, num_sanity_val_steps=0, **started)
    KEPT.append(trainer)
    data = SpeechData(folder / "seven", **options)
    found = trainer.validate(model, datamodule=data, verbose=False)[0]
    found |= trainer.test(model, datamodule=data, verbose=False)[0]
    trainer.fit(model, datamodule=data)
    return found | {"finite": all(bool(weight.isfinite().all()) for weight in model.parameters())}


@torch.no_grad()
def clip_by_clip(folder):
    """NeMo's own loss of each validation clip, with its number of tokens."""
    model = assemble(configuration(sorted(labels(folder / "seven"))))[1].eval()
    clips = SpeechLoader(folder / "seven", "validation", model=model, batch_size=1)
    found = []
    for audio, samples, tokens, count in clips:
        scores, frames, _ = model(input_signal=audio, input_signal_length=samples)
        loss = model.loss(log_probs=scores, targets=tokens, input_lengths=frames, target_lengths=count)
        found.append((float(loss), int(count)))
    return found


def evaluations(folder):
    jobs = {
        "mean_batch": partial(evaluated, folder, "mean_batch", batch_size=2),
        "mean_volume": partial(evaluated, folder, "mean_volume", batch_size=2),
        "fixed shape": partial(evaluated, folder, "mean_batch", batch_size=2, fixed_shape=True),
    }
    return {count: on_ranks(count, jobs) for count in (1, 3, 8)} | on_ranks(1, {"clips": partial(clip_by_clip, folder)})


def from_export(settings, **options):
    watch = Watch()
    trainer, model = assemble(with_export(configuration(), settings), [watch], **options)
    trainer.fit(model)
    return watch.seen


def exported(folder):
    lhotse = with_export(configuration(), folder / "tars/nemo_lhotse.yaml")
    lhotse.model.train_ds.force_finite = True
    _, model = assemble(lhotse)
    return {
        "buckets": from_export(folder / "tars/nemo.yaml", max_epochs=1),
        "flat": from_export(folder / "flat/nemo.yaml", max_epochs=1),
        "lhotse": from_export(folder / "tars/nemo_lhotse.yaml", max_steps=50),
        "lhotse once": [Watch.clips(model, batch) for batch in model.train_dataloader()],
    }


def exported_ranks(folder):
    return from_export(folder / "shared/nemo.yaml", max_epochs=1, devices=2, strategy="ddp")


if __name__ == "__main__":
    job, place = sys.argv[1], Path(sys.argv[2])
    result = globals()[job](place)
    (place / f"{job}-{os.environ.get('LOCAL_RANK', 0)}.json").write_text(json.dumps(result))

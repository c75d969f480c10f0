"""The epochs of nemo_epoch.py, in NeMo's environment."""

import json
import sys
import time
from pathlib import Path

import lightning.pytorch as lightning
from omegaconf import OmegaConf

from etl.integrations.nemo import SpeechData, labels
from tests.trainers.nemo_model import assemble, configuration, with_export


class Count(lightning.Callback):
    clips = samples = cells = 0

    def on_train_batch_start(self, trainer, model, batch, number):
        self.clips += len(batch[0])
        self.samples += int(batch[1].sum())
        self.cells += batch[0].numel()


def epoch(config, data=None):
    """NeMo has read its manifests before the clock starts. Our Loader is made after."""
    count = Count()
    # Without a schedule, which Lhotse's loader cannot size.
    config.model.optim.pop("sched", None)
    trainer, model = assemble(config, [count], max_epochs=1, num_sanity_val_steps=0)
    began = time.perf_counter()
    trainer.fit(model, datamodule=data and data())
    seconds, padding = time.perf_counter() - began, 1 - count.samples / count.cells
    print(f"epoch: {seconds:.1f} s", flush=True)
    return {"seconds": seconds, "clips": count.clips, "steps": trainer.global_step, "padding": padding}


def contenders(manifest, uri, folder, seconds):
    def changed(config, **dataset):
        return (OmegaConf.merge(config, {"model": {"train_ds": dataset}}),)

    plain, found = configuration(labels(uri)), {}
    loose = {"manifest_filepath": manifest, "sample_rate": 16_000, "labels": labels(uri), "batch_size": 32}
    found["loose files, 2 workers"] = changed(plain, shuffle=True, num_workers=2, **loose)
    for audio_format, workers in (("flac", 1), ("wav", 1), ("wav", 0)):
        name = f"{audio_format.upper()}, {workers} worker{'s' * (workers != 1)}"
        tarred = with_export(plain, folder / audio_format / "nemo.yaml")
        found[f"tarred and bucketed, {name}"] = changed(tarred, num_workers=workers)
    lhotse = with_export(plain, folder / "wav/nemo_lhotse.yaml")
    # One pass ends the epoch. Without a whole number here, NeMo would ask this loader for a length.
    lhotse.trainer.limit_train_batches = 10**9
    del lhotse.trainer.val_check_interval
    found["tarred with Lhotse, WAV, 1 worker"] = changed(lhotse, force_finite=True)
    return found | {"our Loader": (plain, lambda: SpeechData(uri, max_seconds=seconds))}


if __name__ == "__main__":
    manifest, uri, folder, seconds, rounds, results = sys.argv[1:]
    ways = contenders(manifest, uri, Path(folder), float(seconds))
    runs = [{name: epoch(*way) for name, way in ways.items()} for _ in range(1 + int(rounds))]
    Path(results).write_text(json.dumps({name: [run[name] for run in runs[1:]] for name in ways}))

"""Lightning resumes an epoch with just the rows that are left."""

import logging
from collections import defaultdict
from dataclasses import replace

import pytest

import etl
from etl.features.copy import CopyEncoder
from tests.environments import entry_points
from tests.tables import ROW, spec_for, write

lightning = pytest.importorskip("lightning")
import torch  # noqa: E402

from etl.torch import Loader  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ROWS, BATCH = 24, 4
WHOLE = {epoch: list(range(ROWS)) for epoch in range(2)}


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    logging.disable(logging.INFO)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(entry_points(tmp_path_factory.mktemp("site")))
        yield
    logging.disable(logging.NOTSET)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for first in (0, 10, 17):
        write(folder / f"raw/{first:02}.parquet", {"row": range(first, first + (7 if first else 10))})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CopyEncoder, "needs", replace(CopyEncoder.needs, unit_rows=10))
        data = etl.Dataset(etl.build(spec_for(folder, ROW), stream=True).uri)
    assert len(data.manifest.segments) > 1
    return data


class Model(lightning.LightningModule):
    def __init__(self, data, **options):
        super().__init__()
        self.weight, self.uri, self.options = torch.nn.Parameter(torch.zeros(1)), data.uri, options
        self.seen, self.evaluations = [], []

    def train_dataloader(self):
        return Loader(self.uri, **self.options)

    def val_dataloader(self):
        return Loader(self.uri, batch_size=8, shuffle=False)

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch["row"].tolist()))
        return self.weight.sum()

    def on_validation_start(self):
        self.evaluations.append([])

    def validation_step(self, batch):
        self.evaluations[-1] += batch["row"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(model, folder=None, resume=None):
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    keys = {"callbacks": [saving]} if folder else {"enable_checkpointing": False}
    lightning.Trainer(accelerator="cpu", max_epochs=2, num_sanity_val_steps=0, **quiet, **keys).fit(
        model, ckpt_path=resume
    )
    return model


def by_epoch(steps):
    epochs = defaultdict(list)
    for epoch, rows in steps:
        epochs[epoch] = sorted(epochs[epoch] + rows)
    return epochs


@pytest.mark.parametrize(("size", "follow"), [(3, False), (10, False), (BATCH, True), (10, True)])
def test_a_resume_at_any_step_and_batch_size_trains_each_row_once_an_epoch(data, tmp_path, size, follow):
    whole = fit(Model(data, batch_size=BATCH, follow=follow), tmp_path)
    assert by_epoch(whole.seen) == WHOLE
    for stop in range(1, len(whole.seen)):
        rest = fit(Model(data, batch_size=size, follow=follow), resume=tmp_path / f"step={stop}.ckpt")
        assert by_epoch(whole.seen[:stop] + rest.seen) == WHOLE, stop
        assert size != BATCH or rest.seen == whole.seen[stop:]
        assert [sorted(rows) for rows in rest.evaluations] == [WHOLE[0]] * len(by_epoch(rest.seen)), stop


def test_the_older_package_gets_the_callback_and_other_loaders_are_left_alone():
    older = pytest.importorskip("pytorch_lightning")

    class Plain(older.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def training_step(self, batch):
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    trainer, model = older.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False), Plain()
    trainer.fit(model, torch.utils.data.DataLoader(range(3)))
    assert "ShardsCallback" in [type(callback).__name__ for callback in trainer.callbacks]
    assert model.weight.item() == -3

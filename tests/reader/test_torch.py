"""Tensors and devices."""

import datetime as dt
from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest

import etl
from etl.errors import InputError
from etl.reader.batches import Batches
from tests.reader.datasets import ids, make, numbered, sequences

torch = pytest.importorskip("torch")
from etl.torch import Loader  # noqa: E402

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    table = sequences([1, 2, 3] * 20).append_column("name", pa.array(map(str, range(60))))
    return make(tmp_path_factory.mktemp("data"), table.append_column("day", pa.array([dt.date(2024, 1, 1)] * 60)))


@pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=needs_cuda)])
def test_kept_batches_equal_the_numpy_ones(uri, device):
    kept = list(Loader(uri, batch_size=7, mask_key="real", device=device))
    for batch, expected in zip(kept, Batches(uri, batch_size=7, mask_key="real"), strict=True):
        assert (vars(batch), list(batch)) == (vars(expected), list(expected))
        for name in ("id", "x", "x_length", "real"):
            assert batch[name].device.type == (device or "cpu")
            np.testing.assert_array_equal(batch[name].cpu().numpy(), expected[name], strict=True)
        assert batch["name"] == expected["name"]
        assert batch["day"].dtype == "datetime64[D]"


def test_a_dataset_gives_its_version(tmp_path):
    data = etl.Dataset(make(tmp_path, numbered(8)))
    make(tmp_path, numbered(12), version=2)
    assert len(ids(Loader(data, batch_size=4))) == 8


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_what_a_transform_returns_is_moved_to_the_device(uri, device):
    Pair = namedtuple("Pair", "inputs extras")

    def transform(batch):
        assert batch["x"].device.type == "cpu"
        return Pair(batch["x"].float(), [{"id": batch["id"]}, batch["name"]])

    batch = next(iter(Loader(uri, batch_size=4, transform=transform, device=device)))
    assert batch.inputs.device.type == batch.extras[0]["id"].device.type == device
    assert all(isinstance(name, str) for name in batch.extras[1])


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_a_dataclass_and_a_tokenizers_output_are_moved_too(uri, device):
    class Encoding(UserDict):
        pass

    @dataclass(frozen=True)
    class Inputs:
        text: Encoding
        id: torch.Tensor

    loader = Loader(uri, batch_size=4, device=device, transform=lambda own: Inputs(Encoding(x=own["x"]), own["id"]))
    batch = next(iter(loader))
    assert (type(batch), type(batch.text)) == (Inputs, Encoding)
    assert batch.text["x"].device.type == batch.id.device.type == device


def test_moving_a_batch_keeps_its_attributes(tmp_path):
    (batch,) = Loader(make(tmp_path, numbered(1)), batch_size=1, rank=1, world_size=2)
    moved = batch.to("meta")
    assert (moved.filler, moved["id"].device.type, batch["id"].device.type) == (True, "meta", "cpu")


@pytest.mark.parametrize(("device", "message"), [("cuda:99", "PyTorch sees"), ("gpu", "`device` cannot be 'gpu'")])
def test_a_device_that_is_not_there_is_refused(uri, device, message):
    with pytest.raises(InputError, match=message):
        Loader(uri, batch_size=4, device=device)

"""Batches reach the GPU whole, however far the copies and the trainer's kernels are from each other."""

import json
import threading
import time
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from etl.reader.batches import Batches
from tests.reader.datasets import ids, make, numbered

torch = pytest.importorskip("torch")
from etl.devices import copy_stream  # noqa: E402
from etl.torch import Loader  # noqa: E402

ROWS = 1 << 16
# About 10 ms of a GPU's clock.
CYCLES = 20_000_000


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return make(tmp_path_factory.mktemp("data"), numbered(64 * ROWS), block_rows=2 * ROWS, shard_blocks=32)


@pytest.fixture(params=["default stream", "other stream"])
def _any_stream(request):
    with torch.cuda.stream(torch.cuda.Stream() if request.param == "other stream" else None):
        # Loading a kernel waits for all streams, which would hide a race.
        torch.cuda._sleep(1)
        (torch.arange(ROWS, device="cuda") + 1).sum().item()
        yield


def sums(batches):
    return torch.stack([torch.as_tensor(batch["id"]).sum() for batch in batches]).tolist()


def loader_of(uri, **options):
    return Loader(uri, batch_size=ROWS, device="cuda", **options)


@pytest.mark.usefixtures("_any_stream")
def test_a_batch_that_queued_kernels_still_need_is_not_overwritten(uri):
    def behind(loader):
        for batch in loader:
            # The GPU falls far behind, so each batch is released before its sum has run.
            torch.cuda._sleep(CYCLES)
            yield batch

    assert sums(behind(loader_of(uri, seed=1))) == sums(Batches(uri, batch_size=ROWS, seed=1))


@pytest.mark.usefixtures("_any_stream")
def test_kernels_wait_for_a_copy_that_is_late(uri):
    def delay_the_copy(batch):
        with torch.cuda.stream(copy_stream(torch.device("cuda", torch.cuda.current_device()))):
            torch.cuda._sleep(CYCLES)
        return batch

    assert sums(loader_of(uri, seed=2, transform=delay_the_copy)) == sums(Batches(uri, batch_size=ROWS, seed=2))


@pytest.mark.usefixtures("_any_stream")
def test_kernels_wait_for_a_transform_that_uses_the_gpu(uri):
    def on_the_gpu(batch):
        rows = batch["id"].cuda()
        torch.cuda._sleep(CYCLES)
        return {"id": rows + 1}

    expected = [total + ROWS for total in sums(Batches(uri, batch_size=ROWS, seed=3))]
    assert sums(loader_of(uri, seed=3, transform=on_the_gpu)) == expected


def test_a_loop_that_never_waits_for_the_gpu_does_not_fill_its_memory(uri):
    large = torch.ones(32 << 20, dtype=torch.uint8)
    loader = loader_of(uri, transform=lambda _: large)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in loader:
        torch.cuda._sleep(5 * CYCLES)
    assert torch.cuda.memory_reserved() - before < 12 * large.nbytes
    assert 0 < loader.stats.waiting < 0.5


def test_later_passes_reuse_the_memory_of_earlier_ones(uri):
    large = torch.ones(32 << 20, dtype=torch.uint8)
    loader = Loader(uri, batch_size=32 * ROWS, device="cuda", transform=lambda _: large)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(12):
        assert len(list(loader)) == 2
    assert torch.cuda.memory_reserved() - before < 12 * large.nbytes


def test_leaving_a_loop_frees_its_batches_and_loses_no_row(uri):
    before, loader = torch.cuda.memory_allocated(), loader_of(uri)
    head = sums(islice(loader, 5))
    deadline = time.monotonic() + 10
    while any(own.name == "etl-collate" for own in threading.enumerate()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert torch.cuda.memory_allocated() <= before
    assert head + sums(loader) == sums(Batches(uri, batch_size=ROWS))


def test_a_state_leaves_out_the_batches_that_were_copied_ahead(uri):
    first, second = loader_of(uri), loader_of(uri)
    head = sums(islice(first, 5))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert head + sums(second) == sums(Batches(uri, batch_size=ROWS))


def test_two_loaders_take_turns(uri):
    pairs = list(zip(loader_of(uri, seed=4), loader_of(uri, seed=5), strict=True))
    assert sums(pair[0] for pair in pairs) == sums(Batches(uri, batch_size=ROWS, seed=4))
    assert sums(pair[1] for pair in pairs) == sums(Batches(uri, batch_size=ROWS, seed=5))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "uint16", "uint32", "uint64", "float16", "float64"])
def test_each_type_keeps_its_values(tmp_path, dtype):
    values = np.arange(0, 65_000, 1_001).astype(dtype)
    lists = pa.array([[]] * len(values), pa.list_(pa.int32()))
    uri = make(tmp_path, numbered(len(values)).append_column("value", pa.array(values)).append_column("empty", lists))
    for batch in Loader(uri, batch_size=16, device="cuda"):
        np.testing.assert_array_equal(batch["value"].cpu().numpy(), values[ids([batch])], strict=True)
        assert batch["empty"].is_cuda


FORMS = {
    "expanded": lambda rows: rows[:, None].expand(-1, 3),
    "channels last": lambda rows: rows.view(1, 2, 2, 2).contiguous(memory_format=torch.channels_last),
    "scalar": torch.sum,
    "coo": lambda rows: rows.view(2, 4).to_sparse(),
    "csr": lambda rows: rows.view(2, 4).to_sparse_csr(),
    "csc": lambda rows: rows.view(2, 4).to_sparse_csc(),
    "jagged": lambda rows: torch.nested.nested_tensor([rows[:3], rows[3:]], layout=torch.jagged),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_tensor_arrives_as_with_a_plain_copy(tmp_path, form):
    options = {"batch_size": 8, "transform": lambda batch: FORMS[form](batch["id"].float())}
    uri = make(tmp_path, numbered(8))
    [found], [expected] = Loader(uri, device="cuda", **options), Loader(uri, **options)
    if form == "jagged":
        found, expected = found.unbind(), expected.cuda().unbind()
        torch.testing.assert_close(found, expected)
    else:
        torch.testing.assert_close(found, expected.cuda(), check_stride=True)

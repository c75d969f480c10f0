"""The order of the loader's calls to CUDA, with mocks in its place. tests/gpu has the tests that need a GPU."""

import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from etl.reader.batches import Batches
from tests.reader.datasets import ids, make, numbered

torch = pytest.importorskip("torch")
from etl import devices  # noqa: E402
from etl.torch import Loader  # noqa: E402


@pytest.fixture
def calls(monkeypatch):
    """The calls of the reader's thread and of the caller's. Tensors stay on the CPU."""
    calls = SimpleNamespace(reader=[], caller=[], streams=[])

    def note(*call):
        (calls.reader if threading.current_thread().name == "etl-collate" else calls.caller).append(call)

    class Event(str):
        def synchronize(self):
            note("synchronize", self)
            time.sleep(0.02)

    class Stream:
        def __init__(self, device=None, priority=0):
            self.name, self.events = "trainer" if device is None else "copies", 0
            calls.streams.append(self.name)

        def record_event(self):
            self.events += 1
            note("record", event := Event(f"{self.name} {self.events}"))
            return event

        def wait_event(self, event):
            note("wait", self.name, event)

    @contextmanager
    def on(stream):
        note("enter", stream.name)
        yield
        note("leave", stream.name)

    def to(tensor, device, non_blocking):
        note("copy", str(device), non_blocking)
        return tensor

    def empty_like(tensor, pin_memory):
        note("pin", pin_memory)
        return tensor.new_empty(tensor.shape)

    trainer = Stream()
    driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=lambda mode: note("capture mode", mode._obj.value))
    cuda = {"device_count": lambda: 2, "current_device": lambda: 1, "current_stream": lambda _: trainer}
    cuda |= {"Stream": Stream, "stream": on, "set_device": lambda device: note("set_device", str(device))}
    for name, mock in cuda.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "empty_like", empty_like)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: note("record_stream", stream.name))
    monkeypatch.setattr(devices.ctypes, "CDLL", lambda _: driver)
    devices.copy_stream.cache_clear()
    yield calls
    devices.copy_stream.cache_clear()


def test_the_reader_copies_on_one_side_stream_and_the_trainer_waits_for_each_copy(tmp_path, calls):
    uri = make(tmp_path, numbered(8))
    loader = Loader(uri, batch_size=4, device="cuda", transform=lambda own: calls.reader.append("transform") or own)
    assert ids(loader) == ids(Batches(uri, batch_size=4))
    reader, caller = [("set_device", "cuda:1"), ("capture mode", 2)], []
    for event in ("copies 1", "copies 2"):
        reader += ["transform", ("enter", "copies"), ("pin", True), ("copy", "cuda:1", True)]
        reader += [("record", event), ("leave", "copies")]
        caller += [("wait", "trainer", event), ("record_stream", "trainer")]
    assert (calls.reader, calls.caller) == (reader, caller)
    list(loader)
    assert calls.streams == ["trainer", "copies"]


def test_the_caller_waits_for_a_gpu_that_is_far_behind_and_that_is_no_wait_for_data(tmp_path, calls, monkeypatch):
    # Two batches of four int64.
    monkeypatch.setattr(devices, "_AHEAD_BYTES", 64)
    loader = Loader(make(tmp_path, numbered(24)), batch_size=4, device="cuda")
    waits = [[call[1] for call in calls.caller if call[0] == "synchronize"] for _ in loader]
    assert waits == [[]] * 3 + [["trainer 1"]] * 2 + [["trainer 1", "trainer 2"]]
    assert 0 <= loader.stats.waited_s <= loader.stats.elapsed_s - 0.04

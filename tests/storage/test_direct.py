import errno
import fcntl

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etl.errors import StoreError
from etl.storage import direct
from etl.storage.store import Store, checksum

DATA = np.random.default_rng(0).bytes(7 << 20)


def write(store, cuts, buffer_bytes):
    with store.draft("", buffer_bytes) as draft:
        for start, stop in zip([0, *cuts], cuts, strict=False):
            draft.write(DATA[start:stop])
        draft.publish("file")
    return draft


@settings(max_examples=15)
@given(st.lists(st.integers(0, len(DATA)) | st.sampled_from([2 << 20, 4 << 20]), min_size=1), st.integers(1, 9))
def test_a_file_has_the_bytes_that_were_written(tmp_path_factory, cuts, megabytes):
    store = Store(tmp_path_factory.mktemp("direct"))
    draft = write(store, sorted(cuts), megabytes << 20)
    assert store.read("file") == DATA[: max(cuts)]
    assert (draft.size_bytes, draft.checksum) == (max(cuts), checksum(DATA[: max(cuts)]))


def test_a_mount_without_direct_writes_gets_the_same_file(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    write(Store(tmp_path), [len(DATA)], 4 << 20)
    assert (tmp_path / "file").read_bytes() == DATA


@pytest.mark.parametrize("failing", range(4))
def test_a_write_that_fails_in_the_thread_leaves_no_file(tmp_path, monkeypatch, failing):
    real, calls = direct.DirectFile._write, iter(range(9))

    def flaky(*arguments, **options):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments, **options)

    monkeypatch.setattr(direct.DirectFile, "_write", flaky)
    with pytest.raises(StoreError, match="No space"):
        write(Store(tmp_path), [len(DATA)], 32 << 20)
    assert not list(tmp_path.iterdir())

"""The disk cache."""

import os
import subprocess
import sys

import pytest

from etl.errors import InputError
from etl.reader.batches import Batches
from etl.reader.cache import DiskCache
from etl.reader.fetch import Fetch
from etl.storage.manifest import Span
from etl.storage.store import checksum
from tests.reader.datasets import ids, make, numbered

WRITER = """
import sys
from etl.reader.batches import Batches
from etl.reader.batches import Fetch
uri, folder, seed = sys.argv[1:]
batches = Batches(uri, batch_size=50, seed=int(seed), fetch=Fetch(cache_dir=folder, cache_bytes=20_000))
for _ in range(4):
    assert sorted(row for batch in batches for row in batch["id"]) == list(range(4000))
"""


def cached(tmp_path, cache_bytes=1 << 20):
    return Batches(tmp_path / "data", batch_size=8, fetch=Fetch(cache_dir=tmp_path / "cache", cache_bytes=cache_bytes))


def entry(number):
    data = bytes([number]) * 100
    return Span(offset=0, size_bytes=len(data), checksum=checksum(data)), data


def test_a_second_reader_needs_no_shard(tmp_path):
    make(tmp_path / "data", numbered(60))
    first = cached(tmp_path)
    expected = ids(first)
    for shard in tmp_path.glob("data/shards/train/*"):
        shard.unlink()
    second = cached(tmp_path)
    assert ids(second) == expected
    assert (second.stats.fetched_bytes, second.stats.cached_bytes) == (0, first.stats.fetched_bytes)


def test_damaged_entries_are_fetched_again_and_repaired(tmp_path):
    make(tmp_path / "data", numbered(60))
    expected = ids(cached(tmp_path))
    for path in tmp_path.glob("cache/*"):
        path.write_bytes(b"junk")
    for repaired in (False, True):
        batches = cached(tmp_path)
        assert ids(batches) == expected
        assert (batches.stats.fetched_bytes == 0) == repaired


def test_the_entries_used_longest_ago_go_first_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine" * 1000)
    cache = DiskCache(tmp_path, 1000)
    for number in range(10):
        known = set(tmp_path.glob("*.block"))
        cache.put(*entry(number))
        (added,) = set(tmp_path.glob("*.block")) - known
        os.utime(added, (number, number))
    assert cache.get(entry(0)[0]) == entry(0)[1]
    cache.put(*entry(10))
    assert [number for number in range(11) if cache.get(entry(number)[0]) is None] == [1, 2]
    assert (tmp_path / "notes.txt").exists()


def test_a_block_larger_than_the_cache_is_not_kept(tmp_path):
    make(tmp_path / "data", numbered(60))
    assert len(ids(cached(tmp_path, cache_bytes=10))) == 60
    assert not list(tmp_path.glob("cache/*.block"))


@pytest.mark.slow
def test_processes_share_a_cache_within_its_limit(tmp_path):
    uri, folder = make(tmp_path / "data", numbered(4000), block_rows=50, shard_blocks=20), tmp_path / "cache"
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, uri, folder, str(seed)]) for seed in range(3)]
    assert [writer.wait(120) for writer in writers] == [0, 0, 0]
    assert 15_000 < sum(path.stat().st_size for path in folder.glob("*.block")) <= 20_000


def test_a_cache_that_cannot_be_written_warns_and_training_goes_on(tmp_path):
    make(tmp_path / "data", numbered(60))
    batches = cached(tmp_path)
    (tmp_path / "cache").rmdir()
    with pytest.warns(UserWarning, match="not cached"):
        assert len(ids(batches)) == 60
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match="Choose another `cache_dir`"):
        cached(tmp_path)

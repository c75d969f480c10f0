"""Following a stream whose versions re-encode, merge, reorder and drop earlier segments."""

import tempfile
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etl.errors import EtlError
from etl.reader.batches import Batches
from etl.storage.manifest import manifest_path
from etl.storage.store import Store
from tests.reader.datasets import ids, job, lockstep, numbered, publish, write_shards

FIRST = 3
commits = st.tuples(st.integers(0, 9), st.sampled_from(["keep", "merge", "reverse", "drop"]))


def stream(folder, history, kept=0):
    """Publish a version for each entry: the rows of its new segment, and what becomes of the earlier ones.

    Returns the number of rows that ever came, and the ids of the last version.
    """
    store, segments, count = Store(folder), [[*range(kept)]], kept
    for version, (size, change) in enumerate(history, FIRST):
        if version > FIRST:
            merged = [[row for segment in segments for row in segment]]
            segments = {"keep": segments, "merge": merged, "reverse": segments[::-1], "drop": segments[1:]}[change]
        segments, count = [*segments, [*range(count, count + size)]], count + size
        tables = [numbered(count).take(np.array(rows, np.int64)) for rows in segments]
        tables = [table.append_column("version", [np.full(len(table), version)]) for table in tables]
        schema = numbered(0).append_column("version", [np.zeros(0, np.int64)]).schema
        fields = {"build": "b", "first_version": FIRST, "complete": version == FIRST + len(history) - 1}
        shards = [write_shards(store, table) for table in tables]
        publish(store, schema, shards, version=version, **fields)
    return count, sorted(row for segment in segments for row in segment)


@settings(max_examples=30)
@given(
    st.lists(commits, min_size=1, max_size=4),
    st.integers(0, 6),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(0, 5),
)
def test_every_row_comes_once_across_a_resume_on_other_ranks(history, kept, before, after, stop):
    with tempfile.TemporaryDirectory() as folder:
        count, last = stream(folder, history, kept)
        readers = job(folder, before, batch_size=2, follow=True)
        steps = list(islice(lockstep(readers), stop))
        readers = job(folder, after, readers[0].state_dict(), batch_size=3, follow=True)
        steps += lockstep(readers) if readers[0].epoch == 0 else []
        following = [row for step in lockstep(readers) for row in ids(step)]
    assert sorted(row for step in steps for row in ids(step)) == [*range(count)]
    assert sorted(following) == last


def test_a_row_comes_as_the_version_that_added_it_encodes_it(tmp_path):
    stream(tmp_path, [(2, "keep"), (0, "merge"), (3, "reverse")], kept=1)
    batches = Batches(tmp_path, batch_size=8, follow=True)
    assert [batch["version"].tolist() for batch in batches] == [[3, 3, 3], [5, 5, 5]]


def test_a_removed_version_stops_a_follower_and_gives_a_latecomer_an_ordinary_epoch(tmp_path):
    stream(tmp_path, [(4, "keep")] * 3)
    early = Batches(tmp_path, batch_size=4, follow=True)
    (tmp_path / manifest_path(FIRST + 1)).unlink()
    with pytest.raises(EtlError, match="version 4 has been removed"):
        list(early)
    late = Batches(tmp_path, batch_size=4, follow=True)
    assert (len(late), sorted(ids(late))) == (3, [*range(12)])

"""Cutting shards into files."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from etl.exports.formats.nemo import duration_of
from etl.exports.parts import Group, cut, read
from etl.storage.store import Store
from tests.reader.datasets import numbered, write_shards


@given(st.integers(1, 90), st.integers(1, 7), st.integers(1, 4), st.integers(50, 20_000), st.integers(1, 6))
def test_files_hold_each_row_once_and_ranks_get_equal_shares(
    tmp_path_factory, rows, block_rows, shard_blocks, size_bytes, ranks
):
    store, table = Store(tmp_path_factory.mktemp("shards")), numbered(rows)
    shards = write_shards(store, table, block_rows=block_rows + rows // 12, shard_blocks=shard_blocks)
    parts = cut([Group("train", shards)], size_bytes, ranks)
    held = [[n for block in read(store, table.schema, part.ranges) for n in block["id"].to_pylist()] for part in parts]
    assert [n for ids in held for n in ids] == list(range(rows))
    assert [(part.number, part.rows) for part in parts] == list(enumerate(map(len, held)))
    assert all(held)
    if rows >= ranks:
        assert len(parts) % ranks == 0
        shares = [sum(map(len, held[a:b])) for a, b in pairwise(range(0, len(parts) + 1, len(parts) // ranks))]
        assert max(shares) - min(shares) <= 1


@given(st.sampled_from([8000, 16_000, 22_050, 44_100, 48_000]), st.integers(1, 1 << 28))
def test_a_duration_gives_back_its_samples_when_cut_to_a_whole_number(rate, first):
    counts = range(first, first + 300)
    assert [int(duration_of(count, rate) * rate) for count in counts] == list(counts)

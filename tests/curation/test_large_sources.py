"""What keeps dedup within bounds in a large source."""

import numpy as np
import pytest

import etl
from etl.errors import DatasetError
from etl.pipeline.dedup import blocks
from etl.pipeline.dedup.record import Piece, cut_spans
from etl.storage.store import Store
from tests.curation.dedup import built


def test_spans_grow_with_the_source_and_further_files_change_only_the_last():
    file = blocks.BlockFile(path="a", size_bytes=0, checksum="", blocks=1, index_checksum=0)
    keys = [("train", str(number)) for number in range(30_000)]
    pieces = {key: [Piece(file, 0, 1000, 0, 4 << 20)] for key in keys}
    fewer, spans = cut_spans(keys[:20_000], pieces), cut_spans(keys, pieces)
    assert sum(span.rows for span in spans) == 1000 * len(keys)
    assert len(spans) < 12_500
    assert spans[: len(fewer) - 1] == fewer[:-1]


def test_a_block_is_read_alone_and_its_damage_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "WHOLE_BYTES", 0)
    store = Store(tmp_path)
    file = blocks.write_blocks(store, "inputs/a", [(first, {"x": np.arange(first, first + 3)}) for first in (5, 20)])
    (path := tmp_path / file.path).write_bytes(b"\0" + path.read_bytes()[1:])
    reader = blocks.BlockReader(store, file)
    assert reader.holding([0, 5, 19, 20, 1 << 63]).tolist() == [0, 0, 0, 1, 1]
    assert [(first, arrays["x"].tolist()) for first, arrays in reader.blocks([1])] == [(20, [20, 21, 22])]
    with pytest.raises(DatasetError, match="damaged"):
        list(reader.blocks([0]))


def test_more_files_than_places_can_number_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("etl.sources.units.MOST_FILES", 2)
    with pytest.raises(etl.InputError, match="has 3 files, and `dedup` takes 2"):
        built(tmp_path, {name: {"row": [1]} for name in "abc"}, dedup={"column": "row"}, segment_size=1)

"""A dataset that release 0.2.0 stored wrongly serves what it holds, until its next build puts it right."""

import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest

import etl
from etl.pipeline.plan.corrections import _has_match
from etl.sources.lines.ranges import ByteRange
from etl.sources.listing import SourceFile
from tests.frozen.faults import FAULTS
from tests.frozen.reading import FOLDER, checked_out, nearly
from tests.tables import stored

FROZEN = FOLDER / "0.2.0/faults"
PADDED = ("padded_labels", "padded_tags")


def values(data):
    return sorted(stored(data)["v"].to_pylist(), key=lambda value: (value is None, value))


@pytest.mark.parametrize("name", [name for name in FAULTS if name not in PADDED])
def test_the_next_build_redoes_it_once_and_says_why(name, tmp_path):
    copy, (_, _, says, right) = checked_out(FROZEN / name, tmp_path), FAULTS[name]
    assert values(etl.Dataset(copy / "dataset")) != nearly(right)
    [segment] = etl.plan(copy / "spec.json").segments
    # Packing now sets the feature's `eos`.
    reason = "feature `v`" if name == "packed_without_eos" else says
    assert (segment.action, reason in segment.reason) == ("rebuild", True)
    result = etl.build(copy / "spec.json")
    assert any(says in note for note in result.notes)
    assert values(etl.Dataset(copy / "dataset")) == nearly(right)
    assert not etl.build(copy / "spec.json").built


@pytest.mark.parametrize("name", PADDED)
def test_labels_are_padded_with_minus_100_after_the_next_build(name, tmp_path):
    copy = checked_out(FROZEN / name, tmp_path)

    def labels():
        [batch] = etl.Dataset(copy / "dataset").batches(batch_size=2)
        return sorted(batch["labels"].tolist())

    assert labels() == [[2, 0], [2, 2]]
    assert any(FAULTS[name][2] in note for note in etl.build(copy / "spec.json").notes)
    assert labels() == [[2, -100], [2, 2]]


@pytest.mark.parametrize(
    "name",
    [
        "doubled_eos",
        "nan_in_derive",
        "float32_in_map",
        "float32_at_an_edge",
        "near_constant",
        "cancelling_channels",
        "accents",
        "hashed_accents",
        "mapped_accents",
    ],
)
def test_until_then_transform_gives_the_stored_values(name):
    data = etl.Dataset(FROZEN / name / "dataset")
    [batch] = data.batches(batch_size=10)
    served = data.transform(pq.read_table(FROZEN / name / "raw/a"))
    assert sorted(np.array(served["v"]).tolist()) == sorted(np.array(batch["v"]).tolist())


@pytest.mark.parametrize("name", ["typed_end_of_turn", "quoted_arguments", "reply_as_json"])
def test_until_then_transform_renders_conversations_as_they_are_stored(name):
    data, record = etl.Dataset(FROZEN / name / "dataset"), json.loads((FROZEN / name / "raw/a.jsonl").read_text())
    assert data.transform([record])["v"].tolist() == values(data)


@pytest.mark.parametrize("place", [0, (64 << 10) - 2, 200_000])
def test_the_look_for_faults_reads_a_line_of_any_length(tmp_path, place):
    (tmp_path / "a.json").write_bytes(b" " * place + b"[NaN]" + b" " * (200_000 - place))
    file = SourceFile(str(tmp_path / "a.json"), "a.json", "train", 200_005, "", longest_line_bytes=1000)
    assert _has_match(re.compile(rb"\[NaN]"), {}, ByteRange(file, 0, place + 1))
    assert not _has_match(re.compile(rb"Infinity"), {}, ByteRange(file, 0, file.size_bytes))

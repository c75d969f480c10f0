"""Changes between builds that would move ids, splits or rows unseen."""

import pytest

import etl
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored, write

CATEGORY = ROW | {"c": {"type": "category", "column": "c"}}


def add(folder, name, text):
    (folder / "raw").mkdir(exist_ok=True)
    (folder / "raw" / name).write_text(text)


def test_freeze_refuses_a_type_that_would_renumber_the_ids(tmp_path):
    add(tmp_path, "a.csv", "row,c\n1,9\n2,10\n")
    spec = spec_for(tmp_path, CATEGORY, update="freeze")
    build_inline(spec)
    spec["source"]["types"] = {"c": "string"}
    with pytest.raises(etl.InputError, match="feature `c` has another type now"):
        build_inline(spec)
    assert etl.Dataset(spec["output"]).vocabulary("c")[3:] == [9, 10]


@pytest.mark.parametrize("text", ["cast(z as text)", "z::text", "'n' || z", "concat('n', z)"])
def test_a_column_that_is_spelled_out_may_not_widen(tmp_path, text):
    add(tmp_path, "a.csv", "row,z\n1,1\n2,2\n")
    spec = spec_for(tmp_path, CATEGORY, derive={"c": text})
    build_inline(spec)
    add(tmp_path, "b.csv", "row,z\n3,1\n4,2.5\n")
    with pytest.raises(etl.InputError, match="`z` held int64 and now holds double, so `c` of `derive`"):
        build_inline(spec)
    assert len(etl.Dataset(build_inline(spec | {"update": "refit"}).uri).vocabulary("c")[3:]) == 3


@pytest.mark.parametrize("text", ["z * 2", "case when z > 1 then 'big' else 'small' end"])
def test_other_columns_of_derive_may_widen(tmp_path, text):
    add(tmp_path, "a.csv", "row,z\n1,1\n2,2\n")
    spec = spec_for(tmp_path, CATEGORY, derive={"c": text})
    before = etl.Dataset(build_inline(spec).uri).transform({"z": 1})["c"].tolist()
    add(tmp_path, "b.csv", "row,z\n3,1\n4,2.5\n")
    assert etl.Dataset(build_inline(spec).uri).transform({"z": 1})["c"].tolist() == before


def test_lost_exceptions_of_a_stratified_split_are_found_again(tmp_path):
    write(tmp_path / "raw" / "a", {"row": range(300), "c": [0, 1, 2] * 100})
    spec = spec_for(tmp_path, CATEGORY, split={"fractions": {"train": 0.7, "test": 0.3}, "stratify": "c"})
    before = stored(etl.Dataset(build_inline(spec).uri), "test", "row")
    [cuts] = (tmp_path / "out" / "fitted").glob("exceptions-*")
    cuts.unlink()
    assert stored(etl.Dataset(build_inline(spec).uri), "test", "row") == before
    assert cuts.exists()


def test_the_order_of_the_features_does_not_count(tmp_path):
    write(tmp_path / "raw" / "a", {"row": [0], "c": ["a"]})
    build_inline(spec_for(tmp_path, CATEGORY))
    write(tmp_path / "raw" / "b", {"row": [1], "c": ["b"]})
    result = build_inline(spec_for(tmp_path, dict(reversed(CATEGORY.items()))))
    assert (result.segments_kept, stored(etl.Dataset(result.uri), by="row")["c"].to_pylist()) == (1, [3, 4])


def test_two_paths_may_give_their_files_one_name(tmp_path):
    paths = [str(write(tmp_path / name / "part", {"row": [n]}).parent) for n, name in enumerate("abc")]
    for count in (1, 2, 3):
        spec = spec_for(tmp_path, ROW, source=paths[:count])
        assert (build_inline(spec).accounts.stored, build_inline(spec).built) == (count, False)


def test_a_file_whose_header_lacks_a_column_is_named(tmp_path):
    add(tmp_path, "a.csv", "c,z\nq,x\n")
    add(tmp_path, "b.csv", "s,c\nt,b\n")
    [note] = build_inline(spec_for(tmp_path, {"c": {"type": "category", "columns": ["c", "z"]}})).notes
    assert "b.csv has no column `z`: its header is `s`" in note


def test_a_loader_state_of_a_version_that_was_cleaned_away_says_so(tmp_path):
    write(tmp_path / "raw" / "a", {"row": [1, 2]})
    spec = spec_for(tmp_path, ROW)
    state = etl.Dataset(build_inline(spec).uri).batches(batch_size=1).state_dict()
    write(tmp_path / "raw" / "b", {"row": [3]})
    etl.clean(build_inline(spec).uri, keep=1, grace="0s")
    with pytest.raises(etl.InputError, match="Version 1 is no longer there"):
        etl.Dataset(spec["output"]).batches(batch_size=1).load_state_dict(state)

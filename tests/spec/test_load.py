import pytest

import etl
from etl.spec.load import load_spec
from tests.tables import write

SPEC = """\
source:
  path: raw
output: out
split:
  fractions: {train: 0.9, validation: 0.1}
features:
  dense:
    type: number
    columns: ["x*"]
    scale: standard
  größe: {type: category, column: c}
"""

ERRORS = [
    ("scale: standard", "scaler: standard", 10, "unknown option `scaler` for type number. Did you mean `scale`?"),
    ("scale: standard", "scale: standart", 10, "`scale` cannot be `standart`. Did you mean `standard`?"),
    ("scale: standard", "missing: zero", 10, "Choose from `mean`, `median`, `keep`, `drop`. A number is allowed too."),
    ("scale: standard", "clip: [2, 1]", 10, "the lower bound 2 is above the upper bound 1"),
    ("scale: standard", "clip: [2]", 10, "`clip`: the list is too short"),
    ("scale: standard", "column: c", 7, "give either `column: x` or `columns: [x, y]`"),
    ("scale: standard", "type: copy", 10, 'found duplicate key "type"'),
    ("    scale", "\tscale", 10, "spaces, not tabs"),
    ("type: number", "type: numeric", 8, "unknown feature type `numeric`. Did you mean `number`?"),
    ("    type: number\n", "", 7, "feature `dense` needs a `type`. Choose from `number`, `category`"),
    ('["x*"]', "x1", 9, "`columns`: expected a list, such as [a, b], but found `x1`"),
    ('["x*"]', "[]", 9, "`columns` is empty"),
    ('["x*"]', "[[x1]]", 9, "`columns`: expected text, but found a list"),
    ('["x*"]', "[*1]", 9, "Put a pattern that starts with * in quotes"),
    ('["x*"]', '["x*"', 10, "The cause may be on line 9"),
    ("column: c}", "column: c, min_count: 0}", 11, "`min_count`: expected greater than 0, but found `0`"),
    ("column: c}", "column: c, min_count: true}", 11, "expected a number, not `true`"),
    ("output: out", "ouptut: out", 3, "unknown option `ouptut`. Did you mean `output`?"),
    ("output: out", "seed: 1", 1, "`output` is missing"),
    ("output: out", "output: !include x", 3, "YAML tags such as `!include` mean nothing"),
    ("path: raw", "path: raw\n  fromat: parquet", 3, "unknown option `fromat` in `source`. Did you mean `format`?"),
    ("path: raw", "path: raw\n  format: parkay", 3, "unknown format `parkay`"),
    ("path: raw", "path: {test: raw}", 2, "one split must be named `train`"),
    ("path: raw", "path: {train: raw, validation: b}", 4, "`validation` already has a source of its own"),
    ("path: raw", "path: []", 2, "is empty"),
    ("fractions:", "fraction:", 5, "unknown option `fraction` in `split`. Did you mean `fractions`?"),
    ("0.9", "0.8", 5, "the fractions add up to 0.9, not 1"),
    ("validation:", "../up:", 5, "the split name `../up` becomes a folder"),
    ("features:", "bucket: {feature: dens}\nfeatures:", 6, "there is no feature `dens`. Did you mean `dense`?"),
    # These show only against the data.
    ('"x*"', "x1, X2", 9, "feature `dense`: the source has no column `X2`. Did you mean `x2`?"),
    ('"x*"', "c", 9, "not numbers. Use `type: category`"),
    ("column: c}", "columns: [c, items]}", 11, "`items` gives lists, which need a feature of their own"),
    ("features:", "  by: user\nfeatures:", 6, "the source has no column `user`"),
    ("features:", "bucket: {feature: dense}\nfeatures:", 6, "feature `dense` has no length that varies"),
    ("  dense:", "  a: {type: copy, column: items}\n  a_length:", 8, "`a_length` is the batch key for the lengths"),
]


@pytest.mark.parametrize(("old", "new", "line", "message"), ERRORS, ids=[error[1] for error in ERRORS])
def test_an_error_gets_one_message_with_its_line(tmp_path, old, new, line, message):
    write(tmp_path / "raw" / "a", {"x1": [1], "x2": [2], "c": ["a"], "items": [[1]]})
    (tmp_path / "spec.yaml").write_text(SPEC.replace(old, new))
    with pytest.raises(etl.SpecError) as caught:
        etl.build(tmp_path / "spec.yaml")
    [found] = str(caught.value).splitlines()
    assert found.startswith(f"{tmp_path}/spec.yaml:{line}: ")
    assert message in found
    assert not (tmp_path / "out").exists()


def test_all_errors_come_at_once_in_order(tmp_path):
    (tmp_path / "a.yaml").write_text(SPEC.replace("0.9", "2").replace("scale", "skale").replace("column: c", "col: c"))
    with pytest.raises(etl.SpecError) as caught:
        load_spec(tmp_path / "a.yaml")
    assert [line.split(":")[1] for line in str(caught.value).splitlines()] == ["5", "10", "11"]


def test_a_fault_in_a_dict_names_the_key():
    with pytest.raises(etl.SpecError, match=r"^spec.features.a.colum: unknown option `colum` for type label. Did"):
        load_spec({"source": "a", "output": "b", "features": {"a": {"type": "label", "colum": "y"}}})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_any_editor_can_save_it(tmp_path, encoding, line_end):
    (tmp_path / "clean.yaml").write_text(SPEC)
    (tmp_path / "saved.yaml").write_bytes(SPEC.replace("\n", line_end).encode(encoding))
    assert load_spec(tmp_path / "saved.yaml").spec == load_spec(tmp_path / "clean.yaml").spec


def test_paths_start_at_the_spec_and_overrides_at_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs" / "a.yaml").write_text(SPEC.replace("raw", "[../raw/, 2024-01-01, 's3://b/k/']"))
    monkeypatch.chdir(tmp_path)
    spec = load_spec("specs/a.yaml").spec
    assert spec.source.path == {"train": (f"{tmp_path}/raw", f"{tmp_path}/specs/2024-01-01", "s3://b/k")}
    assert spec.output == f"{tmp_path}/specs/out"
    spec = load_spec("specs/a.yaml", source="here", output="there").spec
    assert (spec.source.path, spec.output) == ({"train": (f"{tmp_path}/here",)}, f"{tmp_path}/there")


def test_names_that_look_like_numbers_keep_their_spelling(tmp_path):
    (tmp_path / "a.yaml").write_text(SPEC.replace("raw", "007").replace('"x*"', "2020, 01, 1.50, 1e3"))
    spec = load_spec(tmp_path / "a.yaml").spec
    assert spec.source.path["train"] == (f"{tmp_path}/007",)
    assert spec.features["dense"].columns == ("2020", "01", "1.50", "1e3")


def test_anchors_and_merges_work(tmp_path):
    (tmp_path / "a.yaml").write_text(SPEC.replace("dense:", "dense: &d") + "  more: {<<: *d, scale: none}\n")
    more = load_spec(tmp_path / "a.yaml").spec.features["more"]
    assert (more.columns, more.scale) == (("x*",), "none")


@pytest.mark.parametrize(
    ("content", "message"), [(None, "no such spec file"), (b"", "has no keys"), (b"PAR1\0\0\x15", "not a text file")]
)
def test_what_is_no_spec_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(etl.SpecError, match=message):
        load_spec(tmp_path / "a.yaml")

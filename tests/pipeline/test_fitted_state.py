"""Over many builds the fitted state stays fit for the rows. The oracles are the source's rows, and a fresh build."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored, write

SPLIT = {"by": "row", "fractions": {"train": 0.7, "test": 0.3}}


class Nights:
    """A source with a file a night, and its dataset."""

    def __init__(self, folder, features, **keys):
        self.folder, self.features, self.keys, self.rows = folder, ROW | features, keys, 0

    def add(self, night, *, drop=(), **columns):
        count = len(next(iter(columns.values())))
        write(self.folder / "raw" / f"{night:03}", {"row": range(self.rows, self.rows + count), **columns})
        self.rows += count
        for old in drop:
            (self.folder / "raw" / f"{old:03}").unlink(missing_ok=True)
        return self.build()

    def build(self, output="out", **keys):
        spec = spec_for(self.folder, self.features, output=output, **self.keys | keys)
        self.result = build_inline(spec, allow_shrink=True)
        return etl.Dataset(self.result.uri)

    def source(self, rows):
        table = pq.read_table(self.folder / "raw").sort_by("row")
        return table.take(table["row"].to_numpy().searchsorted(rows))

    def checked(self, data):
        """By split, the source's rows and their batch, having checked that it equals `transform`."""
        found = {}
        for split in filter(data.rows, data.splits):
            [batch] = data.batches(split, batch_size=1 << 20, shuffle=False)
            rows = self.source(batch["row"])
            np.testing.assert_equal(data.transform(rows), batch)
            found[split] = rows, batch
        return found


def category(**options):
    return {"type": "category", "column": "c", **options}


def test_a_value_that_reaches_min_count_late_gets_its_id_in_every_row(tmp_path):
    nights = Nights(tmp_path, {"c": category(min_count=5)})
    for night in range(3):
        data = nights.add(night, c=[f"i{n % 20}" for n in range(40)] + ["hit"] * 10)
        [(_, batch)] = nights.checked(data).values()
        assert ((batch["c"] == 2).sum(), data.vocabulary("c")[3]) == ([40, 80, 0][night], "hit")
    assert [(ids.added, ids.retired) for ids in data.manifest.changes.ids] == [(20, 0)]


def test_a_few_rows_wait_for_an_id_and_then_only_the_segments_in_the_way_are_encoded(tmp_path):
    nights = Nights(tmp_path, {"c": category(min_count=2)})
    nights.add(0, c=["a"] * 500 + ["first"])
    nights.add(1, c=["a"] * 100 + ["second"])
    nights.add(2, c=["a"] * 100)
    data = nights.add(3, c=["first", "second", "new", "new"])
    assert (data.vocabulary("c")[3:], nights.result.segments_kept) == (["a", "new"], 3)
    data = nights.add(4, c=["second"] * 20)
    assert (data.vocabulary("c")[3:], nights.result.records_read) == (["a", "new", "second"], 101 + 4 + 20)
    nights.checked(data)


def test_a_value_of_the_held_out_rows_counts_as_held(tmp_path):
    split = {"column": "part", "values": {"train": ["train"], "test": ["test"]}}
    nights = Nights(tmp_path, {"c": category(), "y": {"type": "label", "column": "y"}}, split=split)
    nights.add(0, c=["a", "b", "a"], y=["x", "x", "z"], part=["train", "test", "test"])
    data = nights.add(1, c=["b"], y=["z"], part=["train"])
    assert stored(data, "test", "row").to_pydict() == {"row": [1, 2], "c": [4, 3], "y": [0, 1]}
    # Without a training row the label is refused, as in a fresh build, and it comes back with its id.
    data = nights.add(2, c=["a"], y=["w"], part=["train"], drop=[1])
    assert (stored(data, "test")["row"].to_pylist(), data.rejected) == ([1], nights.build("fresh").rejected)
    with pytest.raises(etl.InputError, match="unseen label"):
        data.transform({"c": "a", "y": "z"})
    data = nights.add(3, c=["a"], y=["z"], part=["train"])
    assert (stored(data, "test", "row")["y"].to_pylist(), data.vocabulary("y")) == ([0, 1], ["x", "z", "w"])


@pytest.mark.parametrize("options", [{}, {"oov_buckets": 7}, {"encoding": "one_hot"}])
def test_the_longest_unused_id_goes_first_and_an_older_model_is_not_misled(tmp_path, options):
    nights = Nights(tmp_path, {"c": category(max_size=4, **options)})
    nights.add(0, c=["a", "a", "a", "b", "b", "c"])
    nights.add(1, c=["a", "c"], drop=[0])
    old = nights.add(2, c=["c", "d"], drop=[1])
    first = old.vocabulary("c").index("a")
    assert (old.vocabulary("c")[first:], old.frequencies("c")[first:].tolist()) == (list("abcd"), [0, 0, 1, 1])
    data = nights.add(3, c=["e"])
    assert (data.vocabulary("c")[first:], data.retired("c")) == (list("aecd"), {first + 1: "b"})
    data = nights.add(4, c=["f", "f", "g"])
    assert (data.vocabulary("c")[first:], data.retired("c")) == (list("fecd"), {first: "a"})
    assert (data.retired("c", since=3), data.retired("c", since=5)) == ({first: "a", first + 1: "b"}, {})

    for version in (1, 3):
        then, older = etl.Dataset(data.uri, version), etl.Dataset(data.uri, vocabulary_version=version)
        assert (older.vocabulary("c"), older.features["c"]) == (then.vocabulary("c"), then.features["c"])
        [(rows, batch)] = nights.checked(older).values()
        np.testing.assert_equal(batch, then.transform(rows))
    data = nights.add(5, c=["h", "c", "d", "f", "f"], drop=[2, 3, 4])
    assert etl.Dataset(data.uri, vocabulary_version=3).vocabulary("c")[first:] == ["a", None, "c", "d"]


def test_a_full_vocabulary_says_when_commoner_values_find_no_room(tmp_path):
    nights = Nights(tmp_path, {"c": category(max_size=1)})
    nights.add(0, c=["a"])
    assert nights.add(1, c=["b"] * 9).vocabulary("c")[3:] == ["a"]
    assert any("cover 1 training values" in note and "cover 9" in note for note in nights.result.notes)


def test_frequencies_are_those_of_a_fresh_build(tmp_path):
    nights = Nights(tmp_path, {"c": category(encoding="frequency")})
    nights.add(0, c=["a", "b"])
    data = nights.add(1, c=["b", "c", None])
    assert stored(data, by="row")["c"].to_pylist() == pytest.approx([0.2, 0.4, 0.4, 0.2, 0.2])
    assert etl.Dataset(data.uri, vocabulary_version=1).transform({"c": "b"})["c"] == pytest.approx(0.4)


def test_characters_outgrow_a_byte(tmp_path):
    nights = Nights(tmp_path, {"t": {"type": "text", "column": "t", "tokenizer": "characters"}})
    nights.add(0, t=["abc"])
    data = nights.add(1, t=[text := "".join(map(chr, range(0x4E00, 0x4E00 + 300)))])
    assert [data.decode("t", ids) for ids in stored(data, by="row")["t"].to_pylist()] == ["abc", text]


@pytest.mark.parametrize(
    "feature",
    [
        {"type": "number"},
        {"type": "number", "scale": "quantile"},
        {"type": "number", "transform": "yeo-johnson"},
        {"type": "bins"},
        {"type": "date", "unit": "s", "parts": ["timestamp"], "encoding": "number"},
    ],
    ids=lambda feature: "-".join(map(str, feature.values())),
)
def test_a_scaler_stays_until_the_mean_has_moved_by_a_deviation(tmp_path, feature):
    nights, x = Nights(tmp_path, {"x": feature | {"column": "x"}}), np.linspace(-10, 10, 50) * 3**0.5 + 100
    first = nights.add(0, x=x).features["x"].statistics
    assert nights.add(1, x=x + 16).features["x"].statistics == first
    assert nights.result.segments_kept == 1
    data = nights.add(2, x=x + 20)
    assert any("the mean of `x` has moved from 100 to 112" in note for note in nights.result.notes)
    fresh = nights.build("fresh")
    np.testing.assert_allclose(*(np.array(stored(own, by="row")["x"].to_pylist()) for own in (data, fresh)), atol=1e-5)
    nights.checked(data)


def test_what_is_not_scaled_or_is_frozen_is_never_encoded_again(tmp_path):
    features = {
        "bins": {"type": "bins", "column": "x", "edges": [5]},
        "raw": {"type": "target", "column": "x", "scale": "none"},
    }
    nights = Nights(tmp_path / "a", features)
    nights.add(0, x=[1, 2])
    assert (nights.add(1, x=[100, 200]).manifest.changes.refitted, nights.result.segments_kept) == ({}, 1)

    features = {"x": {"type": "number", "column": "x"}, "c": category(), "f": category(encoding="frequency")}
    nights = Nights(tmp_path / "b", features, update="freeze")
    first = nights.add(0, x=[1, 2], c=["a", "b"])
    assert (nights.add(1, x=[100], c=["c"]).manifest.fit, nights.result.segments_kept) == (first.manifest.fit, 1)
    # What arrived meanwhile is made up for by the next build that extends.
    nights.keys = {}
    data = nights.add(2, x=[3], c=["a"])
    assert data.vocabulary("c")[3:] == ["a", "b", "c"]
    nights.checked(data)


def test_a_column_that_was_empty_or_constant_is_fitted_when_it_varies(tmp_path):
    nights = Nights(tmp_path, {"x": {"type": "number", "column": "x"}, "z": {"type": "number", "column": "z"}})
    nights.add(0, x=pa.nulls(2, pa.float64()), z=[5.0, 5.0])
    data = nights.add(1, x=[10.0, 30.0], z=[4.0, 6.0])
    assert set(data.manifest.changes.refitted) == {"x", "z"}
    assert stored(data, by="row")["x"].to_pylist() == [0, 0, -1, 1]


@pytest.mark.parametrize(
    ("seed", "count"), [(0, 8), *(pytest.param(seed, 20, marks=pytest.mark.slow) for seed in (1, 2))]
)
def test_a_rolling_window_of_changing_items_keeps_every_promise(tmp_path, seed, count):
    random, window, min_count, max_size = np.random.default_rng(seed), 4, 1 + seed % 3, 150
    limits = {"min_count": min_count, "max_size": max_size}
    features = {
        "c": category(**limits),
        "item": category(shared="items", **limits),
        "seen": category(shared="items", column="seen", **limits),
    }
    nights, before = Nights(tmp_path, features, split=SPLIT), {}
    for night in range(count):
        items = (night * 12 + random.geometric(0.12, (400, 3))).tolist()
        columns = {"c": [row[0] for row in items], "seen": [row[1:] for row in items]}
        data = nights.add(night, drop=[night - window], **columns)
        found = nights.checked(data)
        for name, reads in {"c": ["c"], "item": ["c", "seen"]}.items():
            values = {
                split: np.concatenate([np.ravel(rows[n].to_pylist()) for n in reads])
                for split, (rows, _) in found.items()
            }
            counts, in_use = Counter(values["train"].tolist()), set(np.concatenate(list(values.values())).tolist())
            ids = {int(value): n for n, value in enumerate(data.vocabulary(name)) if value is not None}
            earlier = before.get(name, {})
            assert data.frequencies(name)[3:].tolist() == [counts[value] for value in ids]
            assert all(ids[value] == earlier[value] for value in in_use & earlier.keys())
            lost = {n: value for value, n in earlier.items() if ids.get(value) != n}
            assert lost == {n: int(value) for n, value in data.retired(name).items()}
            assert not lost or len(ids) == max_size
            waiting = [value for value in counts if counts[value] >= min_count and value not in ids]
            for rows in (found["train"][0], pa.concat_tables(rows for rows, _ in found.values())):
                assert all(np.isin(rows[column].to_pylist(), waiting).mean() <= 0.01 for column in reads)
            before[name] = ids

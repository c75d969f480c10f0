"""Every encoder against an oracle, and the suite that they all share. One dataset holds them all."""

import json
import math
import zoneinfo
from collections import Counter
from datetime import UTC, datetime, timedelta
from functools import reduce

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import preprocessing as sk
from sklearn.utils import murmurhash3_32

import etl
from etl.features.base import Fitted
from etl.features.ledger import Ledger
from etl.features.registry import FEATURES as TYPES
from etl.vocabulary.hashing import hash_buckets
from tests.tables import ROW, build, rejected

ROWS = 3000
PARIS = zoneinfo.ZoneInfo("Europe/Paris")
FEATURES = {
    "clipped": {"type": "number", "column": "skewed", "clip_quantiles": [0.05, 0.9]},
    "flagged": {"type": "number", "columns": ["gappy", "skewed"], "missing": 0, "indicator": True},
    "normal": {"type": "number", "column": "skewed", "scale": "quantile_normal"},
    "yeo": {"type": "number", "columns": ["signed", "skewed"], "transform": "yeo-johnson"},
    "box": {"type": "number", "column": "skewed", "transform": "box-cox", "scale": "robust"},
    "target": {"type": "target", "column": "skewed", "transform": "log1p"},
    "deciles": {"type": "bins", "columns": ["signed", "gappy"]},
    "even": {"type": "bins", "column": "signed", "count": 4, "strategy": "uniform", "encoding": "one_hot"},
    "fixed": {"type": "bins", "column": "code", "edges": [3, 10]},
    "hot": {"type": "category", "columns": ["word", "code"], "encoding": "one_hot", "min_count": 3},
    "hashed": {"type": "hash", "columns": ["word", "code"], "buckets": 97, "seed": 7},
    "top": {"type": "category", "column": "word", "max_size": 10, "oov_buckets": 5},
    "pair": {"type": "category", "columns": ["word", "other"], "shared": "words"},
    "history": {"type": "category", "column": "words", "shared": "words", "max_length": 3, "keep": "last"},
    "crossed": {"type": "cross", "columns": ["word", "other"], "min_count": 2},
    "crushed": {"type": "cross", "columns": ["word", "code"], "buckets": 50},
    "share": {"type": "category", "columns": ["word", "code"], "encoding": "frequency"},
    "tags": {"type": "category", "column": "piped", "separator": "|", "encoding": "multi_hot"},
    "bag": {"type": "hash", "column": "words", "buckets": 11},
    "vector": {"type": "vector", "column": "embedding", "size": 3, "scale": "standard", "missing": "zeros"},
    "unit": {"type": "vector", "column": "embedding", "size": 3, "scale": "unit", "missing": "zeros"},
    "cycles": {"type": "date", "column": "at", "parts": ["hour", "weekday"], "timezone": "Europe/Paris"},
    "parts": {"type": "date", "column": "at", "parts": ["month", "day", "week", "minute"], "encoding": "id"},
    "age": {"type": "date", "column": "at", "parts": ["timestamp", "year"], "encoding": "number"},
    "label": {"type": "label", "column": "class"},
}


@pytest.fixture(scope="module")
def table():
    chance = np.random.default_rng(1)

    def words(count):
        return [f"w{n}" for n in chance.zipf(1.4, count) % 400]

    def gaps(values, share=0.1):
        return [None if chance.random() < share else value for value in values]

    lists = [words(n) for n in chance.integers(0, 6, ROWS)]
    start = datetime(2023, 1, 1, tzinfo=UTC)
    return pa.table(
        {
            "row": np.arange(ROWS),
            "skewed": chance.lognormal(1, 0.8, ROWS),
            "signed": chance.gamma(2, 3, ROWS) - 4,
            "gappy": gaps(chance.normal(size=ROWS)),
            "code": gaps(chance.integers(0, 20, ROWS).tolist()),
            "word": gaps(words(ROWS)),
            "other": words(ROWS),
            "words": gaps(lists),
            "piped": [" | ".join(own) for own in lists],
            "embedding": gaps(chance.normal(2, 3, (ROWS, 3)).astype(np.float32).tolist()),
            "at": gaps(start + timedelta(seconds=int(n)) for n in chance.integers(0, 7e7, ROWS)),
            "class": chance.choice(["no", "yes", "maybe"], ROWS, p=[0.7, 0.2, 0.1]),
        }
    )


@pytest.fixture(scope="module")
def data(tmp_path_factory, table):
    split = {"fractions": {"train": 0.8, "test": 0.2}}
    return build(tmp_path_factory.mktemp("all"), ROW | FEATURES, table[:1000], table[1000:], split=split)


@pytest.fixture(scope="module")
def seen(data, table):
    """All stored rows as a batch, in the source's order; the source's columns as lists; and the training rows."""
    batches = [next(iter(data.batches(split, batch_size=ROWS))) for split in data.splits]
    order = np.argsort(np.concatenate([batch["row"] for batch in batches]))
    entries = {key: np.concatenate([batch[key] for batch in batches])[order] for key in batches[0]}
    return entries, table.to_pydict(), np.sort(batches[0]["row"])


def numbers(raw, *names):
    return np.array([raw[name] for name in names], np.float64).T


def hashed(text, buckets, seed=0):
    return murmurhash3_32(str(text), seed, positive=True) % buckets


def test_numbers_equal_scikit_learns(seen):
    batch, raw, train = seen
    skewed, both = numbers(raw, "skewed"), numbers(raw, "signed", "skewed")

    def fitted(scaler, values):
        return scaler.fit(values[train]).transform(values)

    expected = {
        "clipped": fitted(sk.StandardScaler(), skewed.clip(*np.quantile(skewed[train], [0.05, 0.9]))),
        "flagged": fitted(sk.StandardScaler(), np.nan_to_num(numbers(raw, "gappy", "skewed"))),
        "flagged_missing": np.isnan(numbers(raw, "gappy", "skewed")),
        "yeo": fitted(sk.PowerTransformer(), both),
        "box": fitted(sk.RobustScaler(), fitted(sk.PowerTransformer("box-cox", standardize=False), skewed)),
        "target": fitted(sk.StandardScaler(), np.log1p(skewed)),
    }
    for name, values in expected.items():
        assert batch[name].dtype == np.float32
        np.testing.assert_allclose(batch[name].reshape(ROWS, -1), values, atol=2e-6, err_msg=name)
    normal = fitted(sk.QuantileTransformer(output_distribution="normal", subsample=None), skewed)
    np.testing.assert_allclose(batch["normal"], normal[:, 0], atol=2e-6)


def test_bins_equal_scikit_learns(seen, data):
    batch, raw, train = seen
    for j, column in enumerate(numbers(raw, "signed", "gappy").T):
        present = ~np.isnan(column)
        cutter = sk.KBinsDiscretizer(10, encode="ordinal", quantile_method="linear")
        cutter.fit(column[train][present[train], None])
        # Where an edge falls on a value, rounding decides its side.
        clear = present & (np.abs(column[:, None] - cutter.bin_edges_[0][1:-1]).min(axis=1) > 1e-12)
        assert (batch["deciles"][clear, j] == 2 + cutter.transform(column[clear, None])[:, 0]).all()
        assert (batch["deciles"][~present, j] == 1).all()
    signed = numbers(raw, "signed")
    even = sk.KBinsDiscretizer(4, encode="onehot-dense", strategy="uniform").fit(signed[train]).transform(signed)
    assert (batch["even"] == np.column_stack([np.zeros(ROWS), even])).all()
    assert batch["fixed"].tolist() == [1 if n is None else 2 + (n >= 3) + (n >= 10) for n in raw["code"]]
    assert (data.features["deciles"].cardinalities, data.features["even"].shape) == ([12, 12], (5,))


def ranked(values, least=1):
    counts = Counter(value for value in values if value is not None)
    return [value for value in sorted(counts, key=lambda value: (-counts[value], value)) if counts[value] >= least]


def ids(values, vocabulary):
    known = {value: n for n, value in enumerate(vocabulary, 3)}
    return [1 if value is None else known.get(value, 2) for value in values]


def test_categories_equal_plain_references(seen, data):
    batch, raw, train = seen
    trained = {name: [values[row] for row in train] for name, values in raw.items()}
    hot = []
    for j, name in enumerate(["word", "code"]):
        vocabulary, counts = ranked(trained[name], 3), Counter(trained[name])
        hot.append(np.eye(len(vocabulary) + 3)[ids(raw[name], vocabulary), 1:])
        assert batch["hashed"][:, j].tolist() == [1 if v is None else 2 + hashed(v, 97, 7) for v in raw[name]]
        np.testing.assert_allclose(batch["share"][:, j], [counts[v] / len(train) for v in raw[name]], rtol=1e-6)
    assert (batch["hot"] == np.hstack(hot)).all()
    top = ranked(trained["word"])[:10]
    assert batch["top"].tolist() == [
        1 if v is None else 7 + top.index(v) if v in top else 2 + hashed(v, 5) for v in raw["word"]
    ]

    def spelled(*columns):
        rows = zip(*(raw[name] for name in columns), strict=True)
        return [json.dumps([v if v is None else str(v) for v in row], separators=(",", ":")) for row in rows]

    pairs = spelled("word", "other")
    assert batch["crossed"].tolist() == ids(pairs, ranked([pairs[row] for row in train], 2))
    assert batch["crushed"].tolist() == [2 + hashed(pair, 50) for pair in spelled("word", "code")]
    a_b, b_a = data.transform([{"word": "w1", "other": "w2"}, {"word": "w2", "other": "w1"}])["crossed"]
    assert 2 < a_b != b_a > 2


def test_lists_equal_plain_references_and_share_a_vocabulary(seen, data):
    batch, raw, train = seen
    last = [(own or [])[-3:] for own in raw["words"]]
    shared = ranked(value for row in train for value in (raw["word"][row], raw["other"][row], *last[row]))
    assert data.vocabulary("pair")[3:] == data.vocabulary("history")[3:] == shared
    assert batch["pair"].T.tolist() == [ids(raw["word"], shared), ids(raw["other"], shared)]
    assert batch["history"].tolist() == [ids(own, shared) + [0] * (3 - len(own)) for own in last]
    assert batch["history_length"].tolist() == list(map(len, last))
    assert batch["bag"].tolist() == [([2 + hashed(v, 11) for v in own or []] + [0] * 5)[:5] for own in raw["words"]]
    tags = [text.replace("|", "").split() for text in raw["piped"]]
    known = ranked(tag for row in train for tag in tags[row])
    expected = sk.MultiLabelBinarizer(classes=range(1, len(known) + 3)).fit_transform([ids(own, known) for own in tags])
    assert (batch["tags"] == expected).all()
    assert "tags_length" not in batch


def test_vectors_equal_scikit_learns(seen):
    batch, raw, train = seen
    vectors = np.array([own or [np.nan] * 3 for own in raw["embedding"]])
    np.testing.assert_allclose(
        batch["vector"], np.nan_to_num(sk.StandardScaler().fit(vectors[train]).transform(vectors)), atol=1e-6
    )
    np.testing.assert_allclose(batch["unit"], sk.normalize(np.nan_to_num(vectors)), atol=1e-6)


def test_dates_equal_pythons(seen):
    batch, raw, train = seen
    for at, cycles, parts in zip(raw["at"], batch["cycles"], batch["parts"], strict=True):
        if at is None:
            assert (cycles.tolist(), parts.tolist()) == ([0] * 4, [1] * 4)
            continue
        local = at.astimezone(PARIS)
        turns = [local.hour / 24, local.weekday() / 7]
        assert cycles == pytest.approx([f(2 * math.pi * t) for t in turns for f in (math.sin, math.cos)], abs=1e-6)
        assert parts.tolist() == [at.month + 1, at.day + 1, at.isocalendar().week + 1, at.minute + 2]
    values = np.array([[at.timestamp(), at.year] if at else [np.nan] * 2 for at in raw["at"]])
    np.testing.assert_allclose(
        batch["age"], np.nan_to_num(sk.StandardScaler().fit(values[train]).transform(values)), atol=1e-6
    )


@pytest.mark.parametrize("name", FEATURES)
def test_transform_equals_the_shards_before_and_after_saving(seen, data, table, name, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "fitted"
    data.save_fitted(folder)
    for fitted in (data, etl.Preprocessor(folder)):
        for rows in (table, table[:300].to_pylist()):
            for key, values in fitted.transform(rows, features=[name]).items():
                stored = seen[0][key][: len(rows)]
                assert (values.dtype, values.tobytes()) == (stored.dtype, stored.tobytes()), key
        assert fitted.features[name] == data.features[name]


@pytest.mark.parametrize("name", FEATURES)
def test_the_order_of_merging_matters_only_to_rounding(table, name):
    feature = TYPES.get(FEATURES[name]["type"])(**FEATURES[name])
    rows = table.select(feature.inputs(table.column_names)).combine_chunks().to_batches()[0]
    encoder = feature.encoder(name, rows.schema, {})
    prepared = encoder.prepare(rows, Ledger(ROWS))
    # A row is prepared alike whatever its neighbours.
    assert encoder.prepare(rows[7:20], Ledger(13)).to_string() == prepared[7:20].to_string()
    parts = [
        encoder.summarize(prepared[start:stop]) for start, stop in [(0, 1), (1, 1), (1, 900), (900, 950), (950, ROWS)]
    ]
    whole = Fitted(encoder.fit(encoder.summarize(prepared))).arrays
    for seed in range(4):
        shuffled = [parts[n] for n in np.random.default_rng(seed).permutation(len(parts))]
        for key, values in Fitted(encoder.fit(reduce(encoder.merge, shuffled))).arrays.items():
            np.testing.assert_allclose(
                np.hstack([values]), np.hstack([whole[key]]), rtol=1e-12, atol=1e-12, err_msg=key
            )


def test_ids_and_targets_decode_back(seen, data):
    batch, raw, train = seen
    assert data.decode("label", batch["label"]) == raw["class"]
    assert data.decode("pair", batch["pair"][train]) == [[raw["word"][row], raw["other"][row]] for row in train]
    assert data.decode("history", [[3, 0]]) == [[data.vocabulary("history")[3], None]]
    for name in ("target", "box", "normal"):
        np.testing.assert_allclose(
            data.decode(name, batch[name][train]),
            np.take(raw["skewed"], train),
            rtol=1e-3 if name == "normal" else 1e-5,
        )
    np.testing.assert_allclose(data.decode("yeo", batch["yeo"]), numbers(raw, "signed", "skewed"), rtol=1e-4, atol=1e-5)
    with pytest.raises(etl.InputError, match="keeps too little"):
        data.decode("hashed", batch["hashed"])
    with pytest.raises(etl.InputError, match="has the ids 0 to 2"):
        data.decode("label", [3])


def test_class_weights_and_embedding_sizes(seen, data):
    from sklearn.utils.class_weight import compute_class_weight

    labels = np.take(seen[1]["class"], seen[2])
    expected = compute_class_weight("balanced", classes=np.unique(labels), y=labels)
    np.testing.assert_allclose(data.class_weights("label"), expected, rtol=1e-6)
    assert data.features["hashed"].embedding_sizes == [21, 21]


@given(st.lists(st.text(max_size=12), min_size=1), st.integers(0, 2**32 - 1))
def test_the_hash_is_murmur3(texts, seed):
    assert hash_buckets(pa.array(texts), 2**31 - 3, seed).tolist() == [hashed(text, 2**31 - 3, seed) for text in texts]


def test_past_the_sketchs_capacity_the_stated_errors_hold():
    values = np.random.default_rng(0).lognormal(size=300_000)
    feature = TYPES.get("number")(type="number", column="x", clip_quantiles=(0.01, 0.99))
    encoder = feature.encoder("x", pa.schema({"x": pa.float64()}), {})
    state = encoder.fit(encoder.summarize(encoder.prepare(pa.record_batch({"x": values}), Ledger(len(values)))))
    state = {key: own[0] for key, own in state.items()}
    assert (
        np.abs(np.quantile(values, [0.01, 0.99]) - [state["low"], state["high"]]).max()
        <= state["quantile_error"] + 1e-12
    )
    clipped = values.clip(state["low"], state["high"])
    assert max(abs(clipped.mean() - state["mean"]), abs(clipped.std() - state["std"])) <= state["moment_error"] < 1e-3


@pytest.mark.parametrize(
    ("options", "value", "expected"),
    [
        ({"source_timezone": "Europe/Paris", "timezone": "UTC"}, "2024-07-01 12:00", (7, 1, 10)),
        ({"source_timezone": "Europe/Paris", "timezone": "UTC"}, datetime(2024, 10, 27, 2, 30), (10, 27, 0)),
        ({"timezone": "Asia/Tokyo"}, "2024-12-31T20:00:00-01:00", (1, 1, 6)),
        ({"timezone": "Asia/Tokyo"}, "Jan 5, 2024 3:04 PM", (1, 5, 15)),
        ({"day_first": True}, "01/02/2024", (2, 1, 0)),
        ({"unit": "ms"}, -1, (12, 31, 23)),
        ({"format": "%Y%m%d"}, 20240302, (3, 2, 0)),
        ({"format": "%Y%m%d"}, 20240231, "invalid date"),
        ({}, "2024-02-30", "invalid date"),
        ({}, "01/02/2024", "Set the feature's `day_first`"),
    ],
)
def test_dates_in_other_forms(options, value, expected):
    rows, ledger = pa.record_batch({"at": [value]}), Ledger(1)
    feature = TYPES.get("date")(type="date", column="at", parts=["month", "day", "hour"], encoding="id", **options)
    try:
        [[month, day, hour]] = feature.encoder("at", rows.schema, {}).prepare(rows, ledger).to_pylist()
        found = ledger.rejections[0].reason if ledger.rejections else (month - 1, day - 1, hour - 2)
    except etl.InputError as error:
        found = expected if expected in str(error) else error
    assert found == expected


def test_bad_lists_vectors_and_targets_are_rejected_with_their_reasons(tmp_path):
    rows = [
        ("[1, 2.5]", "['a', \"b\"]", 1.0),
        ("3 4", "b,c", 2.0),
        ("5,6", "[]", 3.0),
        ("1 2 3", "a", 1.0),
        ("0,5 1,5", "a", 1.0),
        (None, "a", 1.0),
        ("1 2", "['a', ['b']]", 1.0),
        ("1 2", "a", None),
    ]
    features = ROW | {
        "v": {"type": "vector", "column": "v", "size": 2},
        "l": {"type": "category", "column": "l", "separator": ","},
        "y": {"type": "target", "column": "y", "scale": "minmax"},
    }
    data = build(tmp_path, features, dict(zip("vly", zip(*rows, strict=True), strict=True), row=range(8)))
    reasons = ["wrong vector size", "invalid vector", "missing vector", "malformed list", "missing target"]
    assert [row["reason"] for row in rejected(data)] == reasons
    batch = next(iter(data.batches(batch_size=8)))
    order = batch["row"].argsort()
    assert batch["v"][order].tolist() == [[1, 2.5], [3, 4], [5, 6]]
    assert data.decode("l", batch["l"][order]) == [["a", "b"], ["b", "c"], [None, None]]
    assert batch["y"][order].tolist() == [0, 0.5, 1]

import json
import random
import shutil

import numpy as np
import pyarrow as pa
import pytest

import etl
from etl.curation import minhash
from etl.pipeline.dedup import matching
from etl.sources.parquet.format import Parquet
from etl.storage.inventory import named_files
from tests.curation.dedup import built, document, edited, kept, survivors, texts
from tests.tables import ROW, build_cramped, shard_bytes, snapshot, spec_for, write

NEAR = {"column": "text", "near": 0.75}


def jaccard(first, second):
    ours, theirs = ({tuple(words[at : at + 5]) for at in range(len(words) - 4)} for words in (first, second))
    return len(ours & theirs) / len(ours | theirs)


def pair(seed, similarity):
    """Two documents with a common beginning, whose similarity is as near to that asked for as their length allows."""
    length = random.Random(seed).choice([30, 80, 200])
    first, common = document(seed, length), 4 + round(2 * (length - 4) * similarity / (1 + similarity))
    return first, first[:common] + document(seed + 10**6, length - common)


@pytest.mark.parametrize("threshold", [0.5, 0.75, 0.9])
def test_pairs_of_known_similarity(tmp_path, threshold):
    pairs = [pair(seed, threshold + (0.1, -0.15)[seed % 2]) for seed in range(3000)]
    similarity = np.array([jaccard(*both) for both in pairs])
    files = {"a": texts(0, *(both[0] for both in pairs)), "b": texts(len(pairs), *(both[1] for both in pairs))}
    found = survivors(built(tmp_path, files, dedup=NEAR | {"near": threshold})[0])
    merged = np.array([found.pop(len(pairs) + number, None) == number for number in range(len(pairs))])
    above, below = similarity >= threshold + 0.1 - 1e-9, similarity <= threshold - 0.15
    assert min(above.sum(), below.sum()) > 400
    assert (merged[above].mean() >= 0.99, merged[below].sum(), found) == (True, 0, {})


def test_sketches_estimate_the_similarity_without_bias():
    pairs = [pair(seed, 0.6) for seed in range(2000)]
    first, second = (minhash.signatures(pa.array(map(" ".join, half)), 0.75, 5) for half in zip(*pairs, strict=True))
    bits = (first.sketches ^ second.sketches).view(np.uint8)
    agreeing = (((bits & 15) == 0).sum(axis=1) + ((bits >> 4) == 0).sum(axis=1)) / minhash.HASHES
    errors = (agreeing - 1 / 16) / (15 / 16) - [jaccard(*both) for both in pairs]
    assert abs(errors.mean()) < 0.003
    assert errors.std() < 0.035


def test_signatures_never_change():
    _, keys, sketches = minhash.signatures(pa.array(["One two, thr\u00e9e four five six \u4e2d\u6587"]), 0.75, 5)
    assert (minhash.VERSION, keys.shape, int(keys[0, 0]), int(sketches[0, -1])) == (
        1,
        (1, 15),
        0x5E221F4B7AC3FCC3,
        0x130C5A5BA245A419,
    )


def test_short_texts_are_duplicates_only_of_their_copies(tmp_path):
    short = ["Yes", "No", "yes", "2 + 2", "2 - 2", "2+2", "\U0001f600", "\U0001f622", "\U0001f600", "", "", None, None]
    sums = [f"What is {number} times {number + 1} plus three?" for number in range(3)]
    data, _ = built(tmp_path, {"a": {"row": list(range(16)), "text": [*short, *sums]}}, dedup=NEAR)
    assert survivors(data) == {2: 0, 5: 3, 8: 6}


def test_text_without_spaces_and_conversations(tmp_path):
    han = ["".join(chr(0x4E00 + int(word[1:])) for word in document(seed)) for seed in range(2)]
    chats = [[{"role": "user", "content": text}] for text in (han[0], han[1], han[0][:-2] + "\u3002")]
    assert survivors(built(tmp_path, {"a": {"row": [0, 1, 2], "text": chats}}, dedup=NEAR)[0]) == {2: 0}


def test_a_chain_of_edits_has_one_survivor(tmp_path, small_spans):
    words = document(0, 3000)
    versions = [words[start : start + 200] for start in range(0, 400, 10)]
    data, _ = built(tmp_path, {"a": texts(0, *versions)}, dedup=NEAR)
    assert survivors(data) == dict.fromkeys(range(1, 40), 0)
    assert [cluster.rows for cluster in data.manifest.duplicates.largest] == [40]


def test_a_full_bucket_still_finds_recent_rows():
    sketches = np.random.default_rng(0).integers(2**64, size=(2000, minhash.SKETCH_WORDS), dtype=np.uint64)
    sketches[1500], sketches[1999] = sketches[3], sketches[1900]
    matcher, places = minhash.Matcher(0.75), np.arange(2000, dtype=np.uint64)
    parts = [matcher.matches(np.ones(400, np.uint64), places[at:][:400], sketches[at:][:400]) for at in places[::400]]
    assert {int(a): int(b) for a, b in zip(places, np.concatenate(parts), strict=True) if a != b} == {
        1500: 3,
        1999: 1900,
    }


def test_a_later_build_reads_no_old_text_and_exchanges_few_old_signatures(tmp_path, small_spans, monkeypatch):
    old = [document(seed) for seed in range(40)]
    built(tmp_path, {"b": texts(0, *old, edited(old[5], 60))}, dedup=NEAR)
    read, staged, parquet_read, stage = [], [], Parquet.read, matching.Matching.stage
    monkeypatch.setattr(Parquet, "read", lambda self, file, *a: read.append(file.name) or parquet_read(self, file, *a))
    monkeypatch.setattr(matching.Matching, "stage", lambda *a: staged.extend(runs := stage(*a)) or runs)
    # The new file sorts first, and yet displaces nothing.
    data, result = built(
        tmp_path, {"a": texts(41, edited(old[7], 9), document(99), edited(old[5], 60, 90))}, dedup=NEAR
    )
    assert (set(read), result.segments_kept) == ({"a.parquet"}, 1)
    assert survivors(data) == {40: 5, 41: 7, 43: 5}
    assert sum(run.total_rows for run in staged) < 15 * 15


def test_a_copy_takes_the_place_of_a_survivor_that_leaves(tmp_path):
    one, other = document(1), document(2)
    built(tmp_path, {"a": texts(0, one)}, dedup=NEAR)
    built(tmp_path, {"b": texts(1, edited(one, 50), other, one)}, dedup=NEAR)
    assert kept(built(tmp_path, {"c": texts(4, other, document(3))}, dedup=NEAR)[0]) == [0, 2, 5]
    data, result = built(tmp_path, {"a": None}, dedup=NEAR)
    assert (kept(data), survivors(data), result.segments_kept) == ([1, 2, 5], {3: 1, 4: 2}, 1)


def families(seed, count):
    rng = random.Random(seed)
    return [
        edited(document(rng.randrange(count // 3)), *rng.sample(range(120), rng.randrange(4))) for _ in range(count)
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_appended_files_give_the_rows_and_lists_of_a_fresh_build(tmp_path, small_spans, stream):
    documents, rules = families(0, 90), [{"column": "text"}, NEAR]
    for first in range(0, 90, 30):
        files = {f"{first:02}": texts(first, *documents[first : first + 30])}
        later, _ = built(tmp_path, files, dedup=rules, options={"stream": stream})
    fresh, _ = built(tmp_path, dedup=rules, output="fresh")
    assert (kept(later), survivors(later), later.filtered) == (kept(fresh), survivors(fresh), fresh.filtered)
    assert later.manifest.duplicates.largest == fresh.manifest.duplicates.largest
    assert set(fresh.filtered) == {"duplicate text", "near duplicate text"}


def test_the_memory_changes_no_byte(tmp_path):
    copies = [document(10**7, 30)] * 3000
    write(tmp_path / "raw" / "a.parquet", texts(0, *families(1, 900), *copies))
    rules = [NEAR, {"column": "row", "keep": "last"}]
    small, large = (build_cramped(spec_for(tmp_path, ROW, output=str(n), dedup=rules), n << 20) for n in (1, 256))
    assert (shard_bytes(small), small.manifest.duplicates) == (shard_bytes(large), large.manifest.duplicates)
    assert small.manifest.duplicates.largest[0].rows == 3000


def test_lost_signatures_are_made_again_and_clean_keeps_the_others(tmp_path):
    data, _ = built(tmp_path, {"a": texts(0, document(1), document(1))}, dedup=NEAR)
    for path in (tmp_path / "out" / "inputs").glob("signatures-*"):
        path.unlink()
    built(tmp_path, {"b": texts(2, document(1), document(2))}, dedup=NEAR)
    etl.clean(data.uri, keep=1, grace="0s")
    on_disk = {f"{path.parent.name}/{path.name}" for path in (tmp_path / "out").glob("[fi]*/*")}
    newest = etl.Dataset(data.uri)
    listed = newest.manifest.duplicates.listed_files(newest.store)
    assert on_disk == {ref.path for ref in (*named_files(newest.manifest), *listed, *newest.fitted_state.files())}
    data, result = built(tmp_path, {"c": texts(4, document(2))}, dedup=NEAR)
    assert (survivors(data), result.segments_kept) == ({1: 0, 2: 0, 4: 3}, 1)
    before = snapshot(tmp_path / "out")
    assert (built(tmp_path, dedup=NEAR)[0].version, snapshot(tmp_path / "out")) == (3, before)


def test_examples_quote_only_text_that_the_dataset_may_hold(tmp_path):
    rows = texts(0, *[["public", "words"]] * 2, *[["private", "words"]] * 2) | {"consent": [True, True, False, False]}

    def quoted(features):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        data, _ = built(tmp_path, {"a": rows}, ROW | features, dedup=NEAR, filter="consent")
        [ref] = data.manifest.segments[0].examples
        return [example.get("text") for example in json.loads(data.store.read(ref.path))]

    assert quoted({"text": {"type": "copy", "column": "text"}}) == ["public words", None, None]
    assert quoted({"text": {"type": "hash", "column": "text", "buckets": 9}}) == [None, None, None]

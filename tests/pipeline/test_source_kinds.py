"""Several sources of clips, documents and conversations, each in the form that its own corpus has."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.errors import SpecError
from tests.audio.sounds import corpus, encoded, noise, rows_of, same, save
from tests.inline import build_inline
from tests.pipeline.corpora import built, changed, shards_by_source, two_sources, write_lines
from tests.servers import fresh_root
from tests.tables import ROW, stored, write
from tests.text.talks import random_talks, write_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return str(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def test_corpora_of_three_layouts_share_buckets_and_are_split_by_speaker(tmp_path):
    clips = {}
    for speaker in range(8):
        folder = tmp_path / "libri" / str(speaker) / "1"
        for n in range(2):
            clips[f"{speaker}-1-{n}"] = save(folder / f"{speaker}-1-{n}.flac", noise(0.1 + n / 10, len(clips)))
        (folder / f"{speaker}-1.trans.txt").write_text(f"{speaker}-1-0 A\n{speaker}-1-1 B\n")
    clips |= {f"n{n}": save(tmp_path / "nemo" / f"{n}.wav", noise(0.3, 100 + n)) for n in range(8)}
    rows = [{"audio_filepath": f"{n}.wav", "id": f"n{n}", "speaker": n, "text": "c"} for n in range(8)]
    sources = {
        "libri": {"path": str(tmp_path / "libri")},
        "nemo": {"path": write_lines(tmp_path / "nemo" / "m.json", rows), "derive": {"audio": "audio_filepath"}},
    }
    spec = {
        "sources": sources,
        "output": str(tmp_path / "out"),
        "split": {"fractions": {"train": 0.6, "test": 0.4}, "by": "speaker"},
        "bucket": {"feature": "audio", "count": 3},
        "features": {"audio": {"type": "audio", "column": "audio"}, "id": {"type": "copy", "column": "id"}},
    }
    first = built(spec)
    assert first.manifest.buckets.edges == (1600, 3200)

    clips |= {f"h{n}": noise(0.2, 200 + n) for n in range(8)}
    rows = [
        {"audio": {"bytes": encoded(clips[f"h{n}"]), "path": "x.wav"}, "id": f"h{n}", "speaker": n, "text": "d"}
        for n in range(8)
    ]
    spec = changed(spec, hub={"path": str(write(tmp_path / "hub.parquet", pa.Table.from_pylist(rows)))})
    assert build_inline(spec).records_read == 8
    for data in (etl.Dataset(spec["output"]), built(spec | {"output": str(tmp_path / "fresh")})):
        train, test = (rows_of(data, "id", split) for split in ("train", "test"))
        assert sorted([*train, *test]) == sorted(clips)
        assert all(same(row["audio"], clips[key]) for key, row in (train | test).items())
        speakers = [{key.lstrip("nh")[0] for key in split} for split in (train, test)]
        assert speakers[0].isdisjoint(speakers[1])
    assert same(data.transform({"audio_filepath": tmp_path / "nemo" / "3.wav"}, source="nemo")["audio"][0], clips["n3"])


@pytest.mark.slow
def test_a_changed_clip_rebuilds_only_its_source(tmp_path):
    sources = {name: str(corpus(tmp_path / name, [0.1, 0.2])[0]) for name in ("a", "b")}
    spec = {"sources": sources, "output": str(tmp_path / "out")}
    first = built(spec := spec | {"features": {"audio": {"type": "audio", "column": "audio_filepath"}}})
    save(tmp_path / "b" / "clips" / "0.wav", noise(0.3, 9))
    before, after = shards_by_source(first), shards_by_source(built(spec))
    assert (after["a"] == before["a"], after["b"] == before["b"]) == (True, False)


def test_packs_hold_the_documents_of_one_source(tmp_path, tokenizer):
    texts = {"web": [f"w{'e' * (n % 9)}b" for n in range(60)], "books": [f"B{'O' * (n % 7)}K" for n in range(40)]}
    sources = {
        "web": write_lines(tmp_path / "web.jsonl", [{"text": text} for text in texts["web"]]),
        "books": {"path": str(write(tmp_path / "b.parquet", {"body": texts["books"]})), "derive": {"text": "body"}},
    }
    features = {"input_ids": {"type": "text", "column": "text", "tokenizer": tokenizer}}
    pack = {"feature": "input_ids", "length": 32}
    data = built({"sources": sources, "output": str(tmp_path / "out"), "features": features, "pack": pack})
    for source, [path] in shards_by_source(data).items():
        packs = pa.ipc.open_file(data.store.uri(path)).read_all()["input_ids"].to_pylist()
        documents = [text for ids in packs for text in re.split("<.*?>", data.decode("input_ids", ids)) if text]
        assert sorted(documents) == sorted(texts[source])
    etl.export(data, tmp_path / "export", "parquet")
    assert pq.read_table(tmp_path / "export" / "train").num_rows == 100


@pytest.mark.slow
def test_conversations_in_json_and_in_parquet_give_the_tokens_of_one_source(tmp_path, tokenizer):
    rows = [{"row": n, "messages": talk} for n, talk in enumerate(random_talks(30))]
    renamed = [
        {"row": row["row"], "conversations": [{"from": m["role"], "value": m["content"]} for m in row["messages"]]}
        for row in rows[20:]
    ]
    spec = {"features": ROW | {"input_ids": {"type": "chat", "tokenizer": tokenizer}}}
    whole = built(spec | {"source": write_lines(tmp_path / "all.jsonl", rows), "output": str(tmp_path / "whole")})
    spec |= {"sources": {}, "output": str(tmp_path / "out")}
    entries = {
        "a": {"path": str(write(tmp_path / "a.parquet", pa.Table.from_pylist(rows[:10])))},
        "c": {"path": str(write(tmp_path / "c.parquet", pa.Table.from_pylist(renamed)))},
        "b": {"path": write_lines(tmp_path / "b.jsonl", rows[10:20])},
    }
    with pytest.raises(SpecError, match="`c` has no column `messages`"):
        build_inline(changed(spec, **entries))
    entries["c"] |= {"derive": {"messages": "conversations"}}
    for name, entry in entries.items():
        spec = changed(spec, **{name: entry})
        assert build_inline(spec).records_read == 10
    for data in (etl.Dataset(spec["output"]), built(spec | {"output": str(tmp_path / "fresh")})):
        assert stored(data, by="row") == stored(whole, by="row")
        np.testing.assert_equal(data.transform(renamed, source="c"), whole.transform(rows[20:]))


def test_a_list_does_not_become_one_category(tmp_path):
    tags = {"a": [["x", "y"]], "b": ["x"]}
    sources = {name: str(write(tmp_path / f"{name}.parquet", {"tags": values})) for name, values in tags.items()}
    features = {"tags": {"type": "category", "column": "tags"}}
    with pytest.raises(SpecError, match=r"`tags` holds list<.*> in `a` and text in another source"):
        build_inline({"sources": sources, "output": str(tmp_path / "out"), "features": features})


@pytest.mark.slow
def test_each_source_has_storage_options_of_its_own_which_are_not_stored(tmp_path, s3_endpoint, gcs_endpoint, client):
    spec = two_sources(tmp_path)
    for name, root in (("web", fresh_root("s3", s3_endpoint)), ("books", fresh_root("gcs", gcs_endpoint))):
        [file] = (tmp_path / name).iterdir()
        root.store.write(file.name, file.read_bytes())
        spec = changed(spec, **{name: {"path": root.uri, "storage_options": root.options}})
    assert etl.build(spec, client=client).accounts.stored == 300
    assert not any(b"testing-secret" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    options = spec["sources"]["web"]["storage_options"] | {"secret": "another"}
    assert not build_inline(changed(spec, web={"storage_options": options})).built

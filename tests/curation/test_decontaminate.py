import json
import os
import random
import re

import numpy as np
import pyarrow as pa
import pytest

import etl
from etl.curation.ngrams import NO_MATCH, Lengths, NgramIndex, entries_of
from etl.curation.words import word_hashes
from etl.errors import BudgetError, InputError, SpecError
from etl.pipeline import build
from tests.curation.dedup import built, document, kept
from tests.curation.documents import prose
from tests.inline import build_inline
from tests.tables import ROW, build_cramped, spec_for, stored, write

LONG = "A baker sells 12 loaves each morning and twice as many each evening. How many loaves are sold in a week?"
SHORT = "What is the capital of Mongolia?"


def plain_match(text, items, ngram, min_words):
    def words(own):
        return re.findall(r"[^\W_]+", own.casefold())

    within = f" {' '.join(words(text))} "
    for item in filter(None, map(words, items)):
        runs = [" ".join(item[at : at + ngram]) for at in range(max(1, len(item) - ngram + 1))]
        if item == words(text) if len(item) < min_words else any(f" {run} " in within for run in runs):
            return True
    return False


def lines(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return str(path)


def rows(*texts):
    return {"a": {"row": list(range(len(texts))), "text": list(texts)}}


@pytest.mark.parametrize("lengths", [Lengths(1, 1), Lengths(4, 4), Lengths(5, 1), Lengths(6, 3), Lengths(8, 5)])
def test_the_index_finds_what_a_plain_search_finds(lengths):
    chance, letters = random.Random(0), "abc" if lengths.min_words > 1 else "abcdefghijklmnopqrstuvwxyz0123456789"

    def drawn(count, most):
        return [" ".join(chance.choices(letters, k=chance.randint(0, most))) for _ in range(count)]

    benchmarks = [drawn(4, 9) for _ in range(3)]
    texts = [
        *drawn(300, 12),
        *(f"{own} {item}" for items in benchmarks for item in items for own in ["", *drawn(5, 3)]),
    ]
    entries = [(number, entries_of(word_hashes(pa.array(items)), lengths)) for number, items in enumerate(benchmarks)]
    found = NgramIndex(NgramIndex.table_of(entries)).search(word_hashes(pa.array(texts)), lengths)
    expected = [next((n for n, own in enumerate(benchmarks) if plain_match(t, own, *lengths)), NO_MATCH) for t in texts]
    assert found.tolist() == expected
    assert set(expected) == {0, 1, 2, NO_MATCH}


def test_long_short_and_tiny_items(tmp_path):
    lines(tmp_path / "tests" / "maths.jsonl", {"question": LONG, "answer": 42, "note": prose(0)})
    write(tmp_path / "tests" / "quiz" / "a[1].parquet", {"query": [SHORT, LONG], "answer": ["yes", "42"]})
    words = LONG.split()
    texts = [
        f"{prose(0)} Yes, it is 42.",
        f"{prose(1)} {' '.join(words[3:16]).upper()} {prose(2)}",
        f"{prose(1)} {' '.join(words[3:15])} {prose(2)}",
        "Quiz: what is\nthe *capital* of  Mongolia",
        "What is the capital of Peru?",
        "Yes!",
        None,
    ]
    against = {"path": str(tmp_path / "tests"), "columns": ["question", "query", "answer"]}
    data, result = built(tmp_path, rows(*texts), decontaminate={"column": "text", "against": against})
    assert kept(data) == [0, 2, 4, 6]
    assert data.filtered == {"decontaminate: maths.jsonl": 1, "decontaminate: quiz/a[1].parquet": 2}
    assert any("2 of 5 test items have under 5 words" in note for note in result.notes)
    assert data.transform({"row": 1})["row"].tolist() == [1]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_conversations_and_lists_on_both_sides(tmp_path, suffix):
    def chat(question):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": "I do not know."}]

    records = [
        {"row": 0, "messages": chat(SHORT.replace(" capital", "\ncapital")), "notes": ["a"]},
        {"row": 1, "messages": chat("[Hello] there"), "notes": ["b", LONG]},
        {"row": 2, "messages": chat("Who is the user?"), "notes": []},
        {"row": 3, "messages": None, "notes": None},
    ]
    items = [{"turns": [{"role": "user", "content": SHORT}], "choices": ["no", LONG]}]
    for name, own in (("raw/a", records), ("tests", items)):
        path = tmp_path / f"{name}.{suffix}"
        lines(path, *own) if suffix == "jsonl" else write(path, pa.Table.from_pylist(own))
    data, _ = built(tmp_path, decontaminate={"columns": ["messages", "notes"], "against": str(path)})
    assert kept(data) == [2, 3]


def test_a_changed_benchmark_rebuilds_and_ids_stay(tmp_path):
    lines(maths := tmp_path / "maths.jsonl", {"question": LONG})
    (tmp_path / "quiz.csv").write_text("question,points\nWhich river is the longest of all?,1\n")
    against = [{"path": str(maths), "name": "maths"}, str(tmp_path / "quiz.csv")]
    keys = {"features": ROW | {"id": {"type": "category", "column": "text"}}, "decontaminate": {"against": against}}
    first, _ = built(tmp_path, rows(LONG, SHORT, SHORT, "Other text."), **keys)
    ids = dict(zip(*stored(first).select(["row", "id"]).to_pydict().values(), strict=True))
    assert sorted(ids) == [1, 2, 3]
    lines(maths, {"question": LONG})
    assert built(tmp_path, **keys)[0].version == 1

    # Neither its size nor its time shows the change.
    before = maths.stat()
    lines(maths, {"question": SHORT.ljust(len(LONG))})
    os.utime(maths, ns=(before.st_atime_ns, before.st_mtime_ns))
    later, _ = built(tmp_path, **keys)
    assert (kept(later), later.filtered) == ([0, 3], {"decontaminate: maths": 2})
    assert stored(later, by="row")["id"][1].as_py() == ids[3]


def test_every_source_is_curated_after_its_own_rules(tmp_path):
    write(tmp_path / "web.parquet", rows(prose(0), f"{prose(1)} {SHORT}", "Short.")["a"])
    books = lines(tmp_path / "books.jsonl", {"row": 3, "body": f"{LONG} {prose(2)}"}, {"row": 4, "body": prose(3)})
    spec = {
        "sources": {"web": str(tmp_path / "web.parquet"), "books": {"path": books, "derive": {"text": "body"}}},
        "output": str(tmp_path / "out"),
        "quality": {"rules": "gopher"},
        "decontaminate": {"against": lines(tmp_path / "tests.jsonl", {"question": LONG}, {"question": SHORT})},
        "features": ROW,
    }
    build_inline(spec)
    assert kept(etl.Dataset(spec["output"])) == [0, 4]


def test_paths_start_from_the_spec_and_secrets_are_not_stored(tmp_path):
    write(tmp_path / "raw.parquet", rows(LONG, "Other text.")["a"])
    (tmp_path / "tests.txt").write_text(f"{LONG}\n")
    (spec := tmp_path / "spec.yaml").write_text(
        "source: raw.parquet\noutput: out\nfeatures: {row: {type: copy, column: row}}\n"
        "decontaminate: {against: {path: tests.txt, storage_options: {password: hunter22}}}\n"
    )
    build_inline(spec)
    assert kept(etl.Dataset(tmp_path / "out")) == [1]
    assert not any(b"hunter22" in path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))


def test_an_index_beyond_the_budget_is_refused(tmp_path):
    path = lines(tmp_path / "tests.jsonl", *({"question": " ".join(document(seed, 1000))} for seed in range(30)))
    write(tmp_path / "raw" / "a.parquet", rows("Other text.")["a"])
    with pytest.raises(BudgetError, match=r"over 26,214 n-grams.*Raise --memory"):
        build_cramped(spec_for(tmp_path, ROW, decontaminate={"against": path}), 1 << 20)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("second", "options", "error", "message"),
    [
        ('{"question": "a"}', {"columns": "questoin"}, SpecError, "no column `questoin`. Did you mean `question`"),
        ('{"query": "a"}', {"columns": "question"}, SpecError, r"b\.jsonl has no text in `question`"),
        ('{"question": "a"}', {"colums": "question"}, SpecError, "`colums` in `against`. Did you mean `columns`"),
        ('{"question": "a"}\n{"question": "b\n{}\n', {}, InputError, r"b\.jsonl, line 2"),
        ('{"question": null}', {}, InputError, r"b\.jsonl: this benchmark has no test item"),
        ("", {}, SpecError, r"b\.jsonl has no text"),
        ("", {"path": "/no/such/folder"}, InputError, "/no/such/folder"),
    ],
)
def test_a_benchmark_that_cannot_be_read_whole_stops_the_build(tmp_path, second, options, error, message):
    lines(tmp_path / "tests" / "a.jsonl", {"question": LONG})
    (tmp_path / "tests" / "b.jsonl").write_text(second)
    with pytest.raises(error, match=message):
        built(tmp_path, rows("x"), decontaminate={"against": {"path": str(tmp_path / "tests")} | options})


def test_gsm8k_in_real_web_pages(tmp_path, real_data):
    benchmark, chance = real_data / "text" / "gsm8k_test.jsonl", np.random.default_rng(0)
    questions = [json.loads(line)["question"] for line in benchmark.read_bytes().splitlines()]
    texts = [json.loads(line)["text"] for line in (real_data / "text" / "c4_demo.jsonl").read_bytes().splitlines()]
    for row in range(0, len(texts), 2):
        planted = questions[chance.integers(len(questions))].split()[chance.integers(5) :][: chance.integers(8, 20)]
        texts[row] = texts[row].replace(" ", f" {' '.join(planted)} ", 1)

    def ngrams(text):
        words = re.findall(r"[^\W_]+", text.casefold())
        return {tuple(words[at : at + 13]) for at in range(len(words) - 12)}

    known = set().union(*map(ngrams, questions))
    clean = [row for row, text in enumerate(texts) if known.isdisjoint(ngrams(text))]
    data, _ = built(tmp_path, rows(*texts), decontaminate={"against": {"path": str(benchmark), "columns": "question"}})
    assert kept(data) == clean
    assert 50 < data.filtered["decontaminate: gsm8k_test.jsonl"] < 145


def test_all_curation_on_workers_and_in_each_store(tmp_path, client, store_root):
    lines(tmp_path / "tests.jsonl", {"question": prose(1).partition("\n")[0]})
    write(tmp_path / "raw" / "a.parquet", rows(prose(0), prose(1), "Short.", f"Menu\n{prose(0)}", prose(2))["a"])
    keys = {
        "quality": {"rules": ["gopher", "c4"]},
        "decontaminate": {"against": str(tmp_path / "tests.jsonl"), "ngram": 20},
        "dedup": {"column": "text"},
    }
    spec = spec_for(tmp_path, ROW, **keys) | {"output": store_root.uri, "storage_options": store_root.options}
    etl.build(spec, client=client)
    data = etl.Dataset(store_root.uri, storage_options=store_root.options)
    assert data.filtered == {"gopher: too few words": 1, "decontaminate: tests.jsonl": 1, "duplicate text": 1}
    assert sorted(next(iter(data.batches(batch_size=2)))["row"].tolist()) == [0, 4]


def test_tasks_leave_room_for_the_index_beside_a_join(tmp_path, monkeypatch):
    room, prepare = [], build.prepare_segments
    monkeypatch.setattr(
        build, "prepare_segments", lambda *given: room.append(given[0].context.task_bytes) or prepare(*given)
    )
    spec = {
        "source": lines(tmp_path / "posts.jsonl", {"user": 1, "text": "hello"}),
        "tables": {"users": lines(tmp_path / "users.jsonl", {"user": 1, "age": 30})},
        "join": {"table": "users", "key": "user"},
        "features": {"age": {"type": "copy", "column": "age"}},
    }
    benchmark = {"against": lines(tmp_path / "test.jsonl", {"question": LONG})}
    build_inline(spec | {"output": str(tmp_path / "plain")})
    build_inline(spec | {"output": str(tmp_path / "clean"), "decontaminate": benchmark})
    assert room[1] < room[0]

"""Every two features work together, or are refused with the reason before anything is written."""

from collections import Counter

import numpy as np
import pytest

import etl
from tests.pairs import reading
from tests.pairs.covering import all_pairs, pairs_of
from tests.pairs.factors import CASES, FACTORS, PACKS, PLAIN, REFUSED, name_of
from tests.pairs.model import check_accounts, check_sample, check_splits
from tests.pairs.records import colour, samples
from tests.pairs.sources import KINDS
from tests.pairs.trial import LIMIT, Trial
from tests.pairs.values import Values
from tests.tables import stored

EOS = 2


def turn_of(number):
    return sum(case["source"] == CASES[number]["source"] for case in CASES[:number])


def is_quick(number):
    """The first cases of a source have the most features."""
    return CASES[number]["source"] in ("parquet", "csv", "json") and turn_of(number) >= 5


def test_each_pair_is_in_a_case_or_refused():
    covered = set().union(*map(pairs_of, CASES))
    assert set(all_pairs(FACTORS)) - covered == REFUSED.keys()
    kinds = Counter(case["source"] for case in CASES)
    assert all(kinds[name] >= len(forms) for name, forms in KINDS.items())


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(n, id=f"{n} {name_of(case)}", marks=[] if is_quick(n) else pytest.mark.slow)
        for n, case in enumerate(CASES)
    ],
)
def test_a_case_gives_the_rows_of_the_model(number, tmp_path, shared, request):
    case, before = CASES[number], {}
    trial = Trial(case, turn_of(number), tmp_path, shared, request)
    result = trial.build()
    if case["later"]:
        before = splits_of(etl.Dataset(result.uri))
        trial.change()
        result = trial.build()
    if case["later"] == "compacted":
        etl.compact(result.uri)
    data, model = etl.Dataset(result.uri), trial.model()
    rows = {split: reading.stored_rows(data, split, case) for split in data.splits}
    splits = {n: split for split, own in rows.items() for n in own}
    assert len(splits) == sum(map(len, rows.values()))

    if case["limit"]:
        check_sample(model, data.manifest.accounts, splits, LIMIT)
        check_splits(model, splits)
    else:
        check_splits(model, splits | dict.fromkeys(check_accounts(model, data.manifest.accounts, splits), "train"))
    check_history(trial, before, splits)

    served = reading.by_record(
        row for batch in trial.transformed(data, model, splits) for row in reading.rows_of(batch, case)
    )
    assert served.keys() == splits.keys()
    # A record that is cut into pieces counts in the statistics once for each.
    training = [model.row(n) for n in rows["train"] for _ in served[n]]
    values = Values(model, data, training, shared / "tokenizer", fitted_now=not (case["later"] or case["stream"]))
    for n, split in splits.items():
        values.check(rows[split][n], trained=split == "train")
        values.check(served[n], trained=False)
        check_served(case, rows[split][n], served[n])
    if case["sources"] == "weighted":
        check_weights(data, case, rows["train"])
    if case["export"]:
        check_export(trial, data, rows, None if is_quick(number) else request.getfixturevalue("readers"))
    if case["report"]:
        check_report(data, tmp_path / "report.html")


def splits_of(data):
    return {
        int(n): split for split in data.splits for own in stored(data, split)["row"].to_pylist() for n in np.ravel(own)
    }


def check_history(trial, before, splits):
    """The model cannot tell a random draw, but a fresh build can."""
    case = trial.case
    assert not trial.build().built
    is_drawn = case["split"] in ("random", "groups", "folds")
    if (case["later"] or case["stream"]) and (is_drawn or (case["downsample"] and case["split"] != "stratified")):
        assert splits_of(etl.Dataset(trial.build(output=trial.folder / "fresh", stream=False).uri)) == splits
    # A line of text has no id, and a walk is drawn by its place.
    steady = not case["limit"] and case["source"] != "edges" and (case["source"], case["later"]) != ("text", "changed")
    if steady and (is_drawn or case["split"] == "stratified"):
        assert all(splits.get(n, split) == split for n, split in before.items())


def check_served(case, stored, served):
    apart = {"target_mean", "weight"} | ({"input_ids", "labels"} if case["grouping"] == "concatenate" else set())
    apart |= {"aggregate"} if case["limit"] and case["dedup"] and case["aggregate"] == "own" else set()
    for ours, theirs in zip(stored, served, strict=case["grouping"] != "concatenate"):
        assert all(ours[key] == theirs[key] for key in ours.keys() - apart)


def check_weights(data, case, training):
    loader = data.batches("train", batch_size=64, epoch_rows=200)
    read = [row for batch in loader for row in reading.rows_of(batch, case)]
    assert {row["row"] for row in read} <= training.keys()
    assert loader.stats.shares["second"] == pytest.approx(0.75, abs=0.05)


def export(trial, data):
    case, options = trial.case, {}
    if case["export"] == "nemo" and case["tokens"] not in ("text", "pieces"):
        options = {"text": "said"}
    if case["export"] == "megatron":
        cut = case["tokens"] == "pieces" or case["grouping"] == "concatenate"
        options = {"text": "input_ids", "allow_cut": cut, "drop_mask": case["tokens"] in ("prompt", "chat")}
    etl.export(data, trial.folder / "export", case["export"], **options)


def check_export(trial, data, rows, readers):
    case, model = trial.case, trial.model()
    export(trial, data)
    for split, own in rows.items():
        folder = trial.folder / "export" / split
        if case["export"] == "megatron":
            found = reading.megatron_documents(folder, readers)
            expected = [piece["input_ids"] for pieces in own.values() for piece in pieces]
            found, expected = (
                sorted([token for token in ids if token != EOS] for ids in side) for side in (found, expected)
            )
        elif case["export"] == "nemo":
            found = sorted((entry["row"], entry["text"], clip.tolist()) for entry, clip in reading.nemo_clips(folder))
            expected = [(n, model.row(n)["text"], samples(n).tolist()) for n in sorted(own)]
        else:
            found = reading.exported_rows(folder, case, readers)
            # An export has a picture's own colours.
            colours = {n: {"image": [[list(colour(n))] * 2] * 2} if case["image"] else {} for n in own}
            expected = {n: [piece | colours[n] for piece in pieces] for n, pieces in own.items()}
        assert found == expected


def check_report(data, file):
    report = etl.write_report(data.uri, file)
    assert {split: (own.rows, own.exact) for split, own in report.splits.items()} == {
        split: (data.rows(split), True) for split in data.splits
    }
    assert {stage.reason for stage in report.funnel.stages} == data.filtered.keys()
    assert report.examples
    page = file.read_text()
    assert all(name in page for name in data.features)


@pytest.mark.parametrize("pair", REFUSED, ids=lambda pair: name_of(dict(sorted(pair))))
def test_a_refusal_gives_its_reason_and_writes_nothing(pair, tmp_path, shared, request):
    case = PLAIN | dict(pair)
    # What the pair needs in order to get as far as its own refusal.
    needed = (
        {"tokens": "text"} if case["grouping"] in PACKS else {"audio": "samples"} if case["export"] == "nemo" else {}
    )
    trial = Trial(case | needed | dict(pair), 0, tmp_path, shared, request)
    if case["export"]:
        data = etl.Dataset(trial.build().uri)
        with pytest.raises(etl.InputError, match=REFUSED[pair]):
            export(trial, data)
    else:
        for command in (etl.plan, etl.build):
            with pytest.raises(etl.InputError, match=REFUSED[pair]):
                command(trial.spec)
    assert not (tmp_path / ("export" if case["export"] else "out")).exists()

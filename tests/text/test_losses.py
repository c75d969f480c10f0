"""A default batch gives the loss and gradient that the model's own processor and collator give for the same rows."""

import json

import pytest

import etl
from etl.text.whisper import language_token
from tests.audio import sounds
from tests.inline import build_inline
from tests.tables import ROW, spec_for
from tests.text.loss_cases import CASES, SPEECH, TRANSLATION, TRANSLATORS
from tests.text.peers import run_there
from tests.text.talks import write_lines

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("losses")


@pytest.fixture(scope="module")
def results(folder):
    """Every case is built here, and read in one start of transformers."""
    for number, row in enumerate(SPEECH):
        sounds.save(folder / row["audio"], sounds.noise(0.5 + number / 7, number))
    for number, case in enumerate(CASES.values()):
        write_lines(folder / f"{number}.jsonl", [record | {"row": row} for row, record in enumerate(case.records)])
        features = {
            name: options | ({"tokenizer": case.model} if options["type"] in ("text", "chat", "preference") else {})
            for name, options in case.features.items()
        }
        spec = spec_for(folder, features if case.pack else features | ROW, f"{number}.jsonl", str(number))
        if case.pack:
            # Whole documents fill several packs. Concatenated ones fill one, since a cut would change the loss.
            length = {"best_fit": 100 if "messages" in case.records[0] else 32, "concatenate": 64}[case.pack]
            spec["pack"] = {"feature": "input_ids", "length": length, "strategy": case.pack}
        assert build_inline(spec).accounts.kept == len(case.records)
    run_there("-m", "tests.text.loss_job", folder)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(("name", "attention"), [(name, a) for name, case in CASES.items() for a in case.attentions])
def test_loss_and_gradient_are_those_of_the_reference(results, name, attention):
    found = results[name][attention]
    print(found)
    assert found["loss"] == pytest.approx(found["reference loss"], abs=1e-4)
    assert found["gradient gap"] < 1e-4 < found["largest gradient"] / 100
    assert found["rows"] > 1 or CASES[name].pack == "concatenate"


def test_whisper_languages_are_those_of_transformers(results):
    for name, code in results["languages"].items():
        assert language_token(name.title()) == language_token(code) == f"<|{code}|>"


@pytest.mark.parametrize("kind", TRANSLATORS)
def test_a_translation_has_the_language_codes_that_transformers_gives_it(results, folder, kind):
    source = write_lines(folder / f"{kind}.jsonl", [TRANSLATION])
    options = {"target": "target", "tokenizer": str(folder / kind), "language": ",".join(TRANSLATORS[kind])}
    built = build_inline(etl.init(source, folder / f"{kind}.yaml", **options).spec)
    [batch] = etl.Dataset(built.uri).batches(batch_size=1)
    assert {key: entry.tolist() for key, entry in batch.items()} == results[kind]

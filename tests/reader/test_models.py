"""A default batch goes into `model(**batch)` as it is, and gives the loss and gradient of its rows."""

import json

import pytest

from tests.audio.sounds import encoded, noise
from tests.inline import build_inline
from tests.tables import spec_for, write
from tests.text.peers import run_there

pytestmark = pytest.mark.slow

IDS = {"input_ids": {"type": "text", "column": "ids", "vocabulary_size": 50}}
DOCUMENTS = [[(7 * length + 3 * n) % 49 + 1 for n in range(length)] for length in (5, 9, 3, 2, 7, 6, 4)]


@pytest.fixture(scope="module")
def gaps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    labels = {
        "classes": [len(ids) % 3 for ids in DOCUMENTS],
        "scores": [len(ids) for ids in DOCUMENTS],
        "tags": [[number % 3 for number in ids] for ids in DOCUMENTS],
        "targets": DOCUMENTS[::-1],
    }
    clips = [encoded(noise(0.1 * len(ids) + 0.1)) for ids in DOCUMENTS]
    write(folder / "raw" / "rows.parquet", {"ids": DOCUMENTS, "clip": clips, **labels})
    (folder / "documents.json").write_text(json.dumps(DOCUMENTS))
    build_inline(spec_for(folder, IDS, output="packed", pack={"feature": "input_ids", "length": 13}))
    for name in labels:
        kind = {"classes": "label", "scores": "target"}.get(name, "copy")
        build_inline(spec_for(folder, IDS | {"labels": {"type": kind, "column": name}}, output=name))
    for name, key, options in [
        ("whisper", "input_features", {"log_mel": "whisper"}),
        ("wav2vec2", "input_values", {"normalize": True}),
    ]:
        features = {key: {"type": "audio", "column": "clip", **options}, "labels": {"type": "copy", "column": "ids"}}
        build_inline(spec_for(folder, features, output=name))
    return json.loads(run_there("-m", "tests.reader.model_job", folder))


@pytest.mark.parametrize("model", ["llama", "gpt2"])
@pytest.mark.parametrize("attention", ["eager", "sdpa", "flash_attention_2"])
def test_packed_documents_stay_apart_in_a_batch_of_several_rows(gaps, model, attention):
    default, fixed, bare = (gaps["packed"][f"{model} {attention} {kind}"] for kind in ("default", "fixed", "bare"))
    assert max(default, fixed) < 1e-4
    assert bare > 1e-2


@pytest.mark.parametrize("task", ["classes", "scores", "tags", "targets", "whisper", "wav2vec2"])
def test_extra_entries_and_stand_ins_do_not_change_a_loss(gaps, task):
    assert gaps["fixed"][task] < 1e-4

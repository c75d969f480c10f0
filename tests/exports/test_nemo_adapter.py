"""The NeMo adapter's batches, for a stand-in with the attributes of NeMo's models. tests/trainers trains real ones."""

import io
from types import SimpleNamespace

import lightning
import pytest
import sentencepiece
import torch

import etl
from etl.integrations.nemo import SpeechData, SpeechLoader, labels
from tests.audio.sounds import write_lines
from tests.exports import samples

ALPHABET = list("zyxspliacé 9876543210")


class Model(lightning.LightningModule):
    def __init__(self, vocabulary=ALPHABET, rate=16_000, tokenizer=None):
        super().__init__()
        self.cfg, self.tokenizer = {"preprocessor": {"sample_rate": rate}}, tokenizer
        self.decoder = SimpleNamespace(vocabulary=vocabulary)
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), {"train": [], "validation": []}

    def configure_optimizers(self):
        if self.trainer.max_steps < 0:
            self.planned = len(self._train_dl.dataset) // self._train_dl.batch_size
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch):
        self.seen["train"].append(batch)
        return self.weight.sum()

    def validation_step(self, batch):
        self.seen["validation"].append(batch)

    def test_step(self, batch):
        self.seen.setdefault("test", []).append(batch)


def quiet_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **options)


def tokens_by_clip(batches):
    """Each clip is told by its samples."""
    clips = {samples.clip(n).tobytes(): n for n in range(len(samples.CLIP_SAMPLES))}
    found = {}
    for batch in batches:
        audio, audio_length, tokens, tokens_length = batch
        assert [entry.dtype for entry in batch] == [torch.float32, torch.int64, torch.int64, torch.int64]
        assert audio.shape == (len(audio_length), audio_length.max())
        assert tokens.shape == (len(audio), max(1, tokens_length.max()))
        for row in range(len(audio)):
            n = clips[(audio[row, : audio_length[row]] * 32768).short().numpy().tobytes()]
            assert n not in found
            found[n] = tokens[row, : tokens_length[row]].tolist()
    return found


def spelled(numbers, alphabet=ALPHABET):
    return {n: [alphabet.index(char) for char in samples.said(n) if char in alphabet] for n in numbers}


@pytest.mark.slow
def test_lightning_gets_four_tuples_with_the_models_own_ids(speech):
    model, changed = Model(), []
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(model, datamodule=SpeechData(speech, max_seconds=3, transform=lambda own: changed.append(1) or own))
    for split, batches in model.seen.items():
        assert tokens_by_clip(batches) == spelled(samples.batched_rows(speech, split))
    assert model.planned == len(model.seen["train"]) == len(changed)


@pytest.mark.slow
def test_a_streamed_build_is_followed_and_a_test_split_is_evaluated(tmp_path):
    split = {"fractions": {"train": 0.7, "test": 0.3}}
    features = {"transcript": {"type": "text", "tokenizer": "characters", "vocabulary": ALPHABET[::-1]}}
    whole = samples.speech(tmp_path, features=features, count=12, split=split)
    spec = whole.manifest.spec | {"output": str(tmp_path / "stream")}
    data, model = etl.Dataset(etl.build(spec, stream=True).uri), Model()
    module = SpeechData(data.uri, batch_size=1, follow=True)
    trainer = quiet_trainer(max_steps=data.rows("train"))
    trainer.fit(model, datamodule=module)
    trainer.test(model, datamodule=module, verbose=False)
    for split in ("train", "test"):
        assert tokens_by_clip(model.seen[split]) == spelled(samples.batched_rows(data, split))


@pytest.mark.parametrize(
    "transcript",
    [
        {"type": "text", "tokenizer": "characters", "bos": True, "eos": True},
        {"type": "text", "tokenizer": "characters", "vocabulary": ["<pad>", "<unk>", "|", *"acilpsyé0123"]},
        {"type": "copy", "column": "text"},
    ],
)
def test_any_form_of_transcript_gives_the_same_ids(tmp_path, transcript):
    data = samples.speech(tmp_path, features={"transcript": transcript}, count=4)
    assert tokens_by_clip(SpeechLoader(data.uri, model=Model(), batch_size=3)) == spelled(range(4))
    if transcript["type"] == "text":
        assert sorted(labels(data)) == sorted(" acilpsyé0123")


def test_a_subword_model_gets_its_tokenizers_ids_whichever_the_build_used(tmp_path):
    file = io.BytesIO()
    texts = map(samples.said, range(40))
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_writer=file, vocab_size=26, minloglevel=2)
    (tmp_path / "own.model").write_bytes(file.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    model = Model(pieces.id_to_piece(list(range(26))), tokenizer=SimpleNamespace(text_to_ids=pieces.encode))
    features = {
        "input_ids": {"type": "text", "tokenizer": str(tmp_path / "own.model"), "bos": True, "eos": True},
        "made": {"type": "text", "column": "ids"},
    }
    data = samples.speech(tmp_path, features=features, count=5)
    for text in ("transcript", "input_ids"):
        found = tokens_by_clip(SpeechLoader(data, model=model, text=text, batch_size=2))
        assert found == {n: pieces.encode(samples.said(n)) for n in range(5)}
    assert tokens_by_clip(SpeechLoader(data, model=Model(), text="input_ids", batch_size=2)) == spelled(range(5))
    assert tokens_by_clip(SpeechLoader(data, model=model, text="made", batch_size=2)) == {n: [n, 1] for n in range(5)}
    with pytest.raises(etl.InputError, match="has the id 4, and the model has 4 ids"):
        list(SpeechLoader(data, model=Model(list("abcd")), text="made", batch_size=5))


def test_a_model_that_does_not_fit_is_refused_before_training(speech):
    with pytest.raises(etl.InputError, match="at 16000 Hz, and the model takes 8000 Hz"):
        SpeechLoader(speech, model=Model(rate=8000), batch_size=4)
    plain = [char for char in ALPHABET if char != "é"]
    with pytest.raises(etl.InputError, match="has `é`, for which the model has no label"):
        SpeechLoader(speech, model=Model(plain), batch_size=4)
    loader = SpeechLoader(speech, model=Model(plain), batch_size=4, skip_unknown=True)
    assert tokens_by_clip(loader) == spelled(samples.batched_rows(speech, "train"), plain)


def test_a_state_from_before_a_refit_is_read_with_the_ids_of_its_version(tmp_path):
    data = samples.speech(tmp_path, count=4, update="refit")
    state = SpeechLoader(data.uri, model=Model(), batch_size=2).state_dict()
    write_lines(tmp_path / "manifest.json", [{"audio_filepath": "clips/0.wav", "text": "zzzx", "n": 0}])
    etl.build(data.manifest.spec, allow_shrink=True)
    loader = SpeechLoader(data.uri, model=Model(), batch_size=2)
    assert tokens_by_clip(loader) == {0: [0, 0, 0, 2]}
    loader.load_state_dict(state)
    assert tokens_by_clip(loader) == spelled(range(4))

"""Train a NeMo speech recogniser from shards: `trainer.fit(model, datamodule=SpeechData(uri, max_seconds=200))`.

This module imports Lightning and not NeMo. docs/trainers.md is the manual.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from etl.dataset import Dataset
from etl.errors import InputError, listed
from etl.exports.options import open_dataset
from etl.exports.speech import UNKNOWN, Transcript, audio_column
from etl.integrations.nemo_losses import SplitLosses
from etl.storage.columns import UNTRAINED
from etl.torch import Loader

__all__ = ["SpeechData", "SpeechLoader", "labels"]

Source = str | os.PathLike[str] | Dataset
# These shape a training epoch, and would be wrong for a split that is evaluated.
_TRAINING_ONLY = ("transform", "shuffle", "follow", "lanes")


def labels(uri: Source, text: str | None = None) -> list[str]:
    """The characters of the transcripts, for a new character model's `labels`. NeMo adds the blank after them."""
    data = open_dataset(uri)
    transcript = Transcript(data, text, "`text=`")
    if (characters := transcript.characters()) is None:
        raise InputError(f"{data.store}: `{transcript.name}` lists no characters. Give it `tokenizer: characters`.")
    return characters


class SpeechLoader(Loader):
    """Batches of `(audio, audio_length, tokens, tokens_length)`, with the token ids of `model`.

    `audio` and `text` name the features, if several could be meant. With `skip_unknown`, characters that the model has
    no label for are left out, as NeMo's loaders do, where otherwise they are an error. `transform` gets the batch
    while it is still a dict. The other options are the Loader's. A stand-in has no tokens, and -100 as its padding.
    """

    def __init__(
        self,
        uri: Source,
        split: str = "train",
        *,
        model: Any,
        audio: str | None = None,
        text: str | None = None,
        skip_unknown: bool = False,
        transform: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        self._tuples = _Tuples(_Model(model, skip_unknown), audio, text, transform)
        self._origin = uri, options.get("storage_options")
        super().__init__(uri, split, transform=self._as_tuple, **options)
        self._tuples.use(open_dataset(*self._origin, self.version))

    def _as_tuple(self, batch: Any) -> tuple[torch.Tensor, ...]:
        # A checkpoint can take the loader back to an older version, and a build that is followed on to newer ones.
        if self._tuples.version != self.version:
            self._tuples.use(open_dataset(*self._origin, self.version))
        return self._tuples(batch)


class SpeechData(LightningDataModule):
    """The splits `train`, `validation` and `test`, where they have rows. The options are those of `SpeechLoader`."""

    def __init__(self, uri: Source, **options: Any) -> None:
        super().__init__()
        self._uri, self._options = uri, options
        self._train: SpeechLoader | None = None
        self._losses = SplitLosses()

    def setup(self, stage: str) -> None:
        """Lightning calls this once the ranks are known, and before NeMo makes its learning-rate schedule."""
        trainer: Any = self.trainer
        if self._losses not in trainer.callbacks:
            trainer.callbacks.append(self._losses)
        if stage == "fit":
            self._train = self._loader("train", self._options)
            trainer.lightning_module._train_dl = _Epoch(self._train)

    def train_dataloader(self) -> SpeechLoader | None:
        return self._train

    def val_dataloader(self) -> SpeechLoader | list[Any]:
        return self._evaluated("validation")

    def test_dataloader(self) -> SpeechLoader | list[Any]:
        return self._evaluated("test")

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """Give stand-ins no encoded frames. With no tokens either, they add nothing to the CTC loss or to the WER."""
        audio, audio_length, tokens, tokens_length = batch
        real = tokens[:, 0] != UNTRAINED
        assert self.trainer is not None
        if not self.trainer.training:
            self._losses.sizes.append((len(real), int(real.sum()), int(tokens_length.sum())))
        if real.all():
            return batch

        def without_frames(_module: Any, _inputs: Any, output: Any) -> Any:
            hook.remove()
            return output[0], output[1] * real.to(output[1].device), *output[2:]

        model: Any = self.trainer.lightning_module
        hook = model.encoder.register_forward_hook(without_frames)
        return audio, audio_length, tokens.clamp(min=0), tokens_length

    def _evaluated(self, split: str) -> SpeechLoader | list[Any]:
        options = {name: value for name, value in self._options.items() if name not in _TRAINING_ONLY}
        if self._train is not None:
            options["version"] = self._train.version
        data = open_dataset(self._uri, options.get("storage_options"), options.get("version"))
        has_rows = split in data.splits and data.rows(split, options.get("source"))
        return self._loader(split, options) if has_rows else []

    def _loader(self, split: str, options: dict[str, Any]) -> SpeechLoader:
        assert self.trainer is not None
        defaults: dict[str, Any] = {"model": self.trainer.lightning_module, "device": self.trainer.strategy.root_device}
        return SpeechLoader(self._uri, split, **(defaults | options))


class _Epoch:
    """What NeMo reads of a loader to size a schedule under `max_epochs`: rows over ranks over the batch size.

    Batches here differ in size, so this has a row for each rank and step.
    """

    batch_size, drop_last = 1, False

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    @property
    def dataset(self) -> range:
        return range(len(self._loader) * self._loader.world_size)


class _Model:
    """What a model takes: a sample rate, and the ids of its tokenizer or its labels."""

    def __init__(self, model: Any, skip_unknown: bool) -> None:
        self.rate = (model.cfg.get("preprocessor") or {}).get("sample_rate") or model.cfg.get("sample_rate")
        self.tokenizer = getattr(model, "tokenizer", None)
        tokens = getattr(getattr(model, "decoder", None), "vocabulary", None)
        if tokens is None or hasattr(self.tokenizer, "tokenizers_dict"):
            raise InputError(f"{type(model).__name__} is not a CTC model with one vocabulary, which the adapter needs.")
        self.tokens = list(tokens)
        self._ids = {token: number for number, token in enumerate(self.tokens)}
        self._skip_unknown = skip_unknown

    def encode(self, text: str, place: str) -> list[int]:
        text = text.replace(UNKNOWN, "")
        if self.tokenizer is not None:
            return self.tokenizer.text_to_ids(text)
        ids = [self._ids[char] for char in text if char in self._ids]
        if len(ids) < len(text) and not self._skip_unknown:
            lacking = [repr(char)[1:-1] for char in sorted(set(text) - self._ids.keys())]
            raise InputError(
                f"{place} has {listed(lacking)}, for which the model has no label. Give the model `labels(uri)`, "
                "normalise the text in the spec, or pass `skip_unknown=True` to leave such characters out."
            )
        return ids


class _Tuples:
    """Converts the batches of one version to NeMo's tuples."""

    def __init__(
        self, model: _Model, audio: str | None, text: str | None, transform: Callable[[Any], Any] | None
    ) -> None:
        self._model, self._names, self._transform = model, (audio, text), transform
        self.version: int | None = None

    def use(self, data: Dataset) -> None:
        model, column = self._model, audio_column(data, self._names[0], "`audio=`")
        if model.rate and model.rate != column.rate:
            raise InputError(
                f"{data.store}: `{column.name}` is at {column.rate:g} Hz, and the model takes {model.rate} Hz. "
                f"Build it with `sample_rate: {model.rate}`."
            )
        transcript = Transcript(data, self._names[1], "`text=`")
        self._place = f"{data.store}: `{transcript.name}`"
        if transcript.is_fitted:
            # Fail on an unknown character now, and not hours into an epoch.
            model.encode("".join(transcript.characters() or ()), self._place)
        same = transcript.tokenizer is not None and transcript.tokenizer.tokens == model.tokens
        self._keeps_ids = same or transcript.is_bare_ids
        self._audio, self._transcript, self.version = column.name, transcript, data.version

    def __call__(self, batch: Any) -> tuple[torch.Tensor, ...]:
        real_rows = batch.real_rows
        if self._transform is not None and (batch := self._transform(batch)) is None:
            raise InputError("`transform` returned None. It must return the batch.")
        rows = [self._ids(value) for value in self._transcripts(batch)]
        rows[real_rows:] = [[] for _ in rows[real_rows:]]
        lengths = [len(row) for row in rows]
        tokens = np.zeros((len(rows), max(1, *lengths)), np.int64)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row)] = row
        tokens[real_rows:] = UNTRAINED
        return batch[self._audio], _lengths(batch, self._audio), torch.from_numpy(tokens), torch.tensor(lengths)

    def _transcripts(self, batch: Any) -> Sequence[Any]:
        name = self._transcript.name
        if self._transcript.is_string:
            return batch[name]
        lengths = _lengths(batch, name).tolist()
        return [row[:length] for row, length in zip(batch[name].tolist(), lengths, strict=True)]

    def _ids(self, value: Any) -> list[int]:
        if not self._keeps_ids:
            return self._model.encode(self._transcript.text(value), self._place)
        ids = self._transcript.spoken(value)
        if max(ids, default=0) >= len(self._model.tokens):
            raise InputError(f"{self._place} has the id {max(ids)}, and the model has {len(self._model.tokens)} ids.")
        return ids


def _lengths(batch: Any, name: str) -> torch.Tensor:
    if f"{name}_length" in batch:
        return batch[f"{name}_length"]
    return (batch[name] != UNTRAINED if name == "labels" else batch["attention_mask"]).sum(1)

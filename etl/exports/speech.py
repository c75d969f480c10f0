"""Find a speech dataset's audio feature and its transcript."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa

from etl.dataset import Dataset
from etl.errors import InputError, listed, suggest
from etl.exports.clips import holds_samples
from etl.storage.columns import Column
from etl.text.tokenizer import Tokenizer

# Stands for what the build's vocabulary had no id for.
UNKNOWN = "\ufffd"


def audio_column(data: Dataset, name: str | None, option: str) -> Column:
    """The column of the audio feature `name`, or of the only one. Messages tell the user to set `option`."""
    columns = {column.name: column for column in data.manifest.columns}
    features = [key for key, feature in data.features.items() if feature.kind == "audio"]
    if not features:
        raise InputError(f"{data.store}: NeMo takes speech, and there is no `audio` feature.")
    samples = [key for key in features if holds_samples(columns[key])]
    chosen = _chosen(data, name, features if name else samples or features[:1], "audio", option)
    if chosen not in samples and not columns[chosen].shape:
        raise InputError(
            f"{data.store}: NeMo takes samples as they were recorded. Build `{chosen}` without `normalize`."
        )
    if chosen not in samples:
        raise InputError(
            f"{data.store}: `{chosen}` holds log-mel frames, and NeMo computes its own from the samples. "
            "Build it without `log_mel`."
        )
    return columns[chosen]


class Transcript:
    """A `text` feature, or a `copy` of a column of strings."""

    def __init__(self, data: Dataset, name: str | None, option: str) -> None:
        schema = data.manifest.shard_schema
        tokens = [key for key, feature in data.features.items() if feature.kind == "text"]
        strings = [key for key in data.features if schema.field(key).type in (pa.string(), pa.large_string())]
        defaults = tokens or [key for key in strings if {key, *data.features[key].columns} & {"text", "transcript"}]
        if not (tokens + strings if name else defaults):
            remedy = f"Name it with {option}: {listed(strings)}." if strings else "Add a `text` feature to the spec."
            raise InputError(f"{data.store}: NeMo needs each clip's transcript, and no feature is one. {remedy}")
        self.name = _chosen(data, name, tokens + strings if name else defaults, "text", option)
        self.is_string = self.name in strings
        self._store, self._state = data.store, data.fitted_state.features[self.name]
        accounts = data.manifest.accounts
        if self._state.options.get("too_long") == "split" and accounts.stored > accounts.kept:
            raise InputError(
                f"{data.store}: `too_long: split` has cut `{self.name}` into pieces, each beside the whole clip. "
                "NeMo needs whole transcripts: raise `max_length`, or choose another `too_long`."
            )
        self._fitted = data.vocabulary(self.name) if self._state.vocabularies else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("tokenizer", "_special_ids")}

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return getattr(self._state.encoder(self.name, self._store), "tokenizer", None)

    @property
    def is_fitted(self) -> bool:
        """Whether the transcript's characters were fitted on the training split."""
        return self._fitted is not None

    @property
    def is_bare_ids(self) -> bool:
        """Whether the transcript holds ids that were made elsewhere, with no tokenizer to say what they stand for."""
        return not (self.is_string or self.is_fitted or self.tokenizer)

    def characters(self) -> list[str] | None:
        """The transcript's alphabet in the order of the ids, or None if its tokens are not characters."""
        if self._state.options.get("tokenizer") != "characters":
            return None
        size = self.tokenizer.size if self.tokenizer else len(self._fitted or ())
        texts = dict.fromkeys(self.text([number]) for number in range(size))
        return [text for text in texts if len(text) == 1 and text != UNKNOWN]

    def spoken(self, ids: Sequence[int]) -> list[int]:
        """`ids` without the start, end and padding tokens."""
        return [number for number in ids if number not in self._special_ids]

    def text(self, value: Any) -> str:
        """One row's value as text."""
        if self.is_string:
            if value is None:
                raise InputError(f"{self._store}: a clip has no transcript, as its `{self.name}` is null.")
            return value
        ids = self.spoken(value)
        if self._fitted is not None:
            return "".join(self._fitted[number] or UNKNOWN for number in ids)
        assert self.tokenizer is not None
        text = self.tokenizer.decode(ids)
        if (unknown := self.tokenizer.unknown) and self.tokenizer.token_id(unknown) in ids:
            return text.replace(unknown, UNKNOWN)
        return text

    @cached_property
    def _special_ids(self) -> set[int | None]:
        if self._fitted is not None:
            return {number for number, token in enumerate(self._fitted) if token and len(token) > 1}
        if (tokenizer := self.tokenizer) is None:
            return set()
        named = (tokenizer.special_id(f"{name}_token") for name in ("bos", "eos", "pad"))
        return {*tokenizer.prefix, *tokenizer.suffix, *named}


def _chosen(data: Dataset, name: str | None, candidates: Sequence[str], kind: str, option: str) -> str:
    if name is None and len(candidates) > 1:
        raise InputError(f"{data.store}: several features hold {kind}. Name one with {option}: {listed(candidates)}.")
    if name is not None and name not in candidates:
        raise InputError(f"{data.store}: there is no feature `{name}` that holds {kind}. {suggest(name, candidates)}")
    return name or candidates[0]

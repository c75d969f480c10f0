"""Draft what a speech model takes: Whisper's frames and labels, wav2vec2's samples and characters, or plain clips."""

from typing import Any

import pyarrow as pa

from etl.errors import InputError
from etl.options import OptionError
from etl.scaffold.draft import Draft
from etl.scaffold.model import Model, Wanted
from etl.scaffold.sample import Sample, spread
from etl.scaffold.trial import filter_missing, record_trial, try_feature

_RATE, _TRIAL_ROWS = 16_000, 300
_LANGUAGES = ("language", "locale", "lang")
_ENGLISH_FORMATS = ("librispeech", "ljspeech")


def is_speech_model(model: Model | None) -> bool:
    return model is not None and model.kind in ("whisper", "ctc")


def audio_feature(model: Model | None) -> tuple[str, dict[str, Any], str]:
    """The audio feature's name, its options, and why."""
    if model and model.kind == "whisper":
        bins = model.extractor["feature_size"]
        options = {"log_mel": "whisper" if bins == 80 else {"preset": "whisper", "n_mels": bins}, "max_duration_s": 30}
        return "input_features", options, "Whisper's input. Longer clips are left out"
    if model and model.kind == "ctc":
        options = {"sample_rate": model.extractor.get("sampling_rate", _RATE)}
        options |= {"normalize": True} if model.extractor.get("do_normalize", True) else {}
        options |= {} if model.extractor.get("return_attention_mask", True) else {"attention_mask": False}
        return "input_values", options, "samples, as the model's feature extractor gives them"
    return "audio", {"sample_rate": _RATE}, "audio, resampled to 16 kHz"


def draft_transcript(draft: Draft, sample: Sample, column: str | None, wanted: Wanted) -> list[str]:
    """Add the transcripts' feature, and return the columns that it reads."""
    model = wanted.model
    if column is None:
        if is_speech_model(model) and wanted.target is None:
            raise InputError("These are clips without transcripts. Name the column to predict with --target.")
        draft.task = f"clips, from which `{wanted.target}` is predicted" if is_speech_model(model) else None
        return []
    options: dict[str, Any] = {
        "type": "text",
        "column": column,
        "tokenizer": model.tokenizer if model else "characters",
    }
    draft.task = f"speech recognition. `{column}` is trained"
    if model and model.kind == "whisper":
        options |= _language(sample, wanted) if model.multilingual else {}
        draft.task = f"speech recognition by Whisper. `{column}` is trained, after the tokens that start it"
    elif model and model.kind == "ctc":
        options |= _case(model.characters) if model.characters else {"tokenizer": "characters"}
        draft.task = f"speech recognition with CTC. The characters of `{column}` are trained"
    name = draft.add("labels" if is_speech_model(model) else "transcript", options, "the transcripts")
    filter_missing(draft, sample, column, text=True)
    rows = sample.rows.take(spread(range(len(sample.rows)), _TRIAL_ROWS))
    # `filter_missing` has told of the rows without a transcript.
    rows = rows.filter(pa.array([bool(text) for text in rows[column].cast(pa.binary()).to_pylist()], pa.bool_()))
    try:
        trial = try_feature(options, rows, wanted.folder, name=name)
    except OptionError as error:
        raise InputError(f"These look like transcripts, but {error.message}") from None
    record_trial(draft, sample, name, trial)
    if model and model.characters and (unknown := trial.counts.get("unknown tokens")):
        sample.remarks.append(
            f"{unknown:,} characters of the rows tried are not among the model's, and would train its unknown token. "
            "Remove punctuation and spell out numbers with `derive`."
        )
    return trial.columns


def _language(sample: Sample, wanted: Wanted) -> dict[str, str]:
    if wanted.language:
        return {"language": wanted.language}
    for name, values in zip(sample.rows.column_names, sample.rows.columns, strict=True):
        if name.lower() in _LANGUAGES and values.type == pa.string() and 2 * values.null_count < len(values):
            return {"language_column": name}
    if sample.format in _ENGLISH_FORMATS:
        return {"language": "en"}
    raise InputError(
        "Whisper is trained on the language of each clip, and no column tells it. "
        "Name it with --language, as in `--language de`."
    )


def _case(tokens: tuple[str, ...]) -> dict[str, str]:
    """A model with letters of one case would take those of the other for unknown."""
    letters = "".join(token for token in tokens if len(token) == 1)
    return {"case": "upper"} if letters.isupper() else {"case": "lower"} if letters.islower() else {}

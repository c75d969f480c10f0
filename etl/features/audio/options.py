"""The options of the `audio` feature type, which its encoders read."""

from abc import ABC
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from etl.audio.mel import WHISPER_RATE, Mel
from etl.features.base import ColumnFeature, existing_column
from etl.options import Count, OptionError, Options, Real, Whole

Positive = Annotated[Real, Field(gt=0)]
Samples = Annotated[Count, Field(ge=2, le=1 << 16)]


class LogMel(Options):
    """Log-mel frames in place of samples. Lengths are in samples, and the names are librosa's."""

    preset: Literal["whisper"] | None = None
    """Whisper's input, `[B, n_mels, 3000]`. It leaves only `n_mels` to choose."""
    n_mels: Annotated[Count, Field(le=1024)] = 80
    """The bins of a frame."""
    win_length: Samples | None = None
    """The window's length, by default 25 ms."""
    hop_length: Samples | None = None
    """The step between frames, by default 10 ms."""
    n_fft: Samples | None = None
    """The FFT size, by default the first power of two that holds the window."""
    fmin: Annotated[Real, Field(ge=0)] = 0.0
    """The lowest frequency, in hertz."""
    fmax: Positive | None = None
    """The highest frequency, by default half the sample rate."""
    scale: Literal["standard", "none"] | None = None
    """`standard`, the default, gives each bin mean 0 and variance 1 over the training split's frames."""

    @model_validator(mode="after")
    def _preset_excludes_others(self) -> Self:
        for key in ("win_length", "hop_length", "n_fft", "fmin", "fmax", "scale"):
            if self.preset and getattr(self, key):
                raise OptionError(key, f"the preset `{self.preset}` decides `{key}`. Remove one of the two.")
        return self

    def mel(self, rate: int) -> Mel:
        if self.preset:
            return Mel.of_whisper(self.n_mels)
        window = self.win_length or min(round(rate * 0.025), self.n_fft or rate)
        n_fft = self.n_fft or 1 << (window - 1).bit_length()
        return Mel(rate, self.n_mels, n_fft, window, self.hop_length or rate // 100, self.fmin, self.fmax or rate / 2)

    def checked_mel(self, rate: int) -> Mel:
        mel = self.mel(rate)
        if self.preset and rate != WHISPER_RATE:
            raise OptionError("sample_rate", f"Whisper takes {WHISPER_RATE} Hz.")
        if mel.n_fft < mel.win_length or mel.n_fft % 2:
            raise OptionError("log_mel", f"`n_fft` must be even, and hold the window of {mel.win_length} samples.")
        if not mel.fmin < mel.fmax <= rate / 2:
            raise OptionError("log_mel", f"`fmax` must be above `fmin`, and at most {rate / 2:g} Hz.")
        if not mel.filters.any(axis=0).all():
            raise OptionError("log_mel", "some mel bins would be empty. Lower `n_mels`, or raise `n_fft`.")
        return mel


def log_mel_options(given: Any) -> Any:
    """Expand the short forms of `log_mel`: a boolean, or the name of a preset."""
    if isinstance(given, bool):
        return {} if given else None
    return {"preset": given} if isinstance(given, str) else given


class AudioOptions(ColumnFeature, ABC):
    type: Literal["audio"]
    sample_rate: Annotated[Count, Field(ge=4000, le=384_000)] = 16_000
    """Clips at another rate are resampled, with soxr at its high quality."""
    channel: Literal["mix"] | Annotated[Whole, Field(ge=0)] = "mix"
    """The mean of all channels, or one of them, numbered from 0. Where the channels cancel, `mix` is the loudest."""
    loudness_lufs: Annotated[Real, Field(ge=-70, le=0)] | None = None
    """Bring each clip to this loudness, or as near as its peak allows."""
    storage: Literal["pcm16", "flac"] = "pcm16"
    """How samples are stored. FLAC is smaller, and slower to read."""
    normalize: bool = False
    """Give each clip mean 0 and variance 1, as wav2vec2 expects. The samples are then stored as float32."""
    attention_mask: bool | None = None
    """Give a batch `attention_mask` in place of `<name>_length`. By default a feature named `input_values` does."""
    log_mel: LogMel | None = None
    prefix: str = ""
    """A folder to put before each relative path. It starts at the folder of the row's source file."""
    offset_column: str | None = "offset"
    """Where in its file a clip starts, in seconds. The default is used if the source has it."""
    duration_column: str | None = "duration"
    """How long a clip with an offset lasts, in seconds. Without an offset, the whole file is the clip."""
    min_duration_s: Positive | None = None
    """Filter out shorter clips."""
    max_duration_s: Positive | None = None
    """Filter out longer clips."""
    transcript_column: str | None = None
    """The text for the two filters below."""
    min_characters_per_second: Positive | None = None
    """Filter out clips whose transcript is shorter than this for their length."""
    max_characters_per_second: Positive | None = None
    """Filter out clips whose transcript is longer than this for their length."""
    limit_s: Annotated[Positive, Field(le=86_400)] = 600.0
    """A longer clip is rejected, as soon as so much of it has been decoded."""
    channel_column: str | None = "channel_selector"
    """Each row's channel, which overrides `channel`. The default is used if the source has it."""

    @field_validator("log_mel", mode="before")
    @classmethod
    def _short_forms(cls, given: Any) -> Any:
        return log_mel_options(given)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("duration_s", "characters_per_second"):
            low, high = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if low and high and low > high:
                raise OptionError(f"min_{name}", f"the minimum {low:g} is above the maximum {high:g}.")
        rate_filter = "min" if self.min_characters_per_second else "max" if self.max_characters_per_second else None
        if rate_filter and self.transcript_column is None:
            raise OptionError(
                f"{rate_filter}_characters_per_second", "name the column of text with `transcript_column`."
            )
        if self.transcript_column is not None and not rate_filter:
            raise OptionError(
                "transcript_column",
                "it serves only `min_characters_per_second` and `max_characters_per_second`. "
                "To keep the text, give it a feature of its own.",
            )
        if self.max_duration_s and self.max_duration_s > self.limit_s:
            raise OptionError(
                "max_duration_s", f"clips past `limit_s`, {self.limit_s:g}, are rejected. Raise that too."
            )
        if self.limit_s * self.sample_rate > 1 << 28:
            raise OptionError("limit_s", f"at this rate a clip can last {(1 << 28) // self.sample_rate:,} s at most.")
        if self.normalize and self.log_mel:
            raise OptionError("normalize", "it applies to samples. Frames have `scale` in `log_mel`.")
        if self.attention_mask and self.log_mel and self.log_mel.preset:
            raise OptionError("attention_mask", "Whisper's input always has 3,000 frames, and takes no mask.")
        if self.normalize and self.storage != "pcm16":
            raise OptionError("storage", "normalized samples are stored as float32. Remove `storage` or `normalize`.")
        if self.log_mel:
            if self.storage != "pcm16":
                raise OptionError("storage", "log-mel frames are stored as float32. Remove `storage` or `log_mel`.")
            self.log_mel.checked_mel(self.sample_rate)
        return self

    def inputs(self, available: Sequence[str]) -> list[str]:
        names = super().inputs(available)
        for key in ("offset_column", "duration_column", "transcript_column", "channel_column"):
            name = getattr(self, key)
            if name is not None and (name in available or name != AudioOptions.model_fields[key].default):
                names.append(existing_column(key, name, available))
        if self.offset_column not in names and self.duration_column not in (None, "duration"):
            raise OptionError("duration_column", "it applies to clips with an offset. Name `offset_column` too.")
        if self.offset_column not in names and self.duration_column in names[1:]:
            names.remove(self.duration_column)
        return list(dict.fromkeys(names))

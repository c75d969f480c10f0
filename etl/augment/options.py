"""The options of `Augment`."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from etl.features.audio.options import LogMel, log_mel_options
from etl.options import OptionError, Options, Real, Whole

Share = Annotated[Real, Field(ge=0, le=1)]
Natural = Annotated[Whole, Field(ge=0)]
Decibels = Annotated[Real, Field(ge=-100, le=100)]


class SpecAugment(Options):
    """The defaults are those of the Conformer paper."""

    frequency_masks: Natural = 2
    frequency_bins: Natural = 27
    """The widest frequency mask."""
    time_masks: Natural = 10
    time_share: Share = 0.05
    """The widest time mask, as a share of the clip's frames."""


class AugmentOptions(Options):
    speeds: tuple[Annotated[Real, Field(ge=0.5, le=2)], ...] = ()
    """Each clip is played at one of these speeds, which changes its pitch too."""
    gain_db: tuple[Decibels, Decibels] | None = None
    """The least and the most gain."""
    snr_db: tuple[Decibels, Decibels] = (10, 20)
    """The least and the most ratio of signal to noise."""
    noise_probability: Share = 0.5
    """The share of clips that get noise."""
    noise_seconds: Annotated[Real, Field(gt=0)] = 1800
    """How much of the noise dataset is held in memory."""
    log_mel: LogMel | None = None
    """Turn the samples into frames, after the effects above."""
    spec_augment: SpecAugment | None = None
    """Set bands of frames and of bins to the clip's mean: `True`, or a dict of the options of `SpecAugment`."""
    column: str | None = None
    """The audio feature, if a batch has several."""

    _log_mel = field_validator("log_mel", mode="before")(log_mel_options)

    @field_validator("spec_augment", mode="before")
    @classmethod
    def _switch(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("gain_db", "snr_db"):
            if (bounds := getattr(self, key)) and bounds[0] > bounds[1]:
                raise OptionError(key, f"give the lower number first: {bounds[::-1]}.")
        if self.log_mel and self.log_mel.scale == "standard":
            raise OptionError(
                "log_mel", "only a build can `scale` frames, since that takes the training rows' statistics."
            )
        return self

"""The `audio` feature type, which checks its input columns and chooses an encoder."""

import pyarrow as pa

from etl.errors import require
from etl.features.audio.options import AudioOptions
from etl.features.base import Assets, Encoder, Traits
from etl.options import OptionError


class Audio(AudioOptions):
    """Decode clips to mono at one rate. The column holds paths, a file's bytes, or Hugging Face's audio struct."""

    traits = Traits(kind="audio", takes_files=True)

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        # Imported on use, so that reading a dataset loads no audio library.
        from etl.features.audio.clips import holds_clips
        from etl.features.audio.encoders import FlacEncoder, MelEncoder, NormalizedEncoder, PcmEncoder, WhisperEncoder

        require("soundfile", "audio")
        if not holds_clips(kind := inputs.field(self.column).type):
            raise OptionError("column", f"column `{self.column}` holds {kind}, not paths, bytes or an audio struct.")
        numbers = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        for key, tests, wanted in (
            ("offset_column", numbers, "seconds"),
            ("duration_column", numbers, "seconds"),
            ("transcript_column", (pa.types.is_string,), "text"),
            ("channel_column", (*numbers, pa.types.is_string, pa.types.is_list), "channels"),
        ):
            if (column := getattr(self, key)) in inputs.names:
                kind = inputs.field(column).type
                if not any(test(kind) for test in (pa.types.is_null, *tests)):
                    remedy = " `derive` the seconds, and name that column." if wanted == "seconds" else ""
                    remedy += f" If it means something else, set `{key}: null`." if wanted != "text" else ""
                    raise OptionError(key, f"column `{column}` holds {kind}, not {wanted}.{remedy}")
        if self.log_mel:
            return (WhisperEncoder if self.log_mel.preset else MelEncoder)(name, inputs, self)
        if self.normalize:
            return NormalizedEncoder(name, inputs, self)
        return (FlacEncoder if self.storage == "flac" else PcmEncoder)(name, inputs, self)

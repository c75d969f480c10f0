"""Turn a stored signal into audio and images for the report, with only the standard library and NumPy."""

import io
import struct
import wave
import zlib
from base64 import b64encode

import numpy as np

_PEAKS = 160
_MAX_WIDTH, _THUMBNAIL_SIDE = 600, 256
# From quiet to loud.
_COLOURS = np.array([[15, 23, 42], [37, 79, 160], [45, 180, 170], [250, 240, 150]])


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"


def as_wav(samples: np.ndarray, rate: int) -> str:
    """Return a WAV data URI of `samples`, which are from -1 to 1."""
    sink = io.BytesIO()
    with wave.open(sink, "wb") as file:
        file.setparams((1, 2, rate, len(samples), "NONE", ""))
        file.writeframes(np.clip((samples * 32768).round(), -32768, 32767).astype("<i2").tobytes())
    return data_uri("audio/wav", sink.getvalue())


def peaks(samples: np.ndarray) -> list[float]:
    """Return the peak amplitude in each of `_PEAKS` equal intervals."""
    return [round(float(np.abs(part).max(initial=0)), 4) for part in np.array_split(samples, _PEAKS)]


def as_png(frames: np.ndarray) -> str:
    """Return a PNG data URI of `[frames, bins]`, with time to the right and the first bin at the bottom."""
    shown = np.nan_to_num(frames[:: -(-len(frames) // _MAX_WIDTH)].T[::-1].astype(np.float64))
    low, high = np.quantile(shown, [0.01, 1])
    levels = np.clip((shown - low) / (high - low or 1) * 255, 0, 255).astype(np.uint8)
    palette = [np.interp(np.arange(256), np.linspace(0, 255, len(_COLOURS)), component) for component in _COLOURS.T]
    return _png(levels, np.stack(palette, axis=1).astype(np.uint8).tobytes())


def as_thumbnail(pixels: np.ndarray) -> str:
    """Return a PNG data URI of uint8 `[3, H, W]`, thinned if it is large."""
    step = -(-max(pixels.shape) // _THUMBNAIL_SIDE)
    return _png(pixels[:, ::step, ::step].transpose(1, 2, 0))


def _png(levels: np.ndarray, palette: bytes = b"") -> str:
    """`levels` are RGB as `[H, W, 3]`, or places in the palette as `[H, W]`."""
    height, width = levels.shape[:2]
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, 3 if palette else 2, 0, 0, 0),
        **({b"PLTE": palette} if palette else {}),
        # Each line begins with its filter: none.
        b"IDAT": zlib.compress(np.pad(levels.reshape(height, -1), [(0, 0), (1, 0)]).tobytes()),
        b"IEND": b"",
    }
    parts = [
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    ]
    return data_uri("image/png", b"\x89PNG\r\n\x1a\n" + b"".join(parts))

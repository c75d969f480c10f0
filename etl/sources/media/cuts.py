"""Turn one of Lhotse's cuts, given as JSON, into rows that each name a segment of an audio file."""

import math
from typing import Any

from etl.errors import RowRejected
from etl.sources.media.commands import REMEDY, decoded_file

Manifest = dict[str, Any]
Row = dict[str, Any]

# The fields of a supervision that become columns.
LABELS = ("text", "speaker", "language", "gender")
# A supervision may reach this far beyond its cut, as rounded times do.
_ROUNDING_S = 0.05


def whole_cut(recording: Manifest, supervisions: list[Manifest]) -> Manifest:
    channels = [channel for source in recording["sources"] for channel in source["channels"]]
    times = {"start": 0, "duration": recording["duration"]}
    return {"id": recording["id"], **times, "channel": channels, "recording": recording, "supervisions": supervisions}


def supervision_groups(cut: Manifest, per_supervision: bool) -> list[list[Manifest]]:
    """The supervisions of each of the cut's records."""
    supervisions = cut.get("supervisions")
    if not isinstance(supervisions, list):
        return [[]]
    return [[one] for one in supervisions] if per_supervision and supervisions else [supervisions]


def custom_fields(*manifests: Any) -> Row:
    """The single values under `custom`. A later manifest's win."""
    customs = (manifest.get("custom") for manifest in manifests if isinstance(manifest, dict))
    fields = {name: value for custom in customs if isinstance(custom, dict) for name, value in custom.items()}
    return {name: value for name, value in fields.items() if isinstance(value, str | int | float)}


def row_of(cut: Manifest, supervisions: list[Manifest], per_supervision: bool) -> Row:
    """Raises RowRejected, and for a manifest of the wrong shape KeyError, TypeError or ValueError."""
    if (kind := cut.get("type")) in ("MixedCut", "PaddingCut"):
        raise RowRejected(
            f"Lhotse {kind}", "only Lhotse can mix and pad. Export with `to_shar`, or use the cuts before"
        )
    if "recording" not in cut:
        raise RowRejected("missing audio", "the cut has no recording, and its features are not read")
    recording, length = cut["recording"], _seconds(cut["duration"])
    # The `audio` feature resamples.
    if effects := [effect["name"] for effect in recording.get("transforms") or () if effect["name"] != "Resample"]:
        raise RowRejected(f"Lhotse effect {effects[0]!s:.40}", "only Lhotse can apply it. Export with `to_shar`")
    spans = [(start := _seconds(one["start"]), start + _seconds(one["duration"])) for one in supervisions]
    if any(start < -_ROUNDING_S or end > length + _ROUNDING_S for start, end in spans):
        raise RowRejected("supervision outside its cut", "the text has words that the audio lacks")
    start, end, channels, name = 0.0, length, _listed(cut["channel"]), cut["id"]
    if per_supervision and supervisions:
        [supervision], start, end = supervisions, max(spans[0][0], 0), min(spans[0][1], length)
        # A cut of one channel is that channel, whichever its supervisions name.
        channels, name = _listed(supervision.get("channel", 0)) if channels[1:] else channels, supervision["id"]
    row = custom_fields(cut, *(supervisions if len(supervisions) == 1 else ()))
    for label in LABELS:
        ordered = sorted(supervisions, key=lambda one: one["start"])
        if values := [str(one[label]) for one in ordered if one.get(label) is not None]:
            row[label] = " ".join(values) if label == "text" else values[0] if len(set(values)) == 1 else None
    names = {"id": str(name), "cut": str(cut["id"]), "recording": str(recording["id"])}
    # Lhotse rounds times so, which undoes the error of adding them.
    times = {"offset": round(_seconds(cut["start"]) + start, 8), "duration": round(end - start, 8)}
    return row | names | times | _audio(recording, channels)


def _audio(recording: Manifest, channels: list[int]) -> Row:
    """The file that has these channels of the recording, and their numbers in it."""
    sources = [source for source in recording["sources"] if not set(channels).isdisjoint(source["channels"])]
    if len(sources) > 1:
        raise RowRejected("channels in several files", "only Lhotse can join them. Use `to_mono`, or `to_shar`")
    if not sources or not set(channels) <= set(sources[0]["channels"]):
        raise RowRejected("missing channel", f"the recording has no channel {channels}")
    kind, path = sources[0]["type"], sources[0]["source"]
    selector = ",".join(str(sources[0]["channels"].index(channel)) for channel in channels)
    if kind not in ("file", "url", "command", "shar") or not isinstance(path, str):
        raise RowRejected("missing audio", f"a source of the type `{kind}` is not read")
    if kind == "command":
        if (decoded := decoded_file(path)) is None:
            raise RowRejected("shell command", f"{REMEDY}: {path:.120}")
        path, selector = decoded.path, decoded.side or selector
    return {"audio": path or None, "channel_selector": selector}


def _listed(channels: int | list[int]) -> list[int]:
    return sorted(channels) if isinstance(channels, list) else [channels]


def _seconds(value: Any) -> float:
    if not math.isfinite(seconds := float(value)):
        raise ValueError(f"{value} is no time")
    return seconds

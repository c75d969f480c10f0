"""Find Lhotse's manifests among a source's files, and read their sidecars: recordings, and the tars of Shar."""

import posixpath
import re
import tarfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from pydantic_core import from_json

from etl.errors import InputError
from etl.sources.lines.decoded import BLOCK_BYTES, transcoded
from etl.sources.lines.file import TextFile, suffix_of, text_start
from etl.sources.listing import SourceFile
from etl.sources.media.cuts import Manifest
from etl.sources.media.tar import LARGEST_MEMBER_BYTES, TAR_ERRORS, members_of, open_tar
from etl.storage.filesystems import Options

HEAD_BYTES = 160 << 10
_KIND_WORD = re.compile(r"(?<![a-z])(cuts|recordings|supervisions)(?![a-z])(?=[^/]*$)")
_SHARD = re.compile(r"(.*/)cuts((?:\.\d+)?)\.jsonl(?:\.gz)?")
_KEYS = {
    "cuts": (("id", "start", "duration", "supervisions"), ("id", "tracks")),
    "recordings": (("id", "sources", "channels", "source", "type"),),
    "supervisions": (("id", "recording_id", "start", "duration"),),
}


def kind_by_content(head: bytes) -> str | None:
    line = text_start(head).lstrip().partition("\n")[0]
    keys = set(re.findall(r'"(\w+)"\s*:', line)) if line.startswith("{") else set()
    return next((kind for kind, choices in _KEYS.items() if any(keys.issuperset(needed) for needed in choices)), None)


def kind_by_name(file: SourceFile) -> str | None:
    return match[1] if suffix_of(file) == "jsonl" and (match := _KIND_WORD.search(file.uri)) else None


def record_files(files: Sequence[SourceFile], options: Options) -> list[SourceFile]:
    """The cuts, each with its tar if it is of Shar. Without cuts, the supervisions, each with its recordings."""
    by_kind: dict[str | None, list[SourceFile]] = {}
    for file in (file for file in files if suffix_of(file) == "jsonl"):
        by_kind.setdefault(kind_by_name(file) or kind_by_content(file.read(0, HEAD_BYTES, options)), []).append(file)
    by_uri, recordings = {file.uri: file for file in files}, by_kind.get("recordings", [])
    if cuts := by_kind.get("cuts"):
        return [_with_tar(file, by_uri) for file in cuts]
    if not (recordings or "supervisions" in by_kind):
        raise InputError(
            f"{files[0]}: Lhotse's manifests are read as `.jsonl` or `.jsonl.gz`, and the source has none."
        )
    paired = []
    for file in by_kind.get("supervisions", []):
        named = by_uri.get(_KIND_WORD.sub("recordings", file.uri)) if kind_by_name(file) else None
        beside = [other for other in recordings if posixpath.dirname(other.uri) == posixpath.dirname(file.uri)]
        if not (named or len(beside) == 1):
            raise InputError(f"{file}: the source has no `recordings` file of the same name. Give the folder, or both.")
        paired.append(replace(file, sidecars=(named or beside[0],)))
    return paired or recordings


def is_shar(file: SourceFile) -> bool:
    return bool(file.sidecars) and suffix_of(file.sidecars[0]) == "tar"


def _with_tar(cuts: SourceFile, by_uri: dict[str, SourceFile]) -> SourceFile:
    shard = _SHARD.fullmatch(cuts.uri)
    tar = shard and by_uri.get(f"{shard[1]}recording{shard[2]}.tar")
    return replace(cuts, sidecars=(tar,)) if tar else cuts


def shar_clips(tar: SourceFile, options: Options) -> Iterator[tuple[str, bytes | None]]:
    """Each cut's id and audio, which is None if the cut has none or it is too large."""
    try:
        with open_tar(tar, options) as archive:
            for member in members_of(archive):
                name, _, suffix = member.name.rpartition(".")
                if suffix not in ("json", "nometa"):
                    yield name, _content(archive, member)
    except TAR_ERRORS as error:
        raise InputError(f"{tar}: not a tar file, or damaged or cut off ({error}).") from None


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes | None:
    readable = member.isfile() and 0 < member.size <= LARGEST_MEMBER_BYTES
    return archive.extractfile(member).read() if readable else None  # type: ignore[union-attr]


class Recordings:
    """Finds recordings in bounded memory. A search goes on from the last: supervisions mostly share their order."""

    def __init__(self, text: TextFile, encoding: str) -> None:
        self._text, self._encoding, self._last = text, encoding, dict[str, Manifest]()
        self._rest: Iterator[Manifest] = iter(())

    def find(self, ids: Collection[str]) -> dict[str, Manifest]:
        found = {name: recording for name, recording in self._last.items() if name in ids}
        for from_start in (False, True):
            if from_start and len(found) < len(ids):
                self._rest = self._all()
            while len(found) < len(ids) and (recording := next(self._rest, None)) is not None:
                if (name := str(recording.get("id"))) in ids:
                    found[name] = recording
        self._last = found
        return found

    def _all(self) -> Iterator[Manifest]:
        for lines in self._text.lines(BLOCK_BYTES):
            yield from filter(None, (parsed(line, self._encoding) for line in lines.texts))


def parsed(line: bytes, encoding: str) -> Manifest | None:
    try:
        return manifest if isinstance(manifest := from_json(transcoded(line, encoding)), dict) else None
    except ValueError:
        return None

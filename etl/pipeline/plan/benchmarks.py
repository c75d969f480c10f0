"""List the files of the benchmarks that `decontaminate` names, and find their columns of text."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import pyarrow as pa

from etl.curation import ngrams
from etl.curation.words import holds_text
from etl.errors import listed, suggest
from etl.options import given_options
from etl.pipeline.checkpoints import digest
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.plan.fingerprint import BENCHMARKS, DECONTAMINATE, Fingerprints
from etl.pipeline.plan.inputs import content_checksums
from etl.progress import Progress
from etl.sources.base import Format, Probe, Probing, Snapshot
from etl.sources.lines.file import suffix_of
from etl.sources.schema import SourceSchema
from etl.sources.selection import FileSource, name_of_format
from etl.sources.source_file import SourceFile, with_sidecars
from etl.spec.load import LoadedSpec
from etl.spec.model import Benchmark
from etl.spec.open_source import open_source
from etl.spec.problems import Problems
from etl.spec.split import TRAIN
from etl.storage.credentials import masked_options
from etl.storage.filesystems import Options

_PART_BYTES, _KEYS = 4 << 20, ("decontaminate", "against")
_EXTENSIONS = {"arrow", "csv", "feather", "json", "jsonl", "ndjson", "parquet", "tsv", "txt", "xlsx"}


@dataclass(frozen=True)
class BenchmarkFile:
    name: str
    """What its matches are counted under."""
    format: Format
    file: SourceFile
    probe: Probe
    schema: pa.Schema
    """The columns that hold its test items."""
    storage_options: Options


@dataclass(frozen=True)
class ListedBenchmarks:
    """The benchmarks as they are at one moment. Without `decontaminate` it is empty."""

    entries: tuple[tuple[Benchmark, list[Snapshot]], ...] = ()
    """Each entry of `against`, with a snapshot for each format that its files have."""

    def fingerprints(self, loaded: LoadedSpec, executor: Executor, progress: Progress) -> Fingerprints:
        """Digest `decontaminate` and its files.

        A local file counts by its content, so a fresh checkout of it rebuilds nothing.
        """
        if (options := loaded.spec.decontaminate) is None:
            return {}
        given = given_options(options, "against")
        contents = []
        for entry, snapshot in ((entry, snapshot) for entry, snapshots in self.entries for snapshot in snapshots):
            reading = masked_options(given_options(snapshot.format))
            checksums = content_checksums(executor, progress, files := list(with_sidecars(snapshot.files)))
            stamps = [(self._name(entry, own), checksums.get(own.uri) or [own.size_bytes, own.stamp]) for own in files]
            contents.append([name_of_format(snapshot.format), reading, stamps])
        columns = [entry.columns for entry, _ in self.entries]
        return {DECONTAMINATE: digest(given, columns, ngrams.VERSION), BENCHMARKS: digest(contents)}

    def probed(self, probing: Probing, problems: Problems) -> list[BenchmarkFile]:
        found = []
        for number, (entry, snapshots) in enumerate(self.entries):
            files = [file for snapshot in snapshots for file in self._probed(entry, snapshot, probing)]
            keys = (*_KEYS, number, "columns") if len(self.entries) > 1 else (*_KEYS, "columns")
            for finding in _column_problems(entry.columns or (), files):
                problems.add(keys, f"`decontaminate`: {finding}")
            found += files
        return found

    def _probed(self, entry: Benchmark, snapshot: Snapshot, probing: Probing) -> Iterator[BenchmarkFile]:
        options = entry.storage_options
        own = Probing(_PART_BYTES, options, probing.run, mentioned=entry.columns or ["*"])
        for file, probe in zip(snapshot.files, snapshot.format.probe_all(snapshot.files, own), strict=True):
            columns = SourceSchema([file], [probe.schema])
            fields = columns.select(name for name in entry.columns or probe.schema.names if name in columns.names)
            schema = pa.schema(field for field in fields if holds_text(field.type))
            yield BenchmarkFile(self._name(entry, file), snapshot.format, file, probe, schema, options)

    def _name(self, entry: Benchmark, file: SourceFile) -> str:
        return entry.name or str(file).partition("?")[0][len(self._folder) :]

    @cached_property
    def _folder(self) -> str:
        """The common folder of the benchmarks that have no `name`. Their files are named relative to it."""
        unnamed = (snapshot for entry, snapshots in self.entries if not entry.name for snapshot in snapshots)
        shared = posixpath.commonprefix([str(file).partition("?")[0] for own in unnamed for file in own.files])
        return shared[: shared.rfind("/") + 1]


def list_benchmarks(loaded: LoadedSpec, problems: Problems) -> ListedBenchmarks:
    entries = []
    for number, entry in enumerate(loaded.spec.decontaminate.against if loaded.spec.decontaminate else ()):
        source = open_source(entry, (*_KEYS, number), problems, loaded.spec.output, folder=loaded.folder)
        parts = _by_extension(source) if isinstance(source, FileSource) and not entry.format else [source]
        entries.append((entry, [part.snapshot() for part in parts]))
    return ListedBenchmarks(tuple(entries))


def _by_extension(source: FileSource) -> list[FileSource]:
    """Divide the files into one source for each extension, since a folder of benchmarks often mixes formats."""
    paths: dict[str, list[str]] = {}
    for file in source.current_files():
        paths.setdefault(suffix_of(file), []).append(file.address or file.uri)
    if len(paths) < 2 or not paths.keys() <= _EXTENSIONS:
        return [source]
    return [replace(source, paths={TRAIN: own}) for _, own in sorted(paths.items())]


def _column_problems(wanted: Sequence[str], files: Sequence[BenchmarkFile]) -> list[str]:
    available = dict.fromkeys(name for own in files for name in SourceSchema([own.file], [own.probe.schema]).names)
    if available and (unknown := [name for name in wanted if name not in available]):
        return [f"the benchmark has no column `{name}`. {suggest(name, available)}" for name in unknown]
    place, remedy = (f" in {listed(wanted)}", "Add its column to `columns`, or leave") if wanted else ("", "Leave")
    lacking = [own.file for own in files if not len(own.schema)]
    return [f"{file} has no text{place}, so none of its items would be found. {remedy} it out." for file in lacking[:3]]

"""List the files of the benchmarks that `decontaminate` names, and find their columns of text."""

import posixpath
from dataclasses import dataclass, replace

import pyarrow as pa

from etl.curation import ngrams
from etl.curation.words import holds_text
from etl.errors import listed, suggest
from etl.pipeline.checkpoints import digest
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.plan.fingerprint import BENCHMARKS, DECONTAMINATE, Fingerprints
from etl.pipeline.plan.inputs import content_checksums
from etl.progress import Progress
from etl.sources.base import Format, Probe, Probing, Snapshot
from etl.sources.schema import SourceSchema
from etl.sources.selection import name_of_format
from etl.sources.source_file import SourceFile, with_sidecars
from etl.spec.load import LoadedSpec
from etl.spec.model import Benchmark
from etl.spec.open_source import open_source
from etl.spec.problems import Problems
from etl.storage.credentials import masked_options
from etl.storage.filesystems import Options

_PART_BYTES, _KEYS = 4 << 20, ("decontaminate", "against")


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

    entries: tuple[tuple[Benchmark, Snapshot], ...] = ()

    def names(self) -> list[list[str]]:
        """For each file of each entry: the entry's `name`, or the file's path below the folder of all."""
        paths = [[str(file).partition("?")[0] for file in snapshot.files] for _, snapshot in self.entries]
        unnamed = [path for (entry, _), own in zip(self.entries, paths, strict=True) if not entry.name for path in own]
        shared = posixpath.commonprefix(unnamed).rfind("/") + 1
        return [
            [entry.name or path[shared:] for path in own] for (entry, _), own in zip(self.entries, paths, strict=True)
        ]

    def fingerprints(self, loaded: LoadedSpec, executor: Executor, progress: Progress) -> Fingerprints:
        """A local file counts by its content, so that a copy or a fresh checkout of it rebuilds nothing."""
        if (options := loaded.spec.decontaminate) is None:
            return {}
        given, contents = [options.model_dump(mode="json", exclude_defaults=True, exclude={"against"})], []
        for entry, snapshot in self.entries:
            reading = masked_options(snapshot.format.model_dump(mode="json", exclude_defaults=True))
            given.append({"columns": entry.columns, "format": [name_of_format(snapshot.format), reading]})
            checksums = content_checksums(executor, progress, files := list(with_sidecars(snapshot.files)))
            contents.append([checksums.get(file.uri) or [file.size_bytes, file.stamp] for file in files])
        return {DECONTAMINATE: digest(given, ngrams.VERSION), BENCHMARKS: digest(self.names(), contents)}

    def probed(self, probing: Probing, problems: Problems) -> list[BenchmarkFile]:
        found = []
        for number, ((entry, snapshot), names) in enumerate(zip(self.entries, self.names(), strict=True)):
            wanted, options = entry.columns or (), entry.storage_options
            own = Probing(_PART_BYTES, options, probing.run, mentioned=wanted or ["*"])
            probes, available = snapshot.format.probe_all(snapshot.files, own), dict[str, None]()
            for name, file, probe in zip(names, snapshot.files, probes, strict=True):
                columns = SourceSchema([file], [probe.schema])
                available |= dict.fromkeys(columns.names)
                fields = columns.select(column for column in wanted or probe.schema.names if column in columns.names)
                schema = pa.schema(field for field in fields if holds_text(field.type))
                found.append(BenchmarkFile(name, snapshot.format, file, probe, schema, options))
            keys = (*_KEYS, number, "columns") if len(self.entries) > 1 else (*_KEYS, "columns")
            unknown = [column for column in wanted if column not in available] if available else []
            for column in unknown:
                problems.add(
                    keys, f"`decontaminate`: the benchmark has no column `{column}`. {suggest(column, available)}"
                )
            lacking = [str(own.file) for own in found[-len(names) :] if not len(own.schema)]
            if lacking and not unknown:
                place = f" in {listed(wanted)}" if wanted else ""
                problems.add(
                    keys,
                    f"`decontaminate`: {lacking[0]} has no text{place}, so none of its items would be found. "
                    + ("Add its column to `columns`, or leave" if wanted else "Leave")
                    + " the file out.",
                )
        return found


def list_benchmarks(loaded: LoadedSpec, problems: Problems) -> ListedBenchmarks:
    entries = []
    for number, entry in enumerate(loaded.spec.decontaminate.against if loaded.spec.decontaminate else ()):
        snapshot = open_source(entry, (*_KEYS, number), problems, loaded.spec.output, folder=loaded.folder).snapshot()
        entries.append((entry, replace(snapshot, files=sorted(snapshot.files, key=lambda file: file.uri))))
    return ListedBenchmarks(tuple(entries))

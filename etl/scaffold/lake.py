"""Read what a path names: a lakehouse table, a folder of such tables and other files, or files alone."""

import posixpath
import re

from etl.errors import InputError
from etl.scaffold.files import other_files
from etl.scaffold.folder import choose_source, profile_of, read_folder, with_choice
from etl.scaffold.joins import Joins
from etl.scaffold.profile import Profile
from etl.scaffold.sample import FOR_KEYS, Sample, sample_of_snapshot, with_rows
from etl.scaffold.tables import find_tables
from etl.sources.base import Source
from etl.sources.lake.logs import tables_around
from etl.sources.listing import SourceFile
from etl.sources.selection import FileSource
from etl.spec import model
from etl.spec.open_source import open_source
from etl.spec.problems import Problems
from etl.storage.filesystems import Options


def read_path(path: str, output: str, target: str | None, options: Options) -> tuple[Sample, Joins | None]:
    if not isinstance(source := _opened(path, output, options), FileSource):
        return sample_of_snapshot([path], source.snapshot()), None
    files = source.current_files()
    roots = [root for root in tables_around([file.uri for file in files], options) if root.startswith(f"{path}/")]
    return _read_tables(path, roots, files, output, target, options) if roots else read_folder(path, files, target)


def _opened(path: str, output: str, options: Options) -> Source:
    return open_source(
        model.Source.model_validate({"path": path, "storage_options": options}),
        ("source",),
        Problems("spec", {}),
        output,
    )


def _read_tables(
    path: str, roots: list[str], files: list[SourceFile], output: str, target: str | None, options: Options
) -> tuple[Sample, Joins | None]:
    profiles, snapshots, problems, taken = [], {}, dict[str, InputError](), {"source"}
    for root in roots:
        name = re.sub(r"\W+", "_", posixpath.basename(root))
        while name in taken:
            name += "_2"
        taken.add(name)
        try:
            snapshots[name] = found = _opened(root, output, options).snapshot()
            size_bytes = sum(file.size_bytes for file in found.files)
            profiles.append(Profile(name, sample_of_snapshot([root], found, FOR_KEYS), [root], size_bytes))
        except InputError as error:
            problems[name] = error
    inside = tuple(f"{root}/" for root in roots)
    read = [file for file in files if file.uri.startswith(inside)]
    for table in find_tables([file for file in files if not file.uri.startswith(inside)], least=1):
        while table.name in taken:
            table.name += "_2"
        taken.add(table.name)
        if profile := profile_of(path, files, table):
            profiles.append(profile)
            read += table.files
    joins = choose_source(profiles, list(problems.values()), target)
    joins.left_out |= {name: str(error) for name, error in problems.items()}
    source = joins.source
    is_lake = source.name in snapshots
    sample = sample_of_snapshot(source.paths, snapshots[source.name]) if is_lake else with_rows(source.sample)
    return with_choice(sample, joins, len(profiles) + len(problems), other_files(files, read), target), joins

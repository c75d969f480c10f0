"""Tell which of a folder's files belong to one table, by their names and their columns."""

import posixpath
import re
from dataclasses import dataclass, field

from etl.errors import InputError
from etl.scaffold.files import kind_of, paths_of
from etl.scaffold.names import is_id_name, is_time_name, plain, singulars
from etl.scaffold.sample import format_named, spread
from etl.sources.base import Probing
from etl.sources.detect import format_of
from etl.sources.listing import SourceFile
from etl.sources.split_names import SPLIT_WORD

_FORMATS = ("parquet", "csv", "json", "arrow", "excel")
# Files with more different names than this are named after what is in them, such as a city each.
_MAX_NAMES = 64
_SHARED_COLUMNS = 0.6
_NUMBERING = re.compile(
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<![a-z])(?=[a-f]*\d)[0-9a-f]{8,}(?![a-z])|(?<=\d)[tz](?![a-z])"
    r"|(?<![a-z])[cqvw]\d+|\d+|(?<![a-z])(part|chunk|shard|of|snappy|zstd|gzip|gz|zst|bz2)(?![a-z])"
)


@dataclass
class TableFiles:
    name: str
    format: str
    files: list[SourceFile]
    columns: set[str] = field(default_factory=set)
    """The names of the columns, in lower case. Empty if there is a `problem`."""
    problem: InputError | None = None
    referred_to: bool = False
    """Whether another table has a column such as `city_id` for the `id` of this one, `cities`."""

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)


def find_tables(files: list[SourceFile], least: int = 2) -> list[TableFiles]:
    """The largest first. Files whose names differ only in numbers are one table, and so are those with like columns."""
    groups = _grouped(files, None)
    if len(groups) > _MAX_NAMES:
        groups = _grouped(files, 1)
    if not least <= len(groups) <= _MAX_NAMES:
        return []
    tables: list[TableFiles] = []
    probed = sorted(filter(None, map(_probed, groups.items())), key=lambda table: -table.size_bytes)
    columns = {plain(column) for table in probed for column in table.columns}
    for table in probed:
        table.referred_to = "id" in table.columns and any(f"{row}id" in columns for row in singulars(table.name) if row)
        same = (other for other in tables if kind_of(other.files[0]) == kind_of(table.files[0]))
        if other := next((other for other in same if alike(other, table)), None):
            other.files = sorted([*other.files, *table.files], key=lambda file: file.uri)
        else:
            tables.append(table)
    taken = {"source"}
    for table in tables:
        folder = _own_folder(table.files, files)
        stem = (folder and _words(posixpath.basename(folder).removesuffix(".xlsx"))) or table.name or "table"
        table.name = next(
            name for n in range(len(taken) + 1) if (name := f"{stem}_{n + 1}" if n else stem) not in taken
        )
        taken.add(table.name)
    return sorted(tables, key=lambda table: -table.size_bytes)


def alike(first: TableFiles, second: TableFiles) -> bool:
    """Whether two have the same columns, or share most of them, and not only keys and times."""
    if first.name != second.name and (first.referred_to or second.referred_to):
        return False
    shared, either = first.columns & second.columns, first.columns | second.columns
    values = [name for name in shared if not (is_id_name(name) or is_time_name(name))]
    return bool(shared) and (shared == either or (len(shared) >= _SHARED_COLUMNS * len(either) and len(values) > 1))


def table_paths(chosen: list[SourceFile], all_files: list[SourceFile]) -> list[str]:
    folder = _own_folder(chosen, all_files)
    return [folder] if folder else paths_of(chosen, all_files)


def _own_folder(chosen: list[SourceFile], all_files: list[SourceFile]) -> str | None:
    """The highest folder that has these files and no others."""
    taken = {file.uri for file in chosen}
    others, first = [file.uri for file in all_files if file.uri not in taken], chosen[0]
    root, names = first.uri.removesuffix(first.name), first.name.split("/")
    for folder in (root + "/".join(names[:depth]) for depth in range(1, len(names))):
        if all(uri.startswith(f"{folder}/") for uri in taken) and not any(u.startswith(f"{folder}/") for u in others):
            return folder
    return None


def _words(name: str) -> str:
    """A file's or a folder's name without numbers, dates and splits. Nothing is left of a partition's."""
    rest = SPLIT_WORD.sub("", _NUMBERING.sub(" ", "" if "=" in name else name.lower()))
    return "_".join(re.findall(r"[^\W_]+", rest))


def _grouped(files: list[SourceFile], depth: int | None) -> dict[tuple[str, ...], list[SourceFile]]:
    """By their kind and the names along their paths: the first `depth`, or all."""
    groups: dict[tuple[str, ...], list[SourceFile]] = {}
    for file in files:
        *folders, last = file.name.split("/")
        kind = kind_of(file)
        stem = last.lower().rpartition(f".{kind}")[0] if kind and not file.is_sheet else last
        names = [words for name in (*folders, stem) if (words := _words(name))]
        groups.setdefault((kind, *names[:depth]), []).append(file)
    return groups


def _probed(group: tuple[tuple[str, ...], list[SourceFile]]) -> TableFiles | None:
    (_, *names), files = group
    try:
        name = format_of(files, {})
    except InputError:
        return None
    if name not in _FORMATS:
        return None
    table = TableFiles(names[-1] if names else _words_of_split(files), name, files)
    try:
        probed = spread([file for file in files if file.size_bytes] or files, 3)
        probes = format_named(name).probe_all(probed, Probing(1 << 20, {}, sampled=True))
        table.columns = {column.casefold() for probe in probes for column in probe.schema.names}
    except InputError as error:
        table.problem = error
    return table


def _words_of_split(files: list[SourceFile]) -> str:
    return "train" if any(SPLIT_WORD.search(file.name) for file in files) else ""

"""Read a path as one source or, if it has different tables, choose the source among them and link the others."""

import pyarrow as pa

from etl.errors import InputError, suggest
from etl.scaffold import names
from etl.scaffold.files import FLAT, by_split, choose_files, lists_clips, other_files
from etl.scaffold.image_folders import read_images
from etl.scaffold.image_lookups import with_target
from etl.scaffold.images import image_label
from etl.scaffold.joins import Joins
from etl.scaffold.keys import find_keys
from etl.scaffold.links import Link, WouldLeak, links_to
from etl.scaffold.profile import Profile
from etl.scaffold.sample import FOR_KEYS, Sample, with_rows
from etl.scaffold.tables import TableFiles, alike, find_tables, table_paths
from etl.scaffold.triples import triple_files
from etl.sources.listing import SourceFile
from etl.sources.media.corpus import is_audio
from etl.sources.media.images import is_image
from etl.spec.split import TRAIN

_TEXT_COLUMNS = {"text", "content", "messages", "conversations", "instruction", "prompt", "chosen"}
_LABEL_WORDS = {"label", "labels", "target", "y", "clicked", "churned", "converted", "fraud"}


def read_folder(path: str, files: list[SourceFile], target: str | None) -> tuple[Sample, Joins | None]:
    if images := read_images(path, files):
        return _with_lookups(path, files, images, target) if images.format in FLAT else (images, None)
    one = choose_files(path, files)
    if one.format in ("csv", "text", "edges") and target is None and (triples := triple_files(path, files)):
        return with_rows(triples), None
    tables = find_tables(files) if _may_hold_tables(one, files) else []
    # A copy of a table in another format is no second table.
    tables = [table for n, table in enumerate(tables) if not any(alike(table, other) for other in tables[:n])]
    if sum(not table.problem for table in tables) < 2:
        return with_rows(one), None
    profiles = [profile for table in tables if (profile := profile_of(path, files, table))]
    problems = [table for table in tables if table.problem]
    joins = choose_source(profiles, [table.problem for table in problems if table.problem], target)
    is_graph = one.format == "edges" and target is None and len(joins.used) < 2
    if is_graph or (not joins.links and _TEXT_COLUMNS.intersection(*(table.columns for table in tables))):
        return with_rows(one), None
    for table in problems:
        assert table.problem is not None
        if table.size_bytes > joins.source.size_bytes:
            raise table.problem
        joins.left_out[table.name] = str(table.problem)
    others = other_files(files, [file for table in tables for file in table.files])
    return with_choice(with_rows(joins.source.sample), joins, len(tables), others, target), joins


def _with_lookups(
    path: str, files: list[SourceFile], sample: Sample, target: str | None
) -> tuple[Sample, Joins | None]:
    """A table that names images is the source, whichever table has the target."""
    source, own = Profile("images", sample, [], 0), {file.uri for file in sample.files}
    others = find_tables([file for file in files if file.uri not in own and not is_image(file)], least=1)
    # A test set or a sample submission has no columns of its own.
    others = [table for table in others if table.columns - set(map(str.casefold, source.columns))]
    others = [table for table in others if "submission" not in table.name]
    profiles = [profile for table in others if (profile := profile_of(path, files, table))]
    label = target or image_label({name: source.column(name) for name in sample.rows.column_names})
    joins = _joins(source, profiles, label)
    return (with_target(sample, joins, target), joins) if joins.links else (sample, None)


def choose_source(profiles: list[Profile], problems: list[InputError], target: str | None) -> Joins:
    """The likeliest source, with its links to the other tables. `problems` are why further ones could not be read."""
    having = [table for table in profiles if target in (None, *table.columns)]
    if not having:
        columns = {name for table in profiles for name in table.sample.rows.column_names}
        wrong = InputError(f"--target: no table has a column `{target}`. {suggest(str(target), sorted(columns))}")
        raise next(iter(problems), wrong)
    return max((_joins(source, profiles, target) for source in having), key=_rank)


def with_choice(sample: Sample, joins: Joins, count: int, others: list[str], target: str | None) -> Sample:
    """The source's sample, with remarks on how it was chosen of `count` tables, on `others`, and on the tables."""
    chosen = f"which has `{target}`" if target else "which refers to the most. --target chooses the table that has it"
    sample.remarks = [
        *([f"guess: of {count} tables, the source is `{joins.source.name}`, {chosen}"] if count > 1 else []),
        *dict.fromkeys(sample.remarks),
        *others,
        *(f"Table `{table.name}`: {remark}" for table in joins.used for remark in table.sample.remarks),
    ]
    return sample


def _may_hold_tables(one: Sample, files: list[SourceFile]) -> bool:
    if len(files) == 1 or any(map(is_audio, files)) or (one.format == "json" and lists_clips(one.files[0])):
        return False
    # Hugging Face's `save_to_disk` writes its own files beside the rows.
    return one.format in FLAT or (one.format == "arrow" and not any(file.name.endswith("state.json") for file in files))


def profile_of(path: str, files: list[SourceFile], table: TableFiles) -> Profile | None:
    """Read a table. If that fails, the table gets the problem."""
    if table.problem:
        return None
    chosen, paths = by_split(path, files, table.files, table.format), table_paths(table.files, files)
    if len(chosen.paths) == 1:
        chosen.paths[TRAIN] = paths
    try:
        return Profile(table.name, with_rows(chosen, FOR_KEYS), paths, table.size_bytes)
    except InputError as error:
        table.problem = error
        return None


def _joins(source: Profile, tables: list[Profile], target: str | None) -> Joins:
    links, left_out = list[Link](), dict[str, str]()
    unlinked = [table for table in tables if table is not source]
    starts: list[Link | None] = [None]
    # The list grows: a lookup's own keys lead to further lookups.
    for through in starts:
        for table in list(unlinked):
            keys, why = find_keys(through.table if through else source, table, target)
            keys = [key for key in keys if not through or (key.is_unique and key.ours != through.key.theirs)]
            left_out.setdefault(table.name, why)
            if not keys:
                continue
            unlinked.remove(table)
            try:
                found = links_to(source, table, keys, through)
            except WouldLeak as reason:
                left_out[table.name] = str(reason)
            else:
                del left_out[table.name]
                links += found
                # Keys are followed only from a table that is joined once, and has no key twice.
                starts += [
                    link for link in found if link.kind == "lookup" and link.key.distinct_share == 1 == len(found)
                ]
    return Joins(source, links, left_out)


def _rank(joins: Joins) -> tuple[bool, int, bool, int]:
    """The source is named as training data, or refers to the most tables, or has a label, or is the largest."""
    source = joins.source
    joined = (link for link in joins.links if link.kind != "aggregate")
    referred = {link.table.name for link in joined if len(link.table.columns) > len(link.key.theirs)}
    labelled = any(
        pa.types.is_boolean(field.type) or not _LABEL_WORDS.isdisjoint(names.words(field.name))
        for field in source.sample.rows.schema
    )
    return source.name == TRAIN or len(source.sample.paths) > 1, len(referred), labelled, source.size_bytes

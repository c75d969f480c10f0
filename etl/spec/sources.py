"""Check the entries of `sources` against one another, before any file is read."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from etl.errors import InputError, listed
from etl.joins.options import SOURCE
from etl.spec.given import frames_in, with_other_data
from etl.spec.model import Spec
from etl.spec.problems import Problems
from etl.spec.split import MOST_SPLITS, TRAIN


def with_shared_block(content: dict[str, Any], problems: Problems) -> dict[str, Any]:
    """Under `sources`, the spec's `source` has no files and holds what the entries share: their `time`."""
    if "sources" not in content:
        return content
    if "source" in content:
        problems.add(("sources",), "give `source` or `sources`, not both.")
    entries = content["sources"].values() if isinstance(content["sources"], Mapping) else ()
    times = (entry.get("time") for entry in entries if isinstance(entry, Mapping))
    return content | {"source": {"time": next((time for time in times if isinstance(time, str)), None)}}


def named_path(given: str | os.PathLike[str], names: Collection[str]) -> tuple[str, str]:
    """The name and the path in `NAME=PATH`. The name is empty unless it is one of `names`."""
    name, equals, path = os.fspath(given).partition("=")
    return (name, path) if equals and name in names else ("", os.fspath(given))


def with_replaced_path(sources: Any, given: str | os.PathLike[str]) -> Any:
    """`sources` with the path that `--source NAME=PATH` gives. A spec with one entry needs no name."""
    if not isinstance(sources, Mapping) or not sources:
        return sources
    name, path = ("", given) if frames_in(given) else named_path(given, sources)
    if not name and len(sources) > 1:
        raise InputError(
            "The spec has several sources. Say whose path to replace: --source NAME=PATH. The names are "
            f"{listed(list(sources))}."
        )
    name = name or next(iter(sources))
    return {**sources, name: with_other_data(sources[name], path)}


def check_sources(spec: Spec, problems: Problems) -> None:
    if not spec.sources:
        return
    weighted = [name for name, entry in spec.sources.items() if entry.weight is not None]
    for name, entry in spec.sources.items():
        path = ("sources", name)
        if name == SOURCE or name in spec.tables:
            problems.add(path, f"`{name}` is the name of a table. Name the source differently.")
        if weighted and entry.weight is None:
            problems.add(path, f"`{weighted[0]}` has a `weight`, and `{name}` has none. Give all sources one, or none.")
        if entry.time != spec.source.time:
            problems.add(
                (*path, "time"),
                f"all sources need the same `time`, here `{spec.source.time}`. If `{name}` has its times under another "
                f"name, add `derive: {{{spec.source.time}: {entry.time or 'COLUMN'}}}` to it.",
            )
        if entry.weight and entry.path and TRAIN not in entry.path:
            problems.add((*path, "weight"), f"`{name}` has no `{TRAIN}` files, so its `weight` must be 0.")
        for split in (split for split in (spec.split.names if spec.split else ()) if split != TRAIN):
            if split in entry.path:
                problems.add(("split",), f"`{name}` has files of its own for `{split}`. Name this split differently.")
    if weighted and not any(entry.weight for entry in spec.sources.values()):
        problems.add(("sources",), "every `weight` is 0, so nothing would be read.")
    splits = {split for entry in spec.sources.values() for split in entry.path or [TRAIN]}
    if TRAIN not in splits:
        problems.add(("sources",), f"a source must have a split named `{TRAIN}`: the statistics come from it.")
    if len(splits) > MOST_SPLITS:
        problems.add(("sources",), f"there can be at most {MOST_SPLITS} splits.")

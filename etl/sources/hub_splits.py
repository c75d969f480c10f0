"""Keep the splits of a dataset on the Hub apart. Its card tells them, or else the names of its files."""

import fnmatch
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fsspec.utils import glob_translate

from etl.errors import InputError, listed
from etl.sources import hub
from etl.sources.source_file import SourceFile
from etl.storage.filesystems import Options

_TRAIN = "train"
_SPLITS = {
    **dict.fromkeys(("train", "training"), _TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)})(?![a-z])")
_SHARD = re.compile(r"([a-z]\w*)-\d{5}-of-\d{5}", re.A)


def with_hub_splits(
    files: list[SourceFile], paths: Mapping[str, Collection[str]], options: Options
) -> list[SourceFile]:
    """Assign the files of each path that leads to several splits. `paths` gives the URIs that each led to."""
    by_uri = {file.uri: file for file in files}
    for path, uris in paths.items():
        found = [by_uri[uri] for uri in uris if uri in by_uri] if hub.is_hub(path) else []
        # A layout such as Common Voice has assigned its splits itself.
        if len(found) > 1 and len({file.split for file in found}) == 1:
            by_uri |= {file.uri: file for file in _assigned(path, found, options)}
    order = {name: place for place, name in enumerate((_TRAIN, "validation", "test"))}
    assigned = list(by_uri.values())
    return files if assigned == files else sorted(assigned, key=lambda file: order.get(file.split, len(order)))


def _assigned(path: str, files: list[SourceFile], options: Options) -> list[SourceFile]:
    names = [hub.parse(file.uri).path.lstrip("/") for file in files]
    by_card = _by_card(path, files, options)
    splits = [by_card.get(file.uri) or split for file, split in zip(files, _by_names(names), strict=True)]
    distinct = set(splits)
    held_out = any(_SPLITS[match[1]] != _TRAIN for split in distinct if (match := _WORD.search(split)))
    if len(distinct) == 1 or not (held_out or (_TRAIN in distinct and "" not in distinct)):
        return files
    if files[0].split == _TRAIN and _TRAIN in distinct and "" not in distinct:
        return [replace(file, split=split) for file, split in zip(files, splits, strict=True)]
    examples = dict(zip(reversed(splits), reversed(names), strict=True))
    described = ", ".join(f"{name} ({split or 'no split'})" for split, name in sorted(examples.items()))
    raise InputError(
        f"{path}: this would put files of several splits into `{files[0].split}`: {described}. Give each split its "
        "own patterns, as in `path: {train: PATTERN, test: PATTERN}`."
    )


def _by_names(names: Sequence[str]) -> list[str]:
    """`test-00000-of-00001` tells its split, whatever that is called. Otherwise the first word of a split does."""
    shards = [match[1] if (match := _SHARD.match(posixpath.basename(name))) else "" for name in names]
    if not any(map(_WORD.search, shards)):
        shards = [""] * len(names)
    words = [match[1] if (match := _WORD.search(name.lower())) else "" for name in names]
    return [_SPLITS.get(shard or word, shard) for shard, word in zip(shards, words, strict=True)]


def _by_card(path: str, files: Sequence[SourceFile], options: Options) -> dict[str, str]:
    """By URI: the split of each file that the card lists. One subset must have them all."""
    names = {file.uri: hub.parse(file.stored.uri).path.lstrip("/") for file in files}
    subsets = {
        config.get("config_name", "default"): {
            uri: split for split, pattern in _patterns(config) for uri, name in names.items() if pattern.match(name)
        }
        for config in hub.configs_of(files[0].stored.address, options)
    }
    largest = max(subsets.values(), key=len, default={})
    if any(uri not in largest for subset in subsets.values() for uri in subset):
        found = [name for name, subset in subsets.items() if subset]
        raise InputError(
            f"{path}: this has the files of several subsets, {listed(found)}. Give the folder or the pattern of one, "
            "or a list of those that belong together."
        )
    return largest


def _patterns(config: Mapping[str, Any]) -> Iterator[tuple[str, re.Pattern[str]]]:
    """A subset's patterns, each with its split if the card names one."""
    given = config.get("data_files") or "**"
    for entry in given if isinstance(given, list) else [given]:
        split, paths = (str(entry["split"]), entry["path"]) if isinstance(entry, dict) else ("", entry)
        for pattern in paths if isinstance(paths, list) else [paths]:
            whole = posixpath.normpath(posixpath.join(config.get("data_dir") or "", pattern))
            # The Hub takes `**.csv`, which fsspec refuses.
            regex = fnmatch.translate(whole.replace("**/", "*")) if "**" in whole else glob_translate(whole)
            yield re.sub(r"[^\w-]", "_", _SPLITS.get(split, split), flags=re.A), re.compile(regex)

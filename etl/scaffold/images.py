"""Draft the features of images, and find the folder in which a table's images lie."""

import posixpath
from collections import Counter
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError, MissingExtraError, StoreError
from etl.options import OptionError
from etl.scaffold.columns import Guess
from etl.scaffold.draft import Draft, quoted
from etl.scaffold.model import Wanted
from etl.scaffold.sample import Sample, spread
from etl.scaffold.trial import record_trial, try_feature
from etl.sources.linked import SourceLinks
from etl.sources.listing import IMAGE_SUFFIXES
from etl.sources.media.images import PATH_COLUMNS, split_of
from etl.storage.filesystems import open_filesystem, protocol_of

_TRIAL_IMAGES, _MOST_FOLDERS = 16, 64
_LABELS = ("label", "labels", "cls", "class")


def draft_images(draft: Draft, sample: Sample, guesses: dict[str, Guess], wanted: Wanted) -> list[str]:
    """Add a feature for each column of images. Returns the columns that this settles, which are none without images."""
    columns = [
        name for name, guess in guesses.items() if guess.kind == "image" and name.partition(".")[0] in (name, "")
    ]
    # A tar's images come under their extensions too.
    copies = [name for name in columns if "image" in columns and name in IMAGE_SUFFIXES]
    rows = spread(range(len(sample.rows)), _TRIAL_IMAGES)
    used = [name for name in columns if name not in copies and _add(draft, sample, name, rows, wanted)]
    if sample.image_key and not used:
        name, suffix = sample.image_key
        draft.keys["derive"] = (
            {"image_path": f"concat({quoted(name)}, '{suffix}')"},
            f"guess: `{name}` names the images",
        )
        paths = [None if value is None else f"{value}{suffix}" for value in sample.rows[name].to_pylist()]
        sample.rows = sample.rows.append_column("image_path", pa.array(paths, pa.string()))
        used = [name] if _add(draft, sample, "image_path", rows, wanted) else []
    if not used:
        return []
    if sample.format.startswith("images"):
        copies += [name for name in (*PATH_COLUMNS, "split") if name in guesses and name != "label"]
    return [*used, *copies, *(name for name in guesses if name.partition(".")[0] in used)]


def image_label(columns: dict[str, pa.Array]) -> str | None:
    """The column of classes that a set of images has by custom."""
    found = (name for name in _LABELS if name in columns and not pa.types.is_nested(columns[name].type))
    return next((name for name in found if pc.count_distinct(columns[name]).as_py() > 1), None)


def image_split(draft: Draft, sample: Sample) -> None:
    """Keep the splits of the images' folders, and keep the rows of one image together."""
    if not sample.options.get("assign_splits", True):
        values = {name: name for name in ("train", "validation", "test") if name in map(split_of, sample.image_names)}
        draft.keys["split"] = {"column": "split", "values": values}, "guess: the images' folders tell their splits"
    elif "split" in draft.keys:
        column = next(options["column"] for options, _ in draft.features.values() if options["type"] == "image")
        paths = sample.rows[column]
        if (
            paths.type == pa.string()
            and not sample.format.startswith("images")
            and len(paths.drop_null().unique()) < pc.count(paths).as_py()
        ):
            by_image = {"fractions": draft.keys["split"][0]["fractions"], "by": column}
            draft.keys["split"] = by_image, "guess: the rows of one image belong in one split"


def _add(draft: Draft, sample: Sample, column: str, picks: list[int], wanted: Wanted) -> bool:
    rows, options = sample.rows.take(picks), dict[str, Any](type="image", column=column)
    folders = [sample.read_files[number].folder for number in sample.file_numbers[picks]]
    if rows[column].type == pa.string():
        paths = rows[column].to_pylist()
        if any(path and protocol_of(path) in ("http", "https") for path in paths):
            draft.left_out[column] = "addresses of images on the web, which `type: image` would download"
            return False
        if (prefix := _prefix(sample, paths, folders)) is None:
            draft.left_out[column] = "it names images that were not found. `type: image` takes their folder as `prefix`"
            return False
        options |= {"prefix": prefix} if prefix else {}
    if model := wanted.model if wanted.model and wanted.model.takes_images else None:
        name = draft.add("pixel_values", options | {"processor": model.tokenizer}, "images, as the model takes them")
    else:
        why = "images, resized and cropped to this size. `processor: MODEL` prepares them for a pre-trained model"
        name = draft.add("image" if column == "image_path" else column, options | {"size": 224}, why)
    try:
        trial = try_feature(
            draft.features[name][0], rows, wanted.folder, SourceLinks(folders.__getitem__, near=sample.read_files)
        )
        record_trial(draft, sample, name, trial)
    except OptionError as error:
        raise InputError(f"--tokenizer: {error.message}") from None
    except (MissingExtraError, StoreError) as error:
        sample.remarks.append(f"The images were not tried: {error}")
    return True


def _prefix(sample: Sample, paths: list[str | None], folders: list[str]) -> str | None:
    """The first folder in which most of the paths lead to a file, if there is one."""

    def holds_most(prefix: str) -> bool:
        links = SourceLinks(folders.__getitem__, near=sample.read_files)
        uris = [links.locate(row, path.replace("\\", "/"), prefix) for row, path in enumerate(paths) if path]
        return 2 * sum(bool(link and link.stamp) for link in links.follow(uris, heads=False)) > len(uris)

    with suppress(StoreError, OSError):
        if holds_most(""):
            return ""
        filesystem, start = open_filesystem(folders[0])
        beside = [entry["name"] for entry in filesystem.ls(start, detail=True) if entry["type"] == "directory"]
        fullest = Counter(posixpath.dirname(name) for name in sample.image_names).most_common(_MOST_FOLDERS)
        first = sample.read_files[0]
        table = posixpath.dirname(posixpath.dirname(first.name) if first.is_sheet else first.name) or "."
        listed = [posixpath.relpath(folder or ".", table) for folder, _ in fullest]
        nearby = [*listed, *sorted(map(posixpath.basename, beside))[:_MOST_FOLDERS], ".."]
        # Test images are often numbered as the training images are.
        return next(
            filter(holds_most, sorted(nearby, key=lambda name: split_of(f"{name}/") not in ("train", None))), None
        )
    return None

"""A folder of images, each a record, whose folders name their classes and perhaps their splits."""

import posixpath
import re
from dataclasses import replace
from typing import ClassVar

import pyarrow as pa
import xxhash

from etl.errors import InputError
from etl.sources.base import Part, Probe, Request
from etl.sources.listing import IMAGE_SUFFIXES, SourceFile
from etl.sources.media.corpus import stem_of
from etl.sources.media.one_per_file import OnePerFile
from etl.sources.split_names import in_splits, split_in
from etl.storage.filesystems import Options

PATH_COLUMNS = ("id", "folder", "name", "label")
_PLAIN = pa.schema(dict.fromkeys(("image", *PATH_COLUMNS, "checksum"), pa.string()))
_CAPTIONED = _PLAIN.append(pa.field("text", pa.string()))
_SPLIT_FOLDER = re.compile(r"(?<![^-_ /])(train|dev|val|valid|validation|test)(?:ing)?(?:[-_ ][^/]*|\d*)/", re.I)
_HELD_OUT = re.compile(r"([^/]*_)?(dev|val|valid|validation|test|testing)\d*", re.I)
_RANGE_BYTES = 4 << 20


class Images(OnePerFile):
    """Image files, recognised by their extensions. The columns are `image`, `label` (the name of the class folder),
    `id`, `folder`, `name`, `checksum`, and `text` from a `.txt` file of the same name."""

    position_unit: ClassVar[str] = "image"
    beside_rule: ClassVar[str] = "named after an image, and not its caption"

    @staticmethod
    def is_record(file: SourceFile) -> bool:
        return is_image(file)

    @property
    def identity_columns(self) -> tuple[str, ...]:
        """An image keeps its split when it is renamed or filed under another class, and copies share a split."""
        return ("checksum",)

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        captions = {file.uri[:-4]: (file,) for file in files if file.uri.endswith(".txt")}
        images = self.record_files(files, "an image")
        if captions:
            images = [replace(file, sidecars=captions.get(stem_of(file.uri), ())) for file in images]
        return with_splits(images) if self.assign_splits else images

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        return Probe(_CAPTIONED if file.sidecars else _PLAIN, [Part(0, 1, file.size_bytes, 1)])

    def row(self, file: SourceFile, request: Request) -> dict[str, str | None]:
        checksum = _checksum(file, request.storage_options) if "checksum" in request.schema.names else None
        return {"image": posixpath.basename(file.uri), **path_values(file.name, file.split), "checksum": checksum}


def is_image(file: SourceFile) -> bool:
    # Synology's servers keep thumbnails of each photo in such a folder.
    return file.uri.rpartition(".")[2].lower() in IMAGE_SUFFIXES and "/@eaDir/" not in file.uri


def path_values(path: str, split: str) -> dict[str, str | None]:
    """The PATH_COLUMNS of an image, from its path within the source."""
    stem = stem_of(path)
    *folders, name = stem.split("/")
    classes = folders[:-1] if folders[-1:] == ["images"] else folders
    # Test images often come without classes.
    unlabelled = not classes or (split != "train" and bool(_HELD_OUT.fullmatch(classes[-1])) and not _is_class(classes))
    label = None if unlabelled else classes[-1]
    return {"id": stem, "folder": folders[-1] if folders else "", "name": name, "label": label}


def split_of(path: str) -> str | None:
    """The split that the first such folder of a path names."""
    return split_in(path, _SPLIT_FOLDER)


def with_splits(files: list[SourceFile]) -> list[SourceFile]:
    """Assign splits by folder, if the spec gives none and every file has one: a class may be named `train` too."""
    splits = [split_of(file.name) for file in files]
    if "train" not in splits or any(file.split != "train" for file in files):
        return files
    if None not in splits:
        return in_splits(files, splits)
    # A folder with folders in it is no class, and its held-out images must not be trained on.
    nested = {split for file, split in zip(files, splits, strict=True) if _is_class(file.name.split("/")[:-1])}
    if "train" in nested and {"validation", "test"} & set(splits):
        raise InputError(
            f"{files[splits.index(None)]}: this is in no split's folder, as the other images are. Move it, name each "
            "split's folder under `path`, or set `assign_splits: false` to take all images as one set."
        )
    return files


def _is_class(folders: list[str]) -> bool:
    """Whether the last of these folders lies within a split's."""
    return split_of("/".join([*folders[:-1], ""])) is not None


def _checksum(file: SourceFile, options: Options) -> str:
    content = xxhash.xxh3_128()
    for start in range(0, file.size_bytes, _RANGE_BYTES):
        content.update(file.read(start, start + _RANGE_BYTES, options))
    return content.hexdigest()

"""Take out of a spec what must stay in this process: connections, the values in queries, and frames."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from etl.errors import StoreError
from etl.masking import MASK, without_secrets
from etl.options import OptionError
from etl.sources.base import Source
from etl.sources.frames.batches import library_of
from etl.sources.registry import FORMATS
from etl.sources.sql.query import DatabaseError
from etl.spec.problems import Problems
from etl.spec.split import TRAIN
from etl.spec.variables import Variables, escaped, masked_values
from etl.spec.yaml_file import KeyPath
from etl.storage.filesystems import absolute

# What stands for a frame in `path`.
FRAME = "<frame>"


@dataclass(repr=False)
class Given:
    """The part of a source's block that is neither stored nor sent to a worker."""

    sql: str = ""
    connection: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    frames: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The frames that were passed in, by split."""
    copy: Source | None = field(default=None, compare=False)
    """The rows, while a build or a plan runs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Given, ()

    @contextmanager
    def query_errors(self, problems: Problems, keys: KeyPath) -> Iterator[None]:
        """Raise what goes wrong with the query as an error for users, without secrets. `keys` lead to its block."""
        try:
            yield
        except OptionError as error:
            problems.add((*keys, error.key), f"`{error.key}`: {self._masked(error.message)}")
            problems.check()
        except DatabaseError as error:
            block = f" of `{'.'.join(map(str, keys))}`" if keys else ""
            raise StoreError(f"The database{block} failed: {self._masked(str(error))}") from None

    def _masked(self, message: str) -> str:
        return without_secrets(masked_values(message, self.variables), self.connection)


def frames_in(value: Any) -> dict[str, Any]:
    """By split: the frames that a `path` gives."""
    splits = dict(value) if isinstance(value, Mapping) and "path" not in value else {TRAIN: value}
    return splits if splits and all(map(library_of, splits.values())) else {}


def with_other_data(block: Any, data: Any) -> dict[str, Any]:
    """A source's block, with the path or the frame that replaces its data."""
    block = dict(block) if isinstance(block, Mapping) and not frames_in(block) else {}
    if frames_in(data) or "sql" in block or block.get("format") == "frame":
        # A format's options fit only its own data.
        others = {key for name in FORMATS for key in getattr(FORMATS.get(name), "model_fields", ())}
        block = {key: value for key, value in block.items() if key not in {"format", *others}}
    return block | {"path": data if frames_in(data) else escaped(absolute(data))}


def take_given(content: dict[str, Any], variables: Variables, problems: Problems) -> dict[KeyPath, Given]:
    """Put stand-ins in the blocks of `content`, which `variables` has expanded, and return what was there."""
    taken = {}
    for keys, holder in _blocks(content):
        block = holder[keys[-1]]
        block = block if isinstance(block, Mapping) and not frames_in(block) else {"path": block}
        frames = frames_in(block.get("path"))
        if frames or (block.get("format") == "frame" and "path" not in block):
            holder[keys[-1]] = {**block, "format": "frame", "path": dict.fromkeys(frames or [TRAIN], FRAME)}
            taken[keys] = Given(frames=frames)
        elif block.get("format") == "frame":
            problems.add((*keys, "path"), "the format `frame` reads no files. Remove `format`.")
        elif block.get("format") == "sql" or block.keys() & {"sql", "connection", "cursor"}:
            texts = {key: block.get(key) for key in ("sql", "connection")}
            texts = {key: str(text) if hasattr(text, "__fspath__") else text for key, text in texts.items()}
            for key in (key for key, text in texts.items() if not (isinstance(text, str) and text.strip())):
                problems.add((*keys, key), f"a query needs `{key}`, as text.")
            if "path" in block or block.get("format", "sql") != "sql":
                problems.add(
                    (*keys, "path"), "a query takes no `path` or `format`. `connection` says where the data is."
                )
            sql = str(texts["sql"])
            stand_ins = {"format": "sql", "sql": without_secrets(variables.written.get(sql, sql)), "connection": MASK}
            holder[keys[-1]] = {**block, **stand_ins}
            taken[keys] = Given(sql, str(texts["connection"]), variables.values)
    return taken


def _blocks(content: dict[str, Any]) -> Iterator[tuple[KeyPath, Any]]:
    """The keys that lead to each block, and the mapping or the list that holds it."""
    if "source" in content:
        yield ("source",), content
    for key in ("sources", "tables"):
        if isinstance(content.get(key), dict):
            yield from (((key, name), content[key]) for name in list(content[key]))
    if isinstance(options := content.get("decontaminate"), dict) and (against := options.get("against")) is not None:
        options["against"] = listed = list(against) if isinstance(against, list | tuple) else [against]
        yield from ((("decontaminate", "against", number), listed) for number in range(len(listed)))

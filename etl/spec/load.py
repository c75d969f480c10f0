"""Load a spec from a file or a dict, validate it, and make its paths absolute."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from etl.errors import SpecError, suggest
from etl.features.base import Feature
from etl.features.copy import Copy
from etl.features.registry import FEATURES
from etl.options import OptionError
from etl.sources.registry import FORMATS
from etl.spec.given import take_given, with_other_data
from etl.spec.joins import check_joins
from etl.spec.model import Benchmark, Pack, Source, SourceEntry, Spec, Table
from etl.spec.problems import Problems
from etl.spec.secrets import check_secrets
from etl.spec.sources import check_sources, with_replaced_path, with_shared_block
from etl.spec.variables import Variables, escaped
from etl.spec.yaml_file import KeyPath, read_yaml, shown_key
from etl.storage.filesystems import absolute, protocol_of, without_secrets

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class LoadedSpec:
    spec: Spec
    folder: str
    """The folder that the spec's relative paths start from."""
    name: str
    lines: Mapping[KeyPath, int]

    def problems(self) -> Problems:
        """A collector for the errors that show only when the spec meets the data."""
        return Problems(self.name, self.lines)


class RawSpec(NamedTuple):
    """A spec as it is written: unchecked, and with its variables."""

    content: dict[str, Any]
    lines: dict[KeyPath, int]
    name: str
    folder: str


@runtime_checkable
class _Expands(Protocol):
    def expanded(self, name: str) -> dict[str, Feature]:
        """Return the features, by name, that these options stand for. Raises OptionError."""


class _Unchecked(Feature):
    """Stands in for an invalid feature, so that the rest of the spec can still be checked."""

    def inputs(self, available: Sequence[str]) -> Any:
        raise SpecError("the spec has errors")

    def encoder(self, name: str, inputs: Any, assets: Any) -> Any:
        raise SpecError("the spec has errors")


def names_spec(location: Location) -> bool:
    """Whether this is a spec's file rather than a dataset's folder."""
    uri = absolute(location)
    if protocol_of(uri) == "file" and Path(uri).exists():
        return not Path(uri).is_dir()
    return uri.partition("?")[0].lower().endswith((".yaml", ".yml", ".json"))


def read_spec(spec: Location | Mapping[str, Any]) -> RawSpec:
    lines: dict[KeyPath, int]
    if isinstance(spec, Mapping):
        content, lines, name, folder = spec, {}, "spec", absolute(".")
    else:
        name, uri = without_secrets(os.fspath(spec)), absolute(spec)
        # A signature may hold a slash.
        folder = posixpath.dirname(uri.partition("?")[0] if protocol_of(uri) in ("http", "https") else uri)
        content, lines = read_yaml(uri, name)
    if not isinstance(content, Mapping):
        raise SpecError(f"{name}:1: a spec has the keys `source`, `output` and `features`, and this file has no keys.")
    return RawSpec(dict(content), lines, name, folder)


def load_spec(spec: Location | Mapping[str, Any], *, source: Any = None, output: Location | None = None) -> LoadedSpec:
    """`source` and `output` replace the spec's. Like the paths in a dict, they are relative to the working folder.

    `source` may be a frame.
    """
    content, lines, name, folder = read_spec(spec)
    if source is not None and "sources" in content:
        content["sources"] = with_replaced_path(content["sources"], source)
    elif source is not None:
        content["source"] = with_other_data(content.get("source"), source)
    if output is not None:
        content["output"] = escaped(absolute(output))

    problems = Problems(name, lines)
    content = (variables := Variables(problems, lines)).expanded(content)
    problems.check()
    taken = take_given(content, variables, problems)
    check_secrets(content, problems)
    # Further messages could quote what was found.
    problems.check()
    written: dict[str, Feature] = {}
    if isinstance(features := content.get("features"), Mapping):
        written = {key: _feature(str(key), options, problems) for key, options in features.items()}
        content["features"] = _expanded(written, lines, problems)
    checked = problems.validate(Spec, with_shared_block(content, problems))
    if isinstance(content.get("source"), Mapping):
        _check_format(content["source"], Source, ("source",), problems)
    for section, model in (("sources", SourceEntry), ("tables", Table)):
        for key, block in blocks.items() if isinstance(blocks := content.get(section), Mapping) else ():
            if isinstance(block, Mapping):
                _check_format(block, model, (section, key), problems)
    for number, benchmark in enumerate(checked.decontaminate.against if checked and checked.decontaminate else ()):
        given = benchmark.model_dump(exclude_defaults=True)
        _check_format(given, Benchmark, ("decontaminate", "against", number), problems)
    if checked:
        check_sources(checked, problems)
        check_joins(checked, problems)
    if checked and (bucket := checked.bucket):
        for wanted in (wanted for wanted in bucket.names if wanted not in checked.features):
            problems.add(("bucket", bucket.key), f"there is no feature `{wanted}`. {suggest(wanted, checked.features)}")
    if checked and checked.pack:
        checked = _for_packing(checked, checked.pack, written, problems)
    if checked and checked.downsample:
        checked = _with_weights(checked, checked.downsample.weight, problems)
    problems.check()
    assert checked is not None
    for keys, private in taken.items():
        checked.blocks[keys]._given = private
    placed: dict[str, Any] = {
        "source": _placed(checked.source, folder),
        "sources": {key: _placed(entry, folder) for key, entry in checked.sources.items()},
        "tables": {key: _placed(table, folder) for key, table in checked.tables.items()},
        "output": absolute(checked.output, folder),
    }
    if options := checked.decontaminate:
        against = tuple(_placed(benchmark, folder) for benchmark in options.against)
        placed["decontaminate"] = options.model_copy(update={"against": against})
    return LoadedSpec(checked.model_copy(update=placed), folder, name, lines)


def _placed(source: Source, folder: str) -> Source:
    paths = {split: tuple(absolute(path, folder) for path in listed) for split, listed in source.path.items()}
    return source.model_copy(update={"path": paths})


def _feature(name: str, options: Any, problems: Problems) -> Feature:
    path = ("features", name)
    given = options.get("type") if isinstance(options, Mapping) else None
    checked = None
    if not name or name.startswith("__"):
        problems.add(path, f"a feature cannot be named `{name}`: names that start with `__` are reserved.")
    elif given is None:
        problems.add(path, f"feature `{name}` needs a `type`. {suggest('', FEATURES.names())}")
    elif (kind := FEATURES.get(str(given))) is None:
        problems.add((*path, "type"), f"unknown feature type `{given}`. {suggest(str(given), FEATURES.names())}")
    else:
        checked = problems.validate(kind, options, path, f" for type {given}")
    return checked or _Unchecked(type=str(given))


def _expanded(features: dict[str, Feature], lines: dict[KeyPath, int], problems: Problems) -> dict[str, Feature]:
    """Add the features that another's options stand for. They get its `lines`, so that an error points there."""
    result: dict[str, Feature] = {}
    for name, feature in features.items():
        try:
            made = feature.expanded(name) if isinstance(feature, _Expands) else {name: feature}
        except OptionError as error:
            problems.add(("features", name, error.key), f"feature `{name}`: {error.message}")
            made = {name: feature}
        for other in made.keys() - {name}:
            if other in features or other in result:
                problems.add(("features", name), f"feature `{name}` gives `{other}`, as another does. Remove one.")
            elif ("features", name) in lines:
                lines["features", other] = lines["features", name]
        result |= made
    return result


def _for_packing(spec: Spec, pack: Pack, written: Mapping[str, Feature], problems: Problems) -> Spec:
    """`written` has the features before they were expanded, so that an error names the option at fault."""
    feature = written.get(pack.feature, spec.features.get(pack.feature))
    if feature is None:
        hint = suggest(pack.feature, spec.features)
        problems.add(("pack", "feature"), f"there is no feature `{pack.feature}`. {hint}")
    elif not isinstance(feature, _Unchecked):
        try:
            feature = feature.for_packing(pack.length, cuts=pack.strategy == "concatenate")
        except OptionError as error:
            problems.add(("features", pack.feature, error.key), f"feature `{pack.feature}`: {error.message}")
        return spec.model_copy(update={"features": spec.features | {pack.feature: feature}})
    return spec


def _with_weights(spec: Spec, name: str, problems: Problems) -> Spec:
    weights = Copy(type="copy", column=name, columns=None)
    if spec.features.get(name, weights) != weights:
        problems.add(("downsample", "weight"), f"a feature is named `{name}` too. Give `weight` another name.")
    return spec.model_copy(update={"features": spec.features | {name: weights}})


def _check_format(source: Mapping[str, Any], model: type[Source], path: KeyPath, problems: Problems) -> None:
    """Until the format is detected, a key passes if any format has it."""
    given = source.get("format")
    if given is not None and FORMATS.get(str(given)) is None:
        problems.add((*path, "format"), f"unknown format `{given}`. {suggest(str(given), FORMATS.names())}")
        return
    extra = [key for key in source if key not in model.model_fields]
    names = ([str(given)] if given else FORMATS.names()) if extra else []
    kinds = [kind for name in names if (kind := FORMATS.get(name))]
    known = [*model.model_fields, *(key for kind in kinds for key in kind.model_fields)]
    hints = {key: suggest(str(key), known) for key in extra if key not in known}
    block = path[-1] if isinstance(path[-1], str) else path[-2]
    for key, hint in hints.items():
        problems.add((*path, key), f"unknown option `{shown_key(key)}` in `{block}`. {hint}")
    places = ["path", *(key for kind in kinds for key in kind.instead_of_path)]
    if not any(key in source or f"Did you mean `{key}`?" in hints.values() for key in places):
        problems.add((*path, "path"), f"`path` is missing from `{block}`.")

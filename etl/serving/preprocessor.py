"""`etl.Preprocessor`: a dataset's fitted state without its rows, to encode new rows and decode predictions."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from etl.errors import InputError, listed, suggest
from etl.features.base import Encoder
from etl.features.info import FeatureInfo as FeatureInfo
from etl.features.protocols import Decodes, Inverts
from etl.features.state import FeatureState, FittedState, VocabularyFile
from etl.frames import Framer
from etl.reader.arguments import Count, checked
from etl.reader.collate import collate
from etl.reader.older import as_of, size_at
from etl.serving.saved import load, save
from etl.storage.columns import Column
from etl.storage.filesystems import Options
from etl.storage.records import schema_from_text
from etl.storage.store import Store

if TYPE_CHECKING:
    from etl.serving.tables import GivenFunctions, IndexedTable
    from etl.serving.transform import Transformer


class Preprocessor:
    """A fitted state that `save_fitted` wrote. Opening one starts no cluster, and runs no code that it names."""

    def __init__(self, uri: str | os.PathLike[str], *, storage_options: Options | None = None) -> None:
        self.store = Store(uri, storage_options)
        self._saved = load(self.store)
        self.vocabulary_version = self._saved.vocabulary_version

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.store)!r}, version={self.version})"

    def __getstate__(self) -> dict[str, Any]:
        loaded = ("_transformer", "_encoders", "_vocabularies", "_shards")
        return {name: value for name, value in vars(self).items() if name not in loaded}

    @property
    def version(self) -> int:
        return self._saved.version

    @property
    def fitted_state(self) -> FittedState:
        return self._saved.state

    @cached_property
    def features(self) -> dict[str, FeatureInfo]:
        columns = {column.name: column for column in self._batched_columns}
        return {name: self._info(name, state, columns[name]) for name, state in self.fitted_state.features.items()}

    def save_fitted(self, uri: str | os.PathLike[str], *, storage_options: Options | None = None) -> None:
        """Write the fitted state alone, as a small folder for `etl.Preprocessor`. It replaces an earlier one there."""
        save(self._saved, self.store, Store(uri, storage_options))

    def vocabulary(self, feature: str, column: str | None = None) -> list[Any]:
        """Values indexed by id, with None at the reserved ids. `column` may be left out if there is only one."""
        from etl.vocabulary.values import to_python

        state = self._feature(feature)
        encoder = self._encoder(feature) if "cardinalities" in state.state else None
        if isinstance(encoder, Decodes) and (given := encoder.given_vocabulary()) is not None:
            return given
        file = self._vocabulary_file(feature, column)
        values = file.values_at(self.store, self.vocabulary_version)
        return ([None] * file.first_id + to_python(values))[: self._size(feature, file)]

    def retired(self, feature: str, column: str | None = None, *, since: int | None = None) -> dict[int, Any]:
        """The ids that went to other values after version `since`, each with the last value to give it up.

        Give the version that a model was trained on; by default it is the one before this. It is refused if all ids
        have been fitted afresh since then.
        """
        file = self._vocabulary_file(feature, column)
        since = max(1, self.version - 1) if since is None else checked("since", since, Count)
        size_at(self.store, feature, file.sizes, since)
        return file.retired_after(self.store, since)

    def frequencies(self, feature: str, column: str | None = None) -> np.ndarray:
        """How often each value of `vocabulary` occurs in the training split, indexed by id. Reserved ids have 0."""
        file = self._vocabulary_file(feature, column)
        return file.counts(self.store, self.vocabulary_version)[: self._size(feature, file)]

    def class_weights(self, feature: str) -> np.ndarray:
        """float32 weights by class, with which all classes count alike in the training split. An absent one has 0."""
        counts = self.frequencies(feature)
        weights = counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)
        return np.where(counts > 0, weights, 0).astype(np.float32)

    def decode(self, feature: str, ids: Any, column: str | None = None) -> Any:
        """A batch entry, or a model's prediction of it, as raw values.

        Categories and labels give lists of values, with None for a reserved id. Numbers and targets give a float64
        array. Both keep their shape, and a feature of several columns takes all or the named one. One row's token ids
        give their text, special tokens included; negative ones, as in `labels`, are skipped.
        """
        state, encoder = self._feature(feature), self._encoder(feature)
        values = ids.detach().cpu().tolist() if hasattr(ids, "detach") else ids
        values = np.asarray(values if np.isscalar(values) or hasattr(values, "__len__") else list(values))
        if isinstance(encoder, Decodes):
            known = self._values(feature, None) if len(state.vocabularies) == 1 else None
            if values.ndim != 1:
                raise InputError(
                    f"Feature `{feature}` decodes one row at a time, and the shape is {list(values.shape)}."
                )
            if (text := encoder.decode([int(n) for n in values if n >= 0], known)) is None:
                raise InputError(f"{self.store}: feature `{feature}` has no tokenizer to decode with.")
            return text
        names = [file.name for file in state.vocabularies] or encoder.inputs.names
        if column is not None and column not in names:
            raise InputError(f"{self.store}: feature `{feature}` has no column `{column}`. {suggest(column, names)}")
        if column is not None or len(names) == 1:
            decoded = self._decoded(feature, names, column or names[0], values)
        elif values.shape[-1:] == (len(names),):
            parts = [self._decoded(feature, names, name, values[..., j]) for j, name in enumerate(names)]
            decoded = np.stack(parts, axis=-1)
        else:
            raise InputError(f"Feature `{feature}` has {len(names)} columns, and the shape is {list(values.shape)}.")
        return decoded.tolist() if decoded.dtype == object else decoded

    def transform(
        self,
        rows: Any,
        *,
        features: Sequence[str] | None = None,
        source: str | None = None,
        function: "GivenFunctions | None" = None,
        tables: Mapping[str, Any] | None = None,
        frame: bool = False,
    ) -> Any:
        """Raw rows as one batch, encoded exactly as this version's shards were before any packing.

        `rows` is a dict, a list of dicts, or a pandas, Polars or Arrow table. Labels, targets and copies whose columns
        are absent are left out, and so is a label or target that any row lacks. Any other absent column is a missing
        value, unless a key nearly spells it, which raises InputError. No row is dropped: filters are skipped, and a
        row that a build would reject raises InputError. `features` names the only ones to encode, as where a clip
        has no transcript yet. `function` is the one that the spec had, if any, or its `file.py:name`. With `frame`,
        the batch comes as the pandas frame that `Dataset.frames` gives, and not as a dict of arrays.

        `tables` has the raw rows of the spec's tables by name, in the forms that `rows` may have, and under `source`
        the source's own history. A joined column that the rows bring needs no table, and one that has neither raises
        InputError. If a table had a function, `function` is a dict by the same names.

        `source` names one of the spec's `sources`, whose rules then apply first. Without it, the rows have the columns
        that those rules leave. If the source and the spec each had a function, `function` is a dict with the source's
        name and `source`.
        """
        transformer = self._transformer if source is None else self._transformer.of_source(source)
        batch = self._batch(transformer, rows, features, function, tables)
        return self._framer(batch) if frame else batch

    def index_tables(
        self, tables: Mapping[str, Any], *, function: "GivenFunctions | None" = None
    ) -> "dict[str, IndexedTable]":
        """Convert and sort tables once, for any number of calls of `transform`, which takes them in `tables`."""
        return self._transformer.indexed(tables, function)

    def _batch(
        self,
        transformer: "Transformer",
        rows: Any,
        features: Sequence[str] | None,
        function: "GivenFunctions | None",
        tables: Mapping[str, Any] | None,
    ) -> dict[str, Any]:
        if features is not None and (isinstance(features, str) or not [self._feature(name) for name in features]):
            raise InputError(f"`features` must be a list of one or more names, not {features!r}.")
        row = rows[0] if isinstance(rows, list) and len(rows) == 1 else rows
        plain = isinstance(row, Mapping) and features is function is tables is None and self._is_plain
        if plain and (batch := transformer.encode_one(row)) is not None:
            return batch
        stored = transformer(rows, features, function, tables)
        columns = [column for column in self._row_columns if column.name in stored.schema.names]
        return collate(stored, columns)

    @property
    def _batched_columns(self) -> Sequence[Column]:
        return self._saved.columns

    @cached_property
    def _row_columns(self) -> tuple[Column, ...]:
        return as_of(self.store, self._saved.columns, self.vocabulary_version)

    @cached_property
    def _framer(self) -> Framer:
        return Framer(self.features, self._row_columns)

    @cached_property
    def _is_plain(self) -> bool:
        return all(type(column) is Column and column.layout == "fixed" for column in self._row_columns)

    @cached_property
    def _transformer(self) -> "Transformer":
        # Imported on use, since reading a dataset needs none of the encoding code.
        from etl.serving.transform import Transformer

        return Transformer(self.fitted_state, self.store)

    @cached_property
    def _encoders(self) -> dict[str, Encoder]:
        return {}

    @cached_property
    def _vocabularies(self) -> dict[tuple[str, str | None], list[Any]]:
        return {}

    def _info(self, name: str, feature: FeatureState, column: Column) -> FeatureInfo:
        sizes = [self._size(name, file) for file in feature.vocabularies]
        hot = column.one_hot and (sizes or column.one_hot)
        return FeatureInfo(
            name=name,
            type=feature.options["type"],
            columns=schema_from_text(feature.inputs).names,
            layout="fixed" if hot else column.layout,
            dtype="float32" if hot else column.dtype,
            shape=(sum(hot) - len(hot),) if hot else column.shape,
            cardinalities=sizes or list(feature.state.get("cardinalities", ())),
            statistics=feature.state,
            options=feature.options,
        )

    def _size(self, feature: str, file: VocabularyFile) -> int:
        version = self.vocabulary_version
        return file.cardinality if version is None else size_at(self.store, feature, file.sizes, version)

    def _decoded(self, feature: str, names: list[str], column: str, values: np.ndarray) -> np.ndarray:
        encoder, state = self._encoder(feature), self._feature(feature)
        if not state.vocabularies or self.features[feature].dtype == "float32":
            flat = values.astype(np.float64).reshape(-1)
            raw = encoder.invert(flat, names.index(column), state.fitted) if isinstance(encoder, Inverts) else None
            if raw is None:
                raise InputError(f"{self.store}: feature `{feature}` keeps too little of its values to decode them.")
            return raw.reshape(values.shape)
        known, decoded = self._values(feature, column), np.empty(values.size, object)
        if values.size and (values.dtype.kind not in "iub" or values.max() >= len(known)):
            raise InputError(
                f"Feature `{feature}` has the ids 0 to {len(known) - 1}, and {values.max()} is outside that range."
            )
        decoded[:] = [known[number] if number >= 0 else None for number in values.reshape(-1).tolist()]
        return decoded.reshape(values.shape)

    def _values(self, feature: str, column: str | None) -> list[Any]:
        if (feature, column) not in self._vocabularies:
            self._vocabularies[feature, column] = self.vocabulary(feature, column)
        return self._vocabularies[feature, column]

    def _feature(self, name: str) -> FeatureState:
        features = self.fitted_state.features
        if name not in features:
            raise InputError(f"{self.store}: there is no feature `{name}`. {suggest(name, features)}")
        return features[name]

    def _encoder(self, feature: str) -> Encoder:
        if feature not in self._encoders:
            self._encoders[feature] = self._feature(feature).encoder(feature, self.store)
        return self._encoders[feature]

    def _vocabulary_file(self, feature: str, column: str | None) -> VocabularyFile:
        files = {file.name: file for file in self._feature(feature).vocabularies}
        if not files:
            raise InputError(f"{self.store}: feature `{feature}` has no vocabulary.")
        if column is None and len({file.path for file in files.values()}) > 1:
            raise InputError(f"{self.store}: feature `{feature}` has several columns. Name one: {listed(list(files))}.")
        if column is not None and column not in files:
            raise InputError(f"{self.store}: feature `{feature}` has no column `{column}`. {suggest(column, files)}")
        return next(iter(files.values())) if column is None else files[column]

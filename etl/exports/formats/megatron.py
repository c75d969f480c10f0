"""Megatron's indexed datasets: a .bin of tokens and an .idx of documents for each source and split, and their blend."""

import json
import shlex
import struct
from collections.abc import Iterable, Iterator, Sequence
from tempfile import TemporaryFile
from typing import IO, Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from etl.dataset import Dataset
from etl.errors import InputError, listed
from etl.exports.documents import cut_documents, documents_of, lacks_end, token_column
from etl.exports.formats.base import Format, Sink
from etl.exports.options import ExportOptions
from etl.exports.parts import Part, RowRange
from etl.storage.inventory import all_shards
from etl.storage.manifest import shards_of
from etl.storage.store import Store

# The magic string, the version, the tokens' type, the sequences, and the entries of the document index.
_HEADER = struct.Struct("<9sQBQQ")
_TYPE_CODES = {"<u2": 8, "<i4": 4, "<i8": 5}
_SPLITS = {"train": "train", "validation": "valid", "test": "test"}
_ENTRIES_AT_ONCE = 1 << 20


class Megatron(Format):
    def __init__(self, data: Dataset, options: ExportOptions) -> None:
        super().__init__(1)
        self._column = column = token_column(data, options)
        shards = all_shards(data.store, data.manifest)
        if (cause := cut_documents(data, column, shards)) and not options.allow_cut:
            raise InputError(
                f"{data.store}: {cause} has cut documents, and Megatron needs them whole, as it packs them itself. "
                "Build the spec to another `output` without `pack`, `max_length` and `too_long`. "
                "Or pass --allow-cut, to export each piece as a document."
            )
        self._weights = {name: source.weight for name, source in data.manifest.sources.items()} or {"data": None}
        bits = data.manifest.shard_schema.field(column.name).type.value_type.bit_width
        size = next(iter(data.features[column.name].cardinalities), 1 << bits)
        self._dtype = "<u2" if bits <= 16 else "<i4" if size <= 1 << 31 else "<i8"
        self._end = self._end_token(data, options, is_cut=bool(cause))
        self._add_notes(data)

    def identity(self) -> list[Any]:
        return [self._weights]

    def parts(self, data: Dataset, splits: Sequence[str]) -> list[Part]:
        """A prefix is one task: copying tokens takes no longer than joining the files of several tasks would."""
        names, ranges = list(self._weights), dict[tuple[int, int], list[RowRange]]()
        for segment in data.manifest.segments:
            source = 0 if segment.source is None else names.index(segment.source)
            for shard in (shard for shard in shards_of(data.store, segment) if shard.split in splits):
                ranges.setdefault((splits.index(shard.split), source), []).append(RowRange(shard, 0, shard.rows))
        return [Part(splits[split], source, source, tuple(rows)) for (split, source), rows in sorted(ranges.items())]

    def files(self, part: Part) -> list[str]:
        return [f"{self._prefix(part)}.bin", f"{self._prefix(part)}.idx"]

    def write(self, part: Part, blocks: Iterable[pa.RecordBatch], sinks: Sequence[Sink]) -> int:
        documents = 0
        # The index begins with a count, and needs the lengths twice.
        with TemporaryFile() as spool:
            for block in blocks:
                tokens, lengths = documents_of(block, self._column)
                tokens = tokens.astype(self._dtype)
                if self._end is not None:
                    lacking = lacks_end(tokens, lengths, [self._end])
                    tokens, lengths = np.insert(tokens, np.cumsum(lengths)[lacking], self._end), lengths + lacking
                sinks[0].write(tokens.tobytes())
                spool.write(lengths.astype("<i4").tobytes())
                documents += len(lengths)
            for chunk in self._index(spool, documents):
                sinks[1].write(chunk)
        return documents

    def settings(self, parts: Sequence[Part], destination: Store) -> dict[str, str]:
        blends = {name: self._blend(parts, split, destination) for split, name in _SPLITS.items()}
        if others := sorted({part.split for part in parts} - _SPLITS.keys()):
            self.notes.append(f"Megatron knows train, validation and test, so the blend leaves out {listed(others)}.")
        if not destination.is_local:
            self.notes.append("To read from S3, Megatron needs --no-mmap-bin-files and --object-storage-cache-path.")
        lines = [shlex.join([f"--{name}-data-path", *blend]) for name, blend in blends.items() if blend]
        listing = json.dumps({name: blend or None for name, blend in blends.items()}, indent=1)
        return {"megatron.args": " ".join(lines) + "\n", "blend.json": listing + "\n"}

    def _prefix(self, part: Part) -> str:
        return f"{part.folder}/{quote(list(self._weights)[part.number], safe='')}_text_document"

    def _blend(self, parts: Sequence[Part], split: str, destination: Store) -> list[str]:
        """Weights and prefixes in turn. Given prefixes alone, Megatron weighs them by their sizes."""
        weights = list(self._weights.values())
        found = {destination.place(self._prefix(part)): weights[part.number] for part in parts if part.split == split}
        if split != "train" or None in weights:
            return list(found)
        present = {part.number for part in parts if part.split == split}
        empty = [name for at, (name, weight) in enumerate(self._weights.items()) if weight and at not in present]
        if found and empty:
            self.notes.append(f"The blend leaves out {listed(empty)}, which has a weight and no training rows.")
        return [text for prefix, weight in found.items() if weight for text in (repr(weight), prefix)]

    def _index(self, spool: IO[bytes], documents: int) -> Iterator[bytes]:
        """The header, the lengths, the offsets in bytes, and the sequence at which each document begins."""

        def lengths() -> Iterator[bytes]:
            spool.seek(0)
            return iter(lambda: spool.read(4 * _ENTRIES_AT_ONCE), b"")

        yield _HEADER.pack(b"MMIDIDX\0\0", 1, _TYPE_CODES[self._dtype], documents, documents + 1)
        yield from lengths()
        offset = 0
        for chunk in lengths():
            sizes = np.frombuffer(chunk, "<i4").astype(np.int64) * np.dtype(self._dtype).itemsize
            yield (offset + np.cumsum(sizes) - sizes).astype("<i8").tobytes()
            offset += int(sizes.sum())
        for first in range(0, documents + 1, _ENTRIES_AT_ONCE):
            yield np.arange(first, min(first + _ENTRIES_AT_ONCE, documents + 1), dtype="<i8").tobytes()

    def _end_token(self, data: Dataset, options: ExportOptions, is_cut: bool) -> int | None:
        """The token to add to documents that lack it. Megatron puts nothing between documents."""
        name = self._column.name
        feature = data.fitted_state.features[name]
        tokenizer = getattr(feature.encoder(name, data.store), "tokenizer", None)
        end = tokenizer.special_id("eos_token") if tokenizer else None
        if options.append_eod and end is None:
            raise InputError(f"{data.store}: --append-eod needs a tokenizer with an EOS token, and `{name}` has none.")
        # A piece of a document has no real end, and a chat template writes its own.
        by_default = not (is_cut or self._column.mask or feature.options.get("eos") is False)
        return end if by_default or options.append_eod else None

    def _add_notes(self, data: Dataset) -> None:
        name, accounts = self._column.name, data.manifest.accounts
        over = sum(count for reason, count in accounts.filtered.items() if reason.startswith(f"`{name}` over "))
        if too_long := over + accounts.rejected.get("too long", 0):
            self.notes.append(
                f"The build left out {too_long:,} documents as too long. Megatron takes any length: to keep them, "
                "build without `pack` and `max_length`."
            )
        if others := [other for other in data.features if other != name]:
            self.notes.append(f"Megatron's files have no place for {listed(others)}, so the export is without.")
        if None not in self._weights.values() and not (data.manifest.packing or data.manifest.buckets):
            self.notes.append(
                "Megatron takes the weights as shares of tokens. The loader takes these as shares of rows."
            )

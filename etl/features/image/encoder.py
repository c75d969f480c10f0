"""The encoder of the `image` feature. Shards hold 8-bit pixels, and the reader scales them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import BudgetError
from etl.features.base import Fitted, Needs, Summary
from etl.features.image.files import ImageFile, as_file, files_of
from etl.features.ledger import Ledger
from etl.features.loading import LoadingEncoder, RowFile, holds_files
from etl.features.numbers import moments
from etl.features.protocols import Coerces
from etl.image.decode import BadImage, Decoder, NeedsMemory
from etl.image.kernels import channel_sums
from etl.options import format_size
from etl.storage.arrays import from_values, to_arrow, to_numpy
from etl.storage.codecs import ENCODED, FILE, encode_image
from etl.storage.columns import Column
from etl.storage.links import Links

_NO_SUMS = np.zeros(6, np.int64)
# Smaller images are moved faster with their rows than they are read one by one.
_LARGE_BYTES = 32 << 10


@dataclass(frozen=True)
class LoadedImage:
    data: bytes
    sums: np.ndarray
    rejected: tuple[str, str] | None = None

    @property
    def size_bytes(self) -> int:
        return len(self.data)


class ImageEncoder(LoadingEncoder[LoadedImage], Coerces):
    needs = Needs(nested=True, stores_input_types=False, unit_bytes=32 << 20, chunk_bytes=8 << 20)
    merge = staticmethod(moments.merge)

    def __init__(
        self, name: str, inputs: pa.Schema, decoder: Decoder, storage: str, prefix: str, given: dict[str, Any] | None
    ) -> None:
        """`given` has the `mean` and `std` of each channel, unless they are to be fitted."""
        super().__init__(name, inputs)
        self._decoder, self._prefix, self._given = decoder, prefix, given
        self._codec, self._shape = None if storage == "raw" else storage, (3, *decoder.resize.size)
        self._raw_bytes = math.prod(self._shape)
        self.needs = replace(
            self.needs,
            statistics=given is None,
            # However few its bytes in the source, a row takes milliseconds.
            unit_rows=1024 if max(self._shape) < 64 else 256,
            large_values=self._raw_bytes >= _LARGE_BYTES,
        )

    def files(self, columns: Mapping[str, pa.Array], links: Links) -> Iterator[RowFile]:
        return (RowFile(file.content) for file in files_of(columns[self.file_inputs[0]], links, self._prefix))

    def load(self, rows: pa.RecordBatch, links: Links, *, filters: bool) -> Iterator[LoadedImage]:
        for file in files_of(rows.column(0), links, self._prefix):
            try:
                yield self._loaded(file, links.decoding_bytes)
            except BadImage as bad:
                blank = bytes(0 if self._codec else self._raw_bytes)
                yield LoadedImage(blank, _NO_SUMS, (bad.reason, f"{file.place}: {bad.detail}".removeprefix(": ")))

    def assemble(self, images: Sequence[LoadedImage], ledger: Ledger) -> pa.Array:
        for row, image in enumerate(images):
            if image.rejected:
                ledger.reject(np.array([row]), *image.rejected)
        # As bytes, rows are sorted and merged with one copy each.
        if self._codec:
            data = from_values([image.data for image in images], pa.binary())
        else:
            pixels = pa.py_buffer(b"".join(image.data for image in images))
            data = pa.Array.from_buffers(pa.binary(self._raw_bytes), len(images), [None, pixels])
        sums = to_arrow(np.array([image.sums for image in images], np.int64).reshape(-1, _NO_SUMS.size))
        return pa.StructArray.from_arrays([data, sums], ["data", "sums"])

    def summarize(self, prepared: pa.Array) -> Summary:
        totals, squares = to_numpy(prepared.field("sums")).sum(axis=0).reshape(2, 3) / [[255], [255**2]]
        count = np.full(3, float(len(prepared) * math.prod(self._shape[1:])))
        mean = totals / np.maximum(count, 1)
        squares = np.maximum(squares - totals * mean, 0)
        return {"count": count, "mean": mean, "squares": squares, "min": np.zeros(3), "max": np.ones(3)}

    def fit(self, summary: Summary) -> dict[str, Any]:
        if self._given:
            return self._given
        channels = [moments.of_column(summary, j) for j in range(3)]
        # A channel that hardly varies, such as an unused one, is not blown up.
        deviations = [channel["std"] if channel["std"] > 1e-4 else 1.0 for channel in channels]
        return {"mean": [channel["mean"] for channel in channels], "std": deviations}

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        data = prepared.field("data")
        if self._codec:
            lengths = to_arrow(np.ones(len(data), np.int32))
            return {self.name: pa.StructArray.from_arrays([lengths, data], fields=list(ENCODED))}
        pixels = np.frombuffer(
            data.buffers()[1] or b"", np.uint8, len(data) * self._raw_bytes, data.offset * self._raw_bytes
        )
        return {self.name: to_arrow(pixels.reshape(len(data), *self._shape))}

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        return Column(
            name=self.name,
            feature=self.name,
            layout="fixed",
            dtype="float32",
            shape=self._shape,
            codec=self._codec,
            mean=fitted.state["mean"],
            std=fitted.state["std"],
        )

    def from_python(self, values: list[Any], kind: pa.DataType) -> pa.Array | None:
        try:
            return pa.array(list(map(as_file, values)), FILE)
        except TypeError:
            return None

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        # An image may come in any of its forms, whichever the build had.
        if not holds_files(values.type):
            raise pa.ArrowInvalid("not an image")
        return values

    def _loaded(self, file: ImageFile, most_bytes: int | None) -> LoadedImage:
        try:
            with file.open() as stream:
                pixels = self._decoder(stream, most_bytes)
        except NeedsMemory as need:
            # Rejecting it would make the dataset's rows depend on the memory.
            raise BudgetError(
                f"{file.place or f'Feature `{self.name}`'}: decoding an image of {need.pixels:,} pixels takes "
                f"{format_size(need.size_bytes)}, and a worker has {format_size(most_bytes or 0)} for that. Raise "
                "--memory or lower --workers, or lower `max_pixels` to have such images rejected."
            ) from None
        sums = channel_sums(pixels.reshape(3, -1)) if self.needs.statistics else _NO_SUMS
        return LoadedImage(encode_image(pixels, self._codec) if self._codec else pixels.tobytes(), sums)

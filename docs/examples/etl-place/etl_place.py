"""A feature type in a package of its own. docs/architecture.md shows it in use."""

import numpy as np
import pyarrow as pa

from etl.features.base import Encoder, Feature, existing_column
from etl.options import OptionError

KM_A_DEGREE = 111.2


class Place(Feature):
    """Kilometres east and north of the training rows' centre."""

    latitude: str
    longitude: str

    def inputs(self, available):
        return [existing_column(key, getattr(self, key), available) for key in ("longitude", "latitude")]

    def encoder(self, name, inputs, assets):
        for key, field in zip(("longitude", "latitude"), inputs, strict=True):
            if not pa.types.is_floating(field.type):
                raise OptionError(key, f"column `{field.name}` holds {field.type}, not degrees.")
        return PlaceEncoder(name, inputs)


class PlaceEncoder(Encoder):
    def prepare(self, rows, ledger):
        """All that needs no statistics. It gives an entry for every row, and notes the bad ones."""
        degrees = np.column_stack([column.to_numpy(zero_copy_only=False) for column in rows.columns])
        on_earth = (np.abs(degrees) <= [180, 90]).all(axis=1)
        ledger.reject(~on_earth, "no such place", lambda row: f"{degrees[row].tolist()}")
        return pairs(degrees.astype(np.float64))

    def summarize(self, prepared):
        """Of some training rows that were kept: flat arrays by name."""
        return {"rows": np.array([len(prepared)]), "total": table(prepared).sum(axis=0)}

    def merge(self, first, second):
        return {key: first[key] + second[key] for key in first}

    def fit(self, summary):
        """JSON data, which is saved with the dataset."""
        return {"centre": (summary["total"] / summary["rows"]).tolist()}

    def finish(self, prepared, fitted):
        centre = fitted.arrays["centre"]
        scale = KM_A_DEGREE * np.array([np.cos(np.radians(centre[1])), 1])
        return {self.name: pairs(((table(prepared) - centre) * scale).astype(np.float32))}


def pairs(values):
    return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), 2)


def table(values):
    return values.flatten().to_numpy().reshape(-1, 2)

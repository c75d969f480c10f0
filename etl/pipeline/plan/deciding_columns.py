"""Check `split`, `retain` and the source's `time` against the columns that they name."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from etl.features.base import existing_column
from etl.options import OptionError
from etl.pipeline.prepare.splits import SplitAssigner
from etl.pipeline.prepare.time_axis import TimeAxis
from etl.rows.transforms import RowTransforms
from etl.spec.model import Spec
from etl.spec.problems import Problems


def check_deciding_columns(
    spec: Spec,
    available: Sequence[str],
    transforms: RowTransforms,
    joined: Collection[str],
    field: Callable[[str], pa.Field],
    problems: Problems,
) -> list[str]:
    """Return the columns, and note what is wrong in `problems`."""
    names, split = [], spec.split
    for (block, key), name in spec.deciding_columns:
        with _noted(problems, block):
            names.append(existing_column(key, name, available))
            follows_data = key == "time" and (spec.retain or (split and split.moves_forward))
            if follows_data and not set(joined).isdisjoint(transforms.origins.get(name, [name])):
                raise OptionError(key, f"`{name}` comes from a join. Name one of the source's own, or give `cutoffs`.")
    if len(names) < len(spec.deciding_columns):
        return names
    with _noted(problems, "split"):
        _ = split and SplitAssigner(split, field)
    with _noted(problems, "source"):
        axis = TimeAxis(field(spec.time_column)) if spec.time_column and (spec.source.time or not problems) else None
        with _noted(problems):
            if axis and spec.retain is not None and not axis.length("retain", spec.retain):
                raise OptionError("retain", "it must be above 0.")
    return names


@contextmanager
def _noted(problems: Problems, *block: str) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        problems.add((*block, error.key), f"`{error.key}`: {error.message}")

"""What a build changed in the fitted state. The manifest keeps it, and `etl plan` and the report show it."""

from pydantic import NonNegativeInt

from etl.storage.records import Record


class IdChanges(Record):
    """What became of one vocabulary that the build kept."""

    feature: str
    vocabulary: str
    # Values that got an id, whether a new one or a retired one.
    added: NonNegativeInt = 0
    # Values that had left the data and gave up their ids. The vocabulary's file lists them.
    retired: NonNegativeInt = 0


class FitChanges(Record):
    ids: tuple[IdChanges, ...] = ()
    # By feature that had a fitted state: why it was fitted again.
    refitted: dict[str, str] = {}  # noqa: RUF012

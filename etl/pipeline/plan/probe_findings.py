"""Combine what the probes of many files have found: the columns' parse options, and the notes for the user."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from etl.parsing.words import CODES, YEARS_FROM
from etl.sources.base import WHOLE_FILE, Probe


def merged_parse_options(
    names: Sequence[str], probes: Sequence[Probe], earlier: Mapping[str, Collection[str]]
) -> dict[str, tuple[str, ...]]:
    """The parse options of the columns that are read, in the files of this build or of an earlier one."""
    latest = [probe.parse_options for probe in probes if probe.parse_options]
    restated = {name for by_column in latest for name in by_column}
    options: dict[str, set[str]] = {}
    for name, stored in earlier.items():
        # These options follow from the spec, which may have changed, so the files of this build state them afresh.
        options[name] = {
            option for option in stored if name not in restated or not option.startswith((CODES, YEARS_FROM))
        }
    for name, found in (pair for by_column in latest for pair in by_column.items()):
        options.setdefault(name, set()).update(found)
    return {name: tuple(sorted(options[name])) for name in names if name in options}


def notes_on(names: Iterable[str], probes: Sequence[Probe]) -> list[str]:
    """The notes on whole files and on the columns `names`. For each, the first file that has a note gives it."""
    notes = {name: note for probe in reversed(probes) for name, note in probe.notes.items()}
    return [notes[name] for name in (WHOLE_FILE, *names) if name in notes]

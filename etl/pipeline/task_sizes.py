"""Keep the steps that cover the whole source to a number of tasks that the driver can hold, with their results."""

from collections.abc import Sequence

from etl.sources.units import Unit

# Up to so many units each have a task. In a larger source the tasks grow instead.
MOST_TASKS = 1 << 14


def items_per_task(count: int) -> int:
    return max(1, -(-count // MOST_TASKS))


def in_tasks(units: Sequence[Unit], all_units: int | None = None) -> list[Sequence[Unit]]:
    """Consecutive units for each task, whatever the workers and memory. `all_units` counts those of the whole step."""
    size = items_per_task(all_units or len(units))
    return [units[first : first + size] for first in range(0, len(units), size)]

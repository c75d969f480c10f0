"""The steps, in the order in which they run."""

from etl.sources.base import Format
from etl.steps.base import Step
from etl.steps.walks import WalksStep

STEPS: tuple[type[Step], ...] = (WalksStep,)


def steps_for(source: Format) -> list[Step]:
    return [step for kind in STEPS if (step := kind.for_source(source))]

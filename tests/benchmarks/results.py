"""The rows of the table in docs/performance.md: record each, and hold it against what is required."""

import json
import statistics

from etl.options import parse_size
from tests.benchmarks.measure import WORK, Measured

RESULTS = WORK / "results.json"


def verdict(text, met):
    print(f"{text}: {'met' if met else 'MISSED'}", flush=True)
    return met


def recorded():
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def ahead(job, peer, ours, theirs, required, options, unit=""):
    """Record how many times as fast as a peer we are. Each side is a median run, or its rate in `unit` by round."""
    ratio = (lambda our, their: our / their) if unit else (lambda our, their: their / our)
    row = _record(job, peer, ours, theirs, ratio, "{:.2f} times as fast", required, unit, is_speedup=True)
    return _judged(job, row, f"at least {required}", row["figure"] >= required, options)


def at_most(job, beside, ours, theirs, figure, wording, limit, options, unit=""):
    """Record `figure(ours, theirs)`, of which less is better."""
    row = _record(job, beside, ours, theirs, figure, wording, limit, unit, is_speedup=False)
    return _judged(job, row, f"at most {wording.format(limit)}", row["figure"] <= limit, options)


def _record(job, peer, ours, theirs, figure, wording, required, unit, *, is_speedup):
    rounds = [side.rounds if isinstance(side, Measured) else list(side) for side in (ours, theirs)]
    by_round = list(map(figure, *rounds))
    row = {
        "peer": peer,
        "ours": _described(ours, unit),
        "theirs": _described(theirs, unit),
        "figure": figure(*map(statistics.median, rounds)),
        "range": [min(by_round), max(by_round)],
        "rounds": len(by_round),
        "wording": wording,
        "required": required,
        "is_speedup": is_speedup,
    }
    RESULTS.write_text(json.dumps(recorded() | {job: row}))
    return row


def _described(side, unit):
    if isinstance(side, Measured):
        return f"{side.seconds:.1f} s, {side.peak_bytes / 2**30:.1f} GiB"
    middle = statistics.median(side)
    return f"{middle:.1%}" if unit == "%" else f"{middle:,.{0 if middle >= 100 else 1}f} {unit}"


def _judged(job, row, requirement, met, options):
    """Nothing is required at the quick size."""
    text = f"{job}: {row['wording'].format(row['figure'])}, beside {row['peer']}"
    if options.quick:
        print(text)
    return options.quick or verdict(f"{text}; {requirement}", met)


def within(run, memory):
    return verdict(
        f"A peak of {run.peak_bytes / 2**30:.2f} GiB, at most {memory}", run.peak_bytes <= parse_size(memory)
    )

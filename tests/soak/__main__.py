"""`python -m tests.soak` breaks 300 builds, with seeded kills and store faults. No version may be torn or differ."""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tests.soak.trials import Trial, soaking

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
parser.add_argument("seeds", type=int, nargs="*", default=range(300))
outcomes, failed = Counter(), []
with tempfile.TemporaryDirectory() as folder, soaking(Path(folder)) as run:
    for trial in map(Trial.of, parser.parse_args().seeds):
        try:
            outcomes[trial.fault, outcome := run(trial)] += 1
        except Exception:
            failed.append(trial.seed)
            outcome = f"WRONG\n{traceback.format_exc()}"
        print(f"{trial}: {outcome}", flush=True)
for (fault, outcome), count in sorted(outcomes.items()):
    print(f"{count:4}  {fault}: the build {outcome}")
sys.exit(f"Wrong with the seeds {' '.join(map(str, failed))}" if failed else 0)

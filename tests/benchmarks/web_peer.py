"""datatrove on two workers: Gopher's rules, and then MinHash with its defaults. It runs in an environment of its own.

python web_peer.py SOURCE OUTPUT, which leaves the documents that are kept in OUTPUT/kept.
"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.filters import GopherQualityFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

WORKERS = 2


def stages(source, output):
    """Each stage's tasks and steps. Signing and removing read the same files, since a position names a document."""
    good, signed, pairs, copies = (f"{output}/{name}" for name in ("good", "signed", "pairs", "copies"))
    yield (
        WORKERS,
        [JsonlReader(source, glob_pattern="*.jsonl"), GopherQualityFilter(), JsonlWriter(good, compression=None)],
    )
    yield WORKERS, [JsonlReader(good), minhash.MinhashDedupSignature(signed)]
    yield minhash.MinhashConfig().num_buckets, [minhash.MinhashDedupBuckets(signed, pairs)]
    yield 1, [minhash.MinhashDedupCluster(pairs, copies)]
    yield (
        WORKERS,
        [JsonlReader(good), minhash.MinhashDedupFilter(copies), JsonlWriter(f"{output}/kept", compression=None)],
    )


if __name__ == "__main__":
    source, output = sys.argv[1:]
    for number, (tasks, steps) in enumerate(stages(source, output)):
        # Forking spares each stage the imports.
        logs, workers = f"{output}/logs/{number}", min(tasks, WORKERS)
        LocalPipelineExecutor(steps, tasks, workers, logging_dir=logs, start_method="fork").run()

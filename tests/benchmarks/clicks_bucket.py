"""The clicks job from and to MinIO, with 20 ms added to each request and with none. MinIO shares the cores."""

import os
import shutil
import sys
from pathlib import Path

import etl
from etl.storage.store import Store
from tests.benchmarks.clicks_data import clicks_folder, spec_of
from tests.benchmarks.contest import build_command, sized, timed
from tests.benchmarks.measure import WORK, measure, median
from tests.benchmarks.reader_clicks import scratch
from tests.benchmarks.relay import Relay
from tests.flows.services import s3_server
from tests.servers import fresh_root


def main():
    options = sized(__doc__, rows=(2_000_000, 10_000_000), rounds=(1, 2))
    if not shutil.which("minio"):
        sys.exit("This needs `minio` on the PATH.")
    source, local, runs, counts = clicks_folder(options.rows), WORK / "clicks-output", {}, {}
    timed(build_command(spec_of(source, local)), local)
    expected = [Path(path).name for path in etl.Dataset(local).shards()]
    shutil.rmtree(local)
    with scratch() as folder, s3_server(Path(folder)) as endpoint:
        root, relay = fresh_root("s3", endpoint), Relay(endpoint, 0)
        for name in Store(source).files():
            root.store.write(f"raw/{name}", Store(source).read(name))
        command = build_command(spec_of(f"{root.uri}/raw", f"{root.uri}/clicks-output"))
        for relay.delay_s in [0, 0.02] * options.rounds:
            relay.counts.clear()
            os.sync()
            run = measure(command, env=os.environ | {"AWS_ENDPOINT_URL": relay.endpoint})
            runs.setdefault(relay.delay_s, []).append(run)
            counts = dict(relay.counts)
            print(f"{1000 * relay.delay_s:3.0f} ms {run}  {run.stages}", flush=True)
            # A shard's name holds its checksum.
            built = etl.Dataset(f"{root.uri}/clicks-output", storage_options=root.options)
            assert [Path(path).name for path in built.shards()] == expected
            root.store.remove_tree("clicks-output")
    near, far = map(median, runs.values())
    requests = sum(count for name, count in counts.items() if name.isupper())
    print(", ".join(f"{name} {count:,}" for name, count in sorted(counts.items())))
    print(f"{requests:,} requests wait {0.02 * requests:.0f} s in all, and add {far.seconds - near.seconds:.1f} s")
    print(f"medians: {near}, and 20 ms away {far}")


if __name__ == "__main__":
    main()

"""How soon training starts on 13.8 million conversations in a bucket, with `--stream` and `follow=True`."""

import argparse
import json
import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tests.benchmarks.measure import WORK, machine, measure
from tests.servers import fresh_root, serving

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE_ROWS, STEPS, PACK, BATCH = 460_000, 100, 2048, 8
WORDS = "the a of to and what is how why it that you can will not with for this are be on as data model time way"


def conversations(rows, seed):
    """One short exchange each: about 8 words asked and 20 answered."""
    rng, words = np.random.default_rng(seed), pa.array(WORDS.split())
    lengths = rng.poisson(np.tile([7, 19], rows)) + 1
    sentences = pa.ListArray.from_arrays(
        np.r_[0, lengths.cumsum()], words.take(rng.integers(0, len(words), lengths.sum()))
    )
    roles = pa.array(["user", "assistant"]).take(np.tile([0, 1], rows))
    turns = pa.StructArray.from_arrays([roles, pc.binary_join(sentences, " ")], ["role", "content"])
    return pa.table({"messages": pa.ListArray.from_arrays(np.arange(0, 2 * rows + 1, 2), turns)})


def upload(root, layout, rows):
    """As `to_parquet` and `save_to_disk` of Hugging Face datasets lay them out."""
    count = rows // FILE_ROWS
    names = [f"data-{n:05}-of-{count:05}.{layout}" for n in range(count)]
    for number, name in enumerate(names):
        table, sink = conversations(FILE_ROWS, number), pa.BufferOutputStream()
        if layout == "parquet":
            pq.write_table(table, sink)
        else:
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table, 1000)
        filesystem, path = root.store.locate(name)
        filesystem.pipe_file(path, sink.getvalue().to_pybytes(), chunksize=1 << 30)
    if layout == "arrow":
        root.store.write("state.json", json.dumps({"_data_files": [{"filename": name} for name in names]}).encode())
        root.store.write("dataset_info.json", b"{}")
    return sum(map(root.store.size, names))


def job(path):
    """Start the build and the trainer at the same moment, and stop the build once the trainer is done."""
    spec, started = json.loads(path.read_text()), time.perf_counter()
    command = [sys.executable, "-m", "etl", "build", path, "--stream", "--memory", "1536MiB"]
    with subprocess.Popen(command, stdout=sys.stderr) as build:
        try:
            from etl.torch import Loader

            loader = Loader(spec["output"], batch_size=BATCH, follow=True, storage_options=spec["storage_options"])
            times = [time.perf_counter() - started for _ in zip(range(STEPS), loader, strict=False)]
        finally:
            build.terminate()
    print(json.dumps([times[0], times[STEPS - 1]]))


def run(root, source):
    spec = {
        "source": {"path": source.uri, "storage_options": source.options},
        "output": root.uri,
        "storage_options": root.options,
        "features": {"input_ids": {"type": "chat", "column": "messages", "tokenizer": TOKENIZER}},
        "pack": {"feature": "input_ids", "length": PACK},
    }
    path = WORK / "first_batch.yaml"
    path.write_text(json.dumps(spec))
    return measure([sys.executable, "-m", __spec__.name, "--job", path])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_380_000, 13_800_000])
    parser.add_argument("--layouts", nargs="+", default=["parquet", "arrow"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--job", type=type(WORK), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        job(options.job)
        return
    WORK.mkdir(parents=True, exist_ok=True)
    print(f"Steps of {BATCH} packs of {PACK} tokens; medians of {options.rounds}; {machine()}")
    for layout in options.layouts:
        with serving("tests.servers", "gcs") as endpoint:
            sources = {rows: fresh_root("gcs", endpoint) for rows in options.rows}
            sizes = {rows: upload(source, layout, rows) for rows, source in sources.items()}
            # The first run downloads the tokenizer and compiles.
            run(fresh_root("gcs", endpoint), sources[options.rows[0]])
            runs = {rows: [] for rows in sources}
            for rows in list(sources) * options.rounds:
                runs[rows].append(run(fresh_root("gcs", endpoint), sources[rows]))
        for rows, own in runs.items():
            first, last = np.median([json.loads(one.output) for one in own], axis=0)
            print(
                f"{layout:8}{rows:11,} rows {sizes[rows] / 1e9:5.2f} GB: first batch {first:4.1f} s, "
                f"step {STEPS} {last:4.1f} s, peak {max(one.peak_bytes for one in own) / 2**30:.2f} GiB",
                flush=True,
            )


if __name__ == "__main__":
    main()

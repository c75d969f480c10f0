"""Template, mask, shuffle and pack 100,000 conversations, beside datasets and TRL."""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import etl
import tests.loopback  # noqa: F401
from tests.benchmarks.chat_data import LENGTH, chats_folder, spec_of
from tests.benchmarks.contest import alternate, build_command, reading, sized, timed
from tests.benchmarks.measure import WORK
from tests.benchmarks.results import ahead, verdict
from tests.text.peers import MODEL, VARIABLES, peer_python, trl_templates

OURS, OURS_OLD, PEER = "shard-etl, tokenizers 1.0", "shard-etl, tokenizers 0.23", "datasets + TRL"


def contenders(source, output, checkouts):
    peer = [Path(__file__).with_name("chat_peer.py"), source, output, MODEL, trl_templates() / "smollm2_training.jinja"]
    return {
        OURS: build_command(spec_of(source, output)),
        **{folder.name: in_checkout(folder, build_command(spec_of(source, output))) for folder in checkouts},
        OURS_OLD: build_command(spec_of(source, output), python=peer_python()),
        PEER: [peer_python(), *peer],
    }


def in_checkout(folder, command):
    return ["env", "-C", folder.resolve(), f"PYTHONPATH={folder.resolve()}", *command]


def work_done(name, output):
    """The packs' fill, and what must be the same for all: how often each id occurs, and how often it is trained."""
    if name == PEER:
        tables, mask = [pa.ipc.open_stream(path).read_all() for path in output.glob("packs/*.arrow")], "assistant_masks"
    else:
        tables, mask = [pa.ipc.open_file(path).read_all() for path in etl.Dataset(output).shards()], "input_ids_trained"
    table = pa.concat_tables(tables)
    ids, trained = (pc.list_flatten(table[key]).to_numpy() for key in ("input_ids", mask))
    return len(ids) / len(table) / LENGTH, [np.bincount(ids), np.bincount(ids[trained.astype(np.bool_)])]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--source", type=Path, help="a folder of ShareGPT Parquet files, in place of generated ones")
    parser.add_argument("--beside", type=Path, nargs="*", default=[], help="checkouts of other commits, to time too")
    options, output = sized(__doc__, parser, rows=(20_000, 100_000)), WORK / "chat-output"
    source, variables = (
        options.source.resolve() if options.source else chats_folder(options.rows),
        os.environ | VARIABLES,
    )
    for command in contenders(chats_folder(100), output, options.beside).values():
        timed(command, output, env=variables)
    fills, counts = {}, {}

    def check(name):
        fills[name], counts[name] = work_done(name, output)
        np.testing.assert_equal(counts[name], counts[OURS], err_msg=name)
        print(f"{counts[name][0].sum():,} tokens, fill {fills[name]:.2%}")
        if name == OURS:
            print(f"The loader gives {reading(output, 'input_ids', 8) / 1e6:.0f} million tokens a second.")

    commands = contenders(source, output, options.beside)
    runs = alternate(commands, output, options.rounds, check, ("parquet", source), once=[OURS_OLD], env=variables)
    met = ahead("Building chat", PEER, runs[OURS], runs[PEER], 10, options)
    met &= ahead("Building chat, on the peer's tokenizers", PEER, runs[OURS_OLD], runs[PEER], 1.2, options)
    return verdict(f"a fill of {fills[OURS]:.2%}, at least 99.5%", fills[OURS] >= 0.995) and met


if __name__ == "__main__":
    sys.exit(not main())

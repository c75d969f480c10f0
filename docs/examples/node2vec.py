"""From an edge list to node2vec embeddings: python node2vec.py edges.tsv embeddings.parquet

Builds the walks as a dataset, trains skip-gram on them, and writes a Parquet file with the columns `node` (its name)
and `embedding`. It trains with PyTorch if there is a GPU, and otherwise with gensim (pip install gensim).
A second run with the same graph and walk options reuses the walks. With `--holdout 0.1`, that share of the edges is
never walked, and the embeddings are scored on predicting them.
"""

import argparse
import importlib.util
import itertools
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import etl
from etl.graph.skipgram import SkipGram
from etl.pipeline.budget import available_cores
from etl.progress import LineProgress

SUBSAMPLE = 1e-3


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("edges", help="a file, folder or glob of edges, as text or Parquet")
    parser.add_argument("embeddings", type=Path, help="the Parquet file to write")
    walks = parser.add_argument_group("walks")
    walks.add_argument("--dataset", help="the walks' folder; by default beside the embeddings")
    walks.add_argument("--length", type=positive, default=80)
    walks.add_argument("--per-node", type=positive, default=10)
    walks.add_argument("--p", type=float, default=1.0)
    walks.add_argument("--q", type=float, default=1.0)
    walks.add_argument("--directed", action="store_true")
    walks.add_argument("--weighted", action=argparse.BooleanOptionalAction, help="by default, if the file has weights")
    walks.add_argument("--holdout", type=float, metavar="SHARE", help="of the edges, to test link prediction on")
    walks.add_argument("--memory", help="for building the walks, such as 1GiB")
    training = parser.add_argument_group("training")
    training.add_argument("--trainer", choices=["torch", "gensim"])
    training.add_argument("--dimensions", type=positive, default=128)
    training.add_argument("--window", type=positive, default=10)
    training.add_argument("--negatives", type=positive, default=5)
    training.add_argument("--epochs", type=positive, default=1)
    training.add_argument("--batch-size", type=positive, default=128, help="walks a step")
    training.add_argument("--max-batches", type=positive, help="end each epoch early, for a trial")
    parser.add_argument("--workers", type=positive, help="build processes and gensim threads; by default, all cores")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def has_gpu():
    return importlib.util.find_spec("torch") is not None and importlib.import_module("torch").cuda.is_available()


def build_walks(args):
    walks = {key: getattr(args, key) for key in ("length", "per_node", "p", "q", "directed", "weighted")}
    spec = {
        "source": {"path": args.edges, "format": "edges", "walks": walks},
        "output": args.dataset or args.embeddings.with_suffix(".walks"),
        "seed": args.seed,
        "features": {"walk": {"type": "walk"}},
    }
    if args.holdout is not None:
        spec["source"]["holdout"] = {"test": args.holdout}
    result = etl.build(spec, workers=args.workers, memory=args.memory, progress=LineProgress(print))
    for note in result.notes:
        print(note)
    for reason, count in result.accounts.rejected.items():
        print(f"{count:,} records rejected: {reason} ({result.examples.get(reason, f'see {result.uri}/rejected')})")
    return etl.Dataset(result.uri, result.version)


def train_torch(data, args, timed):
    import torch
    from torch.nn.functional import softplus

    from etl.torch import Loader

    torch.manual_seed(args.seed)
    device = "cuda" if has_gpu() else "cpu"
    [nodes] = data.features["walk"].cardinalities
    centers, contexts = (torch.nn.Embedding(nodes, args.dimensions, sparse=True, device=device) for _ in range(2))
    torch.nn.init.uniform_(centers.weight, -0.5 / args.dimensions, 0.5 / args.dimensions)
    torch.nn.init.zeros_(contexts.weight)
    optimizer = torch.optim.SparseAdam([centers.weight, contexts.weight], lr=0.02)
    pairs = SkipGram(
        data.frequencies("walk"), window=args.window, negatives=args.negatives, subsample=SUBSAMPLE, seed=args.seed
    )
    loader = Loader(data, batch_size=args.batch_size, transform=pairs, device=device, seed=args.seed)
    steps = args.epochs * min(len(loader), args.max_batches or len(loader))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, steps)
    for epoch in range(args.epochs):
        loader.set_epoch(epoch)
        for batch in timed(loader):
            if not len(batch["center"]):
                continue
            others = contexts(torch.cat([batch["context"][:, None], batch["negatives"]], dim=1))
            scores = (others * centers(batch["center"])[:, None]).sum(dim=2)
            loss = softplus(-scores[:, 0]).sum() + softplus(scores[:, 1:]).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return centers.weight.detach().cpu().numpy()


def train_gensim(data, args, timed):
    from gensim.models import Word2Vec

    batches = data.batches(batch_size=args.batch_size, seed=args.seed)
    epochs, failures = itertools.count(), []

    class Corpus:
        def __iter__(self):
            batches.set_epoch(next(epochs))
            try:
                for batch in timed(batches) if not failures else ():
                    for walk in batch["walk"].tolist():
                        yield walk[: walk.index(-1)] if walk[-1] < 0 else walk
            except Exception as error:
                # gensim reads on a thread of its own, and would wait for ever if that one died.
                failures.append(error)

    model = Word2Vec(
        vector_size=args.dimensions,
        window=args.window,
        negative=args.negatives,
        sample=SUBSAMPLE,
        sg=1,
        min_count=0,
        # gensim confuses integer words with their places in its vocabulary, so each word must stay in its own place.
        # Sorted, it would draw negatives by other nodes' frequencies.
        sorted_vocab=0,
        workers=args.workers or available_cores(),
        seed=args.seed,
    )
    # A node that has left the graph keeps its id and has no visits, which gensim would divide by.
    counts = data.frequencies("walk").clip(1).tolist()
    model.build_vocab_from_freq(dict(enumerate(counts)))
    walks = min(data.rows(), (args.max_batches or data.rows()) * args.batch_size)
    model.train(Corpus(), total_examples=walks, epochs=args.epochs)
    if failures:
        raise failures[0]
    return model.wv.vectors


def link_auc(data, vectors):
    """The chance that the nodes of a held-out edge are more alike, by cosine, than two nodes without an edge."""
    scores, labels = [], []
    for batch in data.batches("test", batch_size=4096):
        ends = vectors[batch["pair"]]
        scores.append((ends[:, 0] * ends[:, 1]).sum(axis=1) / np.linalg.norm(ends, axis=2).prod(axis=1))
        labels.append(batch["label"])
    scores, labels = np.concatenate(scores), np.concatenate(labels)
    edges, others = scores[labels == 1], np.sort(scores[labels == 0])
    beaten = (others.searchsorted(edges, "left") + others.searchsorted(edges, "right")) / 2
    return beaten.mean() / len(others), len(edges)


def main():
    sys.stdout.reconfigure(line_buffering=True)
    args = arguments()
    trainer = args.trainer or ("torch" if has_gpu() else "gensim")
    if importlib.util.find_spec(trainer) is None:
        sys.exit(f"Training needs {trainer}. Install it with `pip install {trainer}`, or choose another --trainer.")
    args.embeddings.parent.mkdir(parents=True, exist_ok=True)
    try:
        data = build_walks(args)
    except etl.EtlError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_status)

    def timed(batches):
        """An epoch's batches, with its rate every half minute and at its end."""
        epoch, started, walks_a_batch = batches.epoch, time.monotonic(), data.rows() / len(batches)
        shown, steps = started, min(len(batches), args.max_batches or len(batches))
        for step, batch in enumerate(itertools.islice(batches, steps), 1):
            yield batch
            if step == steps or time.monotonic() - shown > 30:
                shown = time.monotonic()
                rate = step * walks_a_batch / (shown - started)
                print(f"{trainer}, epoch {epoch + 1}: step {step:,} of {steps:,}, {rate:,.0f} walks a second")

    vectors = {"torch": train_torch, "gensim": train_gensim}[trainer](data, args, timed)
    embeddings = pa.FixedSizeListArray.from_arrays(np.ravel(vectors), args.dimensions)
    table = pa.table({"node": data.vocabulary("walk"), "embedding": embeddings})
    pq.write_table(table, args.embeddings, row_group_size=1 << 16, use_dictionary=False)
    print(f"Wrote the embeddings of {len(table):,} nodes to {args.embeddings}.")
    if args.holdout:
        print("Link prediction: AUC {:.3f} on {:,} held-out edges.".format(*link_auc(data, vectors)))


if __name__ == "__main__":
    main()

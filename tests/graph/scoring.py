"""How well embeddings predict the nodes' labels."""

import numpy as np
import pyarrow.parquet as pq
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import MultiLabelBinarizer


def f1_scores(embeddings, labels, splits):
    """Macro-F1 and Micro-F1 on random halves of the nodes. `labels` is a file of lines `node label...`.

    One-vs-rest logistic regression learns from the other half, and gives a node as many labels as it really has.
    """
    table = pq.read_table(embeddings)
    rows = {name: row for row, name in enumerate(table["node"].to_pylist())}
    lines = [line.split() for line in labels.read_text().splitlines()]
    vectors = np.array(table["embedding"].to_pylist())[[rows[line[0]] for line in lines]]
    truth = MultiLabelBinarizer().fit_transform([line[1:] for line in lines])
    scores = []
    for seed in range(splits):
        known, hidden = np.array_split(np.random.default_rng(seed).permutation(len(lines)), 2)
        model = OneVsRestClassifier(LogisticRegression(max_iter=1000)).fit(vectors[known], truth[known])
        ranks = (-model.decision_function(vectors[hidden])).argsort(axis=1).argsort(axis=1)
        guessed = ranks < truth[hidden].sum(axis=1, keepdims=True)
        scores.append([f1_score(truth[hidden], guessed, average=kind, zero_division=0) for kind in ("macro", "micro")])
    return np.transpose(scores)

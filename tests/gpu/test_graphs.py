"""CUDA graphs, captured by hand and by `torch.compile`, while the loader's thread is copying."""

import threading

import numpy as np
import pytest

from tests.reader.datasets import make, sequences

torch = pytest.importorskip("torch")
from etl.torch import Loader  # noqa: E402

ROWS = 1_000


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(1, 25, ROWS).tolist()
    return make(tmp_path_factory.mktemp("data"), sequences(lengths), edges=[8, 16], block_rows=64)


def test_the_loader_allocates_and_copies_during_a_capture(uri):
    capturing, copied = threading.Event(), threading.Event()

    def transform(batch):
        if batch.step == 1:
            assert capturing.wait(30)
        if batch.step == 5:
            copied.set()
        # No allocator has a free block of this size.
        return batch | {"new": torch.ones(1 << (20 + min(batch.step, 5)))}

    batches = iter(Loader(uri, batch_size=16, fixed_shape=True, device="cuda", transform=transform))
    first, graph = next(batches), torch.cuda.CUDAGraph()
    static = first["id"].clone()
    with torch.cuda.graph(graph):
        doubled = static * 2
        capturing.set()
        assert copied.wait(30)
    seen = []
    for batch in [first, *batches]:
        static.copy_(batch["id"])
        graph.replay()
        seen += doubled[batch["row_mask"]].tolist()
    assert sorted(seen) == list(range(0, 2 * ROWS, 2))


def losses(uri, device, wrap):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(ROWS + 1, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def loss_of(batch):
        errors = (model(batch["x"]).mean((1, 2)) - batch["x_length"] / 24) ** 2
        return (errors * batch["row_mask"]).sum() / batch["row_mask"].sum()

    loader, loss_of, found = Loader(uri, batch_size=16, fixed_shape=True, device=device), wrap(loss_of), []
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of(batch)
            loss.backward()
            optimizer.step()
            found.append(loss.detach().clone())
    return torch.stack(found).cpu()


@pytest.mark.slow
def test_a_compiled_model_has_one_graph_a_bucket_and_the_losses_of_the_cpu(uri):
    counters = torch._dynamo.utils.counters
    counters.clear()
    found = losses(uri, "cuda", torch.compile(mode="reduce-overhead", fullgraph=True, dynamic=False))
    torch.testing.assert_close(found, losses(uri, "cpu", lambda plain: plain), rtol=1e-3, atol=1e-6)
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (3, 0)

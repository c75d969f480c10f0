"""Where the trainers' examples are, and how to start two ranks."""

from tests.environments import ROOT
from tests.reader.test_examples import free_port

EXAMPLES = ROOT / "docs" / "examples" / "trainers"


def two_ranks():
    """What goes between `python` and a script."""
    return [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]

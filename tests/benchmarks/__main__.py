"""`make bench`: run the named benchmarks, each in a process of its own. With no name, the clicks job."""

import ast
import subprocess
import sys
from pathlib import Path


def benchmarks():
    """The modules here that have a `main`, with the first line of each one's docstring."""
    trees = {path.stem: ast.parse(path.read_text()) for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))}
    return {
        name: ast.get_docstring(tree).splitlines()[0]
        for name, tree in trees.items()
        if any(getattr(node, "name", "") == "main" for node in tree.body)
    }


names, known = sys.argv[1:] or ["clicks"], benchmarks()
if not set(names) <= set(known):
    print("\n".join(f"{name:18}{summary}" for name, summary in known.items()))
    sys.exit(names != ["--list"])
for name in names:
    subprocess.run([sys.executable, "-m", f"tests.benchmarks.{name}"], check=True)

"""The reference of the Python API. It parses the source, since importing an integration needs its trainer."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "etl"
# By file: the functions and classes to describe.
DESCRIBED = {
    "api.py": "build plan init compact clean pin unpin export write_report",
    "dataset.py": "Dataset",
    "serving/preprocessor.py": "Preprocessor",
    "features/info.py": "FeatureInfo",
    "torch.py": "Loader",
    "reader/batches.py": "Batches",
    "reader/fetch.py": "Fetch",
    "reader/stats.py": "Stats",
    "augment/transform.py": "Augment",
    "augment/options.py": "AugmentOptions SpecAugment",
    "augment/images.py": "CropAndFlip CropOptions",
    "graph/skipgram.py": "SkipGram",
    "graph/triples.py": "NegativeTriples",
    "integrations/nemo.py": "SpeechData SpeechLoader",
    "integrations/pytorch_tabular.py": "ShardsDataModule",
}
# The methods of these are for the loader or the trainer to call.
_WITHOUT_METHODS = ("torch.py", "augment/", "integrations/")


def python_page(notice):
    lines = [notice, "", "# Python reference", ""]
    for file, names in DESCRIBED.items():
        source = (PACKAGE / file).read_text("utf-8")
        nodes = {getattr(node, "name", None): node for node in ast.parse(source).body}
        for node in (nodes[name] for name in names.split()):
            is_class = isinstance(node, ast.ClassDef)
            name = node.name if is_class else f"etl.{node.name}"
            methods = [own for own in node.body if isinstance(own, ast.FunctionDef)] if is_class else []
            lines += [f"## `{name}`", ""]
            for call in [own for own in methods if own.name == "__init__"] if is_class else [node]:
                lines += ["```text", f"{name}({_parameters(call)})", "```", ""]
            lines += [ast.get_docstring(node), ""] if ast.get_docstring(node) else []
            members = _fields(node, source.splitlines()) if is_class else []
            if not file.startswith(_WITHOUT_METHODS):
                members += [_method(own) for own in methods if own.name[0] != "_" and ast.get_docstring(own)]
            lines += [*members, ""] if members else []
    return "\n".join(lines)


def _parameters(function):
    """Its parameters and their defaults, without types."""
    for argument in (own for own in ast.walk(function.args) if isinstance(own, ast.arg)):
        argument.annotation = None
    return ast.unparse(function.args).removeprefix("self").removeprefix(", ")


def _fields(node, source_lines):
    """Each public field, with the docstring below it or the comment above it. A comment may cover several."""
    entries, under_comment = [], False
    for field, after in zip(node.body, [*node.body[1:], None], strict=True):
        if isinstance(field, ast.AnnAssign) and field.target.id[0] != "_":
            above = source_lines[field.lineno - 2].strip()
            text = after.value.value if isinstance(after, ast.Expr) else above[2:] if above[:1] == "#" else ""
            default = f"={ast.unparse(field.value)}" if isinstance(field.value, ast.Constant | ast.Tuple) else ""
            name = f"`{field.target.id}{default}`"
            if under_comment and not text:
                entries[-1][0].append(name)
            else:
                entries.append(([name], " ".join(text.split())))
                under_comment = above[:1] == "#"
    return [f"- {', '.join(names)}" + (text and f": {text}") for names, text in entries]


def _method(function):
    call = function.name if function.decorator_list else f"{function.name}({_parameters(function)})"
    return (
        f"- `{call}`: " + "\n".join(f"  {line}".rstrip() for line in ast.get_docstring(function).splitlines()).strip()
    )

"""The public API as lines of text, a fact each: names, arguments, flags, spec keys, defaults and allowed values."""

import dataclasses
import importlib
import inspect
import json
import typing

import typer
from pydantic import BaseModel

import etl
from etl.cli.main import app
from etl.features.registry import FEATURES
from etl.sources.registry import FORMATS
from etl.spec.model import Spec

# Beside `etl.__all__`: what the manual tells people to import, to subclass, or to expect back.
DOCUMENTED = {
    "etl.torch": "Fetch Loader TensorBatch",
    "etl.reader.batches": "Batches",
    "etl.reader.fetch": "Fetch",
    "etl.reader.stats": "Stats",
    "etl.graph.skipgram": "SkipGram",
    "etl.serving.preprocessor": "FeatureInfo",
    "etl.features.base": "ColumnFeature ColumnsFeature Encoder Feature Fitted",
    "etl.features.ledger": "Ledger",
    "etl.sources.base": "Format",
    "etl.sources.derived": "DerivingFormat",
    "etl.options": "OptionError",
    "etl.progress": "Progress",
    "etl.pipeline.result": "CleanResult PlanResult ScheduleResult",
    "etl.scaffold.draft": "InitResult",
    "etl.report.inspect.overview": "Overview",
    "etl.report.inspect.verify": "Verdict",
}
# A line that ends so is a demand on the user. A later release may drop one, and may add none to what exists.
REQUIRED = " is required"


def surface():
    lines = [*commands(), *options("spec", Spec)]
    for kind, registry in (("feature", FEATURES), ("format", FORMATS)):
        lines += [line for name in registry.built_in for line in options(f"{kind}:{name}", registry.get(name))]
    for module, names in ({"etl": " ".join(etl.__all__)} | DOCUMENTED).items():
        for name in names.split():
            if hasattr(found := importlib.import_module(module), name):
                lines += python(f"{module}.{name}", getattr(found, name))
    return set(lines)


def python(name, thing):
    yield name
    if inspect.isfunction(thing):
        yield from arguments(name, thing)
    if not inspect.isclass(thing):
        return
    ours = [base for base in thing.__mro__ if base.__module__.partition(".")[0] == "etl"]
    if issubclass(thing, Exception):
        yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:-2])
    if issubclass(thing, BaseModel):
        yield from (f"{name}.{field}" for field in thing.model_fields)
    elif dataclasses.is_dataclass(thing):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing))
    yield from (f"{name}.{member}{REQUIRED}" for member in getattr(thing, "__abstractmethods__", ()))
    for member in {member for base in ours for member in vars(base)}:
        if member in ("__init__", "__len__", "__iter__") or not member.startswith(("_", "model_")):
            yield from python(f"{name}.{member}", inspect.getattr_static(thing, member, None))


def arguments(name, function):
    for place, own in enumerate(inspect.signature(function).parameters.values()):
        if own.kind in (own.VAR_KEYWORD, own.VAR_POSITIONAL):
            yield f"{name}({own.kind.description})"
            continue
        yield (argument := f"{name}({own.name})")
        if own.kind is not own.KEYWORD_ONLY:
            yield f"{argument} is at place {place}"
        if own.default is own.empty:
            yield argument + REQUIRED
        elif isinstance(own.default, str | int | float | None):
            yield f"{argument} defaults to {own.default!r}"


def commands():
    root = typer.main.get_command(app)
    for name, command in {"$ etl": root, **{f"$ etl {name}": own for name, own in root.commands.items()}}.items():
        yield name
        places = iter(range(len(command.params)))
        for own in command.params:
            for flag in own.opts if own.param_type_name == "option" else [f"<{next(places)}>"]:
                yield f"{name} {flag}"
                yield f"{name} {flag}" + (REQUIRED if own.required else f" defaults to {own.default!r}")


def options(name, model):
    yield name
    for key, field in model.model_fields.items():
        yield (path := f"{name}.{field.alias or key}")
        if field.is_required():
            yield path + REQUIRED
        elif field.default_factory is None and not isinstance(field.default, BaseModel):
            yield f"{path} defaults to {json.dumps(field.default, default=str)}"
        yield from _values(path, field.annotation)


def _values(path, annotation):
    if typing.get_origin(annotation) is typing.Literal:
        yield from (f"{path} takes {json.dumps(value)}" for value in typing.get_args(annotation))
    elif inspect.isclass(annotation) and not typing.get_origin(annotation) and issubclass(annotation, BaseModel):
        yield from options(path, annotation)
    else:
        for part in typing.get_args(annotation):
            yield from _values(path, part)

"""The report as one HTML file. It has no script and fetches nothing, and every value in it is escaped."""

import json
import os
import posixpath
import re
from typing import Any

import jinja2
from markupsafe import Markup

from etl.dataset import Dataset
from etl.errors import InputError
from etl.features.registry import traits_of
from etl.options import format_size
from etl.reader.arguments import Index, checked
from etl.report import figures
from etl.report.charts import chart
from etl.report.findings import findings
from etl.report.lengths import BATCH_ROWS
from etl.report.summary import Report, summarize
from etl.report.terminal.text import batch_entry, printable, tokens_phrase
from etl.storage.filesystems import absolute, protocol_of
from etl.storage.store import Store

_MAX_SAMPLES = 100


def write_page(data: Dataset, file: str | os.PathLike[str] | None, samples: int) -> Report:
    if checked("samples", samples, Index) > _MAX_SAMPLES:
        raise InputError(f"A report shows up to {_MAX_SAMPLES} samples, not {samples}.")
    target = absolute(f"{_name(str(data.store))}-report.html" if file is None else file)
    folder, name = posixpath.split(target)
    store = Store(folder, data.storage_options if protocol_of(target) == protocol_of(data.uri) else None)
    if not name.lower().endswith((".html", ".htm")):
        raise InputError(f"{store.place(name)}: a report is one HTML file. Give a name that ends in .html.")
    report = summarize(data, samples)
    report = report.model_copy(update={"findings": tuple(findings(report)), "file": store.place(name)})
    try:
        store.write(name, render(report).encode())
    except FileNotFoundError:
        raise InputError(f"{store}: no file can be made here. Name another place for the report.") from None
    return report


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("etl.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": figures.figure,
        "percent": figures.percent,
        "counted": figures.counted,
        "number": "{:,}".format,
        "size": format_size,
        "batch_entry": batch_entry,
        "tokens_phrase": tokens_phrase,
        # Splits at backticks, so every second part is code.
        "parts": lambda text: re.split("`([^`]*)`", text),
    }
    all_traits = [traits_of(feature.type) for feature in report.features.values()]
    return environment.get_template("report.html").render(
        report=report,
        name=_name(report.uri),
        chart=chart,
        has_scaled_numbers=any(traits.numeric == "values" and not traits.ordered_ids for traits in all_traits),
        batch_rows=BATCH_ROWS,
        spec=json.dumps(report.spec, indent=2, ensure_ascii=False),
    )


def _name(uri: str) -> str:
    return posixpath.basename(uri.rstrip("/")) or "dataset"


def _printable(value: Any) -> Any:
    """Escape invisible and bidirectional control characters, as the terminal output does."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value

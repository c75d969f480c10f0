"""The result of `etl init` as plain text."""

import shlex
from typing import TYPE_CHECKING

from etl.report.figures import counted
from etl.report.terminal.text import first_few, paragraphs, table

if TYPE_CHECKING:
    from etl.scaffold.draft import InitResult

_MAX_LEFT_OUT = 12


def _joins(result: "InitResult") -> list[str]:
    rows = []
    for kind, entries in (("join", result.join), ("aggregate", result.aggregate)):
        for entry in entries:
            key, name = entry["key"], entry["table"]
            time = result.tables[name].get("time") if name in result.tables else result.time
            rows.append([name, kind, first_few([key] if isinstance(key, str) else list(key)), time or ""])
    return table(["table", "use", "key", "time"], rows, left=4) if rows else []


def init_text(result: "InitResult") -> str:
    features = [[name, options["type"], first_few(result.columns[name])] for name, options in result.features.items()]
    left_out = [f"  {name}: {why}" for name, why in result.left_out.items()]
    if len(left_out) > _MAX_LEFT_OUT:
        left_out[_MAX_LEFT_OUT:] = ["  and more, as the spec says"]
    tables_left_out = [f"  {name}: {why}" for name, why in result.tables_left_out.items()]
    task = [f"Task: {result.task}."] if result.task else []
    if result.tokenizer:
        counts = ", ".join(
            f"{count:,} {name}" for name, count in sorted(result.counts.items(), key=lambda pair: -pair[1])
        )
        tried = f". In {counted(result.tried_rows, 'row')} tried: {counts}." if counts else ""
        task.append(f"Tokenizer: {result.tokenizer}{tried}")
    files = f"{counted(result.files, 'file')} in the format {result.format}"
    return paragraphs(
        [f"Wrote {result.spec}, for {'a query' if result.format == 'sql' else files}."],
        task,
        _joins(result),
        table(["feature", "type", "columns"], features, left=3),
        ["Left out:", *left_out] if left_out else [],
        ["Tables left out:", *tables_left_out] if tables_left_out else [],
        [f"Note: {remark}" for remark in result.remarks],
        ["Next, check the guesses that it marks, and then:", f"  etl build {shlex.quote(result.spec)}"],
    )

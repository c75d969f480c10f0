"""The result of `etl init` as plain text."""

import shlex
from typing import TYPE_CHECKING

from etl.report.figures import counted
from etl.report.terminal.text import first_few, paragraphs, table

if TYPE_CHECKING:
    from etl.scaffold.draft import InitResult

_MAX_LEFT_OUT = 12


def init_text(result: "InitResult") -> str:
    features = [[name, options["type"], first_few(result.columns[name])] for name, options in result.features.items()]
    left_out = [f"  {name}: {why}" for name, why in result.left_out.items()]
    if len(left_out) > _MAX_LEFT_OUT:
        left_out[_MAX_LEFT_OUT:] = ["  and more, as the spec says"]
    task = [f"Task: {result.task}."] if result.task else []
    if result.tokenizer:
        counts = ", ".join(
            f"{count:,} {name}" for name, count in sorted(result.counts.items(), key=lambda pair: -pair[1])
        )
        tried = f". In {counted(result.tried_rows, 'row')} tried: {counts}." if counts else ""
        task.append(f"Tokenizer: {result.tokenizer}{tried}")
    return paragraphs(
        [f"Wrote {result.spec}, for {counted(result.files, 'file')} in the format {result.format}."],
        task,
        table(["feature", "type", "columns"], features, left=3),
        ["Left out:", *left_out] if left_out else [],
        [f"Note: {remark}" for remark in result.remarks],
        ["Next, check the guesses that it marks, and then:", f"  etl build {shlex.quote(result.spec)}"],
    )

"""Write the table and chart of docs/performance.md from what the last `make bench ARGS=--full` recorded."""

import math
import re
from html import escape

from tests.benchmarks.results import recorded
from tests.environments import ROOT

LEFT, SCALE, ROW, TOP = 330, 105, 30, 46


def x(ratio):
    return round(LEFT + SCALE * math.log2(ratio), 1)


def table(results):
    lines = ["| Job | Beside | Ours | Theirs | Result | Rounds | Range | Target |", "| --- " * 8 + "|"]
    for job, row in results.items():
        wording = row["wording"].replace(".2f", ".1f") if row["figure"] >= 5 else row["wording"]
        low, high, target = map(wording.split()[0].format, (*row["range"], row["required"]))
        cells = [job, row["peer"], row["ours"], row["theirs"], wording.format(row["figure"]), str(row["rounds"])]
        cells.append(f"{low} to {high}" if row["rounds"] > 1 else "")
        lines.append(f"| {' | '.join(cells)} | {re.sub(r'[.]0+(?![0-9])|(?<=[.][0-9])0', '', target)} |")
    return "\n".join(lines)


def main():
    page = ROOT / "docs" / "performance.md"
    page.write_text(re.sub(r"^\| Job .*\n(\|.*\n)*", table(recorded()) + "\n", page.read_text(), count=1, flags=re.M))
    results = {job: row for job, row in recorded().items() if row["is_speedup"]}
    ticks = [2**n for n in range(math.ceil(math.log2(max(own["figure"] for own in results.values()))) + 1)]
    width, bottom = x(ticks[-1]) + 60, TOP + ROW * len(results)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" font-family="sans-serif" '
        'font-size="13" fill="#1f2933" role="img">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="24" font-weight="bold">Times as fast as the fastest peer, on a log scale</text>',
    ]
    for tick in ticks:
        parts.append(f'<path d="M{x(tick)} {TOP - 6}V{bottom}" stroke="#d9dee3"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 18}" text-anchor="middle">{tick}</text>')
    for number, (job, own) in enumerate(results.items()):
        y, end = TOP + ROW * number, x(own["figure"])
        parts += [
            f'<text x="12" y="{y + 15}">{escape(job)} <tspan fill="#616e7c">/ {escape(own["peer"])}</tspan></text>',
            f'<rect x="{min(LEFT, end)}" y="{y}" width="{abs(end - LEFT):.1f}" height="20" fill="#2f6fb0"/>',
            f'<text x="{max(LEFT, end) + 6:.1f}" y="{y + 15}">{own["figure"]:.1f}</text>',
        ]
    (ROOT / "docs" / "performance.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()

"""The ratios as an SVG: a dot for each row on a logarithmic axis, and a bar at its target.

As a program, it draws docs/performance.svg from the tables of docs/performance.md.
"""

import math
import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/performance.md"
LEFT, STEP, TICKS = 140, 18, (0.01, 0.03, 0.1, 0.3, 1, 3, 10)


def x_of(ratio):
    return round(LEFT + 150 * math.log10(min(max(ratio, TICKS[0]), TICKS[-1]) / TICKS[0]))


def chart(rows):
    """`rows` maps an id to its ratio and its target, which has a sign if it is the least."""
    bottom = STEP * (len(rows) + 1)
    parts = []
    for tick in TICKS:
        x, colour = x_of(tick), "#555" if tick == 1 else "#ddd"
        parts += [f'<path d="M{x} 8V{bottom - 6}" stroke="{colour}"/>',
                  f'<text x="{x}" y="{bottom + 8}" text-anchor="middle">{tick}</text>']
    for line, (name, (ratio, target)) in enumerate(rows.items(), 1):
        y, bar = STEP * line, x_of(abs(target))
        allowed = x_of(TICKS[0] if target > 0 else TICKS[-1])
        parts += [f'<text x="8" y="{y + 4}">{name}</text>',
                  f'<path d="M{bar} {y}H{allowed}" stroke="#009e7333" stroke-width="12"/>',
                  f'<path d="M{bar} {y - 7}v14" stroke="#d55e00" stroke-width="3"/>',
                  f'<circle cx="{x_of(ratio)}" cy="{y}" r="4" fill="#0072b2"/>']
    parts.append(f'<text x="{LEFT}" y="{bottom + 28}">Ours ÷ the baseline. A dot in the shaded '
                 'band meets its target.</text>')
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="620" height="{bottom + 40}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def documented():
    rows = re.findall(r"(?m)^\| `(\w+)` \|.*\| ([≤≥]) ([\d.]+) \| \**([\d.]+)\** \|$",
                      PAGE.read_text("utf-8"))
    return {name: (float(ratio), float(target) * (1 if sign == "≤" else -1))
            for name, sign, target, ratio in rows}


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(chart(documented()), "utf-8")

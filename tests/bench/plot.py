"""The ratios as an SVG: a dot for each row on a logarithmic axis, and a bar at its target."""

import math
from pathlib import Path

LEFT, STEP, TICKS = 110, 22, (0.03, 0.1, 0.3, 1, 3, 10)


def x_of(ratio):
    return round(LEFT + 170 * math.log10(min(max(ratio, TICKS[0]), TICKS[-1]) / TICKS[0]))


def write(path, rows):
    """`rows` maps an id to its ratio and its target."""
    bottom = STEP * (len(rows) + 1)
    parts = []
    for tick in TICKS:
        x, colour = x_of(tick), "#555" if tick == 1 else "#ddd"
        parts += [f'<path d="M{x} 8V{bottom - 6}" stroke="{colour}"/>',
                  f'<text x="{x}" y="{bottom + 8}" text-anchor="middle">{tick}</text>']
    for line, (name, (ratio, target)) in enumerate(rows.items(), 1):
        y = STEP * line
        parts += [f'<text x="8" y="{y + 4}">{name}</text>',
                  f'<path d="M{x_of(target)} {y - 8}v16" stroke="#d55e00" stroke-width="3"/>',
                  f'<circle cx="{x_of(ratio)}" cy="{y}" r="5" fill="#0072b2"/>']
    parts.append(f'<text x="{LEFT}" y="{bottom + 28}">ours ÷ peer: measured (dot) and target '
                 '(bar). Lower is better, except for bandwidth.</text>')
    Path(path).write_text("\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="600" height="{bottom + 40}" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"]))

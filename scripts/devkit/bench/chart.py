"""A bar chart as SVG."""

from html import escape
from pathlib import Path
from typing import NamedTuple

_WIDTH, _ROW, _LEFT, _LONGEST = 720, 20, 240, 420


class Bar(NamedTuple):
    label: str
    value: float
    is_ours: bool = False


def draw_bars(path: Path, title: str, groups: dict[str, list[Bar]]) -> None:
    scale = _LONGEST / max(bar.value for bars in groups.values() for bar in bars)
    top, parts = 40, [f'<text x="12" y="24" font-weight="bold">{escape(title)}</text>']
    for name, bars in groups.items():
        parts.append(f'<text x="12" y="{top + 13}" font-weight="bold">{escape(name)}</text>')
        for label, value, is_ours in bars:
            length, colour = round(value * scale), "#1a7f37" if is_ours else "#afb8c1"
            parts += [
                f'<text x="{_LEFT - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{_LEFT}" y="{top}" width="{length}" height="16" fill="{colour}"/>',
                f'<text x="{_LEFT + length + 6}" y="{top + 13}">{value:.2f}x</text>',
            ]
            top += _ROW
        top += _ROW // 2
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{top}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        *parts,
        "</svg>",
    ]
    path.write_text("\n".join(lines) + "\n")

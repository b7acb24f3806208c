"""Draws each engine's speed on each row as SVG bars."""

from xml.sax.saxutils import escape

from benchmarks.engines import ENGINES
from benchmarks.goals import relative_speed

_COLOURS = {
    "eager": "#c9ced6",
    "inductor": "#a3abb8",
    "onnxruntime": "#7d8797",
    "openvino": "#566173",
    "confluir": "#0b7fd4",
}
_WIDTH, _LEFT, _RIGHT, _TOP, _BAR, _GAP = 760, 215, 60, 58, 7, 12


def chart(results, engines):
    speeds = [{name: relative_speed(r, name) for name in engines if name in r.measurements} for r in results]
    unit = (_WIDTH - _LEFT - _RIGHT) / max(speed for row in speeds for speed in row.values())
    pitch = len(engines) * _BAR + _GAP
    height = _TOP + len(results) * pitch + 14
    parts = [f'<rect width="{_WIDTH}" height="{height}" fill="white"/>']
    parts.append(
        _text(12, 20, "Speed relative to the fastest peer on each row; longer is faster", 'font-weight="bold"')
    )
    for number, name in enumerate(engines):
        x = 12 + number * 145
        parts += [_box(x, 32, 12, 12, name), _text(x + 17, 42, ENGINES[name].title)]
    for number, (result, row) in enumerate(zip(results, speeds, strict=True)):
        top = _TOP + number * pitch
        parts.append(_text(_LEFT - 8, top + pitch / 2 - 2, result.title, 'text-anchor="end"'))
        for name, speed in row.items():
            y = top + engines.index(name) * _BAR
            parts.append(_box(_LEFT, y, speed * unit, _BAR - 1, name))
            if name == "confluir":
                parts.append(_text(_LEFT + speed * unit + 5, y + _BAR, f"{speed:.2f}x", f'fill="{_COLOURS[name]}"'))
    parts.append(f'<path d="M{_LEFT + unit:.1f} {_TOP - 4}V{height - 20}" stroke="#222" stroke-dasharray="3 3"/>')
    parts.append(_text(_LEFT + unit, height - 6, "1x", 'text-anchor="middle"'))
    frame = (
        f'xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" font-family="sans-serif" font-size="12"'
    )
    return "\n".join([f"<svg {frame}>", *parts, "</svg>\n"])


def _box(x, y, width, height, engine):
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" fill="{_COLOURS[engine]}"/>'


def _text(x, y, text, attributes=""):
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'

"""Finds lines of lettering in a colour picture, and redraws them black on white.

Tesseract splits a whole picture at one grey level. That loses text which differs from its ground only in hue, and
text beside anything much brighter or darker.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from rl.common.tree import Array

LEVEL_STEPS = 24, 14, 14  # between the thresholds that are tried in each of L, a and b
MOST_PIXELS = 400_000  # a larger region is searched at this size
MOST_SHAPES = 200  # at each threshold
MOST_LINES = 8
LEAST_HEIGHT = 6
LEAST_CONTRAST = 14.0  # in Lab, across a letter's edge
FAINTEST = 0.3  # of the best line's score, below which a blurred line is taken for scenery
DRAWN_HEIGHT = 28  # of capitals, which suits Tesseract
NEIGHBOURS = np.ones((3, 3), np.uint8)


class Line(NamedTuple):
    """Shapes of one colour range that stand in a row like letters."""

    left: int
    top: int
    right: int
    bottom: int
    ink: Array  # over the box
    contrast: float
    score: float


def redrawn_lines(rgb: Array) -> list[Array]:
    """Pages with the lines from top to bottom: one for each way of telling ink from ground that shows something new."""
    if (scale := (MOST_PIXELS / rgb[..., 0].size) ** 0.5) < 1:
        rgb = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    lab = cv2.cvtColor(np.ascontiguousarray(rgb), cv2.COLOR_RGB2LAB)
    lines = _best_lines([line for mask in _thresholded(lab) for line in _lines_in(mask, lab)])
    drawings = [_drawings(lab, line, line.score >= lines[:3][-1].score) for line in _in_reading_order(lines)]
    pages = [[strip for strip in way if strip is not None] for way in zip(*drawings, strict=True)]
    return [_stacked(strips) for strips in pages if strips]


def _thresholded(lab: Array) -> Iterator[Array]:
    for channel, step in zip(cv2.split(lab), LEVEL_STEPS, strict=True):
        least, most = int(channel.min()), int(channel.max())
        for level in np.linspace(least, most, (most - least) // step + 2)[1:-1]:
            above = (channel > int(level)).view(np.uint8)
            yield above
            yield 1 - above


def _lines_in(mask: Array, lab: Array) -> Iterator[Line]:
    count, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
    _, _, width, height, area = stats.T
    # Small letters touch, so a shape may be a whole word.
    fits = (height >= LEAST_HEIGHT) & (width <= 12 * height) & (area >= 0.12 * width * height)
    fits &= (width < mask.shape[1]) & (np.arange(count) > 0)
    shapes = np.flatnonzero(fits)
    shapes = shapes[np.argsort(-height[shapes], kind="stable")[:MOST_SHAPES]]
    left, top, width, height, _ = stats[shapes].T
    right, bottom, taller = left + width, top + height, np.maximum.outer(height, height)
    is_level = np.minimum(_gaps(bottom), _gaps(top)) <= 0.08 * taller + 0.5
    is_level &= _gaps(height) <= 0.35 * taller
    gap = np.maximum.outer(left, left) - np.minimum.outer(right, right)
    has_neighbour = (is_level & (gap <= taller) & (gap >= -0.3 * taller) & ~np.eye(len(shapes), dtype=bool)).any(1)
    unused = has_neighbour | (width >= 2 * height)
    for _ in range(MOST_LINES):
        if not unused.any():
            return
        row = unused & is_level[((is_level & unused) @ (width / height) * unused).argmax()]
        unused &= ~row
        box = int(left[row].min()), int(top[row].min()), int(right[row].max()), int(bottom[row].max())
        is_member = np.zeros(count, np.uint8)
        is_member[shapes[row]] = 1
        if line := _as_line(box, is_member, labels, lab):
            yield line


def _gaps(values: Array) -> Array:
    gaps: Array = np.abs(values[:, None] - values)
    return gaps


def _as_line(box: tuple[int, int, int, int], is_member: Array, labels: Array, lab: Array) -> Line | None:
    """None unless the shapes are made of strokes with sharp edges."""
    left, top, right, bottom = box
    around = np.s_[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1]
    ink, pixels, height = is_member[labels[around]], lab[around], bottom - top
    rim, outside = ink - cv2.erode(ink, NEIGHBOURS), cv2.dilate(ink, NEIGHBOURS) - ink
    outline = (cv2.countNonZero(rim) + cv2.countNonZero(outside)) / 2
    if not 5 * height <= outline <= 12 * (right - left):  # too little for a word, or ragged as noise is
        return None
    if 2 * cv2.countNonZero(ink) / outline > 0.3 * height + 0.5:  # too wide for a stroke
        return None
    colour = np.array(cv2.mean(pixels, ink)[:3])
    contrast = float(np.linalg.norm(colour - cv2.mean(pixels, outside)[:3]))
    if contrast < LEAST_CONTRAST:
        return None
    return Line(*box, is_member[labels[top:bottom, left:right]] > 0, contrast, contrast * outline / height)


def _best_lines(lines: list[Line]) -> list[Line]:
    """The same letters show at many thresholds."""
    kept: list[Line] = []
    for line in sorted(lines, key=lambda line: -line.score):
        is_faint = kept and line.score < FAINTEST * kept[0].score and line.contrast < 2 * LEAST_CONTRAST
        if len(kept) < MOST_LINES and not is_faint and not any(_repeats(line, better) for better in kept):
            kept.append(line)
    return kept


def _repeats(line: Line, better: Line) -> bool:
    left, top = max(line.left, better.left), max(line.top, better.top)
    right, bottom = min(line.right, better.right), min(line.bottom, better.bottom)
    if left >= right or top >= bottom:
        return False
    one, other = (
        each.ink[top - each.top : bottom - each.top, left - each.left : right - each.left] for each in (line, better)
    )
    return bool((one & other).sum() > 0.6 * max(line.ink.sum(), 0.5 * other.sum()))


def _in_reading_order(lines: list[Line]) -> list[Line]:
    def row_of(line: Line) -> int:
        middle = (line.top + line.bottom) / 2
        return min(other.top for other in lines if other.top <= middle <= other.bottom)

    return sorted(lines, key=lambda line: (row_of(line), line.left))


def _drawings(lab: Array, line: Line, is_among_best: bool) -> list[Array | None]:
    """The line as what has its colour, as what differs from its ground, and as its own shapes. None for a repeat.

    The first is right on any ground, the second for letters of any colours, and the third for shaded letters.
    """
    height = line.bottom - line.top
    top, left = max(line.top - height // 2, 0), max(line.left - 8 * height, 0)
    band = lab[top : line.bottom + height // 2, left : line.right + 8 * height].astype(np.float32)
    box = np.s_[line.top - top : line.bottom - top, line.left - left : line.right - left]
    shapes = np.zeros(band.shape[:2], np.uint8)
    shapes[box] = line.ink
    near = cv2.dilate(shapes, np.ones((7, 7), np.uint8)) > cv2.dilate(shapes, NEIGHBOURS)
    inked, ground = band[shapes > 0], band[near if near.any() else shapes == 0]
    ground_colour = np.median(ground, axis=0)
    strength = np.linalg.norm(inked - ground_colour, axis=1)
    colour = np.median(inked[strength >= np.median(strength)], axis=0)  # a stroke's edges are blended with the ground
    reach = np.percentile(np.linalg.norm(ground - colour, axis=1), 10)
    full = max(np.percentile(strength, 75), LEAST_CONTRAST)
    is_plain = np.median(np.linalg.norm(ground - ground_colour, axis=1)) < 0.25 * full
    # Each drawing takes Tesseract's time, and in scenery most of them show nothing.
    inks = [
        1 - np.linalg.norm(band - colour, axis=2) / max(reach, LEAST_CONTRAST),
        np.linalg.norm(band - ground_colour, axis=2) / full if is_plain else None,
        shapes.astype(np.float32) if is_among_best else None,
    ]
    drawings: list[Array | None] = []
    for ink in inks:
        strip = None if ink is None else _enlarged_and_cleaned(ink, box[0])
        is_new = (
            strip is not None
            and strip.any()
            and not any(_look_alike(strip, other) for other in drawings if other is not None)
        )
        drawings.append(strip if is_new else None)
    return drawings


def _enlarged_and_cleaned(ink: Array, rows: slice) -> Array:
    """Ink from 0 to 255 at the usual size, without specks or what reaches far beyond the line's `rows`."""
    scale = DRAWN_HEIGHT / (rows.stop - rows.start)
    size = max(round(ink.shape[1] * scale), 1), round(ink.shape[0] * scale)
    method = cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA
    strip = (255 * cv2.resize(ink.clip(0, 1).astype(np.float32), size, interpolation=method).clip(0, 1)).astype(
        np.uint8
    )
    _, labels, stats, _ = cv2.connectedComponentsWithStats(_is_ink(strip))
    _, top, _, height, area = stats.T
    first = rows.start * scale
    above, below = first - top, top + height - first - DRAWN_HEIGHT
    is_kept = (np.maximum(above, below) < 0.44 * DRAWN_HEIGHT) & (area >= 6)
    is_kept[0] = False
    cleaned: Array = strip * cv2.dilate(is_kept.astype(np.uint8)[labels], NEIGHBOURS)
    return cleaned


def _is_ink(strip: Array) -> Array:
    return (strip > 110).view(np.uint8)


def _look_alike(strip: Array, other: Array) -> bool:
    """Whether they differ only along the edges of strokes."""
    one, two = (_is_ink(each) for each in (strip, other))
    apart = (one > cv2.dilate(two, NEIGHBOURS)) | (two > cv2.dilate(one, NEIGHBOURS))
    return bool(np.count_nonzero(apart) < 0.02 * cv2.countNonZero(one))


def _stacked(strips: list[Array]) -> Array:
    margin, boxes = DRAWN_HEIGHT // 2, [cv2.boundingRect(strip) for strip in strips]
    width = max(box[2] for box in boxes) + margin
    padded = [
        np.pad(strip[y : y + h, x : x + w], ((margin, margin), (margin, width - w)))
        for strip, (x, y, w, h) in zip(strips, boxes, strict=True)
    ]
    page: Array = 255 - np.vstack(padded)
    return page

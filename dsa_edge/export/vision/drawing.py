"""Pictures to calibrate on when the user gives none: textures, shapes, charts and text, drawn at random."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from dsa_edge.files import RECIPES, read_text

_SIDE = 512


def draw_picture(random: np.random.Generator) -> Image.Image:
    image = _texture(random) if random.random() < 0.6 else Image.new("RGB", (_SIDE, _SIDE), _colour(random, 160))
    for paint in (_shapes, _chart, _writing):
        if random.random() < 0.5:
            paint(ImageDraw.Draw(image), random)
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0, 1)))


def _colour(random: np.random.Generator, least: int = 0, most: int = 255) -> tuple[int, ...]:
    return tuple(random.integers(least, most + 1, 3).tolist())


def _texture(random: np.random.Generator) -> Image.Image:
    """Draws noise whose power falls with its frequency, as a photograph's does, with a few edges across it."""
    frequencies = np.hypot(np.fft.fftfreq(_SIDE)[:, None], np.fft.rfftfreq(_SIDE)) + 1 / _SIDE
    spectra = np.fft.rfft2(random.standard_normal((3, _SIDE, _SIDE))) * frequencies ** -random.uniform(1, 2)
    fields = np.fft.irfft2(spectra)
    fields = (fields - fields.mean(axis=(1, 2), keepdims=True)) / fields.std()
    fields[0] += np.sign(fields[1] - random.normal())
    mixing = random.normal(0, 15, (3, 3)) + np.array([[30], [0], [0]])
    pixels = np.moveaxis(fields, 0, -1) @ mixing + _colour(random, 60, 190)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _shapes(pen: ImageDraw.ImageDraw, random: np.random.Generator) -> None:
    for _ in range(random.integers(1, 7)):
        (x, y) = random.integers(_SIDE, size=2).tolist()
        radius = int(random.integers(15, 130))
        corners = int(random.choice([3, 4, 4, 6, 60]))
        turn = float(random.uniform(0, 360))
        pen.regular_polygon((x, y, radius), corners, turn, _colour(random), _colour(random), int(random.integers(4)))


def _chart(pen: ImageDraw.ImageDraw, random: np.random.Generator) -> None:
    values = random.integers(5, 100, random.integers(3, 9)).tolist()
    colour = _colour(random, 0, 200)
    step = (_SIDE - 80) // len(values)
    floor = _SIDE - 50
    for index, value in enumerate(values):
        left = 50 + index * step
        pen.rectangle((left, floor - 3 * value, left + 0.7 * step, floor), colour)
        pen.text((left, floor + 8), str(value), "black", font_size=18)
    pen.line([(40, 100), (40, floor), (_SIDE - 20, floor)], "black", 2)


def _writing(pen: ImageDraw.ImageDraw, random: np.random.Generator) -> None:
    words = read_text(RECIPES / "calibration.txt").split()
    size = int(random.choice([16, 22, 32, 56]))
    start = int(random.integers(len(words) - 120))
    across = max(1, 130 // size)
    lines = [" ".join(words[start + across * line :][:across]) for line in range(random.integers(1, 300 // size))]
    place = tuple(random.integers(10, 150, 2).tolist())
    text = "\n".join(lines)
    pen.rectangle(pen.textbbox(place, text, font_size=size), _colour(random, 190))
    pen.text(place, text, _colour(random, 0, 90), font_size=size)

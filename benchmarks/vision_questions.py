"""The images that benchmarks/vision.py asks about: photographs from other packages, and drawn scenes."""

import io
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml
from PIL import Image, ImageDraw

SCENES = 24
WIDTH = 1600
HEIGHT = 1200
_COLOURS = ["red", "green", "blue", "yellow", "purple", "orange", "black"]
_CORNERS = {"triangle": 3, "square": 4, "circle": 90}
_SIGNS = ["EXIT", "STOP", "DANGER", "OFFICE", "KITCHEN", "PARKING", "LIBRARY", "CLOSED"]
_LABELS = {
    "code": [str(number) for number in range(1013, 9999, 97)],
    "city": ["Madrid", "Oslo", "Denver", "Cairo", "Lima", "Osaka", "Vienna", "Quebec"],
    "owner": ["Maria", "Henry", "Amina", "Victor", "Sofia", "Kenji", "Nadia", "Oscar"],
}


class Question(NamedTuple):
    kind: str  # photographs, shapes or reading
    text: str
    answers: list[str]


class Subject(NamedTuple):
    name: str
    file: bytes
    questions: list[Question]


def subjects() -> list[Subject]:
    return [*_photographs(), *map(_scene, range(SCENES))]


def _photographs() -> Iterator[Subject]:
    for name, kinds in yaml.safe_load(Path(__file__).with_name("photo_questions.yaml").read_text()).items():
        package, _, inside = name.partition("/")
        found = find_spec(package)
        if found is None:
            raise SystemExit(
                "The photographs come with other packages: pip install scikit-image scikit-learn matplotlib"
            )
        questions = [
            Question("photographs" if kind == "seeing" else kind, *asked)
            for kind, listed in kinds.items()
            for asked in listed.items()
        ]
        yield Subject(name, (Path(found.origin).parent / inside).read_bytes(), questions)


def _scene(seed: int) -> Subject:
    """Draws three shapes, a sign and three labels on a wall. A label's letters are too small to read in one frame."""
    random = np.random.default_rng(seed)
    wall = Image.fromarray(random.integers(190, 245, (6, 8, 3), dtype=np.uint8)).resize((WIDTH, HEIGHT))
    pen = ImageDraw.Draw(wall)
    questions = []
    cells = [(cell % 4 * 400 + 200, cell // 4 * 400 + 200) for cell in random.permutation(12).tolist()]
    places = iter((np.array(cells) + random.integers(-60, 61, (12, 2))).tolist())
    for (shape, corners), colour in zip(_CORNERS.items(), random.permutation(_COLOURS).tolist(), strict=False):
        pen.regular_polygon((*next(places), 120), corners, fill=colour)
        questions.append(Question("shapes", f"What color is the {shape}?", [colour]))

    def write(text: str, size: int, ink: str, paper: str) -> None:
        place = next(places)
        left, top, right, bottom = pen.textbbox(place, text, anchor="mm", font_size=size)
        pen.rectangle((left - 14, top - 14, right + 14, bottom + 14), paper, "grey", 2)
        pen.text(place, text, ink, anchor="mm", font_size=size)

    sign = str(random.choice(_SIGNS))
    write(sign, 60, "white", "brown")
    labels = {name: str(random.choice(values)) for name, values in _LABELS.items()}
    for name, value in labels.items():
        write(f"{name.title()}: {value}", 24, "black", "white")
    name = list(labels)[seed % len(labels)]
    questions = [
        *(questions[(seed + step) % 3] for step in range(2)),
        Question("reading", "What word is on the large sign?", [sign]),
        Question("reading", f"What is the {name} on the label?", [labels[name]]),
    ]
    file = io.BytesIO()
    wall.save(file, "JPEG", quality=92)
    return Subject(f"scene {seed}", file.getvalue(), questions)

"""Runs `dsa-edge watch` on a scene that a person enters. The photograph is matplotlib's, of Grace Hopper (US Navy)."""

import json
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import numpy as np
import psutil
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageDraw

from dsa_edge.cli.options import PATH
from tests.support.video import Camera, save_video

ASKED = "--ask", "Is there a person in the image?", "--choices", "yes,no", "--image-detail", "low"
RATE = 10
ENTERS_S = 2.5
LEAVES_S = 4.5
OFF_S = 5


def room(with_person: bool) -> np.ndarray:
    image = Image.new("RGB", (640, 480), "wheat")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 380, 640, 480), "gray")
    draw.rectangle((40, 80, 190, 380), "saddlebrown")
    if with_person:
        image.paste(Image.open(get_sample_data("grace_hopper.jpg")).resize((280, 330)), (300, 100))
    return np.asarray(image)


def command(bundle: Path, source: object, *options: str) -> list[str]:
    return [sys.executable, "-m", "dsa_edge", "watch", str(bundle), str(source), *ASKED, *options]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("bundle", type=PATH)
def clip(bundle: Path) -> None:
    """Judge a file in which the person is there for two seconds."""
    click.echo(f"The person enters at {ENTERS_S} s, and leaves at {LEAVES_S} s.")
    with TemporaryDirectory() as folder:
        pictures = [room(ENTERS_S <= index / RATE < LEAVES_S) for index in range(7 * RATE)]
        subprocess.run(command(bundle, save_video(Path(folder, "clip.mp4"), pictures, RATE)), check=True)


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--answers", default=24)
def live(bundle: Path, answers: int) -> None:
    """Judge an RTSP stream of 25 frames a second, which is cut halfway and restored."""
    lines = []
    resident_mb = []
    with closing(Camera(room(False))) as camera:
        words = command(bundle, camera.url, "--fps", "25", "--min-change", "0")
        with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
            for index in range(answers):
                lines.append(json.loads(process.stdout.readline()) | {"read": time.monotonic()})
                resident_mb.append(psutil.Process(process.pid).memory_info().rss / 1e6)
                camera.pixels = np.roll(room(index % 4 < 2), index, axis=1)  # so that no encoding is reused
                if index == answers // 2:
                    camera.on = False
                    time.sleep(OFF_S)
                    camera.on = True
            process.terminate()
    answer_s = median(np.diff([line["read"] for line in lines]))
    lags = [line["lag_s"] for line in lines]
    click.echo(
        f"An answer takes {answer_s:.2f} s. The lag's median is {median(lags):.2f} s, and its most {max(lags):.2f}."
    )
    click.echo("Answers: " + " ".join(line["answer"] for line in lines))
    click.echo("Resident MB: " + " ".join(f"{size:.0f}" for size in resident_mb))


if __name__ == "__main__":
    main()

from contextlib import closing

import numpy as np
import pytest

from dsa_edge.errors import DsaEdgeError
from dsa_edge.watch.sources import open_source
from tests.support.jetson import eventually
from tests.support.video import Camera, grey, save_video

RAMP = [grey(5 * index) for index in range(40)]
NOISE = list(np.random.default_rng(0).integers(256, size=(40, 48, 64, 3), dtype=np.uint8))


def frames_of(path, fps):
    with closing(open_source(str(path))) as source:
        return list(source.frames(fps))


@pytest.mark.parametrize("name", ["a.mp4", "a b: é.mkv", "a.ts", "a.avi", "a.h264"])
@pytest.mark.parametrize(("fps", "chosen"), [(1, [0, 10, 20, 30]), (0.4, [0, 25]), (10, range(40)), (99, range(40))])
def test_a_file_gives_the_first_frame_of_each_period_in_any_container(tmp_path, name, fps, chosen):
    codec = "ffv1" if name == "a.avi" else "libx264"
    frames = frames_of(save_video(tmp_path / name, RAMP, codec=codec), fps)
    assert [frame.time_s for frame in frames] == pytest.approx([index / 10 for index in chosen])
    assert [round(frame.pixels.mean() / 5) for frame in frames] == list(chosen)


def test_a_phones_video_is_turned_upright(tmp_path):
    pixels = grey(0)
    pixels[:, :32] = 255
    [frame] = frames_of(save_video(tmp_path / "a.mp4", [pixels], rotation=-90), 1)  # clockwise, so its left is on top
    assert frame.pixels.shape == (64, 48, 3)
    assert (frame.pixels[:28].min() > 240, frame.pixels[36:].max() < 15) == (True, True)


@pytest.mark.parametrize(
    ("name", "options", "damage"),
    [
        ("a.mp4", {}, lambda data: data[: len(data) // 2]),
        ("a.mp4", {"movflags": "faststart"}, lambda data: data[: len(data) // 2]),
        ("a.mkv", {}, lambda data: data[: len(data) // 2]),
        ("a.mp4", {}, lambda data: data[:20_000] + bytes(5000) + data[25_000:]),
        ("a.mp4", {}, lambda data: b""),
        ("a.mp4", {}, lambda data: b"Not found"),
    ],
)
def test_a_damaged_file_is_an_error_and_not_a_shorter_video(tmp_path, name, options, damage):
    path = save_video(tmp_path / name, NOISE, **options)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DsaEdgeError, match=f"{name} is damaged"):
        frames_of(path, 1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("/dev/video77", "The camera /dev/video77 cannot be opened: No such file"),
        ("/dev/null", "The camera /dev/null cannot be opened"),
        ("absent.mp4", "absent.mp4 is no file"),
        ("rtsp:/admin:s3cret@camera/live", "SOURCE is no file"),
    ],
)
def test_an_absent_source_is_named(source, message):
    with pytest.raises(DsaEdgeError, match=message):
        open_source(source)


def test_a_recording_at_an_address_is_not_taken_for_a_live_stream(tmp_path):
    with pytest.raises(DsaEdgeError, match="is a recording"):
        open_source(f"file://{save_video(tmp_path / 'a.mp4', RAMP)}")


def test_a_stream_gives_its_newest_frame_resumes_after_a_cut_and_keeps_its_password(caplog):
    def sees(level):
        camera.pixels = grey(level)
        eventually(lambda: source._newest and abs(source._newest[0].to_ndarray(format="rgb24").mean() - level) < 4)
        return round(next(frames).pixels.mean(), -1)

    with closing(Camera(grey(0))) as camera:
        with pytest.raises(DsaEdgeError, match=r"The stream cannot be opened: .*401") as refusal:
            open_source(camera.url.replace("s3cret", "not-s3cret"))
        with closing(open_source(camera.url)) as source:
            frames = source.frames(1000)
            assert [sees(level) for level in (50, 100)] == [50, 100]
            camera.on = False
            eventually(lambda: "The stream was lost" in caplog.text)
            camera.on = True
            assert sees(200) == 200
    assert "s3cret" not in f"{caplog.text}{refusal.value}"

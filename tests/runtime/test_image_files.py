"""Images as cameras, libraries and people make them: each gives the clean pixels, or an error that names the cause."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from dsa_edge import DsaEdgeError
from dsa_edge.runtime.images.decoding import measure, upright_rgb
from tests.support.seeing import deep_png, picture, saved

PHOTO = picture(144, 96)
OTHER = picture(144, 96, seed=1)
GREY = PHOTO.convert("L")
PIXELS = np.asarray(PHOTO)
JPEG = saved(GREY, "JPEG", quality=100)
PREVIEW = saved(OTHER.resize((36, 24)), "JPEG")


def assert_shows(source, clean, levels=0, **stated):
    decoded = upright_rgb(source, "It", **stated)
    assert decoded.mode == "RGB"
    np.testing.assert_allclose(np.asarray(decoded, int), np.asarray(clean.convert("RGB"), int), atol=levels)


def directory(order, tags):
    """TIFF's header and one directory. A tag is its number, its type, its count and four bytes."""
    entries = b"".join(struct.pack(f"{order}HHI4s", *tag) for tag in sorted(tags))
    return {"<": b"II*\0", ">": b"MM\0*"}[order] + struct.pack(f"{order}IH", 8, len(tags)) + entries + bytes(4)


def tiff(strip, bits, samples, order="<", compressed=False, others=None):
    """A TIFF of the photograph's size, in one of the depths that Pillow does not write."""
    strip = zlib.compress(strip) if compressed else strip
    values = {256: 144, 257: 96, 258: bits, 259: 8 if compressed else 1, 262: 1 if samples == 1 else 2}
    values |= {273: 256, 277: samples, 278: 96, 279: len(strip), **(others or {})}
    tags = [(number, 4, 1, struct.pack(f"{order}I", value)) for number, value in values.items()]
    return directory(order, tags).ljust(256, b"\0") + strip


def turned(kind, orientation, undo, **options):
    (exif := Image.Exif())[0x0112] = orientation
    return saved(PHOTO.transpose(undo), kind, exif=exif, **options)


def on_its_side(*tags):
    exif = b"Exif\0\0" + directory("<", tags)
    return saved(GREY.transpose(Image.Transpose.ROTATE_90), "JPEG", quality=100, exif=exif)


def with_hole():
    image, page = PHOTO.convert("RGBA"), PHOTO.copy()
    image.paste((9, 200, 9, 0), (0, 0, 30, 30))
    page.paste("white", (0, 0, 30, 30))
    return image, page


def padded(pixels, value=0):
    return np.dstack([pixels, np.full(pixels.shape[:2], value, pixels.dtype)])


def of_frames(kind, **options):
    return saved(PHOTO, kind, save_all=True, append_images=[OTHER.copy()], **options)


def mpo(second_type):
    """The type is CIPA's code for what the second picture is."""
    data = saved(GREY, "MPO", quality=100, save_all=True, append_images=[OTHER.copy()])
    entry = Image.open(io.BytesIO(data)).mpinfo[0xB002][1]
    place = struct.pack("<II", entry["Size"], entry["DataOffset"])
    return data.replace(bytes(4) + place, struct.pack("<I", second_type) + place)


def with_thumbnail_page():
    data = of_frames("TIFF", tiffinfo={254: 0})
    before, _, after = data.rpartition(struct.pack("<HHII", 254, 4, 1, 0))
    return before + struct.pack("<HHII", 254, 4, 1, 1) + after


TURNED = (0x0112, 3, 1, b"\6")
WITH_THUMBNAIL = saved(GREY, "JPEG", quality=100, exif=b"Exif\0\0" + directory("<", []) + saved(OTHER, "JPEG"))
FILES = {
    "JPEG, turned": (turned("JPEG", 6, Image.Transpose.ROTATE_90, quality=100, subsampling=0), PHOTO, 5),
    "PNG, mirrored": (turned("PNG", 5, Image.Transpose.TRANSPOSE), PHOTO, 0),
    "WebP, upside down": (turned("WEBP", 3, Image.Transpose.ROTATE_180, lossless=True), PHOTO, 0),
    "TIFF, turned": (turned("TIFF", 8, Image.Transpose.ROTATE_270), PHOTO, 0),
    "JPEG, damaged EXIF": (saved(GREY, "JPEG", quality=100, exif=b"Exif\0\0II*\0\xff\xff\xff"), GREY, 2),
    "PNG, EXIF that is none": (saved(PHOTO, exif=b"Exif\0\0nonsense"), PHOTO, 0),
    "JPEG, a resolution as text": (on_its_side(TURNED, (0x011A, 2, 3, b"72")), GREY, 2),
    "JPEG, a maker as a float": (on_its_side(TURNED, (0x010F, 11, 1, struct.pack("<f", 1.5))), GREY, 2),
    "JPEG, an orientation as text": (on_its_side((0x0112, 2, 2, b"6")), GREY, 2),
    "JPEG, an orientation as a byte": (on_its_side((0x0112, 1, 1, b"\6")), GREY, 2),
    "JPEG, with a gain map": (mpo(0), GREY, 2),
    "JPEG, with a preview in its index": (mpo(0x010002), GREY, 2),
    "JPEG, with a preview behind it": (JPEG + PREVIEW, GREY, 2),
    "JPEG, with a thumbnail in its EXIF": (WITH_THUMBNAIL, GREY, 2),
    "JPEG, with a video behind it": (JPEG + b"\0\0\0\x18ftypmp42\xff\xd8\xff" + bytes(99), GREY, 2),
    "JPEG, with Samsung's other shot": (JPEG + saved(OTHER, "JPEG") + b"SEFT", GREY, 2),
    "JPEG, in a camera's larger buffer": (JPEG + bytes(999), GREY, 2),
    "CMYK": (saved(PHOTO.convert("CMYK"), "JPEG", quality=100, progressive=True), PHOTO, 5),
    "a still GIF": (saved(PHOTO.quantize(), "GIF"), PHOTO.quantize(), 0),
    "BMP": (saved(PHOTO, "BMP"), PHOTO, 0),
    "TIFF, compressed": (saved(PHOTO, "TIFF", compression="tiff_lzw"), PHOTO, 0),
    "TIFF, with a thumbnail": (with_thumbnail_page(), PHOTO, 0),
    "a palette": (saved(PHOTO.quantize()), PHOTO.quantize(), 0),
    "grey with alpha": (saved(GREY.convert("LA")), GREY, 0),
    "PNG with alpha": (saved(with_hole()[0]), with_hole()[1], 0),
    "WebP with alpha": (saved(with_hole()[0], "WEBP", lossless=True), with_hole()[1], 0),
    "an array with alpha": (np.asarray(with_hole()[0]), with_hole()[1], 0),
    "RGBx in an array": (padded(PIXELS), PHOTO, 0),
    "RGBx in a PIL image": (Image.fromarray(padded(PIXELS)), PHOTO, 0),
    "RGBx in a PNG": (saved(Image.fromarray(padded(PIXELS))), PHOTO, 0),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_a_file_as_cameras_save_it_has_the_clean_pixels(name):
    assert_shows(*FILES[name])


@pytest.mark.parametrize(
    ("image", "clean", "levels"),
    [
        *((PHOTO.convert(mode), PHOTO, 8) for mode in ("CMYK", "HSV", "RGBX", "YCbCr")),
        (PHOTO.convert("LAB"), PHOTO, 30),  # 8 bits of LAB hold a saturated colour loosely
        (with_hole()[0].convert("RGBa"), with_hole()[1], 0),
        (with_hole()[0].convert("LA").convert("La"), with_hole()[1].convert("L"), 0),
        (PHOTO.quantize().convert("PA"), PHOTO.quantize(), 0),
        (GREY.convert("1"), GREY.convert("1"), 0),
        (Image.fromarray(np.asarray(GREY, np.int32) * 257), GREY, 0),
        (Image.fromarray((np.asarray(GREY, np.uint16) << 8).astype(">u2")), GREY, 0),
    ],
    ids=lambda value: getattr(value, "mode", ""),
)
def test_each_of_pillows_modes_is_read(image, clean, levels):
    assert_shows(image, clean, levels)


@pytest.mark.parametrize(
    ("array", "channels", "clean"),
    [
        (PIXELS[..., ::-1], "BGR", PHOTO),
        (padded(PIXELS[..., ::-1]), "BGR", PHOTO),
        (padded(PIXELS[..., ::-1], 77), "BGRX", PHOTO),
        (padded(PIXELS, 77), "RGBX", PHOTO),
        (np.asarray(with_hole()[0])[..., [2, 1, 0, 3]], "BGRA", with_hole()[1]),
        (np.asarray(GREY), "BGR", GREY),
        (saved(PHOTO), "BGR", PHOTO),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_array_may_be_declared_bgr_or_padded(array, channels, clean):
    assert_shows(array, clean, channels=channels)


CONTAINERS = {  # each takes RGB samples. A grey one keeps their red
    "an array": lambda rgb: rgb,
    "a big-endian array": lambda rgb: rgb.astype(">u2"),
    "an array with padding": padded,
    "an array with alpha": lambda rgb: padded(rgb, 0xFFFF),
    "a grey array": lambda rgb: rgb[..., :1],
    "a grey PIL image": lambda rgb: Image.fromarray(rgb[..., 0]),
    "a PNG": deep_png,
    "a PNG that Pillow opened": lambda rgb: Image.open(io.BytesIO(deep_png(rgb))),
    "a PNG with alpha": lambda rgb: deep_png(padded(rgb, 0xFFFF)),
    "a grey PNG": lambda rgb: deep_png(rgb[..., :1]),
    "a grey PNG with alpha": lambda rgb: deep_png(padded(rgb[..., :1], 0xFFFF)),
    "a TIFF": lambda rgb: tiff(rgb.astype("<u2").tobytes(), 16, 3),
    "a big-endian TIFF": lambda rgb: tiff(rgb.astype(">u2").tobytes(), 16, 3, ">"),
    "a compressed TIFF": lambda rgb: tiff(rgb.astype(">u2").tobytes(), 16, 3, ">", compressed=True),
    "a grey TIFF": lambda rgb: saved(Image.fromarray(rgb[..., 0]), "TIFF"),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_depth_below_16_bits_is_named_until_it_is_stated(name):
    clean = PHOTO.getchannel("R") if "grey" in name else PHOTO
    for bits in (8, 10, 12, 14):
        source = CONTAINERS[name](PIXELS.astype(np.uint16) << (bits - 8))
        with pytest.raises(DsaEdgeError, match=f"It is stored in 16 bits, but .* fits in {bits} bits. .* image_bits"):
            upright_rgb(source, "It")
        assert_shows(source, clean, bits=bits)
    with pytest.raises(DsaEdgeError, match="need 14 bits, and image_bits is 12"):
        upright_rgb(source, "It", bits=12)
    assert_shows(source, clean.point(lambda level: level >> 2), bits=16)
    assert_shows(CONTAINERS[name](PIXELS.astype(np.uint16) << 8), clean)
    assert_shows(CONTAINERS[name](np.zeros(PIXELS.shape, np.uint16)), Image.new("L", PHOTO.size))


def test_a_depth_that_is_known_needs_no_stating_and_ignores_it():
    first, second = np.asarray(GREY).reshape(-1, 2).T
    packed = np.stack([first, second >> 4, second << 4], axis=1)  # two samples of 12 bits in three bytes
    for bits in (None, 10):
        assert_shows(tiff(packed.tobytes(), 12, 1), GREY, bits=bits)
        assert_shows(PIXELS, PHOTO, bits=bits)
    inverted = ~(np.asarray(GREY).astype("<u2") << 8)
    assert_shows(tiff(inverted.tobytes(), 16, 1, others={262: 0}), GREY)


SEVERAL = {
    **{kind: of_frames(kind) for kind in ("WEBP", "GIF", "PNG", "TIFF")},
    **{f"{kind} from a pipe": saved(PHOTO, kind) + saved(OTHER, kind) for kind in ("JPEG", "PNG", "WEBP", "BMP")},
    "MJPEG with thumbnails": WITH_THUMBNAIL * 2,
    "MJPEG, progressive": saved(PHOTO, "JPEG", progressive=True) * 3,
    "MJPEG, padded": (JPEG + bytes(99)) * 2,
    "MJPEG over HTTP": JPEG + b"\r\n--frame\r\nContent-Type: image/jpeg\r\n\r\n" + JPEG,
    "a stereo pair": mpo(0x020002),
    "an animation that Pillow opened": Image.open(io.BytesIO(of_frames("WEBP"))),
    "MJPEG that Pillow opened": Image.open(io.BytesIO(JPEG * 2)),
}


@pytest.mark.parametrize("name", SEVERAL)
def test_a_file_of_several_frames_is_refused_before_it_is_decoded(name):
    with pytest.raises(DsaEdgeError, match="It has several frames or pages"):
        measure(SEVERAL[name], "It")


def test_a_frame_that_a_program_chose_is_read():
    animation = Image.open(io.BytesIO(of_frames("WEBP", lossless=True)))
    assert_shows(animation.copy(), PHOTO)
    animation.seek(1)
    assert_shows(animation, OTHER)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *((saved(PHOTO, kind)[:-200], "It is cut short") for kind in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")),
        (deep_png(PIXELS.astype(np.uint16) << 8)[:-200], "It is cut short"),
        (saved(PHOTO, "PCX"), "not a JPEG, PNG, WebP, GIF, BMP or TIFF"),
        (saved(GREY.convert("F"), "TIFF"), "holds floats"),
        (Image.new("I", (4, 4), -1), "outside 0 to 65,535"),
        (Image.new("I", (4, 4), 1 << 16), "outside 0 to 65,535"),
        (saved(PHOTO, "TIFF", tiffinfo={254: 1}), "opens as a preview alone"),
        (tiff(bytes(6 * 144 * 96), 16, 3, compressed=True, others={284: 2}), "in separate planes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_rightly_is_refused_by_its_cause(source, message):
    with pytest.raises(DsaEdgeError, match=message):
        upright_rgb(source, "It")

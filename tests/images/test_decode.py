"""One picture, as phones, scanners and editors save it, gives the same pixels. A bad file gives a reason."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from etl.image import kernels
from etl.image.decode import BadImage, Decoder, NeedsMemory
from etl.image.resize import Resize
from tests.images.pictures import expected, file_of, picture

PICTURE = picture(1, 96, 72)
GREY = PICTURE.convert("L")
DEEP = np.asarray(GREY).astype(np.uint16) * 257


def decoded(content, side=24, most_bytes=None, max_pixels=10**7, **resize):
    decoder = Decoder(Resize((side, side), (side, side), True, **resize), (255, 255, 255), max_pixels)
    return decoder(io.BytesIO(content), most_bytes).astype(float)


def exif(orientation):
    data = Image.Exif()
    data[0x0112] = orientation
    return data


def png(width, height, depth, colour_type, lines):
    chunks = {b"IHDR": struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)}
    chunks |= {b"IDAT": zlib.compress(b"".join(b"\0" + line for line in lines)), b"IEND": b""}
    parts = (struct.pack(f">I4s{len(d)}sI", len(d), name, d, zlib.crc32(name + d)) for name, d in chunks.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def heic(image, **options):
    sink = io.BytesIO()
    pillow_heif.from_pillow(image).save(sink, quality=95, **options)
    return sink.getvalue()


# By name: how to make the file, the picture in it, and the mean error that its compression causes.
SAVED = {
    "progressive JPEG": (lambda: file_of(PICTURE, "JPEG", progressive=True, quality=95), PICTURE, 2),
    "CMYK JPEG": (lambda: file_of(PICTURE.convert("CMYK"), "JPEG", quality=95), PICTURE, 2),
    "grey JPEG": (lambda: file_of(GREY, "JPEG", quality=95), GREY, 2),
    "motion photo": (lambda: file_of(PICTURE, "JPEG", quality=95) + b"\0\0\0\x18ftypmp42" * 99, PICTURE, 2),
    "photo with a depth map": (
        lambda: file_of(PICTURE, "MPO", quality=95, save_all=True, append_images=[GREY]),
        PICTURE,
        2,
    ),
    "damaged EXIF": (lambda: file_of(PICTURE, "JPEG", quality=95, exif=b"Exif\0\0MM\0*\xff\xff"), PICTURE, 2),
    "damaged profile": (lambda: file_of(PICTURE, icc_profile=b"none"), PICTURE, 0.1),
    "opaque alpha": (lambda: file_of(PICTURE.convert("RGBA")), PICTURE, 0.1),
    "palette": (lambda: file_of(PICTURE.quantize()), PICTURE, 2),
    "animation": (lambda: file_of(PICTURE, "GIF", save_all=True, append_images=[picture(2, 96, 72)]), PICTURE, 2),
    "16-bit grey PNG": (lambda: file_of(Image.fromarray(DEEP)), GREY, 0.1),
    "16-bit colour PNG": (
        lambda: png(96, 72, 16, 2, [(line * np.uint16(257)).astype(">u2").tobytes() for line in np.asarray(PICTURE)]),
        PICTURE,
        0.1,
    ),
    "16-bit TIFF": (lambda: file_of(Image.fromarray(DEEP.astype(">u2")), "TIFF"), GREY, 0.1),
    "16-bit PGM": (lambda: b"P5 96 72 65535\n" + DEEP.astype(">u2").tobytes(), GREY, 0.1),
    "float TIFF": (lambda: file_of(Image.fromarray(np.float32(DEEP / 65535)), "TIFF"), GREY, 0.1),
    "CMYK TIFF": (lambda: file_of(PICTURE.convert("CMYK"), "TIFF", compression="tiff_lzw"), PICTURE, 0.1),
    "Lab TIFF": (lambda: file_of(PICTURE.convert("LAB"), "TIFF"), PICTURE, 2),
    "fax": (lambda: file_of(GREY.convert("1"), "TIFF", compression="group4"), GREY.convert("1"), 0.1),
    "BMP": (lambda: file_of(PICTURE, "BMP"), PICTURE, 0.1),
    "WebP": (lambda: file_of(PICTURE, "WEBP", lossless=True), PICTURE, 0.1),
    "AVIF": (lambda: file_of(PICTURE, "AVIF", quality=95, speed=10), PICTURE, 2),
    "JPEG 2000": (lambda: file_of(PICTURE, "JPEG2000"), PICTURE, 0.1),
    "HEIC": (lambda: heic(PICTURE), PICTURE, 2),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_picture_is_the_same_however_it_was_saved(name):
    make, image, error = SAVED[name]
    assert np.abs(decoded(make()) - expected(image, 24)).mean() <= error


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
def test_a_photo_is_turned_upright(kind):
    for orientation in (6, 3) if kind in ("AVIF", "HEIC") else range(1, 9):
        tagged = Image.open(io.BytesIO(file_of(PICTURE, exif=exif(orientation))))
        tagged.load()
        content = heic(PICTURE, exif=exif(orientation).tobytes()) if kind == "HEIC" else None
        options = {} if kind == "TIFF" else {"quality": 95, "speed": 10}
        content = content or file_of(PICTURE, kind, exif=exif(orientation), **options)
        assert np.abs(decoded(content) - expected(ImageOps.exif_transpose(tagged), 24)).mean() < 2, orientation


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_what_is_transparent_is_the_background_and_not_the_hidden_colour(mode):
    image = Image.new("RGBA", (24, 24), (0, 0, 0, 0))
    image.paste((90, 90, 90, 255), (0, 0, 12, 24))
    options = {"transparency": (0, 0, 0)} if mode == "RGB" else {}
    pixels = decoded(file_of(image.quantize() if mode == "P" else image.convert(mode), **options))
    assert (pixels[:, :, :12] == 90).all()
    assert (pixels[:, :, 12:] == 255).all()


def test_half_transparent_pixels_are_blended():
    assert decoded(file_of(Image.new("RGBA", (24, 24), (0, 100, 255, 51))))[:, 0, 0].tolist() == [204, 224, 255]


def test_colours_follow_the_profile_of_the_file_unless_a_processor_is_followed():
    # sRGB with its red and blue primaries exchanged, and under another name.
    usual = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = usual.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    content = file_of(Image.merge("RGB", PICTURE.split()[::-1]), icc_profile=swapped)
    assert np.abs(decoded(content) - expected(PICTURE, 24)).max() <= 1
    assert (decoded(content, exact=True) == expected(PICTURE, 24)[::-1]).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "JPEG2000", "HEIC"])
def test_a_cut_file_is_rejected_even_where_pillow_was_told_to_accept_it(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    whole = heic(PICTURE) if kind == "HEIC" else file_of(PICTURE, kind, speed=10)
    for share in (0, 0.01, 0.1, 0.5, 0.9):
        with pytest.raises(BadImage, match="undecodable image"):
            decoded(whole[: int(share * len(whole))])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_download_that_stopped_in_a_file_of_full_size_is_rejected():
    whole = file_of(picture(1, 400, 300), "JPEG", quality=95)
    with pytest.raises(BadImage, match="cut off"):
        decoded(whole[: len(whole) // 2].ljust(len(whole), b"\0"))


def test_damage_anywhere_gives_pixels_or_a_reason():
    random, outcomes = np.random.default_rng(0), set()
    for kind in ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF"):
        whole = np.frombuffer(file_of(picture(1), kind, exif=exif(6)), np.uint8)
        for _ in range(40):
            damaged = whole.copy()
            damaged[random.integers(0, min(len(whole), 200), 2)] = random.integers(0, 256, 2)
            try:
                outcomes.add(decoded(damaged.tobytes(), max_pixels=10**5).shape)
            except BadImage as bad:
                outcomes.add(bad.reason)
    assert outcomes == {(3, 24, 24), "undecodable image", "image too large"}


def test_values_with_no_known_white_are_rejected():
    with pytest.raises(BadImage, match="which is white"):
        decoded(file_of(Image.fromarray(np.float32(DEEP)), "TIFF"))


@pytest.mark.parametrize("side", [4000, 12_000, 100_000])
def test_the_limit_of_pixels_is_checked_on_the_header(side):
    with pytest.raises(BadImage, match=r"image too large.*max_pixels`, 10,000,000"):
        decoded(png(side, side, 8, 2, []))


def test_the_memory_is_checked_on_the_header_and_a_large_jpeg_needs_little():
    with pytest.raises(NeedsMemory):
        decoded(png(3000, 3000, 8, 2, []), most_bytes=30 << 20)
    photo = picture(1, 1200, 900)
    assert np.abs(decoded(file_of(photo, "JPEG"), most_bytes=1 << 20) - expected(photo, 24)).mean() < 2
    with pytest.raises(NeedsMemory):
        decoded(file_of(photo, "JPEG", progressive=True), most_bytes=1 << 20)


@pytest.mark.parametrize("size", [(1, 1), (1, 50_000), (50_000, 1)])
def test_a_strip_is_not_enlarged_whole(size):
    assert (decoded(file_of(Image.new("L", size, 7)), side=2000, exact=True) == 7).all()


def test_the_kernels_give_what_pillow_and_numpy_give():
    random = np.random.default_rng(0)
    for _ in range(300):
        height, width, *size = (random.integers(1, 8, 4) ** random.integers(1, 3, 4)).tolist()
        image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        resize = Resize(size, size, random.random() < 0.7)
        pixels = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint32).reshape(height, width)
        found = kernels.resize(pixels, resize.box(image, (height, width)), *size)
        # Pillow rounds after each axis too, but takes a tall image's axes in the other order.
        assert np.abs(found - np.array(resize(image, (height, width)).split(), int)).max() <= 1
        sums = [(found.astype(int) ** power).sum(axis=(1, 2)) for power in (1, 2)]
        assert (kernels.channel_sums(found.reshape(3, -1)) == np.concatenate(sums)).all()

"""`CropAndFlip`, against plain slicing and a ramp, whose values tell where each pixel came from."""

from itertools import product

import numpy as np
import pytest
from PIL import Image

from etl.augment import CropAndFlip
from etl.errors import EtlError
from tests.images.pictures import built, file_of, put

SIDE = 32


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    """Red is a pixel's column, and green its row."""
    folder = tmp_path_factory.mktemp("ramps")
    pixels = np.dstack([*np.meshgrid(range(SIDE), range(SIDE)), np.full((SIDE, SIDE), 255)]).astype(np.uint8)
    for number in range(60):
        put(folder / "raw" / "ramp" / f"{number}.png", file_of(Image.fromarray(pixels)))
    return built(folder / "raw", folder / "out", {"size": SIDE, "scale": "none"})


def epoch(data, **options):
    return np.concatenate([batch["image"] for batch in data.batches(batch_size=20, transform=CropAndFlip(**options))])


def test_a_crop_is_an_even_enlargement_of_a_share_of_the_image(ramps):
    images = 255 * epoch(ramps, area=(0.3, 0.6))
    across, down = np.diff(images[:, 0, :, 1:-1], axis=2), np.diff(images[:, 1, 1:-1], axis=1)
    widths, heights = across.mean(axis=(1, 2)), down.mean(axis=(1, 2))
    assert max(across.std(axis=(1, 2)).max(), down.std(axis=(1, 2)).max()) < 1e-3
    areas, ratios = np.abs(widths) * heights, np.abs(widths) / heights
    assert 0.299 < areas.min() < 0.35 < 0.55 < areas.max() < 0.601
    assert 0.749 < ratios.min() < 0.85 < 1.2 < ratios.max() < 1.334
    assert 15 < (widths < 0).sum() < 45
    assert np.ptp(images[:, 1, 0, 0]) > 5


def test_a_shift_is_a_crop_of_the_padded_image(ramps):
    plain = next(iter(ramps.batches(batch_size=1)))["image"][0]
    assert (epoch(ramps, area=(1, 1), flip=False) == plain).all()
    padded = np.pad(plain, [(0, 0), (1, 1), (1, 1)])
    crops = [padded[:, top : top + SIDE, left : left + SIDE] for top, left in product(range(3), repeat=2)]
    assert {image.tobytes() for image in epoch(ramps, shift=1, flip=False)} == {crop.tobytes() for crop in crops}
    either = {own.tobytes() for crop in crops for own in (crop, crop[..., ::-1])}
    assert {image.tobytes() for image in epoch(ramps, shift=1)} <= either
    assert {image.tobytes() for image in epoch(ramps, shift=0)} == {plain.tobytes(), plain[..., ::-1].tobytes()}


def test_a_size_cuts_out_any_part_as_it_is_or_mirrored(ramps):
    plain = next(iter(ramps.batches(batch_size=1)))["image"][0]
    crops = [plain[:, top : top + 30] for top in range(3)]
    expected = {own.tobytes() for crop in crops for own in (crop, crop[..., ::-1])}
    assert {image.tobytes() for image in epoch(ramps, size=(30, 32))} == expected
    assert (epoch(ramps, size=20, centre=True) == plain[:, 6:26, 6:26]).all()


def test_a_resumed_loader_draws_the_same_and_another_epoch_does_not(ramps):
    first, second = (ramps.batches(batch_size=20, transform=CropAndFlip()) for _ in range(2))
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    (last,), (resumed,) = batches, second
    assert (last["image"] == resumed["image"]).all()
    assert (last["image"] != list(first)[-1]["image"]).any()


def test_mistakes_are_named(ramps):
    with pytest.raises(EtlError, match="either `area` or `shift`"):
        CropAndFlip(area=(0.5, 1), shift=2)
    with pytest.raises(EtlError, match="it needs `size`"):
        CropAndFlip(centre=True)
    with pytest.raises(EtlError, match="the images are 32 by 32"):
        epoch(ramps, size=33)
    with pytest.raises(EtlError, match="no image feature `imag`"):
        epoch(ramps, column="imag")
    with pytest.raises(EtlError, match="no `image` feature"):
        list(ramps.batches(batch_size=2, columns=["label"], transform=CropAndFlip()))


@pytest.mark.parametrize(
    "options", [{"shift": 0}, {"shift": 3}, {"shift": 99}, {"size": 24}, {"size": (5, 7)}, {}], ids=str
)
def test_a_change_of_the_stored_pixels_equals_one_of_the_batch(ramps, options, monkeypatch):
    monkeypatch.setattr("etl.augment.images._THREAD_BYTES", 1)
    transform = CropAndFlip(**options)
    early, late = (ramps.batches(batch_size=7, transform=own) for own in (transform, lambda batch: transform(batch)))
    for first, second in zip(early, late, strict=True):
        assert (first.transformed, second.transformed) == (True, False)
        assert (first["image"].dtype, first["image"].tobytes()) == (np.float32, second["image"].tobytes())

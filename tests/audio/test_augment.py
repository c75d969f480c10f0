"""`Augment`, against SciPy, librosa, and the definitions of gain, signal-to-noise ratio and SpecAugment."""

import pickle
import re
from itertools import islice

import numpy as np
import pytest

import etl
from etl.augment import Augment
from etl.augment import noise as noise_module
from etl.errors import InputError
from tests.audio.sounds import RATE, corpus, noise, save, spec_of, tone
from tests.inline import build_inline

DURATIONS = [0.1, 0.15, 0.2, 0.3, 0.35, 0.5, 0.7, 0.8]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Datasets of the same clips, which are chords below 3 kHz, and one of noise at 8 kHz."""
    folder = tmp_path_factory.mktemp("augment")
    manifest, _ = corpus(folder, DURATIONS)
    for n, seconds in enumerate(DURATIONS):
        save(folder / f"clips/{n}.wav", tone(seconds, 200 + 50 * n, level=0.3) + tone(seconds, 2900, level=0.1))
    kinds = {
        "samples": {},
        "normalized": {"normalize": True, "attention_mask": True},
        "frames": {"log_mel": True},
        "whisper": {"log_mel": "whisper"},
    }
    specs = {kind: spec_of(manifest, folder / kind, options) for kind, options in kinds.items()}
    specs["samples"]["bucket"] = {"feature": "audio", "count": 2}
    specs["noise"] = spec_of(corpus(folder / "other", [0.05, 0.4, 1, 1])[0], folder / "noise")
    specs["slow noise"] = spec_of(folder / "other/manifest.json", folder / "slow", {"sample_rate": 8000})
    return {kind: etl.Dataset(build_inline(spec).uri) for kind, spec in specs.items()}


def clips_of(data, augment=None, epoch=0, **options):
    """Each row's clip by its number. Padding must be zeros."""
    batches, clips = data.batches(batch_size=4, transform=augment, **options), {}
    batches.set_epoch(epoch)
    for batch in batches:
        lengths = batch["audio_length"] if "audio_length" in batch else batch["attention_mask"].sum(1)
        assert batch["audio"].dtype == np.float32
        for n, row, length in zip(batch["n"].tolist(), batch["audio"], lengths, strict=True):
            assert not row[length:].any()
            if length:
                clips[n] = row[:length]
    return clips


def decibels(signal, other):
    return 20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(other))


@pytest.mark.parametrize("tenths", [9, 11])
def test_speed_equals_the_resampling_of_scipy(made, tenths):
    from scipy.signal import resample_poly

    plain, changed = clips_of(made["samples"]), clips_of(made["samples"], Augment(speeds=[tenths / 10]))
    for n, clip in plain.items():
        assert len(changed[n]) == round(len(clip) * 10 / tenths)
        theirs = resample_poly(clip, 10, tenths)[: len(changed[n])]
        np.testing.assert_allclose(changed[n][100:-100], theirs[100:-100], atol=2e-3)


def test_each_speed_is_drawn_and_widths_keep_their_multiple(made):
    augment, plain = Augment(speeds=[0.9, 1, 1.1]), clips_of(made["samples"])
    epochs = [clips_of(made["samples"], augment, epoch) for epoch in range(3)]
    assert {round(len(plain[n]) / len(clip), 2) for clips in epochs for n, clip in clips.items()} == {0.9, 1, 1.1}
    for batch in made["samples"].batches(batch_size=4, transform=augment, pad_to_multiple_of=128):
        assert batch["audio"].shape[1] == -(-batch["audio_length"].max() // 128) * 128


def test_fixed_shapes_stay_and_no_clip_is_cut(made):
    data, augment = made["samples"], Augment(speeds=[0.5])
    shapes = [
        [batch["audio"].shape for batch in data.batches(batch_size=3, fixed_shape=True, transform=transform)]
        for transform in (None, augment)
    ]
    plain, changed = clips_of(data), clips_of(data, augment, fixed_shape=True)
    assert (shapes[0], {len(changed[n]) / len(clip) for n, clip in plain.items()}) == (shapes[1], {1, 2})


def test_gain_scales_each_clip_by_its_own_amount(made):
    plain, changed = clips_of(made["samples"]), clips_of(made["samples"], Augment(gain_db=(-12, -3)))
    gains = {n: decibels(changed[n], clip) for n, clip in plain.items()}
    assert (min(gains.values()) >= -12, max(gains.values()) <= -3, len(set(gains.values()))) == (True, True, 8)
    for n, clip in plain.items():
        np.testing.assert_allclose(changed[n], clip * 10 ** (gains[n] / 20), atol=1e-6)


def test_noise_is_a_stretch_of_the_other_dataset_at_the_ratio_asked_for(made):
    from scipy.signal import correlate

    augment = Augment(noise=made["noise"].uri, snr_db=(7, 7), noise_probability=1)
    plain, changed = clips_of(made["samples"]), clips_of(made["samples"], augment)
    recordings = [np.resize(clip, 2 * RATE) for clip in clips_of(made["noise"]).values()]
    for n, clip in plain.items():
        added = changed[n] - clip
        assert decibels(clip, added) == pytest.approx(7, abs=1e-3)
        starts = [correlate(recording, added, "valid").argmax() for recording in recordings]
        stretches = [recording[at : at + len(added)] for recording, at in zip(recordings, starts, strict=True)]
        assert max(np.corrcoef(stretch, added)[0, 1] for stretch in stretches) > 0.9999


def test_noise_at_another_rate_keeps_its_pitch_and_reaches_its_share_of_clips(made):
    augment, plain = Augment(noise=made["slow noise"], noise_probability=0.25), clips_of(made["samples"])
    added = [clip - plain[n] for epoch in range(12) for n, clip in clips_of(made["samples"], augment, epoch).items()]
    spectra = [np.abs(np.fft.rfft(noise)) ** 2 for noise in added if noise.any()]
    assert 12 <= len(spectra) <= 36
    assert all(spectrum[len(spectrum) // 2 :].sum() < 0.01 * spectrum.sum() for spectrum in spectra)


def test_normalized_clips_stay_normalized_under_their_new_mask(made):
    changed = clips_of(made["normalized"], Augment(speeds=[0.8], noise=made["noise"], snr_db=(0, 0)))
    for n, clip in changed.items():
        assert (len(clip), clip.mean(), clip.var()) == pytest.approx((DURATIONS[n] * RATE / 0.8, 0, 1), abs=1e-4)


def test_frames_are_those_of_librosa_for_the_changed_samples(made):
    from librosa.filters import mel
    from scipy.signal import ShortTimeFFT, get_window

    options = {"speeds": [0.9, 1.1], "noise": made["noise"], "noise_probability": 1}
    samples, frames = (clips_of(made["samples"], Augment(**options, log_mel=on)) for on in (False, True))
    transform = ShortTimeFFT(get_window("hann", 400), 160, RATE, mfft=512)
    for n, clip in samples.items():
        power = transform.spectrogram(clip.astype(np.float64), p0=0, p1=1 + len(clip) // 160)
        np.testing.assert_allclose(frames[n], np.log(mel(sr=RATE, n_fft=512, n_mels=80) @ power).T, atol=1e-3)


def test_whisper_input_from_samples_equals_the_stored_one_and_its_padding_is_not_masked(made):
    def inputs(kind, **options):
        batches = list(made[kind].batches(batch_size=8, transform=Augment(**options) if options else None))
        assert [list(batch) for batch in batches] == [["audio", "n"]] * len(batches)
        return {n: row for batch in batches for n, row in zip(batch["n"].tolist(), batch["audio"], strict=True)}

    stored, computed = inputs("whisper"), inputs("samples", log_mel="whisper")
    for masked in (inputs("whisper", spec_augment=True), inputs("samples", log_mel="whisper", spec_augment=True)):
        for n, row in stored.items():
            assert np.array_equal(computed[n], row)
            assert 0 < np.flatnonzero((masked[n] != row).any(axis=0)).max() <= DURATIONS[n] * 100 + 2


def test_a_clip_is_not_slowed_past_the_30_seconds_of_whisper(tmp_path):
    save(tmp_path / "in/a.wav", noise(29))
    data = etl.Dataset(build_inline(spec_of(tmp_path / "in", tmp_path / "out", {"column": "audio"}, ())).uri)
    [plain], [slowed] = (
        data.batches(batch_size=1, transform=Augment(log_mel="whisper", speeds=s)) for s in ([], [0.9])
    )
    assert np.array_equal(plain["audio"], slowed["audio"])


@pytest.mark.parametrize(("axis", "widest"), [(0, 16), (1, 27)])
def test_a_mask_is_one_band_whose_width_and_place_are_uniform_as_in_the_paper(made, axis, widest):
    from scipy.stats import chisquare, kstest

    masks = {"time_masks": 1 - axis, "frequency_masks": axis, "time_share": 0.2}
    augment, [batch] = Augment(spec_augment=masks), made["frames"].batches(batch_size=8)
    row, widths, places = int(batch["audio_length"].argmax()), [], []
    frames = batch["audio"][row]
    for batch.step in range(600):
        masked = augment(batch)["audio"][row]
        band = np.flatnonzero((masked != frames).any(axis=1 - axis))
        assert np.allclose(masked.take(band, axis), frames.mean())
        assert (np.diff(band) == 1).all()
        widths.append(len(band))
        places += [(first + 0.5) / (frames.shape[axis] - len(band) + 1) for first in band[:1]]
    assert max(widths) == widest
    assert min(chisquare(np.bincount(widths)).pvalue, kstest(places, "uniform").pvalue) > 0.001


def test_masks_stay_within_each_clip(made):
    plain, masked = clips_of(made["frames"]), clips_of(made["frames"], Augment(spec_augment=True))
    assert all(masked[n].shape == frames.shape and (masked[n] != frames).any() for n, frames in plain.items())


def everything(made):
    effects = {"speeds": [0.9, 1, 1.1], "gain_db": (-6, 6), "log_mel": True, "spec_augment": True}
    return Augment(noise=made["noise"], noise_seconds=0.5, noise_probability=1, **effects)


@pytest.mark.parametrize("stop", range(1, 8))
def test_a_resumed_run_gets_the_same_batches(made, stop, monkeypatch):
    def run(batches, count):
        epochs = (batch for _ in range(3) for batch in batches)
        return [batch["audio"].tobytes() for batch in islice(epochs, count)]

    monkeypatch.setattr(noise_module, "STEPS_A_PART", 3)
    whole, first = (made["samples"].batches(batch_size=2, seed=-5, transform=everything(made)) for _ in range(2))
    head = run(first, stop)
    second = made["samples"].batches(batch_size=2, transform=pickle.loads(pickle.dumps(everything(made))))
    second.load_state_dict(first.state_dict())
    assert head + run(second, 8 - stop) == run(whole, 8)


def test_seeds_epochs_steps_and_ranks_draw_differently(made):
    plain, gains = clips_of(made["samples"]), []
    for seed, epoch, rank in np.ndindex(2, 2, 2):
        changed = clips_of(made["samples"], Augment(gain_db=(-50, 50)), epoch, seed=seed, rank=rank, world_size=2)
        gains += [round(decibels(clip, plain[n]), 3) for n, clip in changed.items()]
    assert len(set(gains)) == len(gains) >= 32


def test_a_long_noise_dataset_is_held_a_part_at_a_time_and_all_of_it_is_used(made):
    source = noise_module.Noise(made["noise"], 0.3)
    parts = [source.recordings(RATE, (0,), 1000 * n).clips for n in range(12)]
    assert all(sum(map(len, clips[:-1])) < 0.3 * RATE for clips in parts)
    assert len({clip.tobytes() for clips in parts for clip in clips}) == 4


def test_a_loader_gives_the_same_as_tensors(made):
    from etl.torch import Loader

    options = {"batch_size": 8, "transform": Augment(speeds=[0.9, 1.1])}
    [arrays], [tensors] = made["normalized"].batches(**options), Loader(made["normalized"], **options)
    assert list(tensors) == ["audio", "attention_mask", "n"]
    for name, array in arrays.items():
        np.testing.assert_array_equal(tensors[name].numpy(), array, strict=True)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("samples", {}, "name an effect"),
        ("samples", {"speed": [1.1]}, "Did you mean `speeds`?"),
        ("samples", {"speeds": 1.1}, "expected a list"),
        ("samples", {"speeds": [90, 110]}, "less than or equal to 2"),
        ("samples", {"gain_db": (6, -6)}, "the lower number first"),
        ("samples", {"snr_db": (0, 5)}, "`snr_db` needs `noise`"),
        ("samples", {"noise": "frames"}, "`noise` needs clips"),
        ("samples", {"spec_augment": True}, "Add `log_mel=True`"),
        ("samples", {"log_mel": {"fmax": 9000}}, "at most 8000 Hz"),
        ("samples", {"log_mel": {"scale": "standard"}}, "only a build can"),
        ("samples", {"speeds": [1.1], "column": "audoi"}, "Did you mean `audio`?"),
        ("slow noise", {"log_mel": "whisper"}, "Whisper takes 16000 Hz"),
        ("whisper", {"speeds": [1.1]}, "Build it without `log_mel`"),
        ("normalized", {"gain_db": (-6, 6)}, "undoes any gain"),
    ],
)
def test_what_cannot_be_done_is_named(made, kind, options, message):
    options = {key: made[value] if key == "noise" else value for key, value in options.items()}
    with pytest.raises(InputError, match=re.escape(message)):
        list(made[kind].batches(batch_size=2, transform=Augment(**options)))

import contextlib
import io
import itertools
import os
import shutil
import statistics

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from trainmark.data import sample
from trainmark.data.augment import random_crop
from trainmark.data.decode import Decoder, available_decoders
from trainmark.data.index import Index, index_path, save_index, scan_class_folders
from trainmark.data.loader import Loader
from trainmark.data.sampling import Sampler
from trainmark.spec.errors import RunFailure, UsageError

DECODERS = available_decoders()


def loader_for(folder, workers=2, decoder=DECODERS[0], seed=0, batch=6):
    listing = scan_class_folders(folder)
    save_index(listing)
    index = Index(index_path(listing.fingerprint), listing.root)
    return contextlib.closing(Loader(index, Sampler(len(index), batch, 0, 1, seed), 48, decoder, workers, 2))


def batches(folder, count=10, **options):
    with loader_for(folder, **options) as loader:
        return [[part.copy() for part in batch] for batch in itertools.islice(loader, count)]


def reference_pixels(content, crop, side):
    image = Image.open(io.BytesIO(content)).convert("RGB")
    image = image.crop((crop.left, crop.top, crop.left + crop.width, crop.top + crop.height))
    pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)).astype(int)
    return pixels[:, ::-1] if crop.flip else pixels


@given(st.integers(1, 200), st.integers(1, 20), st.integers(1, 5), st.integers(0, 99), st.integers(0, 300))
def test_ranks_together_see_each_image_once_in_a_pass(images, batch, ranks, seed, offset):
    samplers = [Sampler(images, batch, rank, ranks, seed, offset) for rank in range(ranks)]
    steps = 2 * images // (batch * ranks) + 1
    stream = np.concatenate([sampler.images(step) for step in range(steps) for sampler in samplers])
    assert sorted(stream[:images]) == sorted(stream[images : 2 * images]) == list(range(images))


def test_the_order_changes_with_the_pass_and_the_seed():
    orders = [Sampler(100, 100, 0, 1, seed).images(step).tolist() for seed, step in [(0, 0), (0, 1), (1, 0)]]
    assert len(set(map(tuple, [*orders, range(100)]))) == 4


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(0, 2**80))
def test_a_crop_lies_inside_its_image(width, height, seed):
    crop = random_crop(width, height, seed)
    assert 0 <= crop.left < crop.left + crop.width <= width
    assert 0 <= crop.top < crop.top + crop.height <= height


def test_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    image = torch.empty(3, 375, 500)
    theirs = np.array([RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(4000)])
    crops = [random_crop(500, 375, seed) for seed in range(4000)]
    ours = np.array([(crop.top, crop.left, crop.height, crop.width) for crop in crops])
    assert np.abs(np.quantile(ours, [0.1, 0.5, 0.9], 0) - np.quantile(theirs, [0.1, 0.5, 0.9], 0)).max() < 10
    assert statistics.fmean(crop.flip for crop in crops) == pytest.approx(0.5, abs=0.03)


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("name", DECODERS)
def test_decoders_give_pillows_pixels(name, real_data):
    decoder, target = Decoder(name), np.empty((224, 224, 3), np.uint8)
    files = [*sorted(real_data.glob("photos/**/*.JPEG")), *sorted(real_data.glob("odd-images/*.*"))]
    assert len(files) > 125
    for seed, file in enumerate(files):
        content = file.read_bytes()
        crop = random_crop(*Image.open(file).size, seed)
        decoder.crop_into(target, decoder.decode(content), crop)
        assert np.abs(target - reference_pixels(content, crop, 224)).mean() < 0.5, file


def test_batches_hold_the_right_crops_and_labels(class_folders):
    names = scan_class_folders(class_folders).names
    for step, (pixels, labels, images) in enumerate(batches(class_folders)):
        for row, image in enumerate(images):
            file = class_folders / names[image].decode()
            crop = random_crop(*Image.open(file).size, 6 * step + row)
            assert file.parent.name == f"class {labels[row]}"
            assert np.abs(pixels[row] - reference_pixels(file.read_bytes(), crop, 48)).mean() < 0.5


def test_batches_do_not_depend_on_the_workers(class_folders):
    one, many, reseeded = (
        batches(class_folders, workers=1),
        batches(class_folders, workers=9),
        batches(class_folders, seed=1),
    )
    assert all(np.array_equal(ours[0], theirs[0]) for ours, theirs in zip(one, many, strict=True))
    assert not np.array_equal(one[0][0], reseeded[0][0])


def test_what_the_fast_decoder_cannot_read_falls_back_to_pillow(tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (30, 20), (200, 0, 0)).save(tmp_path / "a" / "png.JPEG", "PNG")
    Image.new("CMYK", (30, 20), (0, 255, 255, 55)).save(tmp_path / "a" / "cmyk.jpg")
    with loader_for(tmp_path, batch=2) as loader:
        assert np.abs(next(loader).pixels - np.array([200, 0, 0])).max() <= 2
        assert loader.fallbacks == (2 if DECODERS[0] == "simplejpeg" else 0)


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize("keep", [0, 10, 20_000])
def test_a_truncated_image_is_named(tmp_path, decoder, keep):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "cut.jpg").write_bytes(sample.sample_jpeg(0, 0)[:keep])
    with pytest.raises(RunFailure, match=r"cut\.jpg") as raised:
        batches(tmp_path, decoder=decoder)
    assert raised.value.code == "bad_image"


def test_litter_and_odd_names_do_not_disturb_the_index(tmp_path, class_folders):
    train = shutil.copytree(class_folders, tmp_path / "set" / "Train")
    for litter in (".DS_Store", "._0.JPEG", "Thumbs.db", "notes.txt"):
        (train / "class 0" / litter).write_bytes(b"x")
    (train / "empty").mkdir()
    (train / "class 1" / "loop").symlink_to(train / "class 1")
    assert scan_class_folders(train.parent).fingerprint == scan_class_folders(class_folders).fingerprint

    (train / "猫").mkdir()
    (train / "猫" / os.fsdecode(b"caf\xe9.Jpg")).symlink_to(train / "class 0" / "0.JPEG")
    [[_, labels, _]] = batches(train, count=1, batch=49)
    assert np.bincount(labels).tolist() == [12, 12, 12, 12, 1]


def test_more_classes_than_outputs_are_refused(tmp_path):
    for label in range(1001):
        (tmp_path / str(label)).mkdir()
        (tmp_path / str(label) / "a.jpg").touch()
    with pytest.raises(UsageError, match="1,000 classes"):
        scan_class_folders(tmp_path)


def test_the_sample_is_made_once_and_mended_when_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINMARK_CACHE", str(tmp_path))
    monkeypatch.setattr(sample, "IMAGES_PER_CLASS", 2)
    announcements = []
    made = scan_class_folders(sample.ensure_sample(announcements.append))
    sample.ensure_sample(announcements.append)
    assert (len(announcements), len(made.names), len(made.classes)) == (1, 20, 10)

    next(tmp_path.rglob("*.jpg")).unlink()
    assert scan_class_folders(sample.ensure_sample(announcements.append)) == made


def test_sample_files_are_as_large_as_real_photos(real_data):
    def means(files):
        return np.mean([(len(file), np.prod(Image.open(io.BytesIO(file)).size)) for file in files], axis=0)

    ours = [sample.sample_jpeg(number % 10, number // 10 * 5) for number in range(200)]
    photos = [file.read_bytes() for file in real_data.glob("photos/**/*.JPEG")]
    assert means(ours) == pytest.approx(means(photos), rel=0.2)

"""`data convert --max-side`, and the mark that it leaves."""

import io

import numpy as np
import pytest
from data_sets import codes, contents, converted, data, index_of, jpeg, read_tree, write_tree
from PIL import Image, JpegImagePlugin

from trainmark.cli.main import main
from trainmark.data import parallel
from trainmark.data.check import Split
from trainmark.data.index import Entries, Header, Index
from trainmark.data.inspection import Inspection
from trainmark.data.sample import sample_jpeg
from trainmark.plan.datasets import find_data


def encoded(mode, size, kind, **options):
    file = io.BytesIO()
    Image.new(mode, size).save(file, kind, **options)
    return file.getvalue()


@pytest.fixture
def root(tmp_path):
    """Each class has one image."""
    images = {
        "0/photo.JPEG": sample_jpeg(0, 0),
        "1/small.jpg": jpeg(1, (64, 20)),
        "2/tall.png": encoded("RGBA", (50, 100), "PNG"),
        "3/cmyk.jpg": encoded("CMYK", (128, 96), "JPEG", progressive=True),
        "4/line.jpg": encoded("L", (1000, 1), "JPEG"),
    }
    return write_tree(
        tmp_path / "set", {f"{split}/{name}": images[name] for name in images for split in ("train", "val")}
    )


def test_larger_images_become_baseline_jpegs_of_the_same_shape(root):
    dest, document = converted(root, "webdataset", "--max-side", 64)
    before, after = ([content for *_, content in contents(index_of(each))] for each in (root, dest))
    photo, small, *others = (Image.open(io.BytesIO(content)) for content in after)
    assert after[1] == before[1] and small.size == (64, 20)
    assert [each.size for each in others] == [(32, 64), (64, 48), (64, 1)] and max(photo.size) == 64
    for image in (photo, *others):
        assert (image.format, image.mode, JpegImagePlugin.get_sampling(image)) == ("JPEG", "RGB", 2)
        assert "progressive" not in image.info
    expected = Image.open(io.BytesIO(before[0])).convert("RGB").resize(photo.size, Image.Resampling.BOX)
    assert np.abs(np.asarray(photo, float) - np.asarray(expected)).mean() < 6
    assert all(index_of(dest).name(image).endswith(".jpg") for image in range(5))
    assert (
        document["max_side"] == 64
        and [each["code"] for each in document["warnings"]] == ["resized_images"] * 2
    )


def test_the_mark_survives_conversions_and_the_loss_of_the_manifest(root, tmp_path):
    assert data("check", root)["max_side"] is None
    first, _ = converted(root, "webdataset", "--max-side", 64)
    for dest, flags, side in [
        ("same", [], 64),
        ("larger", ["--max-side", 500], 64),
        ("less", ["--max-side", 32], 32),
    ]:
        assert converted(first, "tfrecord", *flags, dest=dest)[1]["max_side"] == side
    (first / "trainmark.json").unlink()
    unpacked = write_tree(
        tmp_path / "unpacked", {f"{name}/a.jpg": content for _, name, content in contents(index_of(first))}
    )
    for path in (first, unpacked, converted(first, "tfrecord")[0]):
        found = find_data(str(path), False, False, print).data
        assert found.max_side == data("check", path, "--deep")["max_side"] == 64
        assert "resized_images" in {warning.code for warning in found.check.warnings}


def test_many_processes_write_the_same_and_another_side_is_another_conversion(root, monkeypatch, capsys):
    flags = ("--max-side", 64, "--images-per-shard", 2)
    dest, _ = converted(root, "tfrecord", *flags)
    before = read_tree(dest)
    for shard in dest.glob("train-*"):
        shard.unlink()
    monkeypatch.setattr(parallel, "_SERIAL_S", 0)
    assert (
        "resized_images" in codes(converted(root, "tfrecord", *flags)[1]["warnings"])
        and read_tree(dest) == before
    )
    for other in (["--max-side", "65"], []):
        assert (
            main(
                [
                    "data",
                    "convert",
                    str(root),
                    str(dest),
                    "--to",
                    "tfrecord",
                    "--images-per-shard",
                    "2",
                    *other,
                ]
            )
            == 2
        )
        assert "other options" in capsys.readouterr().err


@pytest.mark.parametrize(("image_bytes", "expected"), [(134_000, []), (20_000, ["resized_images"])])
def test_an_imagenet_that_another_tool_shrank_is_known_by_its_size(image_bytes, expected):
    entries = Entries()
    for image in range(50_000):
        entries.add_record(b"a", image % 1000, 0, image_bytes)
    index = Index.of(Header("recordio", "/", list(map(str, range(1000))), shards=["val.rec"]), entries)
    assert [each.code for each in Split("val", index, Inspection(), None, None).warnings] == expected

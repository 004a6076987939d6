"""Parquet and RecordIO files, as data sets and as sources of others."""

import fcntl
import shutil
import struct
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from data_sets import (
    checked,
    codes,
    contents,
    converted,
    data,
    index_of,
    jpeg,
    read_tree,
    small_imagenet,
    snapshot,
    write_tree,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from parquet_sets import REVISION, as_hub_cache, as_parquet, write_parquet

from trainmark.cli.main import main
from trainmark.data import parallel, parquet_rows
from trainmark.data.formats import parquet, recordio
from trainmark.plan.datasets import find_data, find_validation
from trainmark.spec.imagenet import devkit_synsets
from trainmark.util.errors import CheckFailure, UsageError

# Written by `datasets` 5.2.0 and by MXNet 1.9.1's im2rec --pass-through, from folders of these digests.
# Some images hold RecordIO's magic number, and val.rec has arrays of labels.
OTHER_WRITERS = Path(__file__).parents[1] / "fixtures/other-writers"
DIGESTS = ["d68f8003b6c487dbf95b87dff165cb46", "5008927823a54fb156a7332fad6ac956"]
MAGIC = struct.pack("<I", 0xCED7230A)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 4096\n" % (b"0" * 64)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINMARK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parallel, "_SERIAL_S", 1e9)  # other processes would not see what a test patches
    return tmp_path / "cache"


@pytest.fixture
def root(tmp_path):
    return write_tree(tmp_path / "set", small_imagenet())


@pytest.fixture
def download(root, tmp_path):
    return as_parquet(root, tmp_path / "download")


def digests(path):
    return [split["content_digest"] for split in data("check", path, "--deep")["splits"].values()]


def copies(cache):
    return sorted(cache.rglob("*.images"))


def refusal(capsys, *arguments):
    assert main(["data", *map(str, arguments)]) == 2
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("writer", ["datasets", "im2rec"])
def test_the_real_writers_files_have_the_digests_of_their_class_folders(writer, cache):
    source = OTHER_WRITERS / writer
    data("prepare", source, "prepared")
    assert digests(source) == digests("prepared") == digests(converted(source, "tfrecord")[0]) == DIGESTS
    assert contents(index_of(source)) == contents(index_of("prepared"))  # with the classes' names
    assert bool(index_of(source).header.pieces) == (writer == "im2rec")
    assert copies(cache) == []  # both are read where they lie


@pytest.mark.parametrize(
    ("options", "is_copied"),
    [
        ({"compression": "snappy"}, True),
        ({"compression": "zstd", "row_group_size": 100, "has_names": False}, True),
        ({"compression": "none", "use_dictionary": True}, False),
        ({"compression": "none", "use_dictionary": False, "data_page_version": "2.0"}, False),
        (
            {
                "compression": "none",
                "use_dictionary": False,
                "column_encoding": {"image.bytes": "DELTA_BYTE_ARRAY"},
            },
            True,
        ),
    ],
)
def test_only_loaders_need_a_copy_and_only_of_what_is_not_plain(root, tmp_path, cache, options, is_copied):
    first = next(root.glob("train/*/*"))
    for number in range(9):  # a dictionary holds a repeated image once
        shutil.copy(first, first.with_stem(f"{first.stem}{number}"))
    source = as_parquet(root, tmp_path / "download", **options)
    before = snapshot(source)
    data("prepare", source, "prepared")
    assert digests(source) == digests(root) and read_tree("prepared") == read_tree(root)
    assert find_data(str(source), False, True, print).data.images == 21 and copies(cache) == []

    index = find_data(str(source), False, False, print).checked.main.index
    assert contents(index) == contents(index_of(root)) and not index.header.packed_checksums
    assert len(copies(cache)) == 4 * is_copied and snapshot(source) == before


@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from([b"", b"a", b"ab", b"\1\0\0\0a"]) | st.binary(max_size=90), min_size=1, max_size=50
    ),
    st.sampled_from(["none", "snappy"]),
    st.booleans(),
    st.integers(1, 50),
)
def test_any_rows_are_found_again(images, compression, use_dictionary, row_group_size):
    options = {"compression": compression, "use_dictionary": use_dictionary, "row_group_size": row_group_size}
    with tempfile.TemporaryDirectory() as folder:
        path = write_parquet(f"{folder}/a.parquet", [(None, each, 0) for each in images], **options)
        found, plain = parquet.scan(path), path.read_bytes()
        for row in np.random.default_rng(0).permutation(len(images)).tolist():
            offset, size = found.entries.offsets[row], found.entries.sizes[row]
            assert parquet_rows.read_image(str(path), row) == images[row]
            assert (
                plain[offset : offset + size] == images[row]
                if found.packed_checksum is None
                else offset == row
            )


def test_the_hubs_cache_is_read_from_any_level_and_a_lost_blob_is_named(root, download, tmp_path, capsys):
    repository = as_hub_cache(download, tmp_path / "hub")
    snapshot_folder = repository / "snapshots" / REVISION
    for path in (repository, snapshot_folder, snapshot_folder / "data"):
        assert digests(path) == digests(root)
    assert data("check", snapshot_folder / "data/validation-00000-of-00001.parquet")["splits"].keys() == {
        "val"
    }
    assert data("prepare", repository, "prepared")["written_images"] == 15
    (snapshot_folder / "data/train-00001-of-00003.parquet").resolve().unlink()
    assert "train-00001-of-00003.parquet: No such file" in refusal(capsys, "check", repository)
    (repository / "refs/main").unlink()
    assert "has 2 snapshots" in refusal(capsys, "check", repository)


def test_imagenets_described_classes_are_its_synsets(tmp_path):
    names = ["tench, Tinca tinca", *["crane"] * 998, "toilet tissue, toilet paper, bathroom tissue"]
    file = write_parquet(
        tmp_path / "train.parquet", [("a.JPEG", jpeg(0), 0), ("b.JPEG", jpeg(1), 999)], names
    )
    assert index_of(file).header.classes == sorted(devkit_synsets())
    assert list(index_of(file).class_counts()) == ["n01440764", "n15075141"]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda content: LFS_POINTER, "git lfs pull"),
        (lambda content: content[:-9], "cut off or damaged"),
        (lambda content: b"", "cut off or damaged"),
        (lambda content: content[:4] + bytes(200) + content[204:], "cut off or damaged"),
    ],
)
def test_a_bad_file_is_named_before_anything_is_unpacked(download, cache, spoil, reason):
    file = download / "data/train-00001-of-00003.parquet"
    file.write_bytes(spoil(file.read_bytes()))
    [bad] = data("check", download, status=1)["splits"]["train"]["bad_files"]
    assert bad["file"] == str(file) and reason in bad["reason"]
    with pytest.raises(CheckFailure, match=file.name):
        find_data(str(download), False, False, print)
    assert copies(cache) == []
    assert len(contents(find_data(str(download), True, False, print).checked.main.index)) == 8
    assert "partial_archive" in codes(data("prepare", download, "prepared")["warnings"])


def test_a_missing_file_is_named(download):
    (download / "data/train-00001-of-00003.parquet").unlink()
    for document in (data("check", download), data("prepare", download, "prepared")):
        [warning] = [each for each in document["warnings"] if each["code"] == "missing_shards"]
        assert "Missing: train-00001-of-00003." in warning["message"]


def test_files_that_cannot_be_trained_on_say_why(download, capsys, monkeypatch):
    assert "all -1" in refusal(capsys, "check", download / "data/test-00000-of-00001.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "label": [1]}), "text.parquet")
    assert "and has text, label" in refusal(capsys, "check", "text.parquet")
    assert "parquet" in refusal(capsys, "convert", download, "out", "--to", "parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in refusal(capsys, "check", download)


def test_scoring_needs_no_training_file(download, cache):
    for file in download.glob("data/train-*"):
        file.write_bytes(LFS_POINTER)
    split = find_validation(str(download), False, False, print)[1]
    assert (split.name, len(contents(split.index)), len(copies(cache))) == ("val", 3, 1)


def test_unpacking_checks_the_space_resumes_and_mends(root, download, cache, monkeypatch):
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(root)
        patch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=10**6))
        with pytest.raises(UsageError, match=r"has 1\.?0? MB of free space.*TRAINMARK_CACHE"):
            checked(download)
    assert copies(cache) == []

    def interrupt(activity, done, total):
        if activity.startswith("Unpacking") and done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="Repeat"):
        checked(download, progress=interrupt)
    kept = {file: file.stat().st_ino for file in copies(cache)}
    (leftover := copies(cache)[0].with_name(".killed.partial")).touch()
    assert len(kept) == 2 and contents(index_of(download)) == contents(index_of(root))
    assert kept == {file: file.stat().st_ino for file in kept} and not leftover.exists()

    copies(cache)[0].write_bytes(bytes(copies(cache)[0].stat().st_size))
    copies(cache)[1].unlink()
    assert contents(index_of(download)) == contents(index_of(root))
    next(root.glob("train/*/*")).write_bytes(jpeg(99))
    assert contents(index_of(as_parquet(root, download))) == contents(index_of(root))
    assert len(copies(cache)) == 4


def test_a_second_process_waits_for_the_first(root, download, cache):
    checked(download)
    [lock], waits = cache.rglob("lock"), threading.Event()
    (lost := copies(cache)[0]).unlink()

    def progress(activity, done, total):
        if activity.startswith("Waiting"):
            waits.set()

    second = threading.Thread(target=checked, args=[download], kwargs={"progress": progress})
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        second.start()
        assert waits.wait(120) and not lost.exists()
    second.join()
    assert lost.exists() and contents(index_of(download)) == contents(index_of(root))


@pytest.mark.parametrize("is_mixed", [True, False])
def test_converting_copies_only_rows_that_need_shuffling(root, tmp_path, cache, is_mixed):
    dest, _ = converted(as_parquet(root, tmp_path / "download", is_mixed=is_mixed), "webdataset")
    assert bool(copies(cache)) != is_mixed and digests(dest) == digests(root)
    assert index_of(dest).labels.tolist() != sorted(index_of(dest).labels.tolist())


def test_preparing_keeps_every_image_inside_dest(tmp_path):
    names = ["../../a.jpg", "a.jpg", None, ".hidden.jpg", "no suffix", "x" * 290 + ".jpg"]
    rows = [(name, jpeg(number), number // 3) for number, name in enumerate(names)]
    write_parquet(tmp_path / "in/train.parquet", rows, ["..", "b/c"])
    write_parquet(tmp_path / "in/test.parquet", [("t.jpg", jpeg(9), -1)])
    assert data("prepare", *tmp_path.glob("in/*"), "out")["splits"]["train"]["class_counts"] == {
        "000": 3,
        "b_c": 3,
    }
    assert sorted(read_tree("out").values()) == sorted(content for _, content, _ in rows)
    assert data("prepare", "in", "out")["kept_images"] == 6


def record(content, label, key=0):
    """`label` is a number or a list."""
    labels = label if isinstance(label, list) else []
    payload = (
        struct.pack(f"<IfQQ{len(labels)}f", len(labels), 0 if labels else label, key, 0, *labels) + content
    )
    cuts = [at for at in range(0, len(payload), 4) if payload[at : at + 4] == MAGIC]
    parts = [payload[start + 4 : end] for start, end in zip([-4, *cuts], [*cuts, len(payload)], strict=True)]
    flags = [1, *[2] * (len(cuts) - 1), 3] if cuts else [0]
    framed = (
        MAGIC + struct.pack("<I", flag << 29 | len(part)) + part
        for flag, part in zip(flags, parts, strict=True)
    )
    return b"".join(framed) + bytes(-len(payload) % 4)


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.lists(st.just(MAGIC) | st.binary(min_size=1, max_size=5), min_size=1, max_size=6).map(
                b"".join
            ),
            st.integers(0, 999) | st.lists(st.integers(0, 999), min_size=1, max_size=9),
            st.sampled_from([0, 0xCED7230A]),
        ),
        min_size=1,
        max_size=5,
    ),
    st.integers(1, 30),
)
def test_any_records_are_joined_and_any_cut_is_seen(records, cut):
    with tempfile.TemporaryDirectory() as folder:
        path, framed = Path(folder, "a.rec"), [record(*each) for each in records]
        path.write_bytes(whole := b"".join(framed))
        found = recordio.scan(path)
        for entry, (content, label, _) in enumerate(records):
            pieces = found.pieces.get(entry, [(found.entries.offsets[entry], found.entries.sizes[entry])])
            assert b"".join(whole[offset : offset + size] for offset, size in pieces) == content
            assert found.entries.labels[entry] == np.ravel(label)[0]
        path.write_bytes(whole[:-cut])
        assert found.damage("") is None and recordio.scan(path).cut_off


@pytest.mark.parametrize("label", [0.5, -1, float("nan"), float("inf"), [2, 5, 0, 0.1, 0.1, 0.9, 0.9]])
def test_a_label_that_is_no_class_is_named(label):
    Path("train.rec").write_bytes(record(jpeg(0), 0) + record(jpeg(1), label))
    assert (
        "without an image and a class number, first record 2"
        in data("check", ".", status=1)["errors"][0]["message"]
    )


def test_the_idx_shows_a_cut_between_records_and_is_not_needed(tmp_path):
    folder = Path(shutil.copytree(OTHER_WRITERS / "im2rec", tmp_path / "rec"))
    for file in folder.glob("*.lst"):
        file.unlink()
    assert digests(folder) == DIGESTS and index_of(folder).header.classes == ["0", "1", "2"]
    lines = (folder / "train.idx").read_text()
    (folder / "train.idx").unlink()
    (folder / "train.rec").write_bytes((folder / "train.rec").read_bytes()[: int(lines.split()[-1])])
    assert data("check", folder)["images"] == 5
    (folder / "train.idx").write_bytes(lines.replace("\n", "\r\n").encode("utf-8-sig"))
    assert "train.idx lists 6 records" in data("check", folder, status=1)["errors"][0]["message"]


def test_a_conversion_names_what_its_source_lacks(download):
    first, second, third = sorted(download.glob("data/train-*"))
    second.write_bytes(second.read_bytes()[:-10])
    third.unlink()
    said = {
        each["code"]: each["message"]
        for each in converted(download, "tfrecord", "--skip-bad-images")[1]["warnings"]
    }
    assert second.name in said["partial_archive"] and third.stem in said["missing_shards"]
    assert "missing_shards" not in codes(converted(first, "tfrecord", dest="lone")[1]["warnings"])

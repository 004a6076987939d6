"""Cold reads of real files, and how `accept` judges them."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from data_sets import converted, index_of

from trainmark.analysis.accept.figures import judge_figures
from trainmark.data import cold_reads
from trainmark.data.cold_reads import ColdReader, ColdReads, ReadTrial, images_of
from trainmark.runners.accept.checks.storage import judge_reads
from trainmark.spec.acceptance import Criteria, Limit
from trainmark.spec.dataset import DataSet
from trainmark.util.errors import CheckFailure


def trial_of(index, **changes):
    return replace(ReadTrial(str(index.path), 7, 0, 1, workers=2, read_ahead=4, seconds=60.0), **changes)


def test_no_two_hosts_or_tries_share_an_image(class_folders):
    index = index_of(class_folders)
    parts = [images_of(index, trial_of(index, part=part, parts=10)).tolist() for part in range(10)]
    assert sorted(image for part in parts for image in part) == list(range(48))
    assert parts[0] != images_of(index, trial_of(index, parts=10, seed=8)).tolist()


@pytest.mark.parametrize("form", ["folders", "tfrecord"])
def test_images_that_were_just_read_come_from_the_disk_again(class_folders, form):
    index = index_of(class_folders if form == "folders" else converted(class_folders, form)[0])
    for file in {index.file(image) for image in range(len(index))}:
        with Path(file).open("rb") as opened:
            os.fsync(opened.fileno())
            opened.read()
    if not os.major(Path(file).stat().st_dev):
        pytest.skip("the temporary folder may be in memory")
    reads = ColdReader(trial_of(index)).read()
    assert (reads.files, reads.size_bytes, reads.is_cold) == (48, index.size_bytes, True)


def test_files_in_memory_are_not_called_cold_and_reads_end_on_time(class_folders):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        index = index_of(shutil.copytree(class_folders, Path(folder, "set")))
        reads = ColdReader(trial_of(index, seconds=0.0)).read()
    assert (reads.files, reads.is_cold) == (8, False)


def test_a_file_that_cannot_be_read_is_named_or_skipped(class_folders):
    index = index_of(shutil.copytree(class_folders, "set"))
    Path("set/class 1/3.JPEG").unlink()
    with pytest.raises(CheckFailure, match=r"class 1/3\.JPEG: it cannot be read"):
        ColdReader(trial_of(index, workers=1)).read()
    assert ColdReader(trial_of(index, workers=1, skips_bad_images=True)).read().files == 47


def test_storage_that_hangs_is_an_error(class_folders, monkeypatch):
    index = index_of(shutil.copytree(class_folders, "set"))
    Path("set/class 1/3.JPEG").unlink()
    os.mkfifo("set/class 1/3.JPEG")  # which never opens
    reader = ColdReader(trial_of(index, workers=1))
    monkeypatch.setattr(cold_reads, "PATIENCE_S", -59.8)
    with pytest.raises(CheckFailure, match="gave no answer"):
        reader.read()


def judged(megabytes, needed=4000.0, fetched=1.0, seconds=10.0, **minimums):
    """Of hosts that read so many MB/s of 100 KB images. The rows that do not pass."""
    reads = {
        f"node{n}": ColdReads(
            int(10 * each * seconds), size := int(1e6 * each * seconds), seconds, fetched * size
        )
        for n, each in enumerate(megabytes, 1)
    }
    criteria = Criteria({name: Limit(value, "the contract") for name, value in minimums.items()})
    found = judge_reads(reads, DataSet("folder", "/set", 1000, 10, 10**8), needed, "", criteria)
    rows = [*found.rows, *judge_figures([found], criteria)]
    return {
        (row.name, row.host, "drains" if row.status == "fail" and row.drains and row.host else row.status)
        for row in rows
        if row.status != "pass"
    }


TOTALS = ("storage_bandwidth", "storage_files")


def test_slow_shared_storage_fails_and_drains_no_host():
    assert judged([100] * 4) == set()
    assert judged([99] * 4) == {(name, None, "fail") for name in TOTALS}
    assert {status for *_, status in judged([100] * 4, host_storage_bandwidth=200)} == {"fail"}


def test_one_slow_host_is_drained_and_a_short_read_gets_more_room():
    assert judged([200, 200, 90, 200]) == {("host_storage_bandwidth", "node3", "drains")}
    assert judged([200, 200, 90, 200], seconds=0.1) == set()


def test_reads_that_may_be_a_caches_can_fail_and_cannot_pass():
    assert judged([500], fetched=0.5) == {(name, None, "not_tested") for name in TOTALS}
    assert judged([300], fetched=0.5) == {(name, None, "fail") for name in TOTALS}


def test_without_a_training_figure_nothing_is_judged():
    assert judged([500], needed=None) == {(name, None, "not_tested") for name in TOTALS}

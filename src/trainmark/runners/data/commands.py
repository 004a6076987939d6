"""`trainmark data prepare`, `check` and `convert`. Their keywords are the flags' names."""

from pathlib import Path

from trainmark.data.check import check_data, real_path
from trainmark.data.preparation.convert import convert as write_shards
from trainmark.data.preparation.convert import losses
from trainmark.data.preparation.prepare import prepare as write_folders
from trainmark.plan.datasets import images_path
from trainmark.runners.command import Output
from trainmark.runners.data.reports import check_report
from trainmark.runners.progress import task_progress
from trainmark.util.output import print_note
from trainmark.util.units import counted


def check(path: str, deep: bool, rescan: bool) -> Output:
    with task_progress() as progress:
        return check_report(check_data(images_path(path), progress, deep, rescan or deep, unpacks=False))


def prepare(sources: list[str], dest: str, labels: Path | None, link: bool) -> Output:
    paths, folder = list(dict.fromkeys(map(real_path, sources))), real_path(dest)
    print_note(f"Preparing {folder} from {', '.join(map(str, paths))}")
    with task_progress() as progress:
        prepared = write_folders(paths, folder, labels and real_path(labels), link, progress)
        checked = check_data(folder, progress, writes_cache=False)  # nothing is written outside DEST
    checked.errors = prepared.errors + checked.errors
    checked.warnings = prepared.warnings + checked.warnings

    written, kept, label_files = prepared.written_images, prepared.kept_images, prepared.label_files
    summary = f"Wrote {counted(written, 'image')}" + (f", and found {kept:,} already there." if kept else ".")
    summary += f"\nThe validation labels are from {', '.join(label_files)}" if label_files else ""
    return check_report(checked, summary, written_images=written, kept_images=kept, label_files=label_files)


def convert(
    source: str,
    dest: str,
    to: str,
    images_per_shard: int,
    seed: int,
    skip_bad_images: bool,
    max_side: int | None,
) -> Output:
    with task_progress() as progress:
        original, folder = check_data(images_path(source), progress, unpacks=False), real_path(dest)
        write_shards(original, folder, to, images_per_shard, seed, skip_bad_images, progress, max_side)
        checked = check_data(folder, progress)
    checked.warnings = losses(original) + checked.warnings

    before, after = (sum(len(split.index) for split in each.splits.values()) for each in (original, checked))
    skipped = f", and skipped {counted(before - after, 'bad image')}" if before > after else ""
    summary = f"Converted {counted(after, 'image')}{skipped}."
    return check_report(checked, summary, written_images=after, skipped_images=before - after)

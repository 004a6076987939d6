"""The report of a data check, as text and as JSON. docs/reference.md lists the keys, which are stable."""

from typing import Any

from trainmark.data.check import CheckedData, Split
from trainmark.data.diagnostics import BAD_IMAGES
from trainmark.data.formats.base import shard_format
from trainmark.report.layout import section, table
from trainmark.runners.command import Output
from trainmark.spec.data_formats import FORMAT_NAMES
from trainmark.util.files import to_json
from trainmark.util.output import EXIT_FAILED, EXIT_OK
from trainmark.util.units import counted, format_bytes

Document = dict[str, Any]

_LISTED_BAD_FILES = 100


def check_report(checked: CheckedData, summary: str = "", **more_keys: object) -> Output:
    splits = {name: split_document(split, checked.is_deep) for name, split in checked.splits.items()}
    main = splits[checked.main.name]
    document = more_keys | {
        "path": str(checked.path),
        "ok": not checked.errors,
        "deep": checked.is_deep,
        "is_whole_imagenet": checked.is_whole_imagenet,
        **{key: main[key] for key in ("format", "images", "classes", "fingerprint", "max_side")},
        "splits": splits,
        "errors": [to_json(each) | {"message": each.message} for each in checked.errors],
        "warnings": [to_json(each) | {"message": each.message} for each in checked.warnings],
    }
    return Output(_check_text(checked, summary), document, EXIT_FAILED if checked.errors else EXIT_OK)


def _check_text(checked: CheckedData, summary: str) -> str:
    splits = list(checked.splits.values())
    counts = [split.index.class_counts().values() for split in splits]
    columns = {
        "split": [split.name for split in splits],
        "images": [f"{len(split.index):,}" for split in splits],
        "classes": [f"{len(each):,}" for each in counts],
        "per class": [f"{min(each):,} to {max(each):,}" for each in counts],
        "size": [format_bytes(split.index.size_bytes) for split in splits],
        "decoded" if checked.is_deep else "inspected": [f"{split.inspection.images:,}" for split in splits],
        "fingerprint": [split.index.header.fingerprint for split in splits],
    }
    if checked.is_deep:
        columns["content digest"] = [split.inspection.content_digest for split in splits]
    # Not wrapped, so that a path can be copied.
    bad = [f"  {name}: {why}" for split in splits for name, why in split.bad_files.items()]
    if len(bad) > _LISTED_BAD_FILES:
        bad[_LISTED_BAD_FILES:] = [f"  and {len(bad) - _LISTED_BAD_FILES:,} more, which --json lists"]
    remedies = dict.fromkeys(error.remedy for error in checked.errors if error.code == BAD_IMAGES)
    verdict = "The check FAILED." if checked.errors else "The check passed."
    sections = [
        [summary] if summary else [],
        [
            *(f"{split.name:<9} {location(split)}" for split in splits),
            f"{'ImageNet':<9} {_imagenet(checked)}",
        ],
        table(columns),
        ["Bad files", *bad, *remedies] if bad else [],
        section("Errors", [f"[{e.code}] {e.message}" for e in checked.errors if e.code != BAD_IMAGES]),
        section("Warnings", [f"[{each.code}] {each.message}" for each in checked.warnings]),
        [verdict + ("" if checked.is_deep else " To decode every image, run trainmark data check --deep.")],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def split_document(split: Split, is_deep: bool) -> Document:
    index, header, counts = split.index, split.index.header, split.index.class_counts()
    return {
        "path": header.root,
        "format": header.format,
        "images": len(index),
        "classes": len(counts),
        "size_bytes": index.size_bytes,
        "shards": len(header.shards),
        "max_side": split.max_side,
        "first_label": header.first_label,
        "fingerprint": header.fingerprint,
        "content_digest": split.inspection.content_digest if is_deep else None,
        "is_whole_imagenet": split.is_whole_imagenet,
        "inspected_images": split.inspection.images,
        "bad_files": [{"file": name, "reason": reason} for name, reason in split.bad_files.items()],
        "class_counts": counts,
    }


def location(split: Split) -> str:
    header = split.index.header
    text = f"{FORMAT_NAMES[header.format]} in {header.root}"
    if header.shards:
        text += f", {counted(len(header.shards), 'file')}"
        text += f", labels from {header.first_label}" if shard_format(header.format).first_label else ""
    return f"{text}, resized to at most {split.max_side} px" if split.max_side else text


def _imagenet(checked: CheckedData) -> str:
    if checked.is_whole_imagenet:
        return "yes, the whole of it"
    whole = [name for name, split in checked.splits.items() if split.is_whole_imagenet]
    return f"only its {whole[0]} split is whole" if whole else "no, this is not the whole of it"

"""Opening a data set and checking it."""

import os
from dataclasses import dataclass
from pathlib import Path

from trainmark.data import diagnostics
from trainmark.data.formats.manifest import find_manifest
from trainmark.data.index import Index
from trainmark.data.indexing import load_index, with_random_access
from trainmark.data.inspection import Inspection, inspect_all, inspect_sample
from trainmark.data.layout import find_layout
from trainmark.data.names import TRAIN, VAL
from trainmark.data.progress import Progress, silent
from trainmark.spec.data_formats import FLAT, PARQUET
from trainmark.util.errors import CheckFailure, UsageError
from trainmark.util.messages import Diagnostic


class Split:
    """A checked split. `marker` is there while it is unfinished."""

    def __init__(
        self, name: str, index: Index, inspection: Inspection, train: Index | None, marker: Path | None
    ) -> None:
        self.name, self.index, self.inspection = name, index, inspection
        self.is_whole_imagenet = diagnostics.is_whole_imagenet(name, index)
        self.max_side = index.header.max_side or min(filter(None, inspection.marked_sides), default=None)
        # By name, the reason.
        self.bad_files = inspection.bad_shards | index.header.damage
        self.bad_files |= {index.describe(image): why for image, why in sorted(inspection.bad.items())}

        self.errors = [diagnostics.unfinished(marker)] if marker else []
        if unsorted := diagnostics.unsorted(index):
            self.errors.append(unsorted)
        if self.bad_files:
            self.errors.append(diagnostics.bad_images(self.bad_files))
        self.warnings = [] if unsorted else list(diagnostics.split_warnings(name, index, train))
        if self.max_side:
            self.warnings.append(diagnostics.resized(name, self.max_side))
        elif self.is_whole_imagenet and (shrunk := diagnostics.shrunk(name, index)):
            self.warnings.append(shrunk)
        if complaints := {index.describe(image): why for image, why in inspection.suspect.items()}:
            self.warnings.append(diagnostics.corrupt_data(complaints))

    def require_usable(self, skip_bad_images: bool, needs_labels: bool = True) -> None:
        for error in self.errors:
            if error.code == diagnostics.UNSORTED:
                if needs_labels:
                    raise UsageError(error.message)
            elif not (skip_bad_images and error.code == diagnostics.BAD_IMAGES):
                raise CheckFailure(error.message)
        if len(self.inspection.bad) == len(self.index):
            raise CheckFailure(f"No image in {self.index.header.root} can be used. {self.errors[-1].cause}")


@dataclass
class CheckedData:
    path: Path
    is_deep: bool
    splits: dict[str, Split]
    errors: list[Diagnostic]
    warnings: list[Diagnostic]
    unreadable: list[Diagnostic]  # the errors about a validation split that has no index
    missing: list[Diagnostic]  # the warnings about a split that only the manifest knows

    @property
    def main(self) -> Split:
        """The training split, or the only one."""
        return next(iter(self.splits.values()))

    @property
    def is_whole_imagenet(self) -> bool:
        return {name for name, split in self.splits.items() if split.is_whole_imagenet} == {TRAIN, VAL}


def real_path(text: str | Path) -> Path:
    """A link at the end is kept, since a link named `train` says more than its target's name."""
    path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (pathlib raises for ~nobody)
    if path.name == "..":
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent)) / path.name


def check_data(
    path: Path,
    progress: Progress = silent,
    deep: bool = False,
    rescan: bool = False,
    writes_cache: bool = True,
    unpacks: bool = True,
    scores: bool = False,
) -> CheckedData:
    """Loaders need `unpacks`. `scores` says that only the validation split will be used, if there is one."""
    splits: dict[str, Split] = {}
    unreadable, missing, train = [], [], None
    try:
        locations, markers = find_layout(path)
        if scores and VAL in locations and locations[VAL].format == PARQUET:
            locations = {VAL: locations[VAL]}  # it has its own labels, and a scan reads every image
        for name, location in locations.items():
            marker = markers.get(name)
            try:
                index = load_index(location, train.header if train else None, progress, rescan, writes_cache)
                index = with_random_access(index, progress) if unpacks and writes_cache else index
            except (UsageError, OSError) as error:
                if not splits:
                    raise CheckFailure(diagnostics.unfinished(marker).message) if marker else error from None
                cause = str(read_error(error) if isinstance(error, OSError) else error)
                unreadable.append(Diagnostic("unreadable_split", cause, "Repair or remove that split."))
            else:
                inspection = (inspect_all if deep else inspect_sample)(index, progress)
                splits[name] = Split(name, index, inspection, train, marker)
                train = index if index.header.format != FLAT else None
        first = next(iter(locations.values()))
        if path.is_dir() and first.shards and (manifest := find_manifest(first.root)):
            absent = [split for split in manifest.source_fingerprints if split not in locations]
            missing = [diagnostics.missing_split(str(first.root), split) for split in absent]
    except OSError as error:
        raise read_error(error) from error
    unreadable += [diagnostics.unfinished(marker) for name, marker in markers.items() if name not in splits]
    errors = [error for split in splits.values() for error in split.errors] + unreadable
    warnings = [warning for split in splits.values() for warning in split.warnings] + missing
    return CheckedData(path, deep, splits, errors, warnings, unreadable, missing)


def read_error(error: OSError) -> UsageError:
    return UsageError(
        f"Cannot read {error.filename or 'the data'}: {error.strerror or error}. "
        "Check its permissions, its disk and where it links to."
    )

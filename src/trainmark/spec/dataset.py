"""What a result records about its data."""

from dataclasses import dataclass, field

from trainmark.util.messages import Diagnostic

TOKENS = "tokens"
RESIZED = "resized"


@dataclass(frozen=True)
class DataCheck:
    """What the quick check found."""

    is_whole_imagenet: bool
    inspected_images: int
    bad_files: int
    warnings: list[Diagnostic]  # about the images that are trained on
    validation_images: int | None
    validation_findings: list[Diagnostic]


@dataclass(frozen=True)
class DataSet:
    kind: str  # synthetic, sample, folder or tokens
    path: str | None = None
    images: int | None = None
    classes: int | None = None
    size_bytes: int | None = None
    fingerprint: str | None = None
    format: str | None = None
    check: DataCheck | None = field(default=None, compare=False)
    # Of a file of token ids. The largest is that of a sample.
    tokens: int | None = None
    largest_token: int | None = None
    max_side: int | None = None  # in pixels, of images that `data convert --max-side` resized

    @property
    def compared_kind(self) -> str:
        """Resized images cost less to decode, so they are never the same work as full-size ones."""
        return RESIZED if self.max_side else self.kind


SYNTHETIC = DataSet("synthetic")

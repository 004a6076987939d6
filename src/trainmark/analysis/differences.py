"""What tells two cases apart."""

from dataclasses import dataclass

from trainmark.results.model import CaseResult
from trainmark.spec.dataset import TOKENS, DataSet
from trainmark.util.units import counted

TAG_PREFIX = "tag."
_FIELDS = (
    *("tool", "framework", "model", "image_size", "data", "device_type", "device_name"),
    *("nodes", "devices", "batch_size", "precision", "target"),
)


@dataclass(frozen=True)
class Change:
    name: str
    base: str | None
    new: str | None


def settings_of(case: CaseResult, with_global_batch: bool = False) -> dict[str, str]:
    """All that is known of how it ran, with the switches as its profile set them."""
    fields = {name: str(value) for name in _FIELDS if (value := getattr(case, name)) is not None}
    if case.images_per_step and (with_global_batch or not (case.devices and case.batch_size)):
        fields["global_batch"] = str(case.images_per_step)
    switches = case.spec.switches if case.spec else {}
    states = {name: "on" if on else "off" for name, on in switches.items()}
    return fields | _data_sets(case) | case.settings | states


def _data_sets(case: CaseResult) -> dict[str, str]:
    if not case.spec:
        return {}
    if (data := case.spec.data).kind == TOKENS:
        return {"data_set": f"{counted(data.tokens or 0, 'token')} with the fingerprint {data.fingerprint}"}
    training = case.spec.training
    sets = {"data_set": case.spec.data, "validation_set": training and training.validation}
    return {name: _contents(data) for name, data in sets.items() if data and data.kind == "folder"}


def _contents(data: DataSet) -> str:
    """What every format of the same images shares. The fingerprint also covers their names and order."""
    size = data.size_bytes or 0
    # TensorFlow's converter encodes 23 of ImageNet's images anew.
    is_imagenet = data.check and data.check.is_whole_imagenet
    amount = f"{float(f'{size / 1e9:.2g}'):g} GB" if is_imagenet else f"{size:,} bytes"
    contents = f"{counted(data.images or 0, 'image')} of {amount} in {counted(data.classes or 0, 'class')}"
    return f"{contents}, resized to at most {data.max_side} px" if data.max_side else contents


def environment_of(case: CaseResult) -> dict[str, str]:
    """With its tags."""
    transports = {
        " over ".join(filter(None, [rank.transport.library, rank.transport.network]))
        for run in case.successful_records
        for rank in run.ranks
        if rank.transport
    }
    transport = {"transport": ", ".join(sorted(transports))} if transports else {}
    return case.environment | transport | {TAG_PREFIX + key: value for key, value in case.tags.items()}


def changed_kernels(base: CaseResult, new: CaseResult) -> list[Change]:
    """By convolution pass. They are no settings, so that cases are neither paired nor pooled by them."""
    before, after = (case.spec.chosen_kernels if case.spec else {} for case in (base, new))
    return changes(before, after) if before.keys() == after.keys() else []


def changes(base: dict[str, str], new: dict[str, str]) -> list[Change]:
    return [
        Change(name, base.get(name), new.get(name)) for name in base | new if base.get(name) != new.get(name)
    ]

"""A case is one cell of a sweep. A job is one launch of a case, with nothing left to decide."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from trainmark.devices import DeviceKind, device_kind
from trainmark.spec.dataset import DataSet
from trainmark.spec.frameworks import FRAMEWORKS, runtime_name
from trainmark.spec.passes import DIRECT, convolution_passes
from trainmark.spec.recipe import Recipe, Training
from trainmark.spec.switches import DDP, FSDP, HSDP, unmet_needs
from trainmark.spec.tuning import Check, Tuning
from trainmark.util.files import hashable, stored_as
from trainmark.util.messages import msg
from trainmark.workloads.base import Family, PortableModel, Workload
from trainmark.workloads.external import ExternalModel
from trainmark.workloads.imagenet import CLASSES
from trainmark.workloads.registry import WORKLOADS

JOB_FILE = "job.json"
# Names a file through which a launch's ranks find each other.
RENDEZVOUS_VARIABLE = "TRAINMARK_RENDEZVOUS"
# Across hosts, it names a file with each rank's `host:port` instead.
ADDRESSES_VARIABLE = "TRAINMARK_ADDRESSES"

# A job's purposes.
MEASURE = "measure"
FIT = "fit"  # a trial of the batch search
CHECK = "check"  # of the fast paths
TRAIN = "train"
EVALUATE = "evaluate"
ALL_REDUCE = "all_reduce"  # of the size of ResNet-50's gradient, without training
HARDWARE_TEST = "hardware_test"  # of an acceptance
# The stages of a diagnosis that time a part alone, and its run under a profiler.
MULTIPLY, LOAD, REDUCE_GRADIENTS, TRACE = "multiply", "load", "reduce_gradients", "trace"

UNKNOWN_CLASS = -1


class Window(NamedTuple):
    warmup: int
    steps: int
    min_seconds: float


@dataclass(frozen=True)
class Case:
    framework: str
    model: str
    workload_fingerprint: str
    recipe: Recipe
    data: DataSet
    image_size: int  # 0 for a model that takes no images
    device_type: str  # cpu, gpu or ascend
    nodes: int
    devices: int  # in total
    cores_per_device: int
    batch_size: int | None  # per device; None asks for the largest that fits
    precision: str
    requested_precision: str = field(compare=False)
    loss_scale_mode: str | None  # dynamic or static; None unless fp16
    loss_scale: float | None  # the static scale, or the dynamic one's first value
    profile: str
    switch_overrides: dict[str, bool]
    switches: dict[str, bool]
    loader: str | None  # None for synthetic data
    decoder: str | None
    skip_bad_images: bool
    workers: int
    prefetch: int
    warmup: int
    # The window has at least this many steps, and lasts at least this long.
    steps: int
    min_seconds: float
    memory_budget_bytes: int | None  # None leaves it to the memory that is free at launch
    seed: int
    classes: int = CLASSES  # the network's outputs
    training: Training | None = None
    python: str | None = None  # the framework's interpreter; None is the one that runs trainmark
    options: dict[str, str] = field(default_factory=dict)  # of `switches.OPTIONS`
    # With `direct_convolutions`, the kernel of each convolution pass. None leaves each its default.
    kernels: dict[str, str] | None = None
    tuning: Tuning | None = field(default=None, compare=False)  # None where nothing needed a check
    external: ExternalModel | None = None  # for a model that is not built in
    # Only models that take no images have these.
    sequence_length: int | None = None
    sharding: str | None = None
    activation_checkpointing: bool | None = None
    accumulation_steps: int | None = None

    @property
    def runtime(self) -> str:
        return runtime_name(self.framework, self.python)

    @property
    def device_kind(self) -> DeviceKind:
        return device_kind(self.device_type)

    @property
    def devices_per_host(self) -> int:
        return self.devices // self.nodes

    def ranks_on(self, node: int) -> range:
        return range(node * self.devices_per_host, (node + 1) * self.devices_per_host)

    @property
    def compiles(self) -> bool:
        known = FRAMEWORKS.get(self.framework)  # a later release's result may name another
        # oneDNN needs PaddlePaddle's compiler, and a GPU's fused kernels need Triton's.
        asked = ("compile", "onednn", "cuda_graphs", *["fused_norm"] * self.device_kind.is_cuda)
        return any(map(self.switches.get, asked)) or bool(known and known.always_compiles)

    @property
    def compile_steps(self) -> int:
        """After this many updates, all is compiled and any CUDA graph has been captured and replayed."""
        return 3 if self.switches.get("compile") or self.switches.get("cuda_graphs") else 1

    @property
    def workload(self) -> Workload:
        return (self.external or WORKLOADS[self.model]).with_classes(self.classes)

    @property
    def portable_model(self) -> PortableModel:
        """The workload, for code that the planner gives no other kind."""
        workload = self.workload
        assert isinstance(workload, PortableModel)
        return workload

    @property
    def family(self) -> Family:
        return (self.external or WORKLOADS[self.model]).family

    @property
    def size(self) -> int:
        """Of a sample, in pixels or in tokens."""
        return self.sequence_length or self.image_size

    @property
    def batches_per_step(self) -> int:
        """A benchmark's step is a whole update."""
        return self.accumulation_steps or 1

    @property
    def shards(self) -> int:
        """Over how many devices one copy of the weights is spread."""
        return {FSDP: self.devices, HSDP: self.devices_per_host}.get(self.sharding or DDP, 1)

    @property
    def decayed_parameters(self) -> set[str]:
        return {
            each.name for each in self.portable_model.parameters() if each.role in self.recipe.decayed_roles
        }

    @property
    def purpose(self) -> str:
        return TRAIN if self.training else MEASURE

    @property
    def chosen_kernels(self) -> dict[str, str]:
        if not self.switches.get(DIRECT):
            return {}
        passes = convolution_passes(self.workload, self.image_size)
        return self.kernels or {each.name: each.default_kernel(self.switches) for each in passes}

    def switched(self, changes: dict[str, bool]) -> "Case":
        """Switches that then lack what they need go off."""
        states = {name: changes.get(name, on) for name, on in self.switches.items()}
        for name in states:
            states[name] &= not unmet_needs(name, states, self.device_type, self.precision)
        return replace(self, switches=states)

    def resume_identity(self) -> "Case":
        """What must be equal for a resume. Training may change its loader's settings, or its data's path."""
        if not self.training:
            return self
        training = replace(self.training, validation=replace(self.training.validation, path=None))
        relaxed = replace(self, skip_bad_images=False, memory_budget_bytes=None, workers=0, prefetch=0)
        return replace(relaxed, data=replace(self.data, path=None), training=training)

    def scales_with(self, other: "Case") -> bool:
        """Whether the two differ only in their devices, and in the fast paths that were chosen for those."""
        return self._without_devices() == other._without_devices()

    def scaling_key(self) -> Hashable:
        """Equal for the cases that scale with each other."""
        return hashable(self._without_devices())

    def _without_devices(self) -> "Case":
        return replace(self, switches={}, kernels=None, nodes=0, devices=0)


@dataclass(frozen=True)
class Validation:
    index_path: str
    fingerprint: str
    images: int
    outputs: list[int]  # for each label, the network's output or UNKNOWN_CLASS


@dataclass(frozen=True)
class GivenWeights:
    path: str  # of safetensors
    classifier_rows: list[int] | None  # for each output, its row in the file; None starts the classifier anew


@dataclass(frozen=True)
class Checkpointing:
    """Where a training run keeps its checkpoints, and which one this launch starts from."""

    folder: str
    interval_s: float
    resume_from: str | None
    resume_step: int
    damaged_checkpoints: list[str]  # those that were skipped
    damaged_files: list[str] = field(default_factory=list)  # the others, each with what was done about it
    run_epochs: int | None = None  # this launch stops after so many
    keep_epochs: int = 0  # how many of the last epochs' weights stay


@dataclass(frozen=True)
class JobHost:
    name: str
    # What its ranks talk over.
    interface: str
    address: str
    first_device: int | None = None  # its index among all of the command's, where a job has only some hosts


@dataclass(frozen=True)
class HardwareTest:
    name: str  # of a module in `backends.pytorch.hardware_tests`
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Job:
    case: Case
    case_index: int
    purpose: str
    batch_size: int
    # For each rank, its physical cores, each as the logical CPUs on it.
    cores: list[list[list[int]]]
    index_path: str | None
    # Where this launch starts in the shuffled data, so that it reads what earlier ones did not.
    data_offset: int
    memory_budget_bytes: int
    hang_timeout_s: float | None
    repeat: int = 0  # of a training case, each with the next seed
    validation: Validation | None = None
    weights: GivenWeights | None = None
    checkpointing: Checkpointing | None = field(default=None, metadata=stored_as("keeping"))
    hosts: list[JobHost] = field(default_factory=list)  # empty where the harness starts the ranks itself
    memory_nodes: list[int | None] = field(default_factory=list)  # for each rank
    require_rdma: bool = False
    traced_rank: int | None = None
    check: Check | None = None
    test: HardwareTest | None = None

    @property
    def seed(self) -> int:
        return self.case.seed + self.repeat

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.case.devices * self.case.batches_per_step

    @property
    def optimizer_batch(self) -> int:
        return self.case.training.optimizer_batch_size if self.case.training else self.global_batch

    @property
    def accumulation(self) -> int:
        return self.optimizer_batch // self.global_batch

    @property
    def steps_per_epoch(self) -> int:
        """The optimiser's. What is left of an epoch's shuffled images is dropped."""
        return (self.case.data.images or 0) // self.optimizer_batch

    def learning_rate(self, step: int) -> float:
        assert self.case.training is not None
        peak = self.case.recipe.learning_rate(self.optimizer_batch)
        return self.case.training.schedule.learning_rate(peak, step, self.steps_per_epoch)

    @property
    def window(self) -> Window:
        case = self.case
        if self.purpose == FIT:
            # Memory peaks once the allocator has settled, and CUDA graphs are recorded.
            return Window(warmup=case.compile_steps, steps=2, min_seconds=0)
        if self.purpose == TRACE:
            return Window(case.warmup, steps=3, min_seconds=0)
        return Window(case.warmup, case.steps, case.min_seconds)

    def cpus(self, rank: int) -> list[int]:
        return sorted(cpu for core in self.cores[rank] for cpu in core)

    def host_of(self, rank: int) -> str | None:
        return self.hosts[rank // self.case.devices_per_host].name if self.hosts else None

    def name_rank(self, rank: int) -> str:
        return msg("{} on {}", rank, self.host_of(rank)) if self.hosts else str(rank)

"""Every setting, declared once, as a field of `Settings`.

Flags, suite files, recipe files and Python keywords all fill it. It is light to import, as `--help` needs it.
"""

# ruff: noqa: RUF009 (each of these calls returns a `dataclasses.field`)

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar, cast

from trainmark.config import pod_values, values
from trainmark.config.values import number_from, on_or_off, one_of, positive_number, whole_number
from trainmark.devices import DEVICE_KINDS
from trainmark.spec.cluster import LAUNCHERS
from trainmark.spec.frameworks import FRAMEWORKS, REFERENCE
from trainmark.spec.loaders import LOADERS
from trainmark.spec.switches import SHARDINGS, SWITCHES, flag_of
from trainmark.util.errors import UsageError
from trainmark.util.files import to_json
from trainmark.workloads.base import Role
from trainmark.workloads.external import HF, Origin
from trainmark.workloads.registry import WORKLOADS, model_name

T = TypeVar("T")
# By setting, the values to sweep.
Axes = dict[str, list[Any]]

DATA_KEYWORDS = ("sample", "synthetic")
NAMED_RECIPES = ("nvidia-50", "nvidia-90", "nvidia-250", "mlperf", "small")
PATH_SETTINGS = ("data", "val_data", "recipe", "weights", "python", "hostfile", "job_patch")
PRECISIONS = ("fp32", "tf32", "bf16", "fp16", "amp")
_ROLES = tuple(role.value for role in Role)
_LOGS = ("tensorboard", "dll", "ai-rank", "mlperf")


@dataclass(frozen=True)
class Setting:
    """How one setting is read and described."""

    name: str
    read: Callable[[str], Any]
    placeholder: str
    description: str
    is_axis: bool = True  # several values are a sweep
    is_list: bool = False  # several values are one value
    is_text: bool = False  # commas do not separate values
    is_repeated: bool = False  # its flag is given once for each value, which may hold commas
    group: str = ""  # its heading in --help
    commands: frozenset[str] = frozenset()  # of bench, train, eval and diagnose, those that take it

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    def parse(self, texts: list[str], source: str) -> list[Any]:
        """Each text may list several values, with commas between them."""
        texts = [" ".join(texts)] if self.is_text else texts
        words = [word for text in texts for word in self._split(text)]
        if not words:
            raise UsageError(f"{source} has no value. Give {self.placeholder}.")
        if len(words) > 1 and not (self.is_axis or self.is_list):
            raise UsageError(f"{source} takes one value, and has {len(words)}. Give one, without commas.")
        parsed = []
        for word in words:
            try:
                parsed.append(self.read(word))
            except ValueError as error:
                raise UsageError(f"{source} cannot be {word[:60]!r}. {error}") from None
        return [tuple(dict.fromkeys(parsed))] if self.is_list else list(dict.fromkeys(parsed))

    def _split(self, text: str) -> list[str]:
        if self.is_text or self.is_repeated:
            return [text] if text.strip() else []
        path = model_path(text) if self.name == "model" else text if self.name in PATH_SETTINGS else None
        if path and is_path(path):  # whose name may hold a comma
            return [text]
        return [word.strip() for word in text.split(",") if word.strip()]


def is_path(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111 (pathlib raises for odd names)


def model_path(model: str) -> str | None:
    """The part of a model's name that is a file, or may be a folder."""
    origin = Origin.of(model)
    return origin.name if origin.place == HF else origin.place if origin.is_file else None


def _data(text: str) -> str:
    return text.lower() if text.lower() in DATA_KEYWORDS else values.path(text)


@dataclass(frozen=True)
class _Group:
    """Declares the settings under one heading of --help. `also` names further commands that take one."""

    title: str
    commands: str
    is_axis: bool = True

    def __call__(
        self, read: Callable[[str], T], placeholder: str, description: str, also: str = "", **form: bool
    ) -> T | None:
        how = {"read": read, "placeholder": placeholder, "description": description, "is_axis": self.is_axis}
        where = {"group": self.title, "commands": frozenset(f"{self.commands} {also}".split())}
        return field(default=None, metadata=how | where | form)

    def choice(self, choices: tuple[str, ...], description: str, also: str = "") -> str | None:
        return self(one_of(choices), "|".join(choices), description, also)

    def switch(self, description: str, also: str = "", **form: bool) -> bool | None:
        return self(on_or_off, "on|off", description, also, **form)

    def several(
        self, read: Callable[[str], T], placeholder: str, description: str, also: str = ""
    ) -> tuple[T, ...] | None:
        return cast(tuple[T, ...], self(read, placeholder, description, also, is_list=True))

    def text(self, placeholder: str, description: str) -> str | None:
        return self(values.path, placeholder, description, is_text=True)


_CASE = _Group("what to measure", "bench train diagnose")
_LANGUAGE = _Group("for language models and other tasks", "bench diagnose")
# All cases of a sweep share these, except the topology.
_HOSTS = _Group("several hosts", "bench train diagnose eval", is_axis=False)
_RDMA = _Group(_HOSTS.title, "bench train diagnose", is_axis=False)
_PODS = _Group("for --launcher kubernetes", _HOSTS.commands, is_axis=False)
_WINDOW = _Group("how long", "bench diagnose")
_LIMITS = _Group("limits", "bench train", is_axis=False)
_RESULT = _Group("the result", "bench train diagnose", is_axis=False)
_LOADER = _Group("loader", "bench train diagnose")
_SWITCHES = _Group("switches (the profile sets them; each can be set alone)", "bench train diagnose")
_OPTIONS = _Group("for one framework", "bench train diagnose")
_TRAINING = _Group("training", "train")
_RECIPE = _Group(
    "the recipe (each overrides its file, or nvidia-90 in a benchmark, and is recorded)", "train"
)
RECIPE_GROUP, TRAINING_GROUP = _RECIPE.title, _TRAINING.title
_EPOCHS, _EPOCHS_OR_ZERO = (whole_number(lowest, values.MAX_EPOCHS) for lowest in (1, 0))


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    """What the user asks for one case. None means not given: the planner then chooses.

    A field's name is its flag, its key in a suite file and its Python keyword. In a sweep, earlier fields
    vary more slowly.
    """

    data: str | None = _CASE(
        _data,
        "PATH|sample|synthetic",
        "class folders, shards or a file of token ids; generated JPEGs (the default for images); "
        "or one batch that stays on the device",
    )
    devices: int | None = _CASE(
        whole_number(1, 1024), "N", "how many train, on each host (default: 1, and all GPUs)", "eval"
    )
    precision: str | None = _CASE.choice(
        PRECISIONS, "amp picks bf16 or fp16 (default: amp on a GPU, fp32 on a CPU)", "eval"
    )
    batch_size: int | values.Largest | None = _CASE(
        values.batch_size, "N|max", "per device; max finds the largest that fits", "eval"
    )
    profile: str | None = _CASE.choice(
        ("tuned", "stock"), "our fastest way (the default), or the framework as it comes", "eval"
    )
    framework: str | None = _CASE.choice(tuple(FRAMEWORKS), "the framework that trains", "eval")
    python: str | None = _CASE(
        values.path,
        "PATH",
        "the framework's interpreter or environment (default: that of trainmark setup, or our own)",
        "eval",
    )
    device_type: str | None = _CASE.choice(
        tuple(DEVICE_KINDS), "default: the accelerator, where there is one", "eval"
    )
    cores_per_device: int | None = _CASE(
        whole_number(1, 4096), "N", "default: the cores / the largest device count", "eval"
    )
    loss_scale: float | values.Dynamic | None = _CASE(
        values.loss_scale, "dynamic|N", "for fp16; a number is static (default: dynamic)"
    )
    image_size: int | None = _CASE(
        whole_number(8, 4096), "PX", "the side of the crop (default: the model's)", "eval"
    )
    model: str | None = _CASE(
        model_name,
        "NAME",
        f"{', '.join(WORKLOADS)}, torchvision:NAME, timm:NAME, hf:NAME_OR_FOLDER, FILE.py:FUNCTION or "
        "package.module:FUNCTION (default: resnet50)",
        "eval",
    )
    learning_rate: float | None = _CASE(
        positive_number, "RATE", "per 256 images of all devices (default: 0.032), or AdamW's (3e-4)"
    )
    seed: int | None = _CASE(
        whole_number(0, 2**32 - 1), "N", "of the weights and the data order (default: 0)"
    )

    sequence_length: int | None = _LANGUAGE(whole_number(2, 2**20), "T", "in tokens (default: the model's)")
    sharding: str | None = _LANGUAGE.choice(
        SHARDINGS,
        "whole weights on each device (the default), or shards over all devices, or each host's",
    )
    activation_checkpointing: bool | None = _LANGUAGE.switch("recompute each block in the backward pass")
    accumulation_steps: int | None = _LANGUAGE(whole_number(1, 4096), "N", "batches for each update")

    topology: values.Topology | None = _HOSTS(
        values.topology, "1n1g,4n8g", "hosts, and devices on each; in place of --devices", is_axis=True
    )
    hosts: str | None = _HOSTS.text("A,B|node[01-04]", "where to train; a case of n hosts takes the first n")
    hostfile: str | None = _HOSTS(values.path, "FILE", "the hosts, as mpirun reads them")
    launcher: str | None = _HOSTS.choice(LAUNCHERS, "default: ssh, or slurm in an allocation")
    launcher_options: str | None = _HOSTS.text(
        "WORDS", "for ssh, mpirun, srun, sbatch or kubectl, as in --launcher-options='-p gpu'"
    )
    nodes: int | None = _HOSTS(whole_number(1, 4096), "N", "how many hosts (default: all)")
    node_rank: int | None = _HOSTS(whole_number(0, 4095), "R", "this host's number, where others start each")
    master_addr: str | None = _HOSTS(
        values.host_name, "HOST", "where hosts call the harness; that of node rank 0"
    )
    port: int | None = _HOSTS(
        whole_number(1, 65_000), "P", "the harness's, with the ranks' after it (default: any)"
    )
    interface: str | None = _HOSTS(
        values.path, "NAME", "that the ranks talk over (default: the fastest shared one)"
    )
    container: str | None = _HOSTS.text("PREFIX", "a command that runs its arguments in a container")
    host_python: str | None = _HOSTS.text(
        "PATH", "on the hosts (default: our own path, or python3 in a container)"
    )
    host_timeout: float | None = _HOSTS(
        values.host_timeout, "TIME", "of silence, after which a host is lost (default: 20 s)"
    )
    require_rdma: bool | None = _RDMA.switch("fail if the gradients would cross on sockets")
    preflight: bool | None = _HOSTS.switch("off runs despite busy devices or missing RDMA")
    detach: bool | None = _HOSTS.switch("submit the whole command to Slurm, and return")

    image: str | None = _PODS(pod_values.image, "IMAGE", "of the pods, with Python and the framework")
    image_pull_secrets: tuple[str, ...] | None = _PODS.several(
        pod_values.name, "NAME,...", "for a private registry"
    )
    kube_context: str | None = _PODS.text("NAME", "default: kubectl's current one")
    namespace: str | None = _PODS(pod_values.name, "NAME", "default: the context's")
    node_selector: tuple[str, ...] | None = _PODS.several(
        pod_values.label, "KEY=VALUE,...", "the nodes' labels; --hosts takes their names"
    )
    tolerations: tuple[str, ...] | None = _PODS.several(
        pod_values.toleration, "KEY[=VALUE][:EFFECT],...", "of taints, besides the GPUs' own"
    )
    pod_gpus: str | None = _PODS(
        pod_values.gpus, "N|RESOURCE[=N]", "in each pod (default: the sweep's devices, of nvidia.com/gpu)"
    )
    pod_resources: tuple[str, ...] | None = _PODS.several(
        pod_values.resource, "NAME=AMOUNT,...", "of each pod, such as rdma/hca=1,memory=512Gi"
    )
    pod_capabilities: tuple[str, ...] | None = _PODS.several(
        pod_values.capability, "NAME,...|none", "default: IPC_LOCK with RDMA, to lock memory"
    )
    shm_size: int | None = _PODS(values.size, "SIZE", "of each pod's /dev/shm (default: 16GiB)")
    volumes: tuple[str, ...] | None = _PODS.several(
        pod_values.volume, "SOURCE:PATH[:rw],...", "a claim or a node's folder, such as imagenet:/data"
    )
    host_network: bool | None = _PODS.switch("the pods use their nodes' network")
    job_patch: str | None = _PODS(values.path, "FILE", "YAML to merge into the Job, for anything else")
    pending_timeout: float | None = _PODS(values.duration, "TIME", "for a pod to start (default: 15m)")

    warmup: int | None = _WINDOW(
        whole_number(0, 1_000_000),
        "W",
        "untimed steps before the window (default: prefetch + 1; + 26 on a GPU)",
    )
    steps: int | None = _WINDOW(
        values.window_steps, "N", "steps to time (default: 20 s on a CPU, 30 s on a GPU)"
    )
    duration: float | None = _WINDOW(
        values.duration, "TIME", "a soak test: time at least this long, such as 90, 10m or 8h"
    )
    repeats: int | None = _WINDOW(
        whole_number(1, 1000), "R", "launches per case (default: 5; 1 for a soak)", "train", is_axis=False
    )

    min_rate: float | None = _LIMITS(positive_number, "RATE", "exit 1 if a case's total samples/s is lower")
    min_efficiency: float | None = _LIMITS(
        values.share, "SHARE", "exit 1 if scaling is worse, such as 0.9 or 90%"
    )
    memory_budget: int | None = _LIMITS(
        values.size,
        "SIZE",
        "for all ranks on a CPU (default: 80% of what is free)",
        "diagnose eval",
        is_axis=True,
    )
    hang_timeout: float | None = _LIMITS(
        values.duration, "TIME", "without progress (default: 30 s or ten steps)", "diagnose eval"
    )

    tag: tuple[str, ...] | None = cast(
        tuple[str, ...],
        _RESULT(
            values.tag,
            "KEY=VALUE",
            "stored with it, such as commit=1a2b3c; repeat the flag for more",
            is_list=True,
            is_repeated=True,
        ),
    )

    loader: str | None = _LOADER.choice(
        LOADERS, "ours (the default), the framework's own, NVIDIA DALI or nvJPEG"
    )
    workers: int | None = _LOADER(whole_number(1, 1024), "N", "decoding processes per device", "eval")
    prefetch: int | None = _LOADER(
        whole_number(1, 64), "N", "batches decoded ahead (default: 2; 4 for a GPU)"
    )
    decoder: str | None = _LOADER.choice(
        ("simplejpeg", "pillow"), "of our loader (default: the first that is installed)"
    )
    skip_bad_images: bool | None = _LOADER.switch(
        "go on past a bad image, and count it", "eval", is_axis=False
    )

    # Each entry of `spec.switches.SWITCHES` is a setting, and is kept here under its name.
    switches: Mapping[str, bool] = field(default_factory=dict)

    intra_op_threads: int | None = _OPTIONS(
        whole_number(1, 4096), "N", "TensorFlow: threads within an operation"
    )
    inter_op_threads: int | None = _OPTIONS(whole_number(1, 4096), "N", "TensorFlow: operations at a time")
    jit_level: str | None = _OPTIONS(
        lambda text: one_of(("o0", "o1", "o2"))(text).upper(),
        "O0|O1|O2",
        "MindSpore: how far the graph is optimised (default: O0; tuned on Ascend, O2)",
    )

    recipe: str | None = _TRAINING(
        values.path, "NAME|FILE", f"{', '.join(NAMED_RECIPES)} (default: nvidia-90, or small for a small set)"
    )
    val_data: str | None = _TRAINING(_data, "PATH", "the validation images, if --data has none")
    weights: str | None = _TRAINING(
        values.path, "FILE|hf:NAME", "start from these; there is then no time to train"
    )
    checkpoint_interval: float | None = _TRAINING(
        values.duration, "TIME", "besides each epoch's (default: 10m)", is_axis=False
    )
    run_epochs: int | None = _TRAINING(_EPOCHS, "N", "stop after N more epochs, to be resumed", is_axis=False)
    keep_epochs: int | None = _TRAINING(
        values.kept_epochs, "N|all", "keep the last N epochs' weights too", is_axis=False
    )
    logs: tuple[str, ...] | None = _TRAINING.several(
        one_of(_LOGS), "KIND,...", f"also write: {', '.join(_LOGS)}"
    )

    target: float | None = _RECIPE(values.target, "PERCENT", "the top-1 accuracy whose time is reported")
    stop_at_target: bool | None = _RECIPE.switch("stop there, or run all the epochs")
    epochs: int | None = _RECIPE(_EPOCHS, "N", "the learning-rate schedule is scaled to fit them")
    eval_period: int | None = _RECIPE(_EPOCHS, "N", "evaluate every N epochs, and after the last")
    eval_offset: int | None = _RECIPE(
        _EPOCHS_OR_ZERO, "N", "with a period of 4, 2 evaluates after epochs 3, 7, ..."
    )
    early_stopping_patience: int | None = _RECIPE(
        _EPOCHS_OR_ZERO, "N", "end after N evaluations without a new best"
    )
    optimizer_batch_size: int | None = _RECIPE(
        whole_number(1, 2**24), "N", "images in a step, by gradient accumulation"
    )
    optimizer: str | None = _RECIPE.choice(("sgd", "nesterov", "lars"), "each with momentum", "bench")
    momentum: float | None = _RECIPE(number_from(0, 0.9999), "M", "the momentum factor", "bench")
    weight_decay: float | None = _RECIPE(number_from(0, 1), "D", "L2: added to the gradient", "bench")
    decayed_roles: tuple[str, ...] | None = _RECIPE.several(
        one_of(_ROLES), "ROLE,...", f"of: {', '.join(_ROLES)}", "bench"
    )
    trust_coefficient: float | None = _RECIPE(positive_number, "C", "for lars")
    schedule: str | None = _RECIPE.choice(
        ("cosine", "linear", "polynomial", "step"), "how the learning rate decays after the warm-up"
    )
    warmup_epochs: int | None = _RECIPE(whole_number(0, 10_000), "N", "of the learning rate's warm-up")
    rate_changes: str | None = _RECIPE.choice(("epoch", "step"), "how often the learning rate is updated")
    end_rate: float | None = _RECIPE(number_from(0, 1000), "RATE", "the final learning rate")
    polynomial_power: float | None = _RECIPE(number_from(0.01, 100), "P", "for polynomial")
    step_epochs: tuple[int, ...] | None = _RECIPE.several(
        whole_number(1, 10_000), "N,...", "for step: the learning rate falls tenfold after each"
    )
    initialisation: str | None = _RECIPE.choice(("fan-in", "fan-out"), "of the convolutions", "bench")
    last_norm_scale: float | None = _RECIPE(
        number_from(0, 10), "S", "the initial value of each block's last BatchNorm scale"
    )
    label_smoothing: float | None = _RECIPE(number_from(0, 1), "S", "the share that all classes get", "bench")
    mixup: float | None = _RECIPE(number_from(0, 100), "ALPHA", "of the Beta distribution; 0 is none")
    smallest_crop: float | None = _RECIPE(number_from(0.001, 1), "SHARE", "of an image's area")

    # These two have no flag.
    from_train_command: bool = False  # it trains even if it names no recipe
    slots: int | None = None  # the fewest that the list of hosts gives any host

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Settings":
        """From values by setting, as `given` returns them."""
        switches = {each.name: given[each.name] for each in SWITCHES if given.get(each.name) is not None}
        others = {name: value for name, value in given.items() if name not in _SWITCH_NAMES}
        return cls(**others, switches=switches)

    def given(self) -> dict[str, Any]:
        """The values by setting, for code that treats all settings alike."""
        every = {name: self.switches.get(name, getattr(self, name, None)) for name in SETTINGS}
        return {name: value for name, value in every.items() if value is not None}

    def given_for(self, record: type) -> dict[str, Any]:
        """The given values for a stored record's fields of the same names. Records hold lists, not tuples."""
        names = {each.name for each in fields(record)}
        return {name: to_json(value) for name, value in self.given().items() if name in names}

    def __repr__(self) -> str:
        return f"Settings.of({self.given()})"

    def __or__(self, other: "Settings") -> "Settings":
        """As with dictionaries, what the right side gives wins."""
        trains = self.from_train_command or other.from_train_command
        merged = Settings.of(self.given() | other.given())
        return replace(merged, from_train_command=trains, slots=other.slots or self.slots)

    def without(self, *names: str) -> "Settings":
        kept = Settings.of(self.given() | dict.fromkeys(names))
        return replace(kept, from_train_command=self.from_train_command, slots=self.slots)

    @property
    def trains(self) -> bool:
        return self.from_train_command or self.recipe is not None

    @property
    def tags(self) -> dict[str, str]:
        """A key's last value holds."""
        return dict(each.split("=", 1) for each in self.tag or ())

    @property
    def framework_or_default(self) -> str:
        return self.framework or REFERENCE

    @property
    def data_or_default(self) -> str:
        return "sample" if self.data is None else self.data

    @property
    def runtime(self) -> tuple[str, str | None]:
        """The framework and its interpreter."""
        return self.framework_or_default, self.python

    @property
    def node_count(self) -> int:
        return self.topology.nodes if self.topology else self.nodes or 1

    @property
    def total_devices(self) -> int:
        return self.node_count * (self.devices or 1)


def _declared_settings() -> dict[str, Setting]:
    declared: dict[str, Mapping[str, Any]] = {}
    for each in fields(Settings):
        if each.name == "switches":
            switches: dict[str, Any] = {one.name: _SWITCHES.switch(one.description) for one in SWITCHES}
            declared |= {name: switch.metadata for name, switch in switches.items()}
        elif each.metadata:
            declared[each.name] = each.metadata
    return {name: Setting(name, **metadata) for name, metadata in declared.items()}


def _names_in(*groups: _Group, command: str | None = None) -> tuple[str, ...]:
    titles = [group.title for group in groups]
    return tuple(each.name for each in settings_of(command) if each.group in titles)


def settings_of(command: str | None) -> list[Setting]:
    """Those that a command takes. None asks for all."""
    return [each for each in SETTINGS.values() if command is None or command in each.commands]


SETTINGS = _declared_settings()
# Of doctor and accept. It judges, and is no part of a case.
TOLERANCE = Setting(
    "tolerance",
    lambda text: number_from(0.01, 0.99)(str(values.share(text))),
    "SHARE",
    "how much slower than the others a host or a device may be",
    is_axis=False,
)
_SWITCH_NAMES = frozenset(_names_in(_SWITCHES))
POD_SETTINGS = _names_in(_PODS)
CLUSTER_SETTINGS = tuple(name for name in _names_in(_HOSTS, _PODS) if name != "topology")
TASK_SETTINGS = _names_in(_LANGUAGE)
# AdamW takes the momentum as its first beta, and the weight decay.
IMAGE_SETTINGS = frozenset(["image_size", *_names_in(_LOADER, _RECIPE)]) - {"momentum", "weight_decay"}
WINDOW_SETTINGS = frozenset(["warmup", "steps", "duration"])
TRAINING_SETTINGS = frozenset(_names_in(_TRAINING, _RECIPE))
RECIPE_SETTINGS = frozenset(["batch_size", "image_size", "learning_rate", *_names_in(_RECIPE)])
# Those of a recipe that a benchmark's steps can follow too.
STEP_SETTINGS = _names_in(_RECIPE, command="bench")
RECIPE_ONLY_SETTINGS = tuple(name for name in _names_in(_RECIPE) if name not in STEP_SETTINGS)

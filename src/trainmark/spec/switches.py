"""What the `tuned` profile turns on. No switch changes the mathematics."""

from dataclasses import dataclass

from trainmark.spec.errors import UsageError


@dataclass(frozen=True)
class Switch:
    name: str
    description: str
    available_on: tuple[str, ...]
    tuned_on: tuple[str, ...]


_CPU, _GPU, _BOTH = ("cpu",), ("gpu",), ("cpu", "gpu")

SWITCHES = (
    Switch("channels_last", "keep activations and weights in NHWC order", _BOTH, _BOTH),
    Switch("fused_optimizer", "update all weights in one pass", _BOTH, _BOTH),
    Switch("bucket_views", "all-reduce gradients in place, without a copy", _BOTH, _BOTH),
    Switch("keep_pages", "keep freed memory for the next step", _CPU, _CPU),
    Switch("pin_threads", "hold each compute thread on its own core", _CPU, _CPU),
    Switch("matmul_gradients", "compute weight gradients as matrix products", _CPU, _CPU),
    Switch("compile", "compile the step with torch.compile", _BOTH, _GPU),
    Switch("cuda_graphs", "replay the compiled step as CUDA graphs", _GPU, _GPU),
    Switch("cudnn_autotune", "let cuDNN time its kernels and pick the fastest", _GPU, _GPU),
    Switch("async_copy", "copy batches from pinned memory on a side stream", _GPU, _GPU),
)


def resolve_switches(
    profile: str,
    device_type: str,
    devices: int,
    precision: str,
    cpu_kernels: str | None,
    overrides: dict[str, bool],
) -> dict[str, bool]:
    """The state of every switch that exists on this kind of device."""
    states = {}
    for switch in SWITCHES:
        if device_type in switch.available_on:
            default = profile == "tuned" and device_type in switch.tuned_on
            states[switch.name] = overrides.get(switch.name, default)
        elif overrides.get(switch.name):
            raise UsageError(
                f"The switch {switch.name} does not exist on a {device_type.upper()}. Remove it."
            )
    if device_type == "gpu" and "cuda_graphs" not in overrides:
        states["cuda_graphs"] &= states["compile"] and devices == 1
    if states.get("cuda_graphs") and not states["compile"]:
        raise UsageError("CUDA graphs need the compiled step. Add --compile on.")
    if states.get("matmul_gradients"):
        is_possible = precision == "fp32" and states["channels_last"]
        if "matmul_gradients" not in overrides:
            states["matmul_gradients"] = is_possible and cpu_kernels == "AVX2" and not states["compile"]
        elif not is_possible:
            raise UsageError("--matmul-gradients needs --precision fp32 and --channels-last on. Remove it.")
    return states

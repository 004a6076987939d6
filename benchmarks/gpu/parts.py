"""The parts, most valuable first. Each stands alone, and only `tests` lets processes share the GPU."""

import collections
import importlib.util
import math
import re
import time

from runner import HERE, Runner

H100_TARGET = 5500
H100_MFU_TARGET = 0.45  # of llama-1b
# What `tuned` is set beside. The two that hold all the scores or logits need a smaller batch.
_LLAMA_CHANGES = [
    "--compile=off",
    "--activation-checkpointing=on",
    "--chunked-loss=off --batch-size=4",
    "--profile=stock --batch-size=1",
]
# The step's switches. They are turned on one after another, each after those that it needs.
_SWITCHES = {
    "gpu": ["channels-last", "cudnn-autotune", "fused-optimizer", "padded-stem", "fused-norm", "cuda-graphs"],
    "cpu": ["channels-last", "keep-pages"],
}
_LOADERS = {
    "gpu": [
        "--loader=nvjpeg",
        "--loader=dali-gpu",
        "--loader=trainmark",
        "--loader=trainmark --pinned-buffers=off",
        "--loader=trainmark --pinned-buffers=off --async-copy=off",
        "--loader=framework",
    ],
    "cpu": ["--loader=trainmark", "--loader=framework"],
}
_HEADLINE_STEPS = 4  # times as many as the other runs have
_NOISE = 0.05  # a smaller whole gain has no shares
_OTHER_FRAMEWORKS = "tensorflow or horovod or jax or paddle or mindspore"
_FILLS_THE_GPU = "running_out_of_gpu_memory"
_SHARED_TESTS_TIME = 0.85  # of the part's


def throughput(runner: Runner) -> None:
    steps = f"--steps={_HEADLINE_STEPS * runner.sizes['steps']}"
    if jpegs := _measure(runner, "tuned, JPEGs", runner.jpegs, steps):
        device = jpegs["runs"][0]["ranks"][0]["device"]
        runner.record("on", f"{device}, {jpegs['precision']}, batch {jpegs['batch_size']}", device=device)
        if "H100" in device:
            share = jpegs["images_per_second"] / H100_TARGET
            verdict = f"{'met' if share >= 1 else 'MISSED'}: {share:.1%} of {H100_TARGET:,} images/s"
            (runner.record if share >= 1 else runner.fail)("the target", verdict)
    synthetic = _measure(runner, "tuned, synthetic", "synthetic", steps)
    if case := jpegs or synthetic:
        _record_choice(runner, case)


def llama(runner: Runner) -> None:
    if case := _measure_llama(runner, "tuned"):
        if "H100" in case["runs"][0]["ranks"][0]["device"]:
            # A share of the measured GEMM would be too kind.
            mfu = case["mfu"] if case["mfu_basis"] == "data_sheet" else None
            is_met = mfu is not None and mfu >= H100_MFU_TARGET
            verdict = (
                "unknown without a data sheet" if mfu is None else f"{mfu:.1%} against {H100_MFU_TARGET:.0%}"
            )
            (runner.record if is_met else runner.fail)(
                "the target", f"{'met' if is_met else 'MISSED'}: {verdict}"
            )
        _record_choice(runner, case)
    for flags in _LLAMA_CHANGES:
        _measure_llama(runner, flags.replace("--", ""), *flags.split())


def accept(runner: Runner) -> None:
    """A failure here is of the GPU, or of a limit that leaves too little room."""
    began = time.monotonic()
    if verdict := runner.accept("accept --level quick"):
        seconds = time.monotonic() - began
        runner.record(
            "the verdict",
            f"{'passed' if verdict['passed'] else 'FAILED'} in {seconds:.0f} s",
            verdict=verdict,
        )
        for row in verdict["checks"]:
            if row["status"] == "fail":
                runner.fail(row["name"], row["reason"])
            elif row["measured"] is not None or row["status"] == "not_tested":
                figure = "" if row["measured"] is None else f"{row['measured']:.4g} {row['unit']}, "
                runner.record(row["name"], f"{figure}{row['status']}: {row['reason']}")


def tests(runner: Runner) -> None:
    pytest = ("-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", "tests")
    pytest += ("--continue-on-collection-errors",)
    # What they tune on a shared GPU must not reach a timed run. They keep trainmark's cache apart themselves.
    caches = {
        name: runner.scratch / "tests" / name for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    }
    side_by_side = ("-k", f"not ({_OTHER_FRAMEWORKS} or {_FILLS_THE_GPU})")
    side_by_side += ("--numprocesses=4",) if runner.device_type == "gpu" else ()
    for name, flags, limit_s in (
        ("GPU tests", side_by_side, _SHARED_TESTS_TIME * runner.limit_s),
        ("GPU memory test", ("-k", _FILLS_THE_GPU), math.inf),
    ):
        output, _ = runner.python(name, *pytest, *flags, limit_s=limit_s, PYTHONUNBUFFERED=1, **caches)
        outcomes = _test_outcomes(output)
        counts = collections.Counter(outcomes.values())
        text = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        runner.record(name, text or "none finished", tests=outcomes)


def plain(runner: Runner) -> None:
    """trainmark's stock run gives the plain loop its precision and its folder."""
    if not (stock := _measure(runner, "stock, JPEGs", runner.jpegs, "--profile=stock")):
        return
    device = "cuda" if runner.device_type == "gpu" else "cpu"
    fixed = ("--device", device, "--precision", stock["precision"], "--folder", stock["data"]["path"])
    for name, flags in {"plain loop": (), "plain loop, compiled": ("--compile",)}.items():
        if flags and device == "cpu":  # minutes of compiling would rehearse nothing more
            continue
        output, _ = runner.python(name, HERE / "plain_loop.py", *fixed, *runner.size_flags(), *flags)
        for data, figure in re.findall(r"^(synthetic|JPEGs) (\S+)$", output, re.M):
            runner.record(
                f"{name}, {data}", _images_per_second(float(figure)), images_per_second=float(figure)
            )


def loaders(runner: Runner) -> None:
    """In tuned training. The switches of the copy to the GPU show only here."""
    has_dali = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")
    for flags in _LOADERS[runner.device_type]:
        name = flags.removeprefix("--loader=").replace("--", "")
        if "dali" in name and not has_dali:
            runner.record(name, "skipped, since DALI is not installed")
        else:
            _measure(runner, name, runner.jpegs, *flags.split())


def switches(runner: Runner) -> None:
    """On synthetic data, so that no loader limits them. Shares are of the gain's logarithm, and add up."""
    names, figures = _SWITCHES[runner.device_type], {}
    for count, name in enumerate(["stock", *names]):
        flags = [f"--{each}=on" for each in names[:count]]
        if case := _measure(runner, f"+ {name}" if count else name, "synthetic", "--profile=stock", *flags):
            figures[name] = case["images_per_second"]
    whole = math.log(list(figures.values())[-1] / figures["stock"]) if "stock" in figures else 0
    for before, name in zip(["stock", *names], names, strict=False):
        if before in figures and name in figures:
            ratio = figures[name] / figures[before]
            share = math.log(ratio) / whole if whole > _NOISE else None
            text = f"{ratio - 1:+.1%}" + ("" if share is None else f", {share:.0%} of the whole")
            runner.record(f"gain of {name}", text, speedup=ratio, share=share)


def _measure(runner: Runner, name: str, data: object, *flags: str) -> dict | None:
    if case := runner.trainmark(name, data, *flags):
        text = _images_per_second(case["images_per_second"])
        if case["loader"]:
            text += (
                f", {case['data_wait_share']:.1%} waiting for {case['loader']} with {case['workers']} workers"
            )
        text += _warning_codes(case)
        runner.record(name, text, images_per_second=case["images_per_second"], case=case)
    return case


def _measure_llama(runner: Runner, name: str, *flags: str) -> dict | None:
    if case := runner.llama(name, *flags):
        mfu = "unknown" if case["mfu"] is None else f"{case['mfu']:.1%} ({case['mfu_basis']})"
        text = (
            f"{case['tokens_per_second']:,.0f} tokens/s, MFU {mfu}, {case['peak_memory_bytes'] / 1e9:.1f} GB"
        )
        runner.record(
            name, text + _warning_codes(case), tokens_per_second=case["tokens_per_second"], case=case
        )
    return case


def _warning_codes(case: dict) -> str:
    return f" ({', '.join(warning['code'] for warning in case['warnings'])})" if case["warnings"] else ""


def _record_choice(runner: Runner, case: dict) -> None:
    chosen = [name for name, on in case["switches"].items() if on]
    runner.record("switches that are on", ", ".join(chosen), switches=case["switches"], loader=case["loader"])
    if not (tuning := case.get("tuning")):
        runner.record("the check", "did not run")
        return
    verified = ", ".join(tuning["verified"]) or "nothing"
    runner.record("the check verified", verified + (" (cached)" if tuning["cached"] else ""), tuning=tuning)
    for name, speedup in tuning["speedups"].items():
        runner.record(f"the check timed {name}", f"{speedup:.2f}×", speedup=speedup)
    for warning in tuning["warnings"]:
        runner.record("the check warns", f"{warning['cause']} {warning['remedy']}", code=warning["code"])


def _test_outcomes(output: str) -> dict[str, str]:
    """From pytest's verbose lines, which outlive a run that is cut short. xdist puts the outcome first."""
    words = "PASSED|FAILED|ERROR|SKIPPED"
    alone = re.findall(rf"^(tests/\S+::.+?) ({words})\b", output, re.M)
    spread = re.findall(rf"^\[gw\d+\] \[ *\d+%\] ({words}) (tests/.+?) *$", output, re.M)
    return {test: outcome.lower() for test, outcome in [*alone, *(pair[::-1] for pair in spread)]}


def _images_per_second(figure: float) -> str:
    return f"{figure:,.1f} images/s"


PARTS = {part.__name__: part for part in (throughput, llama, accept, tests, plain, loaders, switches)}

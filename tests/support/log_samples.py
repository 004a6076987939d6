"""Small logs in each tool's format. Every one is of 4 devices at batch 50, and 0.5 s a step: 400 images/s."""

import json
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import accumulate
from pathlib import Path

from trainmark.interop.log_analysis.runs import LogOptions
from trainmark.interop.log_parsing.log import Setup
from trainmark.interop.sources import read_results
from trainmark.report.document import summary_document
from trainmark.spec.imagenet import TRAIN_IMAGES

RATE = 400.0
NEW_YEAR = datetime(2023, 12, 31, 23, 59, 30)
STEP_TIMES = [20.0] + [0.5] * 59


def report(*paths, warmup=None, steps=None, target=None, **setup):
    result = read_results(map(Path, paths), LogOptions(warmup, steps, target, Setup(**setup)))
    result = replace(result, records=[])  # so that our own results have the keys of logs
    return json.loads(json.dumps(summary_document(result), allow_nan=False))


def case_of(lines, name="run.log", **options):
    [case] = report(save(name, lines), **options)["cases"]
    return case


def save(name, lines):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def at(seconds, start=NEW_YEAR):
    return start + timedelta(seconds=seconds)


def dll(seconds, text):
    return f"DLL {at(seconds):%F %T.%f} - {text}"


def pytorch(times=STEP_TIMES, devices=4, batch=50, loss="6.9"):
    rates = [devices * batch / each for each in times]
    yield dll(
        0,
        f"PARAMETER arch : resnet50  batch_size : {batch}  amp : True  world_size : {devices} ",
    )
    for step, (clock, rate) in enumerate(zip(accumulate(times), rates, strict=True), 1):
        yield dll(
            clock, f"Epoch: 0 Iteration: {step}  train.loss : {loss}  train.total_ips : {rate:.2f} img/s"
        )
    yield dll(
        sum(times), f"Summary: train.loss : {loss}  train.total_ips : {sum(rates) / len(rates):.2f} img/s"
    )


def pytorch_training(scores, resume="None"):
    """Each epoch takes 100 s."""
    yield dll(0, f"PARAMETER resume : {resume}  batch_size : 50  amp : True  world_size : 4 ")
    for epoch, top1 in enumerate(scores):
        for step in (10, 20, 30):
            yield dll(
                100 * epoch + step / 2, f"Epoch: {epoch} Iteration: {step}  train.total_ips : 400.00 img/s"
            )
        yield dll(
            100 * epoch + 90, f"Epoch: {epoch} Iteration: 31 Validation Iteration: 1  val.top1 : 99.00 % "
        )
        yield dll(100 * epoch + 100, f"Epoch: {epoch}  train.total_ips : 400.00 img/s val.top1 : {top1} % ")
    yield dll(100 * len(scores) + 5, "Summary: train.total_ips : 400.00 img/s")


def tensorflow():
    yield dll(0, "PARAMETER batch_size : 50  iter_unit : batch  warmup_steps : 20  use_tf_amp : True ")
    yield "Num GPUs 4"
    for step in range(10, 70, 10):
        yield dll(20 + step / 2, f"(0, {step}) imgs_per_sec : 400.0 ")
        yield dll(20 + step / 2, f"(0, {step}) total_loss : 7.5 ")
    yield dll(52, "() train_throughput : 400.0 ")


def mxnet():
    yield dll(0, "PARAMETER gpus : [0, 1, 2, 3]  kv_store : horovod  dtype : float16  batch_size : 200 ")
    for step in range(9, 69, 10):
        yield dll(20 + step / 2, f"Epoch: 0 Iteration: {step}  train.loss : 7.1  train.ips : 400.0 images/s")
    yield dll(52, "Summary: train.loss : 7.1  train.ips : 400.0 images/s")


def raport():
    def line(seconds, step, data):
        record = {"timestamp": str(1.6e9 + seconds), "type": "LOG", "step": step, "data": data}
        return f"DLLL {json.dumps(record)}"

    yield line(0, "PARAMETER", {"batch_size": 50, "amp": True, "world_size": 4})
    for step, clock in enumerate(accumulate(STEP_TIMES), 1):
        yield line(clock, [0, step], {"train.loss": 6.9, "train.total_ips": 400})
        yield line(clock, [0, step], {"train.data_time": 0.001})
    yield line(sum(STEP_TIMES), [], {"train.total_ips": 400})


def time_history(start=NEW_YEAR):
    yield "I1231 23:59:00.000000 1 classifier_trainer.py:310] Detected 4 devices."
    yield "I1231 23:59:00.000000 1 classifier_trainer.py:329] Global batch size: 200"
    for step in range(10, 70, 10):
        seconds = 25 if step == 10 else 5
        figures = f"TimeHistory: {seconds:.2f} seconds, {2000 / seconds:.2f} examples/second"
        line = f"{figures} between steps {step - 10} and {step}"
        yield f"INFO:tensorflow:{line}"
        yield f"I{at(15 + step / 2, start):%m%d %T.%f} 1 keras_utils.py:133] {line}"


def mindspore(sinks=6, step_ms=500.0, ranks=4, sink_steps=10):
    for sink in range(1, sinks + 1):
        took = step_ms * (9 if sink == 1 else 1)
        yield from [f"epoch: {sink} step: {sink_steps}, loss is 6.906126"] * ranks
        yield from [f"epoch time: {took * sink_steps:.3f} ms, per step time: {took:.3f} ms"] * ranks


def paddleclas(is_static=True):
    yield "LAUNCH INFO 2023-12-31 23:59:00,627 nnodes: 1"
    yield "LAUNCH INFO 2023-12-31 23:59:00,637 Run Pod: abc, replicas 4, status ready"
    for step in range(10, 70, 10):
        place = (
            f"epoch:0   train step:{step}  lr: 0.1," if is_static else f"[Train][Epoch 1/9][Iter: {step}/99]"
        )
        figures = "loss: 7.0510, batch_cost: 0.50000 s, reader_cost: 0.00076 s, ips: 100.00000 samples/sec."
        yield f"[{at(step / 2):%Y/%m/%d %T}] ppcls INFO: {place} {figures}"


def tf_cnn():
    yield from (
        "Model:       resnet50_v1.5",
        "SingleSess:  False",
        "Batch size:  200 global",
        "50 per device",
    )
    for step in (1, *range(10, 70, 10)):
        yield f"{step}\timages/sec: 400.0 +/- 0.9 (jitter = 2.5)\t7.786"
    yield "total images/sec: 399.90"


def mlperf(status="success", benchmark="resnet", epoch_s=5):
    def line(seconds, key, value=None, **metadata):
        record = {"time_ms": int(1.6e12 + 1000 * seconds), "key": key, "value": value, "metadata": metadata}
        return f":::MLLOG {json.dumps(record)}"

    given = {
        "submission_benchmark": benchmark,
        "global_batch_size": 200,
        "d_batch_size": 50,
        "train_samples": 2000,
    }
    yield from (line(0, key, value) for key, value in given.items())
    yield line(10, "run_start")
    for epoch in range(1, 7):
        end = 10 + (epoch_s + 1) * epoch
        yield line(end - epoch_s - 1, "epoch_start", epoch_num=epoch)
        yield line(end - 1, "epoch_stop", epoch_num=epoch)
        yield line(
            end, "eval_accuracy", 0.759 if (epoch, status) == (6, "success") else epoch / 10, epoch_num=epoch
        )
    yield line(end + 0.5, "run_stop", status=status)


def ai_rank():
    events = {
        0: "load_data, checksum:1",
        10: "test_begin",
        110: "eval_accuracy:0.500000, total_epoch_cnt:1",
        210: "eval_accuracy:0.761500, total_epoch_cnt:2",
        211: "target_quality_time:201.0sec",
        212: "test_finish",
        213: "avg_ips:400.00images/sec",
    }
    return (f"AI-Rank-log {1.6e9 + seconds:.3f} {text}" for seconds, text in events.items())


def _meters(times, every):
    """The step from 0, its time and the epoch's time so far, for each step that is printed."""
    return list(zip(range(len(times)), times, accumulate(times), strict=True))[::every]


def timm(times=(0.5,) * 61, devices=4, batch=50, model="resnet50", every=10, epoch=0, top1=None):
    images, total = devices * batch, TRAIN_IMAGES // (devices * batch)
    if not epoch:
        mode = "Training in distributed mode with multiple processes, 1 device per process."
        yield from (f"{mode}Process {rank}, total {devices}, device cuda:{rank}." for rank in range(devices))
        yield f"Model {model} created, param count:25557032"
        yield "\tinput_size: (3, 224, 224)"
        yield "Using native Torch AMP. Training in mixed precision."
    for step, took, elapsed in _meters(times, every):
        now, mean = (f"{each:.3f}s, {images / each:>7.2f}/s" for each in (took, elapsed / (step + 1)))
        place = f"Train: {epoch} [{step:>4d}/{total} ({100 * step / total:>3.0f}%)]"
        yield f"{place}  Loss: 6.91 (6.92)  Time: {now}  ({mean})  LR: 1.000e-05  Data: 0.010 (0.024)"
    for place, score in [("   0/195", 99), (" 195/195", top1)] if top1 else ():
        scores = f"Acc@1:  3.750 ({score:>7.3f})  Acc@5: 12.500 ( 99.500)"
        yield f"Test: [{place}]  Time: 0.024 (0.261)  Loss:   5.863 ( 3.977)  {scores}"


def torchvision(times=(0.5,) * 61, devices=4, batch=50, every=10, wait=0.0, total=None):
    total = total or -(-TRAIN_IMAGES // (devices * batch))
    given = f"model='resnet50', device='cuda', batch_size={batch}, resume='', cache_dataset=False, amp=True"
    yield f"Namespace({given}, world_size={devices}, train_crop_size=224, weights=None, distributed=True)"
    for step, took, elapsed in _meters(times, every):
        eta = timedelta(seconds=int(elapsed / (step + 1) * (total - step)))
        recent = times[max(0, step - 19) : step + 1]
        figures = f"lr: 0.1  img/s: {batch / (took - wait)}  loss: 6.9894 (6.9822)  acc1: 0.0000 (0.0000)"
        means = f"time: {sum(recent) / len(recent):.4f}  data: {wait:.4f}  max mem: 3524"
        yield f"Epoch: [0]  [{step:4d}/{total}]  eta: {eta}  {figures}  {means}"
    if len(times) == total:
        yield f"Epoch: [0] Total time: {timedelta(seconds=int(sum(times)))}"


def examples(times=(0.5,) * 61, gpu=0, first=1, every=10, epoch=0, total=6406, top1=None):
    if not epoch:
        yield from (f"Use GPU: {gpu} for training", "=> creating model 'resnet50'")
    for step, took, elapsed in _meters(times, every):
        figures = f"Time {took:6.3f} ({elapsed / (step + 1):6.3f})\tData  0.000 ( 0.187)"
        yield f"Epoch: [{epoch}][{step + first:4d}/{total}]\t{figures}\tLoss 7.1570e+00 (7.0590e+00)"
    if top1:
        yield f" *   Acc@1 {top1:.3f} Acc@5 93.090"


def horovod(rates=(100.0,) * 10, model="resnet50", warms_up=True):
    yield from (f"Model: {model}", "Batch size: 50", "Number of GPUs: 4")
    yield from ("Running warmup...", "Running benchmark...") if warms_up else ()
    yield from (f"Iter #{number}: {rate:.1f} img/sec per GPU" for number, rate in enumerate(rates))
    counted = rates if warms_up else rates[1:]
    mean = sum(counted) / len(counted)
    yield from (f"Img/sec per GPU: {mean:.1f} +-0.1", f"Total img/sec on 4 GPU(s): {4 * mean:.1f} +-0.4")


SAMPLES = {
    "pytorch": pytorch,
    "tensorflow": tensorflow,
    "mxnet": mxnet,
    "raport": raport,
    "time_history": time_history,
    "mindspore": mindspore,
    "paddleclas": paddleclas,
    "paddleclas_dynamic": lambda: paddleclas(is_static=False),
    "tf_cnn": tf_cnn,
    "mlperf": mlperf,
    "ai_rank": ai_rank,
}
SCRIPT_SAMPLES = {"timm": timm, "torchvision": torchvision, "examples": examples, "horovod": horovod}

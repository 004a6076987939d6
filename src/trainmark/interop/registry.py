"""Every format and command of another tool, as "module:name" within this package. They load on use."""

import pkgutil
from typing import Any

# Subclasses of `Reader`. Of several formats in one file, the first with evaluations wins, or else the first.
READERS = (
    "mlperf.reader:MlperfReader",
    "nvidia.reader:DllReader",
    "nvidia.reader:RaportReader",
    "tf_models.reader:TimeHistoryReader",
    "mindspore.reader:MindSporeReader",
    "paddleclas.reader:PaddleClasReader",
    "tf_cnn.reader:TfCnnReader",
    "ai_rank.reader:AiRankReader",
    "dlperf.reader:DlperfResultReader",
    "timm.reader:TimmReader",
    "timm.summary:SummaryReader",
    "torchvision.reader:TorchvisionReader",
    "pytorch_examples.reader:ExamplesReader",
    "horovod.reader:HorovodReader",
)
# For `report --format`: functions from a `Result` and the submitter's name to an `Export`.
FILE_EXPORTS = {"dlperf": "dlperf.export:result_file"}
FOLDER_EXPORTS = {
    "dlperf-logs": "dlperf.export:log_files",
    "paddle-perf": "paddle_perf.export:log_files",
    "ai-rank": "ai_rank.export:submission",
}
# For `train --logs`: functions from a `TrainingLog` to each file's lines.
TEXT_LOGS = {
    "dll": "nvidia.export:training_files",
    "ai-rank": "ai_rank.writer:training_files",
    "mlperf": "mlperf.writer:training_files",
}
# For `trainmark compat`: a function from the command's words to a `Translation`, and its help.
COMMANDS = {
    "ngc-pytorch": (
        "nvidia.pytorch_command:translate",
        "NVIDIA's PyTorch main.py, launch.py and multiproc.py",
    ),
    "ngc-tensorflow": ("nvidia.tensorflow_command:translate", "NVIDIA's TensorFlow main.py"),
    "mindspore": ("mindspore.command:translate", "DLPerf's MindSpore train.py"),
}


def load(entry: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{entry}")

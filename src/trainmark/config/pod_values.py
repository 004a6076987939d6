"""Reading the settings of Kubernetes' pods. Each reader returns its text, or says what it expects."""

import re
from collections.abc import Callable

_NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_WORD = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:{_NAME}/)?{_WORD}"
_PATH = r"/[^:\0]*"


def _matching(pattern: str, expectation: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if len(text) > 4096 or not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(expectation)
        return text

    return read


image = _matching(r"\w[\w.:/@+-]*", "Give an image, such as registry.example.com/trainmark:1.")
name = _matching(_NAME, "Give a name of small letters, digits and hyphens.")
label = _matching(rf"{_KEY}=(?:{_WORD})?", "Give a label as KEY=VALUE.")
toleration = _matching(
    rf"{_KEY}(?:=(?:{_WORD})?)?(?::(?:NoSchedule|PreferNoSchedule|NoExecute))?",
    "Give a taint as KEY, KEY=VALUE or KEY=VALUE:NoSchedule.",
)
gpus = _matching(
    rf"[0-9]{{1,4}}|{_NAME}/{_WORD}(?:=[0-9]{{1,4}})?",
    "Give a count, a resource or both, as in amd.com/gpu=8.",
)
resource = _matching(
    rf"{_KEY}=[0-9]{{1,18}}(?:\.[0-9]{{1,9}})?(?:[mkMGT]|[KMGT]i)?",
    "Give a resource and its amount, such as rdma/hca=1 or memory=512Gi.",
)
volume = _matching(
    rf"(?:{_NAME}|{_PATH}):{_PATH}(?::r[ow])?|{_PATH}(?::r[ow])?",
    "Give CLAIM:/PATH for a PersistentVolumeClaim, or /NODE_PATH:/PATH for a folder of the node.",
)


def capability(text: str) -> str:
    return _matching(r"[A-Z_]+", "Give a name such as IPC_LOCK, or none.")(text.upper().removeprefix("CAP_"))

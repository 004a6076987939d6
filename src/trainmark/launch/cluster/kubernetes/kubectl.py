"""Calls of the user's kubectl."""

import contextlib
import json
import subprocess
from typing import Any

from trainmark.launch.cluster.launchers import require_program

# A Kubernetes object, as JSON.
Object = dict[str, Any]
# Not --request-timeout, with which kubectl ignores a pod's service account.
_TIMEOUT_S = 60.0


class KubectlError(Exception):
    """Its text is what kubectl said."""

    @property
    def is_forbidden(self) -> bool:
        return "forbidden" in str(self).lower()


class KubectlTimeout(KubectlError):
    """What was asked may have happened all the same."""


def last_words(output: str) -> str:
    """Without the lines of kubectl's log, which repeat the error and with -v hold requests' bodies."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    plain = [line for line in lines if not (line[0] in "IWEF" and line[1:5].isdigit())]
    return " ".join((plain or lines)[-3:])[:600].rstrip(".?")


class Kubectl:
    def __init__(self, options: list[str]) -> None:
        require_program("kubectl")
        self.command = ["kubectl", *options]

    def pin_context(self) -> None:
        """So that `kubectl config use-context` during a long run does not send us to another cluster."""
        with contextlib.suppress(KubectlError):  # a pod's service account has none
            if context := self.run("config", "view", "--minify", "--output=jsonpath={.current-context}"):
                self.command.append(f"--context={context}")

    def run(self, *words: str, text: str = "", secret: str = "", timeout_s: float = _TIMEOUT_S) -> str:
        try:
            done = subprocess.run(
                [*self.command, *words],
                input=text,
                capture_output=True,
                errors="replace",
                timeout=timeout_s,
                start_new_session=True,  # so that Ctrl-C reaches only the harness
            )
        except subprocess.TimeoutExpired:
            raise KubectlTimeout(f"kubectl {words[0]} gave no answer in {timeout_s:g} s") from None
        if done.returncode:
            said = done.stderr.replace(secret, "TOKEN") if secret else done.stderr
            raise KubectlError(last_words(said) or f"kubectl ended with status {done.returncode}")
        return done.stdout

    def find(self, kind: str, *words: str, timeout_s: float = _TIMEOUT_S) -> list[Object]:
        return list(_parse(self.run("get", kind, *words, "--output=json", timeout_s=timeout_s))["items"])

    def create(self, manifest: Object, secret: str = "") -> Object:
        """Unlike `apply`, this never changes what is there, and keeps no copy in an annotation."""
        return _parse(
            self.run("create", "--filename=-", "--output=json", text=json.dumps(manifest), secret=secret)
        )


def _parse(output: str) -> Object:
    try:
        return dict(json.loads(output))
    except (ValueError, TypeError):
        raise KubectlError("kubectl printed something other than JSON") from None

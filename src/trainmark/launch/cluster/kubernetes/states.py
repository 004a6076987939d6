"""Why a pod is not running, from its status and the events."""

import re
from typing import NamedTuple

from trainmark.launch.cluster.kubernetes.kubectl import Object
from trainmark.launch.cluster.kubernetes.manifests import CONTAINER
from trainmark.util.messages import msg

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ImageInspectError", "RegistryUnavailable")
_BAD_IMAGES = ("InvalidImageName", "ErrImageNeverPull")
# A registry's answers that no retry changes, unlike a timeout or a rate limit.
_REFUSALS = re.compile(r"not ?found|manifest unknown|unauthorized|denied|403 forbidden", re.I)
# Multus's words for a second network whose name is wrong.
_UNKNOWN_NETWORK = "cannot find a network-attachment-definition"


class Obstacle(NamedTuple):
    text: str  # what follows a pod's name in a sentence
    is_final: bool = False
    is_of_node: bool = False  # and not of the image, the settings or the cluster


UNANSWERED = Obstacle(msg("runs, and has not answered"), is_of_node=True)


def container_status(pod: Object) -> Object:
    statuses = pod.get("status", {}).get("containerStatuses", [])
    return next((each for each in statuses if each["name"] == CONTAINER), {})


def ending(pod: Object | None) -> str | None:
    """None unless it has ended or is about to."""
    if pod is None:
        return msg("was deleted")
    status = pod.get("status", {})
    if disruption := _condition(pod, "DisruptionTarget", "True"):
        return msg("was evicted ({})", _explanation(disruption))
    if pod["metadata"].get("deletionTimestamp"):
        return msg("was deleted")
    if status.get("phase") == "Failed" and status.get("reason"):
        return msg("has failed ({})", _explanation(status))
    if ended := container_status(pod).get("state", {}).get("terminated"):
        return msg("ended with status {} ({})", ended.get("exitCode"), _explanation(ended))
    return msg("has failed ({})", status["phase"]) if status.get("phase") in ("Failed", "Succeeded") else None


def obstacle(pod: Object, events: list[Object]) -> Obstacle | None:
    """None if it runs."""
    if ended := ending(pod):
        reason = pod.get("status", {}).get("reason")
        # OutOfcpu and the like say that another pod came first.
        return Obstacle(ended, is_final=True, is_of_node=bool(reason) and not reason.startswith("OutOf"))
    state, warnings = container_status(pod).get("state", {}), _warnings(events, pod["metadata"]["name"])
    if "running" in state:
        return None
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        reason = re.split(r"\. (no new claims|preemption:)", _explanation(unscheduled))[0]
        return Obstacle(msg("is pending ({})", reason))
    if not pod.get("spec", {}).get("nodeName"):  # as with a queue's own scheduler, which may be silent
        reason = _explanation(warnings[-1]) if warnings else msg("no scheduler has placed it")
        return Obstacle(msg("is pending ({})", reason))
    waiting = state.get("waiting", {})
    if waiting.get("reason") in _PULL_FAILURES + _BAD_IMAGES:
        # During the back-off, only an event has the registry's answer.
        answers = [each for each in warnings if each.get("message", "").startswith("Failed to pull")]
        reason = _explanation(waiting | {"message": answers[-1]["message"]} if answers else waiting)
        is_final = waiting["reason"] in _BAD_IMAGES or bool(_REFUSALS.search(reason))
        return Obstacle(msg("cannot pull its image ({})", reason), is_final)
    warnings = [each for each in warnings if each.get("reason") != "FailedScheduling"]  # which is past
    known = waiting if waiting.get("message") or not warnings else warnings[-1]
    text = msg("is pending ({})", _explanation(known) or msg("no kubelet has started it"))
    is_of_node = known.get("reason") in (None, "FailedCreatePodSandBox") and _UNKNOWN_NETWORK not in text
    return Obstacle(text, is_of_node=is_of_node)


def job_obstacle(name: str, events: list[Object]) -> Obstacle:
    """Why the Job has not made a pod."""
    if not (warnings := _warnings(events, name)):
        return Obstacle(msg("was not created, as when a queue holds the Job"))
    reason = _explanation(warnings[-1])
    return Obstacle(msg("was not created ({})", reason), is_final="violates PodSecurity" in reason)


def _condition(pod: Object, kind: str, status: str) -> Object | None:
    conditions = pod.get("status", {}).get("conditions", [])
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), None)


def _warnings(events: list[Object], name: str) -> list[Object]:
    own = [each for each in events if each.get("involvedObject", {}).get("name") == name]
    return sorted(own, key=lambda each: each.get("lastTimestamp") or each.get("eventTime") or "")


def _explanation(record: Object) -> str:
    """A long message is cut in its middle, since the cause tends to come last."""
    message = " ".join(record.get("message", "").split()).rstrip(".")
    short = message if len(message) < 700 else f"{message[:300]} ... {message[-380:]}"
    return ": ".join(filter(None, [record.get("reason"), short]))

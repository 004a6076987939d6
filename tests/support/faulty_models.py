"""Models for `--model FILE.py:FUNCTION`, with faults on the device whose RANK is in FAULTY_RANK."""

import itertools
import os
import random

import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm


def _is_faulty():
    return os.environ.get("RANK") == os.environ.get("FAULTY_RANK", "1")


def _flipped(tensor):
    tensor.data.view(-1)[:1].view(torch.int32).bitwise_xor_(1)
    return tensor


def _every(period):
    calls = itertools.count(1)
    return lambda: next(calls) % period == 0


def healthy():
    """With dropout, and with buffers on which the next step depends."""
    layers = [nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), spectral_norm(nn.Linear(4, 1000)))


def _with_output_flips(is_due):
    model = healthy()
    model[1].register_forward_hook(lambda _, __, out: _flipped(out) if is_due() and _is_faulty() else None)
    return model


def counted_flips():
    return _with_output_flips(_every(40))


def random_flips():
    return _with_output_flips(lambda: random.random() < 0.12)


def torch_flips():
    model = _with_output_flips(lambda: torch.rand((), device="cpu") < 0.12)
    model[3] = nn.Identity()
    return model


def gradient_flips():
    model, is_due = healthy(), _every(4)
    model[0].bias.register_hook(lambda grad: _flipped(grad.clone()) if is_due() and _is_faulty() else None)
    return model


def noisy():
    model = healthy()
    model[0].register_forward_hook(lambda _, __, out: out + random.SystemRandom().random())
    return model


def task():
    """It leaves out a layer now and then, by Python's generator."""

    def loss(model, batch):
        hidden = model[0](batch["x"])
        return (hidden if random.random() < 0.1 else model[1](hidden)).square().mean()

    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), lambda size: {"x": torch.randn(size, 8)}, loss


def unpooling():
    """PyTorch has no deterministic implementation of it."""

    def loss(model, batch):
        return nn.functional.max_unpool1d(
            *nn.functional.max_pool1d(model(batch), 2, return_indices=True), 2
        ).sum()

    return nn.Linear(8, 8), lambda size: torch.randn(size, 2, 8), loss

import math

import numpy as np
import pytest
import torch
import torchvision
from reference import difference, load, telling_weights, torchvision_loss, torchvision_model
from torch.utils.flop_counter import FlopCounterMode

from trainmark.backends.pytorch.model import Objective, ResNet
from trainmark.data.synthetic import synthetic_batch
from trainmark.spec.workload import WORKLOADS
from trainmark.worker.weights import initial_weights

RESNET50 = WORKLOADS["resnet50"]


@pytest.fixture(scope="module")
def weights():
    return telling_weights(RESNET50)


def test_the_workload_has_torchvisions_parameters():
    theirs = {name: tuple(tensor.shape) for name, tensor in torchvision.models.resnet50().named_parameters()}
    assert {parameter.name: parameter.shape for parameter in RESNET50.parameters()} == theirs
    assert (len(theirs), sum(map(math.prod, theirs.values()))) == (161, 25_557_032)


@pytest.mark.parametrize("side", [224, 97])
def test_flops_are_those_that_pytorch_counts(side):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        torchvision.models.resnet50()(torch.empty(2, 3, side, side)).sum().backward()
    assert 2 * RESNET50.training_flops(side) == counter.get_total_flops()


@pytest.mark.parametrize("training", [True, False])
def test_logits_are_torchvisions(weights, training):
    images = torch.randn(4, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    ours, theirs = load(ResNet(RESNET50), weights), torchvision_model(weights)
    with torch.no_grad():
        assert difference(ours.train(training)(images), theirs.train(training)(images)) < 1e-5


@pytest.mark.parametrize("channels_last", [False, True])
def test_loss_gradients_and_statistics_are_torchvisions(weights, channels_last):
    """In fp64, where rounding cannot hide a difference."""
    batch = synthetic_batch(4, 64, seed=0, rank=0)
    ours = Objective(load(ResNet(RESNET50), weights), "fp32", 0.1, channels_last).double()
    # The constants were rounded to fp32, and this network magnifies that.
    ours.mean.copy_(255 * torch.tensor([0.485, 0.456, 0.406], dtype=torch.float64).view(3, 1, 1))
    ours.deviation.copy_(255 * torch.tensor([0.229, 0.224, 0.225], dtype=torch.float64).view(3, 1, 1))
    theirs = torchvision_model(weights).double()
    losses = (
        ours(torch.from_numpy(batch.pixels), torch.from_numpy(batch.labels)),
        torchvision_loss(theirs, batch),
    )
    sum(losses).backward()

    assert difference(*losses) < 1e-12
    for name, tensor in theirs.named_parameters():
        assert difference(ours.network.get_parameter(name).grad, tensor.grad) < 1e-8, name
    for name, tensor in theirs.named_buffers():
        assert difference(ours.network.get_buffer(name), tensor) < 1e-10, name


def test_initial_weights_follow_the_seed_and_the_fan_in():
    first, again, other = (initial_weights(WORKLOADS["tiny"], seed) for seed in (0, 0, 1))
    name = "layer4.0.conv2.weight"
    assert np.array_equal(first[name], again[name])
    assert not np.array_equal(first[name], other[name])
    assert first[name].std() == pytest.approx(math.sqrt(2 / (64 * 9)), rel=0.02)
    assert (first["layer1.0.bn3.weight"] == 1).all()
    assert (first["fc.bias"] == 0).all()


def test_the_workload_is_the_released_one():
    """A change here makes new results incomparable with stored ones."""
    assert RESNET50.fingerprint() == "a85b3610ff31aa53"

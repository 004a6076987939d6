"""Each framework's own ResNet-50 in a plain loop, with its best simple switches. None of it is trainmark's.

`frameworks.py` sets the variables that belong to those switches. MindSpore and JAX ship no ResNet-50.
"""

import os

import numpy as np

RATE, MOMENTUM, DECAY = 0.002, 0.875, 2**-15


def pytorch(images, labels):
    import torch
    import torchvision

    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, weight_decay=DECAY, fused=True)
    images, labels = torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def tensorflow(images, labels):
    import tensorflow as tf

    model = tf.keras.applications.ResNet50(weights=None, classifier_activation=None)
    optimizer = tf.keras.optimizers.SGD(RATE, MOMENTUM)
    criterion = tf.keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)

    @tf.function
    def step(images, targets):
        with tf.GradientTape() as tape:
            loss = criterion(targets, model(images, training=True))
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return loss

    inputs = tf.constant(images), tf.one_hot(labels, 1000)
    return lambda: float(step(*inputs))


def paddle(images, labels):
    import paddle

    paddle.base.core.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    model = paddle.vision.models.resnet50()
    optimizer = paddle.optimizer.Momentum(RATE, MOMENTUM, model.parameters(), weight_decay=DECAY)
    images, labels = paddle.to_tensor(images.transpose(0, 3, 1, 2).copy()), paddle.to_tensor(labels)

    def step():
        loss = paddle.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss.item()

    return step


def own_step(framework, batch_size):
    builders = {"pytorch": pytorch, "tensorflow": tensorflow, "horovod": tensorflow, "paddle": paddle}
    draws = np.random.default_rng(0)
    images = draws.standard_normal((batch_size, 224, 224, 3), np.float32)
    return builders[framework](images, draws.integers(0, 1000, batch_size))

"""The optimiser, as a pure function."""

import jax.numpy as jnp
from jax import Array

from trainmark.backends.jax.model import Tree
from trainmark.spec.job import Case
from trainmark.spec.recipe import Recipe


def updated(case: Case, weights: Tree, velocities: Tree, gradients: Tree, rate: Array) -> tuple[Tree, Tree]:
    """The new weights and velocities."""
    recipe, decayed = case.recipe, case.decayed_parameters
    new_weights, new_velocities = {}, {}
    for name, weight in weights.items():
        push, step = gradients[name], rate
        if name in decayed:
            push += recipe.weight_decay * weight
        if recipe.optimizer == "lars":  # whose velocity holds the rate
            trust = _trust(recipe, weight, gradients[name]) if name in decayed else 1.0
            push, step = rate * trust * push, jnp.ones(())
        velocity = new_velocities[name] = recipe.momentum * velocities[name] + push
        direction = push + recipe.momentum * velocity if recipe.optimizer == "nesterov" else velocity
        new_weights[name] = weight - step * direction
    return new_weights, new_velocities


def _trust(recipe: Recipe, weight: Array, gradient: Array) -> Array:
    size, slope = jnp.linalg.norm(weight.ravel()), jnp.linalg.norm(gradient.ravel())
    trust = recipe.trust_coefficient * size / (slope + recipe.weight_decay * size)
    return jnp.where((size > 0) & (slope > 0), trust, 1.0)

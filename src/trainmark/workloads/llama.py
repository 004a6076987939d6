"""Llama in three sizes: a decoder with grouped-query attention, rotary embeddings, RMSNorm and SwiGLU."""

import hashlib
import json
import math
from dataclasses import dataclass, replace

from trainmark.util.files import select_keys
from trainmark.workloads.base import Family, LayerCost, Workload

NORM_EPSILON = 1e-5
INITIAL_STD = 0.02
_FINGERPRINT_KEYS = "name layers width heads kv_heads mlp_width vocabulary is_tied rope_base"


@dataclass(frozen=True, kw_only=True)
class LlamaSpec(Workload):
    layers: int
    width: int
    heads: int
    kv_heads: int
    mlp_width: int
    vocabulary: int
    is_tied: bool  # whether the output layer shares the embedding's weights
    rope_base: float

    @property
    def family(self) -> Family:
        return Family.LLAMA

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.width

    @property
    def block_parameters(self) -> int:
        attention, mlp = 2 * self.width * (self.width + self.kv_width), 3 * self.width * self.mlp_width
        return attention + mlp + 2 * self.width

    def parameter_count(self) -> int:
        embeddings = self.embedding_parameters * (1 if self.is_tied else 2)
        return embeddings + self.layers * self.block_parameters + self.width

    def shallower(self) -> dict[int, Workload]:
        counts = (self.layers >> halvings for halvings in range(1, self.layers.bit_length()))
        return {count: replace(self, layers=count) for count in counts}

    def flops_per_token(self, sequence_length: int) -> int:
        """The usual 6·N + 12·L·H·Q·T. N has the output layer once, and not the input embedding's look-up.

        The causal mask earns no discount, and recomputation is not counted.
        """
        multiplied = self.parameter_count() - (0 if self.is_tied else self.embedding_parameters)
        return 6 * multiplied + 12 * self.layers * self.width * sequence_length

    def training_flops(self, size: int) -> int:
        return size * self.flops_per_token(size)

    def backward_costs(self, size: int) -> list[LayerCost]:
        """The output layer, the blocks, and the embedding, which gets the last gradient."""
        own_output = 0 if self.is_tied else self.embedding_parameters
        output = LayerCost(4 * size * self.embedding_parameters, own_output + self.width)
        block = LayerCost(size * (4 * self.block_parameters + 8 * self.width * size), self.block_parameters)
        return [output, *[block] * self.layers, LayerCost(0, self.embedding_parameters)]

    def activations(self, size: int) -> int:
        """With fused attention, and without the logits."""
        return size * self.layers * (6 * self.width + 2 * self.kv_width + 3 * self.mlp_width)

    def fingerprint(self) -> str:
        identity = [select_keys(self, _FINGERPRINT_KEYS), NORM_EPSILON, INITIAL_STD]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def loss_chunk_tokens(tokens: int, vocabulary: int, on_accelerator: bool) -> int:
    """The chunked loss takes equal chunks, at least two. A GPU's GEMMs need large ones."""
    chunks = max(2, math.ceil(tokens * vocabulary / (2**29 if on_accelerator else 2**24)))
    return math.ceil(tokens / chunks)


# The shapes are those of SmolLM2-135M, Llama 3.2 1B and Llama 3 8B.
LLAMA_135M = LlamaSpec(
    name="llama-135m",
    title="Llama 135M",
    default_size=1024,
    layers=30,
    width=576,
    heads=9,
    kv_heads=3,
    mlp_width=1536,
    vocabulary=49_152,
    is_tied=True,
    rope_base=100_000.0,
)
LLAMA_1B = LlamaSpec(
    name="llama-1b",
    title="Llama 1B",
    default_size=2048,
    layers=16,
    width=2048,
    heads=32,
    kv_heads=8,
    mlp_width=8192,
    vocabulary=128_256,
    is_tied=True,
    rope_base=500_000.0,
)
LLAMA_8B = LlamaSpec(
    name="llama-8b",
    title="Llama 8B",
    default_size=8192,
    layers=32,
    width=4096,
    heads=32,
    kv_heads=8,
    mlp_width=14_336,
    vocabulary=128_256,
    is_tied=False,
    rope_base=500_000.0,
)
# Has every kind of layer, and trains in seconds.
LLAMA_TINY = LlamaSpec(
    name="llama-tiny",
    title="tiny Llama",
    default_size=128,
    layers=2,
    width=64,
    heads=4,
    kv_heads=2,
    mlp_width=176,
    vocabulary=256,
    is_tied=True,
    rope_base=10_000.0,
)

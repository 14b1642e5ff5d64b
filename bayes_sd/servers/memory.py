"""What a server holds on each GPU, as vLLM allots it. Sizes are in bytes."""

import math
from typing import NamedTuple

import numpy as np

# For a quantised weight, with its share of the scales: one for every 16 to 128 weights at 4 bits.
BYTES_PER_WEIGHT = {32: 4.0, 16: 2.0, 8: 1.0, 4: 0.5625}
# Quantised kernels work on tiles of this many columns.
TILE = 128
# vLLM pads the smaller of two kinds of layer up to the larger, if they are within this ratio.
_NEARLY_AS_MANY = 1.5
# The memory of the GPU for which the reserve is stated.
_REFERENCE_MEMORY = 85e9

type Amount = float | np.ndarray


class CacheShape(NamedTuple):
    """The cache on one GPU."""

    growing: float  # for a token, in the layers that keep the whole context
    windowed: float = 0.0  # for a token, in the layers that keep only the last `window` tokens
    window: float = 0.0
    state: float = 0.0  # for a request, in the recurrent layers
    state_blocks: int = 1  # how many of the cache's blocks that state takes
    caches_state: bool = False  # a request may hold one more state, for the prefix cache
    keeps_state: bool = False  # it holds that one from the moment that its output crosses into a new block

    @property
    def per_token(self) -> float:
        return self.growing + self.windowed

    @property
    def block_bytes(self) -> float:
        """A hybrid's blocks are as large as one group's state. Other models' are too small to count."""
        return self.state / self.state_blocks


def request_bytes(shape: CacheShape, tokens: float, k: int = 0) -> float:
    """A recurrent state cannot be rolled back, so one is kept for each drafted token too."""
    return shape.growing * tokens + shape.windowed * min(tokens, shape.window) + shape.state * (1 + k)


def held_bytes(shape: CacheShape, tokens: float, k: int, output_tokens: float) -> float:
    """By a decoding request of this mean length, on average. Its last block is half full."""
    held = request_bytes(shape, tokens + k, k) + shape.block_bytes / 2
    if not (shape.keeps_state and shape.state):
        return held
    # The share of its decoding that comes after the first boundary, if the prompt ends anywhere in a block.
    blocks = output_tokens * shape.growing / shape.block_bytes
    return held + shape.state * (blocks / 2 if blocks < 1 else 1 - 1 / (2 * blocks))


def admitted_bytes(shape: CacheShape, tokens: float, k: int, in_flight: float) -> float:
    """What vLLM wants free for one request before it starts. A window also holds the tokens in flight."""
    widened = shape._replace(window=shape.window + in_flight)
    return request_bytes(widened, tokens, k + shape.caches_state) + shape.block_bytes


def longest_request(shape: CacheShape, cache: float, k: int, in_flight: float) -> float:
    """The inverse of `admitted_bytes`. It is negative where not even a state fits."""
    free, window = cache - admitted_bytes(shape, 0, k, in_flight), shape.window + in_flight
    if free <= shape.per_token * window:
        return free / shape.per_token
    return (free - shape.windowed * window) / shape.growing


def share_of_heads(kv_heads: int | None, tensor_parallel: int) -> float:
    """Of a layer's cache, on each GPU. With fewer heads than GPUs, each holds a copy of one."""
    return 1 / min(kv_heads or tensor_parallel, tensor_parallel)


def padded_layers(full: int, other: int) -> tuple[int, int]:
    """vLLM's blocks span groups of equally many layers, and a group that is short is filled up."""
    if not full or not other:
        return full, other
    fewer, more = sorted((full, other))
    group = more if more < _NEARLY_AS_MANY * fewer else fewer
    return math.ceil(full / group) * group, math.ceil(other / group) * group


def tile_padding(columns: float) -> float:
    """The factor by which a matrix grows when it is filled up to whole tiles."""
    return math.ceil(columns / TILE) * TILE / columns


def reserve_scale(memory: float) -> float:
    """Small GPUs run small models and short batches, so they keep less for activations and CUDA graphs."""
    return math.sqrt(min(memory / _REFERENCE_MEMORY, 1.0))


def cache_bytes(memory: float, share: Amount, weights: float, reserve: Amount) -> Amount:
    """What is left for the cache. It is negative where the model does not fit."""
    return memory * share - weights - reserve * reserve_scale(memory)

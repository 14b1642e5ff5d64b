"""What a prefix cache would serve of each prompt, from the hashes of its blocks."""

import numpy as np
import pandas as pd

_BLOCK_SIZES = 2 ** np.arange(13)
# The size of a block is the one that explains the number of ids for this share of the prompts.
_MOSTLY = 0.9
# A block is evicted once both this many new tokens were written, which is about one engine's cache, and this
# time has passed, in which a busy engine writes that many. The time counts for a fleet, whose caches add up.
_KEPT_TOKENS, _KEPT_SECONDS = 500_000, 120
# A difference in the hit rate that is worth a mention.
_NOTABLE = 0.02


def cached_tokens(
    ids: list[np.ndarray], prompts: np.ndarray, seconds: np.ndarray | None, source: str, notes: list[str]
) -> np.ndarray | None:
    """The requests are in order of time. Each is taken to reach the replica that has its prefix."""
    counts = np.array([len(each) for each in ids])
    stated = (counts > 0) & ~np.isnan(prompts)
    if not stated.any():
        return None
    # A writer may or may not give an id to the last, partial block. Short prompts fit several sizes.
    fits = [np.mean(np.abs(prompts[stated] / size - counts[stated]) < 1) for size in _BLOCK_SIZES]
    rounded_up = [np.mean(np.ceil(prompts[stated] / size) == counts[stated]) for size in _BLOCK_SIZES]
    best = np.argmax(np.add(fits, rounded_up))
    if fits[best] < _MOSTLY:
        notes.append(f"{source}: no size of block fits its hash_ids and its prompts, so they are not used.")
        return None
    size, request = _BLOCK_SIZES[best], np.repeat(np.arange(len(ids), dtype=np.int32), counts)
    # For each block, the last request before that had it, or -1.
    before = pd.Series(request).groupby(np.concatenate(ids), sort=False).shift(fill_value=-1).to_numpy()
    is_seen = (before >= 0) & (before < request)
    written = size * np.cumsum(np.bincount(request[~is_seen], minlength=len(ids)))
    is_kept = written[request - 1] - written[before] < _KEPT_TOKENS
    if seconds is not None:
        is_kept |= seconds[request] - seconds[before] < _KEPT_SECONDS

    def served(is_hit: np.ndarray) -> np.ndarray:
        """Up to the first miss. The last token is always computed."""
        blocks, missed = counts.copy(), np.flatnonzero(~is_hit)
        np.minimum.at(blocks, request[missed], missed - (np.cumsum(counts) - counts)[request[missed]])
        return np.minimum(size * blocks, prompts - 1)

    cached, at_most = served(is_seen & is_kept), served(is_seen)
    share, most = (np.nansum(each) / np.nansum(prompts) for each in (cached, at_most))
    if most > _NOTABLE:
        notes.append(
            f"{source}: its prefix hits need a router that sends a request to the replica with its prefix."
            + (f" A cache that never forgot would serve {most:.0%}." if most > share + _NOTABLE else "")
            + " If you have measured them, give --prefix-hit-rate."
        )
    return cached

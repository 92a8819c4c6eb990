"""Decides which saved state each transform carries on from, after a restart or a reload.

State is saved under the transform's name. But giving `health` a name, or renaming the sink that it
is under, changes nothing about the GPUs, so what is firing must go on.
"""

from typing import Any

from gpustream.runtime.chain import TransformChain
from gpustream.transforms.base import Transform
from gpustream.transforms.capabilities import RuleTransform

PIPELINE_PREFIX, SINK_PREFIX = "transform/", "sink/"
"""A transform's state is saved under `transform/NAME`, or under `sink/SINK/NAME`."""


def stored_types(saved: dict[str, Any]) -> dict[str, str]:
    """Return the `stored_as` of each transform in a saved state, by its key."""
    return {
        key: value["type"]
        for key, value in saved.items()
        if key.startswith((PIPELINE_PREFIX, SINK_PREFIX)) and isinstance(value, dict)
        if value.keys() == {"type", "state"}
    }


def inherited_keys(
    chains: list[TransformChain], old_types: dict[str, str]
) -> dict[Transform, list[str]]:
    """Return the keys among `old_types` whose state each transform takes.

    A transform takes the state of its own name if the type matches. Otherwise it takes unclaimed
    state of its type, from its own chain or, in a sink's chain, from another sink's.
    """
    placed = [(chain, transform) for chain in chains for transform in chain.transforms]
    keys = {
        transform: [chain.key_of(transform)]
        for chain, transform in placed
        if old_types.get(chain.key_of(transform)) == transform.stored_as
    }
    claimed = {key for [key] in keys.values()}
    for chain, transform in placed:
        same_type = [key for key, kind in old_types.items() if kind == transform.stored_as]
        unclaimed = [key for key in same_type if key not in claimed]
        if isinstance(transform, RuleTransform):
            # A rule transform may read several saved states, since rules can move between
            # transforms. It restores only its own rules from each.
            in_this_chain = [key for key in same_type if key.startswith(chain.key)]
            keys[transform] = [*dict.fromkeys(keys.get(transform, []) + in_this_chain)] or unclaimed
        elif transform not in keys:
            candidates = [key for key in unclaimed if key.startswith(chain.key)]
            if chain.key.startswith(SINK_PREFIX):
                candidates += [key for key in unclaimed if key.startswith(SINK_PREFIX)]
            if candidates:
                keys[transform] = candidates[:1]
                claimed.add(candidates[0])
    return keys

"""Decides which saved state each transform carries on from, after a restart or a reload.

State is saved under the transform's name. But giving `health` a name, or renaming the sink that it
is under, changes nothing about the GPUs, so what is firing must go on.
"""

from typing import Any

from gpustream.alerts.engine import RuleTransform
from gpustream.runtime.chain import TransformChain
from gpustream.transforms.base import Transform


def stored_types(saved: dict[str, Any]) -> dict[str, str]:
    """Return the `stored_as` of each transform in a saved state, by its key."""
    return {
        key: value["type"]
        for key, value in saved.items()
        if key.startswith(("transform/", "sink/")) and isinstance(value, dict)
        if value.keys() == {"type", "state"}
    }


def inherited_keys(chains: list[TransformChain], old: dict[str, str]) -> dict[Transform, list[str]]:
    """Return the keys among `old` whose state each transform takes. `old` gives their types."""
    transforms = [(chain, one) for chain in chains for one in chain.transforms]
    keys = {
        one: [chain.key_of(one)]
        for chain, one in transforms
        if old.get(chain.key_of(one)) == one.stored_as
    }
    unclaimed = {key: kind for key, kind in old.items() if [key] not in keys.values()}
    for chain, one in transforms:
        alike = [key for key, kind in unclaimed.items() if kind == one.stored_as]
        nearby = [key for key in alike if key.startswith(chain.key)]
        of_other_sinks = [key for key in alike if key[:5] == chain.key[:5] == "sink/"]
        if isinstance(one, RuleTransform):
            # A rule transform may read several saved states, since rules can move between
            # transforms. It restores only its own rules from each.
            beside = [
                k for k, kind in old.items() if kind == one.stored_as and k.startswith(chain.key)
            ]
            keys[one] = list(dict.fromkeys(keys.get(one, []) + beside)) or alike
        elif one not in keys and (found := nearby or of_other_sinks):
            keys[one] = found[:1]
            del unclaimed[found[0]]
    return keys

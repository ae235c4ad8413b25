"""Checks that all copies of a replicated output agree. Reading an array shows only one of them."""

from typing import Any

import jax

from jaxbench.worker.failure import WrongOutput
from jaxbench.worker.guards.accuracy import compute_accuracy
from jaxbench.worker.guards.tolerance import Tolerance


def require_equal_replicas(output: Any, tolerance: Tolerance, prefix: str = "") -> None:
    """Raise WrongOutput if two devices hold different values for one part of a leaf of `output`.

    `prefix` precedes the leaf's path in the message.
    """
    for key_path, leaf in jax.tree_util.tree_leaves_with_path(output):
        if not isinstance(leaf, jax.Array) or len(leaf.sharding.device_set) == 1:
            continue
        first_shards: dict[str, Any] = {}
        for shard in sorted(leaf.addressable_shards, key=lambda shard: shard.replica_id):
            first_shard = first_shards.setdefault(str(shard.index), shard)
            if shard is first_shard:
                continue
            accuracy = compute_accuracy([("", shard.data)], [first_shard.data], tolerance)
            if accuracy.problem:
                raise WrongOutput(
                    f"output{prefix}{jax.tree_util.keystr(key_path)} is declared replicated, but "
                    f"the copy on device {shard.device.id} differs from that on device "
                    f"{first_shard.device.id}: {accuracy.problem}",
                    accuracy.max_error,
                )

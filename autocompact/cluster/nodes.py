"""The cluster's nodes: which of them have sandboxes, and which one is home to a task.

A task's home is the node that holds its image and, if it can, runs its episodes.
"""

import logging
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autocompact.cluster.connection import join_cluster, within
from autocompact.config import RolloutConfig
from autocompact.environments.sandboxes import Sandboxes
from autocompact.errors import UserError
from autocompact.tasks.task import Task
from autocompact.utils.hashing import digest
from autocompact.utils.plugins import Bundle

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    """A live node of the Ray cluster."""

    id: str
    name: str  # Unlike the id, it is the same after Ray restarts.
    resources: frozenset[str]

    @property
    def placement(self) -> dict[str, Any]:
        """The Ray options that put a task or an actor on this node."""
        # No CPU is claimed, so that learners and replicas always find theirs.
        strategy = NodeAffinitySchedulingStrategy(self.id, soft=False)
        return {"scheduling_strategy": strategy, "num_cpus": 0}

    def start(self, work: Callable[..., object], config: RolloutConfig, *arguments: object) -> Any:
        """Start `work(config, *arguments)` on this node, with the recipe's plug-ins."""
        remote: Any = ray.remote(max_calls=1)(_with_plugins).options(**self.placement)
        return remote.remote(Bundle.of(config.plugins), work, config, *arguments)


def _with_plugins(bundle: Bundle, work: Callable[..., object], *arguments: object) -> object:
    bundle.install()
    return work(*arguments)


def live_nodes() -> list[Node]:
    """Return the nodes that are alive, each with a unique name."""
    nodes, seen = [], Counter[str]()
    for node in sorted(filter(lambda n: n["Alive"], ray.nodes()), key=lambda n: n["NodeID"]):
        seen[name := node["NodeName"]] += 1
        unique = name if seen[name] == 1 else f"{name}#{seen[name]}"
        nodes.append(Node(node["NodeID"], unique, frozenset(node["Resources"])))
    return nodes


def check_shared(config: RolloutConfig) -> None:
    """Raise UserError unless every node that the job uses sees the same folder at `out`.

    A node with a folder of its own there would write journals that no other node can read.
    """
    join_cluster(config.cluster)
    wanted = config.cluster.sandbox_resource
    nodes = [node for node in live_nodes() if not wanted or {wanted, "GPU"} & node.resources]
    with tempfile.NamedTemporaryFile(dir=config.out, prefix=".shared-") as mark:
        looks = [node.start(_exists, config, mark.name) for node in nodes]
        seen = within(config.cluster.timeout, "looking for `out`", partial(ray.get, looks))
    if blind := [node.name for node, sees in zip(nodes, seen, strict=True) if not sees]:
        raise UserError(
            f"{config.out} must be shared by all nodes, and is not by {', '.join(blind)}"
        )


def _exists(config: RolloutConfig, path: str) -> bool:
    return os.path.exists(path)


def sandbox_nodes(config: RolloutConfig, task: Task, network: bool = False) -> list[Node]:
    """Return the nodes whose sandboxes pass a check with this task, and warn of the others."""
    join_cluster(config.cluster)
    wanted = config.cluster.sandbox_resource
    nodes = [node for node in live_nodes() if not wanted or wanted in node.resources]
    if not nodes:
        raise UserError(f"cluster.sandbox_resource: no node has the Ray resource {wanted}")
    trials = [node.start(sandbox_fault, config, task, network) for node in nodes]
    faults = within(config.cluster.timeout, "trying the sandboxes", partial(ray.get, trials))
    if all(faults):
        raise UserError(f"no node has a sandbox. On {nodes[0].name}: {faults[0]}")
    for node, fault in zip(nodes, faults, strict=True):
        if fault:
            log.warning("%s runs no episodes: %s", node.name, fault)
    return [node for node, fault in zip(nodes, faults, strict=True) if not fault]


def sandbox_fault(config: RolloutConfig, task: Task, network: bool) -> str | None:
    """Return why this node cannot give the task a sandbox, or None if it can."""
    try:
        Sandboxes(config).check([task], network)
    except UserError as error:
        return str(error)
    return None


def by_preference(nodes: Sequence[Node], task: Task) -> list[Node]:
    """Return the nodes in the task's order of preference, with its home first.

    The order comes from a hash, so if a node comes or goes, only that node's tasks move.
    """
    return sorted(nodes, key=lambda node: digest(task.id, node.name))


def at_home[Value](
    config: RolloutConfig, tasks: Sequence[Task], work: Callable[[Sequence[Task]], list[Value]]
) -> list[Value]:
    """Have each node work on its own tasks, so that it holds only their images."""
    nodes, shares = sandbox_nodes(config, tasks[0]), defaultdict(list)
    for task in tasks:
        shares[by_preference(nodes, task)[0]].append(task)
    started = [node.start(_checked, config, work, share) for node, share in shares.items()]
    each = config.cluster.timeout * max(map(len, shares.values()))
    found = within(config.images.patience + each, "preparing the tasks", partial(ray.get, started))
    return [value for values in found for value in values]


def _checked[Value](
    config: RolloutConfig, work: Callable[[Sequence[Task]], list[Value]], tasks: Sequence[Task]
) -> list[Value]:
    Sandboxes(config).check(tasks)
    return work(tasks)

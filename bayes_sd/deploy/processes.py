"""The processes of one replica, in every pool and on every node, as lines for a shell."""

import shlex
from collections.abc import Callable, Mapping
from typing import NamedTuple

from bayes_sd.deploy.launch import LaunchPlan

FIRST_NODE, THIS_NODE = "YOUR_FIRST_NODE_IP", "YOUR_NODE_IP"


class Process(NamedTuple):
    words: list[str]
    environment: dict[str, str]


# Gives a worker's process on the node with this number, from 0.
type Engine = Callable[[LaunchPlan, int], Process]


def option_words(options: Mapping[str, object]) -> list[str]:
    """True is a flag without a value. False and None leave the option out."""
    given = {flag: value for flag, value in options.items() if value is not None and value is not False}
    return [
        word for flag, value in given.items() for word in ([flag] if value is True else [flag, str(value)])
    ]


def shell_lines(launch: LaunchPlan, engine: Engine, *, brief: bool = False) -> str:
    """One line, or where a replica has several processes, a comment and a line for each.

    A `brief` form has only each worker's first node.
    """
    lines = []
    for pool, workers, worker in launch.pools:
        nodes = worker.server.nodes
        for node in range(1 if brief else nodes):
            whose = f"each of {workers} workers" if workers > 1 else "one worker"
            place = [f"{pool} pool, {whose}"] if pool else []
            place += [f"node {node + 1} of {nodes}"] if nodes > 1 else []
            if place:
                lines.append(f"# {', '.join(place).capitalize()}")
            words, environment = engine(worker, node)
            lines.append(shlex.join([*(f"{name}={value}" for name, value in environment.items()), *words]))
    if brief and any(worker.server.nodes > 1 for _, _, worker in launch.pools):
        lines.append(f"# For the other nodes, give --emit {words[0]}")
    return "\n".join(lines)

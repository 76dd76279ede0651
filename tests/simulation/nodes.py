"""How an engine's ranks are spread over hosts. `nodes` has the number of each rank's host."""

import collections

from tests.simulation import configs


def draw_nodes(rng, ranks):
    """One to three hosts: mostly in equal runs as by `--nnodes`, and else anyhow, as Ray may."""
    hosts = rng.randint(1, min(3, ranks))
    if not ranks % hosts and rng.random() < 0.7:
        return _in_equal_runs(ranks, hosts)
    nodes = [*range(hosts), *rng.choices(range(hosts), k=ranks - hosts)]
    return sorted(nodes) if rng.random() < 0.5 else rng.sample(nodes, ranks)


def spread(config, nodes):
    """The configuration with which vLLM would place the ranks so."""
    hosts = max(nodes) + 1
    if len(nodes) % hosts or nodes != _in_equal_runs(len(nodes), hosts):
        return configs.changed(config, parallel_config={"distributed_executor_backend": "ray"})
    return configs.changed(config, parallel_config={"nnodes": hosts})


def traits_of(nodes, model):
    if not max(nodes):
        return []
    in_a_stage = len(nodes) // model.ranks.get("pipeline_ranks", 1)
    stages = [set(nodes[first : first + in_a_stage]) for first in range(0, len(nodes), in_a_stage)]
    splits_a_stage = any(len(stage) > 1 for stage in stages)
    has_repeats = model.kinds == ("mla",) and set(model.ranks) == {"tensor_ranks"}
    return [
        f"{max(nodes) + 1} hosts",
        *["tensor ranks across hosts"] * (splits_a_stage and "tensor_ranks" in model.ranks),
        *["stages across hosts"] * any(stage != stages[0] for stage in stages),
        *["repeated KV across hosts"] * has_repeats,
        *["hosts of unequal size"] * (len(set(collections.Counter(nodes).values())) > 1),
    ]


def _in_equal_runs(ranks, hosts):
    return [rank * hosts // ranks for rank in range(ranks)]

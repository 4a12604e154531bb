"""Read a site's rules from the `[slurm]` settings. backends/slurm/allocation.py applies them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tpython.base import units
from tpython.config import flags
from tpython.config.files import Table
from tpython.model import PRIORITIES, Partition, Policy

_NUMBERS = {
    "min_gpus": flags.at_least(0),
    "cpus": flags.at_least(1),
    "cpus_per_gpu": flags.at_least(1),
    "mem": units.parse_size,
    "mem_per_gpu": units.parse_size,
}


def read(tables: Iterable[Table]) -> Policy:
    """Later files win, key by key."""
    policy = Policy({}, "", {}, {}, {})
    for table in tables:
        table.allow(Policy._fields)
        defaults = flags.overlay(policy.defaults, flags.from_table(table.table("defaults")))
        cpu_partition = _names(table, ["cpu_partition"]).get("cpu_partition", policy.cpu_partition)
        policy = policy._replace(defaults=defaults, cpu_partition=cpu_partition)
        priority, constraints = table.table("priority"), table.table("constraints")
        priority.allow(PRIORITIES)
        policy.priority.update(_names(priority, priority.data))
        policy.constraints.update(_names(constraints, constraints.data))
        partitions = table.table("partitions")
        for name in partitions.data:
            rules = _rules(partitions.table(name))
            policy.partitions[name] = policy.partitions.get(name, Partition())._replace(**rules)
    return policy


def _names(table: Table, keys: Iterable[str]) -> dict[str, str]:
    return {key: table.convert(key, flags.line) for key in keys if table.get(key, str, "")}


def _rules(table: Table) -> dict[str, Any]:
    table.allow(Partition._fields)
    rules: dict[str, Any] = {
        key: table.convert(key, parse) for key, parse in _NUMBERS.items() if key in table.data
    }
    if "allow_nodelist" in table.data:
        rules["allow_nodelist"] = table.get("allow_nodelist", bool, True)
    return rules

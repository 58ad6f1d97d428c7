"""The tree of draft tokens in speculative decoding, and the tables that describe it."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

Tensor = torch.Tensor
Node = tuple[int, ...]  # The child taken at each level, from the root down.


@dataclass
class TreeAttnMetadata:
    """Nodes are numbered by depth and then by value, after the root, which is number 0."""

    tree_choices: Sequence[Node]  # In that order, without the root.
    attention_bias: Tensor  # [nodes, nodes]: a node sees itself and its ancestors.
    tree_indices: Tensor  # Each node's place among the candidates of all levels, end to end.
    retrieval_indices: Tensor  # [leaves, levels]: the path to each leaf, padded with -1.
    path_lengths: list[int]
    tree_seq_position_ids: Tensor  # Each node's depth.
    parent_node_indices: Tensor  # Of each node but the root.
    child_node_indices: Tensor  # Numbered without the root, padded with the last; 0 for a leaf.
    num_children_per_node: Tensor
    candidate_idx: Tensor  # Of each node but the root: its place among its siblings.
    num_nodes_per_level: Tensor
    num_nodes_per_level_cpu: Tensor
    num_children_per_node_at_level: list[Tensor]
    num_children_per_node_at_level_cpu: list[Tensor]
    subtree_sizes: list[int]  # The nodes down to each level.

    @classmethod
    def from_tree_choices(
        cls,
        tree_choices: Sequence[Node],
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> "TreeAttnMetadata":
        nodes = _sorted_nodes(tree_choices)
        number = {node: index for index, node in enumerate(nodes)}
        paths = [[number[node[:depth]] for depth in range(len(node) + 1)] for node in nodes]
        children: list[list[int]] = [[] for _ in nodes]
        for *_, parent, child in paths[1:]:
            children[parent].append(child)
        levels = [list(level) for _, level in itertools.groupby(nodes, len)]
        level_sizes = [len(level) for level in levels]
        candidates = [1, *(1 + max(node[-1] for node in level) for level in levels[1:])]
        first_candidate = [0, *itertools.accumulate(candidates)]
        to_leaves = [path for path in paths[1:] if not children[path[-1]]]
        counts = torch.tensor([len(each) for each in children], device="cpu")
        widest = max(int(counts.max()), 1)
        child_rows = [(each or [1]) + (each or [1])[-1:] * widest for each in children]
        bias = torch.full((len(nodes), len(nodes)), -torch.inf, dtype=dtype, device="cpu")
        for row, path in zip(bias, paths, strict=True):
            row[path] = 0

        def tensor(values: Any, kind: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(values, dtype=kind, device=device)

        return cls(
            tree_choices=nodes[1:],
            attention_bias=bias.to(device or torch.get_default_device()),
            tree_indices=tensor([0, *(first_candidate[len(x)] + x[-1] for x in nodes[1:])]),
            retrieval_indices=tensor([x + [-1] * (len(levels) - len(x)) for x in to_leaves]),
            path_lengths=[len(path) for path in to_leaves],
            tree_seq_position_ids=tensor([len(node) for node in nodes], torch.int32),
            parent_node_indices=tensor([path[-2] for path in paths[1:]]),
            child_node_indices=tensor([row[:widest] for row in child_rows]) - 1,
            num_children_per_node=tensor(counts.tolist()),
            candidate_idx=tensor([children[path[-2]].index(path[-1]) for path in paths[1:]]),
            num_nodes_per_level=tensor(level_sizes),
            num_nodes_per_level_cpu=torch.tensor(level_sizes, device="cpu"),
            num_children_per_node_at_level=list(tensor(counts.tolist()).split(level_sizes)),
            num_children_per_node_at_level_cpu=list(counts.split(level_sizes)),
            subtree_sizes=list(itertools.accumulate(level_sizes)),
        )

    @classmethod
    @functools.lru_cache
    def from_tree_choices_cached(
        cls,
        tree_choices: tuple[Node, ...],
        dtype: torch.dtype | None = None,
        device: torch.device | None = None,
    ) -> "TreeAttnMetadata":
        return cls.from_tree_choices(tree_choices, dtype, device)


def _sorted_nodes(tree_choices: Sequence[Node]) -> list[Node]:
    nodes = [(), *sorted(map(tuple, tree_choices), key=lambda node: (len(node), node))]
    known = set(nodes)
    if len(known) != len(nodes):
        raise ValueError("tree_choices repeats a node, or lists the root; give each node once")
    for node in nodes[1:]:
        if node[:-1] not in known:
            raise ValueError(f"tree_choices has {node} but not its parent; add {node[:-1]}")
    return nodes


def construct_tree_choices(branching: Sequence[int]) -> list[Node]:
    """The tree whose nodes at depth ``d`` have ``branching[d]`` children each."""
    levels = (branching[: depth + 1] for depth in range(len(branching)))
    return [node for widths in levels for node in itertools.product(*map(range, widths))]


def construct_full_tree_choices(tree_depth: int, branching: int) -> list[Node]:
    """The tree with `tree_depth` levels below the root."""
    return construct_tree_choices([branching] * tree_depth)


def get_full_tree_size(tree_depth: int, branching: int) -> int:
    """The nodes of a tree with `tree_depth` levels, the root's included."""
    return sum(branching**depth for depth in range(tree_depth))

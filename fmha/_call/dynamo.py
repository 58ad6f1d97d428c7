"""All that fmha asks of Dynamo's insides. It imports Dynamo, so only traced code imports it."""

from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import higher_order_ops


@torch.compiler.assume_constant_result
def may_break_graph() -> bool:
    """Not with ``fullgraph`` or export, nor in the body of an operator such as a checkpoint."""
    translator = InstructionTranslator.current_tx()
    graph = translator.output
    is_forbidden = translator.one_graph or graph.export
    is_forbidden = is_forbidden or torch._dynamo.utils._get_error_on_graph_break()
    return not is_forbidden and graph.current_tracer is graph.root_tracer


class _Inlined(higher_order_ops.BaseHOPVariable):
    supports_aliasing = supports_input_mutation = True


@torch.compiler.assume_constant_result
def allow_aliases(name: str) -> None:
    """For a higher-order operator that no compiler sees, since it only runs its body.

    Its inputs may then be views of one tensor, as a query, key and value often are.
    """
    classes: Any = higher_order_ops._hop_name_to_variable_class
    classes[name] = _Inlined

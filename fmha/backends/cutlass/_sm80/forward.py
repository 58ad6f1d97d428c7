"""Plans the forward kernel."""

from fmha._ops.draft import Draft
from fmha.backends._native_launch import launch
from fmha.backends._native_training import params_of, prepare_inputs, sources
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._sm80.variants import Variant
from fmha.native._source import symbol


def plan(draft: Draft, variant: Variant, machine: Machine) -> None:
    prepare_inputs(draft, variant.scores)
    draft.allocate_results(draft.problem.v.shape[-1], any_strides=True)
    params = params_of(draft, machine.multiprocessors)
    launch(draft, variant.forward_unit(), symbol(), params, sources(draft), stride_unit=1)

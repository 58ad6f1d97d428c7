"""What fmha takes for granted about private parts of torch and Triton. None of it needs a GPU.

After an upgrade, a failure here names what changed.
"""

import dataclasses
import functools
import inspect
import re
from pathlib import Path

import pytest
import torch

import fmha
from fmha._ops.draft import allocator, reinterpret

SOURCE = "\n".join(path.read_text() for path in Path(fmha.__file__).parent.rglob("*.py"))

# The arguments that we pass by position, and after the star those that we pass by name.
OPERATORS = {
    "_flash_attention_forward": "query key value cum_seq_q cum_seq_k max_q max_k dropout_p "
    "is_causal return_debug_mask * scale window_size_left window_size_right seqused_k",
    "_flash_attention_backward": "grad_out query key value out logsumexp cum_seq_q cum_seq_k max_q "
    "max_k dropout_p is_causal rng_state unused * scale window_size_left window_size_right",
    "_efficient_attention_forward": "query key value bias cu_seqlens_q cu_seqlens_k max_seqlen_q "
    "max_seqlen_k dropout_p custom_mask_type compute_log_sumexp * scale",
    "_efficient_attention_backward": "grad_out_ query key value bias out cu_seqlens_q cu_seqlens_k "
    "max_seqlen_q max_seqlen_k logsumexp dropout_p philox_seed philox_offset custom_mask_type "
    "bias_requires_grad * scale",
    "_scaled_dot_product_cudnn_attention": "query key value attn_bias compute_log_sumexp dropout_p "
    "is_causal * scale",
    "_scaled_dot_product_cudnn_attention_backward": "grad_out query key value out logsumexp "
    "philox_seed philox_offset attn_bias cum_seq_q cum_seq_k max_q max_k dropout_p is_causal "
    "* scale",
    "_scaled_dot_product_flash_attention_for_cpu": "query key value dropout_p is_causal "
    "* attn_mask scale",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "grad_out query key value out "
    "logsumexp dropout_p is_causal * attn_mask scale",
}


def test_every_private_name_of_torchs_exists():
    names = set(re.findall(r"\btorch\.((?:_C|autograd|_foreach\w+)(?:\.\w+)*)", SOURCE))
    assert len(names) > 15
    declared = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    for name in names:
        if name.startswith("_C._cuda_") and torch.version.cuda is None:
            assert f"def {name.removeprefix('_C.')}(" in declared
        else:
            functools.reduce(getattr, name.split("."), torch)


def test_every_private_operator_is_listed():
    assert set(re.findall(r"(?:ops\.aten\.|torch\.(?=_scaled))(_\w+)", SOURCE)) == set(OPERATORS)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_takes_what_we_pass_and_needs_no_more(name):
    by_position, by_name = (part.split() for part in OPERATORS[name].split("*"))
    arguments = getattr(torch.ops.aten, name).default._schema.arguments
    assert [x.name for x in arguments[: len(by_position)]] == by_position
    rest = arguments[len(by_position) :]
    assert set(by_name) <= {x.name for x in rest} and all(x.has_default_value() for x in rest)


@pytest.mark.parametrize(
    "backend", [fmha.cudnn, fmha.flash, fmha.efficient], ids=lambda x: x.__name__
)
def test_torchs_own_shape_rules_give_the_results_that_we_unpack(backend):
    q = torch.empty(2, 70, 2, 3, 64, dtype=torch.float16, device="meta")
    k = torch.empty(2, 90, 2, 1, 64, dtype=torch.float16, device="meta")
    problem = fmha.Inputs(q, k, k).to_problem()
    out, lse = backend.FwOp.run(problem, True)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (2, 2, 3, 70), torch.float32)
    if backend is fmha.efficient and torch.__version__ < "2.15":
        return  # The shape rule of its backward does not match its own schema.
    gradients = backend.BwOp.run(problem, fmha.common.BackwardInputs(out, lse, out, None, False))
    assert [x.shape for x in gradients[:3]] == [x.shape for x in problem[:3]]


def test_the_allocator_of_compiled_graphs_takes_what_we_pass():
    tensor = allocator((2, 3), (3, 1), torch.float16, torch.device("cpu"))()
    assert (tensor.shape, tensor.dtype, tensor.stride()) == ((2, 3), torch.float16, (3, 1))


def test_a_reinterpreted_tensor_starts_where_its_source_does():
    source = torch.arange(12.0)[3:]
    assert reinterpret(source, (2, 2), (1, 4)).tolist() == [[3, 7], [4, 8]]


def test_the_private_getters_of_settings_agree_with_the_public_ones():
    precision = torch._C._get_fp32_precision_getter("cuda", "matmul")
    assert precision == torch.backends.cuda.matmul.fp32_precision
    assert torch._C._get_deterministic_algorithms() == torch.are_deterministic_algorithms_enabled()
    assert callable(torch.cuda._exchange_device) and callable(torch.cuda._maybe_exchange_device)


def test_a_triton_descriptor_needs_only_the_fields_that_we_set():
    """We make descriptors without their constructor, so the others must be class attributes."""
    descriptor = pytest.importorskip("triton.tools.tensor_descriptor").TensorDescriptor
    fields = {field.name for field in dataclasses.fields(descriptor)}
    ours = {"base", "shape", "strides", "block_shape"}
    assert ours <= fields and all(hasattr(descriptor, name) for name in fields - ours)
    assert descriptor.padding == "zero"


def test_a_compiled_triton_kernel_launches_on_the_stream_that_we_name():
    kernel = pytest.importorskip("triton.compiler").CompiledKernel
    assert "(*args, stream=None)" in inspect.getsource(kernel.__getitem__)


def test_a_guard_tells_tensors_apart():
    from fmha._call.signature import guard_of

    x = torch.zeros(2, 3, 3)
    others = [x.mT, x[:1], x.half(), x.to("meta"), x.clone().requires_grad_(), torch._neg_view(x)]
    others += [torch.nn.Parameter(x, False), torch._efficientzerotensor(x.shape), None]
    with torch.inference_mode():
        others.append(x.clone())
    fits = guard_of([x])
    assert fits(x.clone()) and not any(map(fits, others))

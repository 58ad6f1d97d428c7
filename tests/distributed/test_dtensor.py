"""DTensors as arguments, and all of PyTorch's kinds of parallelism on one mesh.

Functions named ``on_...`` run in the ranks, which stay on the CPU: gloo has no collective for most
of what DTensors do on a GPU. With a GPU, one rank on NCCL runs too.
"""

import copy

import float8
import oracle
import pytest
import torch
import torch.nn.functional as F
from framework import DEVICE, DTYPE
from functions import Function
from ranks import World
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fmha
from fmha import attn_bias as ab
from fmha.distributed import ContextParallel

CAUSAL, WHOLE = ab.LowerTriangularMask(), Replicate()
_meshes = {}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with World(tmp_path_factory.mktemp("gloo"), 8) as world:
        yield world


def mesh_of(*names, shape=(2, 2, 2)):
    if shape not in _meshes:
        _meshes[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "cp", "tp"))
    return _meshes[shape][names]


def spread(x, mesh, placements):
    """An axis of one element is broadcast, and so not divided."""
    own = [WHOLE if p.is_shard() and x.shape[p.dim] == 1 else p for p in placements]
    return distribute_tensor(x.detach(), mesh, own).requires_grad_(x.requires_grad)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def judge(mesh, placements, inputs, bias=None, attend=None, is_local=True, **options):
    leaves = {f"d{n}": spread(x, mesh, placements) for n, x in zip("qkv", inputs, strict=True)}
    with CommDebugMode() as sent:
        out = (attend or fmha.memory_efficient_attention)(*leaves.values(), bias, **options)
    assert not is_local or (out.placements, sent.get_total_counts()) == (leaves["dq"].placements, 0)
    for name, x in ("dbias", oracle.bias_tensor(bias)), ("dsinks", options.get("sinks")):
        leaves |= {name: x} if x is not None and x.requires_grad else {}
    leaves |= getattr(options.get("score_mod"), "trained", {})
    grad = torch.randn_like(inputs[0])
    found = torch.autograd.grad(out, [*leaves.values()], spread(grad, mesh, out.placements))
    results = {"out": whole(out), **dict(zip(leaves, map(whole, found), strict=True))}
    oracle.assert_accurate(results, *inputs, bias, grad, **options)


def qkv(batch=3, heads=(4,), key_heads=None, **like):
    shapes = (batch, 10, *heads, 64), *[(batch, 10, *(key_heads or heads), 64)] * 2
    return [torch.randn(shape, requires_grad=True, **like) for shape in shapes]


def judge_float8_pages(mesh):
    q, codes = torch.randn(1, 2, 4, 64), torch.randn(3, 8, 4, 64).to(torch.float8_e4m3fn)
    table, scales = torch.tensor([[2, 0]], dtype=torch.int32), {"k_scale": torch.rand(4)}
    mask = ab.PagedBlockDiagonalPaddedKeysMask.from_seqlens([2], [13], table, 8)
    own = codes.chunk(2, 2)[mesh.get_local_rank(1)]
    cache = DTensor.from_local(own, mesh, [WHOLE, Shard(2)], run_check=False)
    query = spread(q, mesh, [WHOLE, Shard(2)])
    out = fmha.memory_efficient_attention(query, cache, cache, mask, **scales, v_scale=0.5)
    real = codes.double().flatten(0, 1)[None]
    oracle.assert_accurate(
        {"out": whole(out)}, q, real * scales["k_scale"][:, None], real / 2, mask
    )


def judge_float8_blocks(mesh):
    codes, scales, real = float8.Call.of(*(x.detach() for x in qkv(batch=2)), (4, "head", 4))
    rank = mesh.get_local_rank(1)
    given = (DTensor.from_local(x.chunk(2, 2)[rank], mesh, [WHOLE, Shard(2)]) for x in codes)
    out = fmha.memory_efficient_attention(*given, CAUSAL, **scales)
    float8.assert_accurate(fmha.portable.FwOp, {"out": whole(out)}, real, CAUSAL)


def on_placements(size):
    mesh = mesh_of("dp", "tp")
    by_batch_and_head = [Shard(0), Shard(2)]
    for placements in by_batch_and_head, [WHOLE, WHOLE], [Shard(2), Shard(2)], [WHOLE, Shard(0)]:
        judge(mesh, placements, qkv(), CAUSAL)
    judge(mesh, [Shard(0), WHOLE], qkv(heads=()), CAUSAL)
    judge(mesh, [Shard(2), Shard(3)], qkv(heads=(2, 2), key_heads=(2, 1)), CAUSAL)
    judge(mesh, [Shard(1), Shard(3)], qkv(), CAUSAL, is_local=False)
    packed = ab.BlockDiagonalCausalMask.from_seqlens([3, 7], device="cpu")
    judge(mesh, [WHOLE, Shard(2)], qkv(batch=1), packed, alibi_slopes=torch.rand(2, 4))
    judge_float8_pages(mesh)
    judge_float8_blocks(mesh)
    for shape in (3, 4, 10, 10), (1, 4, 1, 10), (10, 10):
        judge(mesh, by_batch_and_head, qkv(), torch.randn(shape, requires_grad=True))
    visible = torch.rand(3, 4, 10, 10) > 0.3
    for mask in visible, ab.TileMask.from_dense(visible):
        judge(mesh, by_batch_and_head, qkv(), mask)
    judge(mesh, by_batch_and_head, qkv(), ab.KeyRangeMask.prefix_lm(10, [1, 5, 9], device="cpu"))
    scores = {"sinks": torch.randn(4, requires_grad=True), "alibi_slopes": torch.rand(3, 4)}
    judge(mesh, by_batch_and_head, qkv(), CAUSAL, softcap=3.0, **scores)
    table = torch.randn(3, 6, 10, requires_grad=True)
    function = Function(lambda s, b, h, i, j, table: s + table[b, h, j], (table,))
    judge(mesh, by_batch_and_head, qkv(), score_mod=function)
    judge(mesh, [Shard(2), Shard(3)], qkv(heads=(2, 3), key_heads=(2, 1)), score_mod=function)


def test_dtensors_go_straight_in(world):
    world.run(8, on_placements)


def on_other_entry_points(size):
    mesh, placements = mesh_of("dp", "tp"), [Shard(0), Shard(2)]

    def heads_first(function):
        def attend(q, k, v, bias):
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return function(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

        return attend

    judge(mesh, placements, qkv(4), CAUSAL, heads_first(fmha.scaled_dot_product_attention))
    with fmha.integrations.sdpa.install(), fmha.record() as report:
        judge(mesh, placements, qkv(4), CAUSAL, heads_first(F.scaled_dot_product_attention))
    assert report.calls == 1 and not report.left_to_torch

    inputs, bias = qkv(4), torch.randn(4, 4, 10, 10, requires_grad=True)
    q, k, v = (spread(x, mesh, placements) for x in inputs)
    grad, held = torch.randn_like(inputs[0]), spread(bias, mesh, [Shard(0), Shard(1)])
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, held)
    own = spread(grad, mesh, placements)
    found = [out, lse, *fmha.memory_efficient_attention_backward(own, out, lse, q, k, v, held)]
    found += torch.autograd.grad(out, held, own)
    results = dict(zip(["out", "lse", "dq", "dk", "dv", "dbias"], map(whole, found), strict=True))
    oracle.assert_accurate(results, *inputs, bias, grad)

    # Ranks that are seeded alike drop other scores, except where they hold the same heads.
    same = spread(torch.ones(4, 10, 4, 64), mesh, [WHOLE, Shard(2)])
    dropped = fmha.memory_efficient_attention(same, same, same, p=0.5)
    assert not torch.equal(*whole(dropped).chunk(2, 2))
    with pytest.raises(ValueError, match="one mesh"):
        fmha.memory_efficient_attention(q, k, spread(inputs[2], mesh_of("cp"), [WHOLE]))
    return whole(dropped).tolist()


def test_other_entry_points(world):
    first, *others = world.run(8, on_other_entry_points)
    assert all(other == first for other in others)


def on_compile(size):
    attend = torch.compile(fmha.memory_efficient_attention, fullgraph=True, backend="aot_eager")
    inputs, mesh = qkv(4), mesh_of("tp")
    q, k, v = (spread(x, mesh, [Shard(2)]) for x in inputs)
    out, grad = attend(q, k, v, CAUSAL), torch.randn_like(inputs[0])
    found = out, *torch.autograd.grad(out, (q, k, v), spread(grad, mesh, [Shard(2)]))
    results = dict(zip(["out", "dq", "dk", "dv"], map(whole, found), strict=True))
    oracle.assert_accurate(results, *inputs, CAUSAL, grad)


def test_compiles_into_one_graph(world):
    world.run(8, on_compile)


def on_one_gpu(size):
    mesh = init_device_mesh("cuda", (1,))
    judge(mesh, [Shard(2)], qkv(device=DEVICE, dtype=DTYPE), CAUSAL)


@pytest.mark.gpu
def test_one_rank_on_nccl(tmp_path):
    with World(tmp_path, 1, "nccl") as world:
        world.run(1, on_one_gpu)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(32, 64), nn.Linear(32, 32), nn.Linear(32, 32)
        self.out = nn.Linear(64, 32)

    def forward(self, x, mask, attend):
        q = self.q(x).unflatten(-1, (-1, 2, 16))
        k, v = (layer(x).unflatten(-1, (-1, 1, 16)).expand_as(q) for layer in (self.k, self.v))
        return x + self.out(attend(q, k, v, mask).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 32), nn.Linear(32, 20)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, tokens, labels, mask, attend):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, mask, attend)
        return F.cross_entropy(self.head(x)[0], labels[0])


def losses_of(model, loss):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(loss())
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def on_training(size):
    model, data = Model(), torch.randint(20, (2, 2, 1, 24))  # Tokens and labels for each replica.
    masks = [ab.BlockDiagonalCausalMask.from_seqlens(x, device="cpu") for x in ([15, 9], [24])]
    single, attend = copy.deepcopy(model), fmha.memory_efficient_attention
    expected = losses_of(
        single,
        lambda: sum(single(*x, mask, attend) for x, mask in zip(data, masks, strict=True)) / 2,
    )

    parallel, replica = ContextParallel(mesh_of("cp")), mesh_of("dp").get_local_rank()
    plan = {**dict.fromkeys("qkv", ColwiseParallel()), "out": RowwiseParallel()}
    weights = mesh_of("dp", "cp")._flatten("weights")
    for block in model.blocks:
        fully_shard(parallelize_module(block, mesh_of("tp"), plan), mesh=weights)
    fully_shard(model, mesh=weights)
    own = [parallel.shard(x, masks[replica]) for x in data[replica]]
    losses = losses_of(model, lambda: model(*own, masks[replica], parallel.attention))
    torch.distributed.all_reduce(losses)
    assert expected[-1] < 0.9 * expected[0]
    torch.testing.assert_close(losses / size, expected)


def test_fsdp_with_tensor_and_context_parallelism_gets_the_loss_of_one_process(world):
    world.run(8, on_training)

"""One block of CK's kernels in PyTorch, from nothing but the arguments that CK was handed.

It follows fmha_fwd_kernel.hpp, fmha_bwd_kernel.hpp and their pipelines: the same addressing, bases
and roundings. The mask and the random numbers come from CK's own code. Every access is checked
against the tensors of the launch.
"""

import ctypes
import functools
import math

import torch

LOG2E = math.log2(math.e)
# CK reads or writes these in vectors of 16 bytes.
VECTORISED = {"q", "k", "v", "o", "do", "dk", "dv"}


def parse(words):
    pairs = (word.split("=") for word in words.decode().split())
    return {name: int(text) if text.lstrip("-").isdigit() else float(text) for name, text in pairs}


def extent(shape, strides):
    return 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


class Block:
    def __init__(self, arguments, tensors, library, dtype, batch, head):
        self.a, self.tensors, self.library, self.dtype = arguments, tensors, library, dtype
        self.batch, self.head = batch, head
        self.queries, self.keys = arguments["seqlen_q"], arguments["seqlen_k"]
        assert max(arguments["hdim_q"], arguments["hdim_v"]) <= arguments["tile_head"]
        assert arguments["hdim_q"] % 8 == arguments["hdim_v"] % 8 == 0
        unused = ("cu_seqlen_q_ptr", "cu_seqlen_k_ptr", "is_store_randval")
        assert not any(map(arguments.get, unused))

    def view(self, name, shape, dtype=None, strides_of=None):
        """The block's head of a tensor, which must lie within one tensor of the launch."""
        a, dtype, label = self.a, dtype or self.dtype, strides_of or name
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        head = self.head // a["nhead_ratio_qk"] if name in ("k", "v") else self.head
        offset = self.batch * a[f"batch_stride_{label}"] + head * a[f"nhead_stride_{label}"]
        start = a[f"{name}_ptr"] + offset * dtype.itemsize
        strides = (a[f"stride_{label}"], 1) if len(shape) == 2 else (1,)
        size = extent(shape, strides) * dtype.itemsize
        assert size < 2**31 and start % dtype.itemsize == 0
        assert name not in VECTORISED or start % 16 == strides[0] % 8 == 0, f"{name} is misaligned"
        assert any(
            0 <= start - x.data_ptr() <= extent(x.shape, x.stride()) * x.itemsize - size
            for x in self.tensors
        ), f"{name} lies outside every tensor of the launch"
        memory = (ctypes.c_char * size).from_address(start)
        return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)

    def inputs(self):
        key_dim, value_dim = self.a["hdim_q"], self.a["hdim_v"]
        shapes = (self.queries, key_dim), (self.keys, key_dim), (self.keys, value_dim)
        return [self.view(name, shape).float() for name, shape in zip("qkv", shapes, strict=True)]

    def bias(self):
        return self.view("bias", (self.queries, self.keys)) if "bias_ptr" in self.a else None

    def hidden(self, rows, columns):
        visible = torch.empty(len(rows), len(columns), dtype=torch.bool)
        window = [self.a[name] for name in ("window_size_left", "window_size_right", "mask_type")]
        rectangle = (rows.start, len(rows), columns.start, len(columns))
        address = ctypes.c_void_p(visible.data_ptr())
        self.library.visible(address, *window, self.queries, self.keys, *rectangle)
        return ~visible

    def kept(self):
        a = self.a
        assert a.get("is_drop_seed_offset_from_host", 1)
        if a.get("p_undrop_in_uint8_t", 255) == 255:
            return torch.ones(self.queries, self.keys, dtype=torch.bool)
        sizes = (self.batch, a["num_head_q"], self.queries, self.keys)
        draws = random_bytes(self.library, sizes, a["drop_seed.val"], a["drop_offset.val"])
        return draws[self.head] <= a["p_undrop_in_uint8_t"]

    def rounded(self, x):
        return x.to(self.dtype).float()

    def forward(self, tile):
        a = self.a
        rows = range(self.queries)[tile * a["tile_queries"] :][: a["tile_queries"]]
        own = slice(rows.start, rows.stop)
        q, k, v = self.inputs()
        scores = q[own] @ k.T * a["scale_s"] / (LOG2E if a["base_two"] else 1)
        if (bias := self.bias()) is not None:
            assert not a["base_two"]
            scores += bias[own]
        scores.masked_fill_(self.hidden(rows, range(self.keys)), -math.inf)
        top = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(1, keepdim=True)
        weights = (scores - top.masked_fill(top == -math.inf, 0)).exp()
        total = weights.sum(1, keepdim=True)
        out = self.rounded(weights * self.kept()[own] * a.get("rp_undrop", 1)) @ v
        self.view("o", (self.queries, a["hdim_v"]))[own] = out / total.masked_fill(total == 0, 1)
        self.view("lse", (self.queries,), torch.float32)[own] = (top + total.log())[:, 0]

    def backward(self, tile):
        a = self.a
        columns = range(self.keys)[tile * a["tile_keys"] :][: a["tile_keys"]]
        own = slice(columns.start, columns.stop)
        q, k, v = self.inputs()
        grad_out = self.view("do", (self.queries, a["hdim_v"])).float()
        lse, delta = (
            self.view(name, (self.queries,), torch.float32, "lsed")[:, None]
            for name in ("lse", "d")
        )
        scores = q @ k[own].T * a["scale"]
        if (bias := self.bias()) is not None:
            scores += LOG2E * bias[:, own].float()
        scores.masked_fill_(self.hidden(range(self.queries), columns), -math.inf)
        weights = (scores - LOG2E * lse.masked_fill(lse == -math.inf, 0)).exp2()
        kept, keep_scale = self.kept()[:, own], a.get("rp_undrop", 1)
        scale = a.get("scale_rp_undrop", a["raw_scale"])
        grad_scores = weights * (kept * (grad_out @ v[own].T) - delta)
        if bias is not None:
            grad_bias = self.view("dbias", (self.queries, self.keys))
            rows = slice(None) if grad_bias.stride(0) else slice(1)
            grad_bias[rows, own] = grad_scores[rows] * keep_scale
        grad_scores = self.rounded(grad_scores)
        self.view("dq_acc", q.shape, torch.float32).add_(grad_scores @ k[own] * scale)
        self.view("dk", k.shape)[own] = grad_scores.T @ q * scale
        self.view("dv", v.shape)[own] = self.rounded(weights * kept).T @ grad_out * keep_scale


@functools.lru_cache(maxsize=1)
def random_bytes(library, sizes, seed, offset):
    draws = torch.empty(sizes[1:], dtype=torch.uint8)
    words = map(ctypes.c_uint64, (seed, offset))
    library.random_bytes(ctypes.c_void_p(draws.data_ptr()), *sizes, *words)
    return draws

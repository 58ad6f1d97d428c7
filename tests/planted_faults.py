"""Shows that the tests can fail: ``python tests/planted_faults.py [WORD...]``.

Each fault whose name has one of the words is planted in a copy of the tree. The tests that CI runs
for that part must then fail.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TRITON = "fmha/backends/triton/_kernels"


class Fault(NamedTuple):
    path: str
    right: str
    wrong: str
    tests: str


FAULTS = {
    "mma.sync: the causal edge is off by one": Fault(
        "csrc/cuda/common/mask.cuh",
        "diagonal + problem.window_right + 1",
        "diagonal + problem.window_right",
        "backends/test_cutlass_sm80.py -k 'not compiles'",
    ),
    "mma.sync: dK loses the scale": Fault(
        "csrc/cuda/sm80/backward.cuh",
        "write_gradient<Element>(dk, problem.scale,",
        "write_gradient<Element>(dk, 1.f,",
        "backends/test_cutlass_sm80.py -k 'not compiles'",
    ),
    "mma.sync: dropout ignores the sequence": Fault(
        "csrc/cuda/common/dropout.cuh",
        "at.head, at.sequence)",
        "at.head, 0)",
        "backends/test_cutlass_sm80.py -k every_feature",
    ),
    "mma.sync: a large LSE is trusted": Fault(
        "csrc/cuda/sm80/recount.cuh",
        "terms.log2_divisor = log2_sum;",
        "terms.log2_divisor = 0.f;",
        "ops/test_ops_numbers.py -k simulated",
    ),
    "mma.sync: a length past its slot is followed": Fault(
        "csrc/cuda/common/sequence.cuh",
        "(limit == 0 || range.end - range.begin <= limit)",
        "true",
        "ops/test_broken_sequences.py -k sm86",
    ),
    "agenda: a sequence with other pages is given the prefix": Fault(
        "csrc/cuda/cache/survey.cuh",
        "could_share && (is_bad || differs)",
        "could_share && is_bad",
        "backends/test_serving.py -k prefix",
    ),
    "Hopper: keys before a sequence's first are seen": Fault(
        "csrc/cuda/sm90/forward/consumer.cuh",
        "work().first_key - step_.key()",
        "0",
        "backends/test_serving.py -k within_a_page",
    ),
    "Hopper: negative peaks are compared as integers": Fault(
        "csrc/cuda/common/softmax.cuh",
        "__all_sync(kAllLanes, signs >= 0)",
        "__any_sync(kAllLanes, signs >= 0)",
        "backends/test_softmax.py -k 'either_sign and hopper'",
    ),
    "Hopper: a warp that skips a tile keeps the last one's weights": Fault(
        "csrc/cuda/sm90/forward/consumer.cuh",
        "word = zero;",
        "word |= zero;",
        "backends/test_softmax.py -k see_nothing_of",
    ),
    "decoder: the last page cannot be reached": Fault(
        "csrc/cuda/decoder/cache.cuh",
        "page_count - 1)",
        "page_count - 2)",
        "backends/test_decoding.py -k wave64F",
    ),
    "ck: the scale is not in base 2": Fault(
        "csrc/hip/forward.hpp",
        "p.scale * ck_tile::log2e_v<float>",
        "p.scale",
        "backends/test_ck.py -k arguments",
    ),
    "triton: dropout has a wrong offset": Fault(
        f"{TRITON}/dropout.py", "(k0 // 4 + ", "(k0 // 8 + ", "ops/test_ops_dropout.py -k tritonF"
    ),
    "triton: a partly visible tile is skipped": Fault(
        f"{TRITON}/walk.py",
        "flags & _SOME_VISIBLE != 0,",
        "flags == _SOME_VISIBLE,",
        "ops/test_ops.py -k 'tritonF and TileMask'",
    ),
    "triton: the last key of a band is not visited": Fault(
        "fmha/backends/_triton_keys.py",
        "end + seq.highest, seq.k_len)",
        "end + seq.highest - 1, seq.k_len)",
        "ops/test_ops.py ops/test_ops_field_cases.py ops/test_ops_properties.py -k tritonF",
    ),
    "triton: the gradient of the LSE is dropped": Fault(
        f"{TRITON}/backward.py",
        "1) - row_grad_lse",
        "1) - 0 * row_grad_lse",
        "ops/test_ops.py -k 'tritonF and lse_gradient'",
    ),
    "triton: unused keys get no zero gradient": Fault(
        "fmha/backends/triton/_backward.py",
        "zeroed=skips_keys",
        "zeroed=shared",
        "ops/test_ops.py -k 'bias_class and tritonF'",
    ),
    "portable: an empty row has an LSE of 0": Fault(
        "fmha/backends/portable/_fused.py",
        "== -torch.inf, -torch.inf)",
        "== -torch.inf, 0)",
        "backends/test_portable.py -k row_without_keys",
    ),
    "portable: a second derivative lacks the softcap's curvature": Fault(
        "fmha/backends/portable/_second.py",
        "capped * (2 / cap)",
        "capped * 0",
        "ops/test_ops_second_derivatives.py -k portableF",
    ),
    "masks: a window is one key too wide": Fault(
        "fmha/attn_bias/_base.py",
        "window_size, 1) - 1, 0, bottom_right)",
        "window_size, 1), 0, bottom_right)",
        "attn_bias/test_bias_vectors.py",
    ),
    "masks: a key range reaches one cell too few": Fault(
        "fmha/_tiles/pytorch.py",
        "last = touches.shape[-1] - 1 -",
        "last = touches.shape[-1] - 2 -",
        "tiles/test_tiles.py",
    ),
    "autograd: a hook on an expanded key sees only the sum": Fault(
        "fmha/_call/repeats.py",
        "            self._hooks\n",
        "            False\n",
        "call/test_expanded_gradients.py",
    ),
    "merge: what an empty part holds is used": Fault(
        "fmha/_merge/pytorch.py",
        "part.out.to(dtype).masked_fill(hidden, 0), weight",
        "part.out.to(dtype), weight",
        "merge/test_merge_parts.py -k 'not kernel'",
    ),
    "portable: a whole call's empty row has an LSE of 0": Fault(
        "fmha/backends/portable/_whole.py",
        "== -torch.inf, -torch.inf)",
        "== -torch.inf, 0)",
        "ops/test_ops_field_cases.py ops/test_ops_masks.py -k portableF",
    ),
    "plans: the signature ignores the band": Fault(
        "fmha/_call/attend.py",
        "given = options, state.text,",
        "given = (*options[:-1], rest and (*rest[:4], None, *rest[5:])), state.text,",
        "ops/test_ops.py -k one_shape",
    ),
    "plans: a backward ignores the strides of what was saved": Fault(
        "fmha/_call/plans.py",
        "if fits(*values):\n                # A record",
        "if 'out' in tensors or fits(*values):\n                # A record",
        "call/test_plans.py -k another_form",
    ),
    "plans: a backward takes the last one's plan at any address": Fault(
        "fmha/_call/plans.py",
        "is_usual(values) and found[0](*values)",
        "found[0](*values)",
        "call/test_plans.py -k differs_from_the_last",
    ),
    "plans: a growing cache keeps its first length": Fault(
        "fmha/backends/_native_launch.py",
        "        put_length(filled, keys_at, keys)\n",
        "",
        "ops/test_ops_plans.py -k growing",
    ),
}


def plant(fault, tree):
    path = tree / fault.path
    text = path.read_text()
    assert text.count(fault.right) == 1, f"{fault.path} no longer has one {fault.right!r}"
    path.write_text(text.replace(fault.right, fault.wrong))


def first_failure(fault):
    """The test that catches the fault, or None."""
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, "tree")
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "_cutlass", "build"))
        plant(fault, tree)
        options = ["-x", "-q", "--tb=no", "-p", "no:cacheprovider"]
        run = subprocess.run(
            [sys.executable, "-m", "pytest", *options, *shlex.split(fault.tests)],
            cwd=tree / "tests",
            env=os.environ | {"PYTHONPATH": str(tree), "COLUMNS": "400"},
            capture_output=True,
            text=True,
        )
    failures = [line for line in run.stdout.splitlines() if line.startswith("FAILED")]
    return failures[0].removeprefix("FAILED ")[:150] if failures else None


if __name__ == "__main__":
    missed = 0
    for name, fault in FAULTS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            failure = first_failure(fault)
            missed += failure is None
            print(f"{name}\n    {failure or 'NOT CAUGHT'}", flush=True)
    sys.exit(bool(missed))

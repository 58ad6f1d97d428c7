"""Every bias class against the behaviour recorded from xFormers 0.0.35."""

import builtins
import json
import operator

import paths
import pytest
import torch

import fmha
from fmha import attn_bias

CASES = json.loads((paths.DATA / "bias-vectors.json").read_text())["cases"]
BUILDABLE = [case for case in CASES if "raises" not in case]
REFUSED = [case for case in CASES if "raises" in case]


def decode(value):
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "$tensor" in value:
        return torch.tensor(value["$tensor"], dtype=getattr(torch, value["dtype"]))
    if "$zeros" in value:
        return torch.zeros(value["$zeros"])
    if "$class" in value:
        return getattr(attn_bias, value["$class"])
    return torch.device(value["$device"])


def build(case):
    result = getattr(attn_bias, case["class"])
    for step in [case, *case.get("chain", [])]:
        function = getattr(result, step["method"]) if step["method"] else result
        kwargs = {name: decode(value) for name, value in step.get("kwargs", {}).items()}
        result = function(*decode(step.get("args", [])), **kwargs)
        result = result[0] if isinstance(result, tuple) else result
    return result


def recorded_bias(case):
    shape = case.get("out_shape", case["shape"])
    visible = torch.tensor([[c == "1" for c in row] for row in case["rows"]], dtype=torch.bool)
    values = torch.tensor(case["values"]).reshape(shape) if "values" in case else 0.0
    return torch.where(visible.reshape(shape), values, -torch.inf)


def test_all_vectors_are_present():
    assert len(CASES) == 391
    assert len({case["result_class"] for case in BUILDABLE}) == 20


@pytest.mark.parametrize("case", REFUSED, ids=operator.itemgetter("id"))
def test_refused(case):
    with pytest.raises(getattr(builtins, case["raises"])):
        build(case)


@pytest.mark.parametrize("case", BUILDABLE, ids=operator.itemgetter("id"))
def test_materialize_fields_and_attention(case):
    bias, expected = build(case), recorded_bias(case)
    assert type(bias).__name__ == case["result_class"]
    assert torch.equal(bias.materialize(case["shape"]), expected)
    for path, value in case.get("fields", {}).items():
        assert operator.attrgetter(path)(bias) == value, path

    # With equal scores and one-hot values, the output shows the weight of every key.
    queries, keys = expected.shape
    q, k = torch.zeros(1, queries, 1, 4), torch.zeros(1, keys, 1, 4)
    v = torch.eye(keys, keys + 1)[None, :, None]
    weights = fmha.memory_efficient_attention(q, k, v, bias)[0, :, 0, :keys]
    torch.testing.assert_close(weights, expected.softmax(-1).nan_to_num(0.0))

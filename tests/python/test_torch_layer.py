import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from halfweight import Error, InvalidArgument, _native
from halfweight.torch import PackedLinear, pack_linears, unpack_linears
from torch_layers import Case, sparse


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("format", [each.name.replace("_", "-") for each in _native.Format])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("columns", "rows", "bias"), [(384, 320, False), (131, 67, True), (1, 1, True)])
def test_matmul_and_unpacking_are_exact(device, dtype, format, columns, rows, bias):
    case = Case(sparse(columns, rows, device, dtype, bias), format=format)
    for leading in [(), (1,), (0,), (2, 0), (3, 5), (2, 1, 35), (2100,)]:
        case.check(case.input(*leading))
    assert torch.equal(case.layer.state_dict()["weight"].double(), case.weight)


def test_the_format_chooses_the_layout(device):
    for format in ["bitmap", "dense"]:
        assert Case(sparse(256, 64, device), format=format).layer.layout.startswith(format)
    with pytest.raises(InvalidArgument, match="format is 'zip': choose one of auto"):
        pack_linears(sparse(8, 8), format="zip")


def test_strided_and_misaligned_tensors(device):
    layer = sparse(64, 64, device)
    layer.weight = nn.Parameter(layer.weight.T)
    case = Case(layer)
    for x in [case.input(64).T, case.input(6)[::2], case.input(1).expand(4, 64), case.input(2).flatten()[1:65]]:
        case.check(x)


def test_a_wrong_input_is_refused(device):
    case = Case(sparse(16, 8, device))
    x = case.input(2)
    for wrong in [x.float(), x.half(), x[:, :8], x[0, 0], x.to("meta" if device == "cpu" else "cpu")]:
        with pytest.raises(InvalidArgument, match=r"give it torch.bfloat16 \[\.\.\., 16\]"):
            case.layer(wrong)


def test_autocast_casts_the_input(device):
    case = Case(sparse(16, 8, device))
    x = case.input(2)
    with torch.autocast(device, torch.bfloat16):
        out = case.layer(x.float())
    case.check(x, out)


def test_threads_share_layers(device):
    cases = [Case(sparse(columns, 200, device)) for columns in (64, 512)]
    calls = [(case, case.input(tokens)) for tokens in range(1, 100, 9) for case in cases]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda call: call[0].check(call[1]), calls))


@pytest.mark.parametrize("compiled", [False, True])
def test_forward_runs_with_gradients_on_and_backward_refuses(device, compiled):
    case = Case(sparse(16, 8, device))
    x = case.input(2).requires_grad_()
    out = (torch.compile(case.layer, backend="aot_eager", fullgraph=True) if compiled else case.layer)(x)
    case.check(x, out)
    with pytest.raises(Error, match="no backward pass"):
        out.sum().backward()


def test_a_tracer_sees_the_operator(device):
    case = Case(sparse(13, 5, device))
    traced = make_fx(case.layer)(case.input(3))
    assert "halfweight.linear" in traced.code
    x = case.input(3)
    case.check(x, traced(x))
    handle = case.layer._handle
    unpack_linears(case.layer)
    with pytest.raises(Error, match="packed layer is gone"):
        torch.ops.halfweight.linear(x, handle, 5)


def test_one_compilation_serves_all_layers_of_a_size_and_any_length(device):
    def call(layer, x):
        return layer(x.to(layer.weight.dtype))

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in [(3, "default"), (40, "fail_on_recompile")]:
        case = Case(sparse(24, 12, device))
        x = case.input(tokens)
        with torch.compiler.set_stance(stance):
            out = compiled(case.layer, x)
        case.check(x, out)


def test_the_weight_can_be_read(device):
    case = Case(sparse(20, 12, device))
    weight = case.layer.weight
    assert (weight.shape, weight.dtype, weight.device) == ((12, 20), case.dtype, case.device)
    assert repr(weight) == repr(case.weight.to(case.dtype))
    assert weight.tolist() == case.weight.tolist()
    assert torch.equal(pickle.loads(pickle.dumps(weight)).double(), case.weight)

    def read(layer):
        return layer.weight.T[1:].double() + layer.bias

    for function in [read, torch.compile(read, backend="eager", fullgraph=True)]:
        assert torch.equal(function(case.layer), case.weight.T[1:] + case.bias)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.zero_(),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight.T[0].fill_(1),
        lambda layer: layer.bias.__setitem__(0, 1),
        lambda layer: torch.neg(layer.bias, out=layer.bias),
        lambda layer: setattr(layer.weight, "data", torch.zeros(8, 8)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(8, 8))),
        lambda layer: layer.load_state_dict(sparse(8, 8).state_dict()),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_is_refused(change, mode):
    case = Case(sparse(8, 8))
    with pytest.raises(Error, match="cannot change the weight"), mode():
        change(case.layer)
    case.check(case.input(2))


def test_a_copy_outlives_its_original_and_pickle_refuses(device):
    case = Case(sparse(16, 8, device))
    original, case.layer = case.layer, copy.deepcopy(case.layer)
    unpack_linears(original)
    assert (type(original), type(case.layer)) == (nn.Linear, PackedLinear)
    case.check(case.input(2).requires_grad_())
    with pytest.raises(Error, match="state_dict"):
        pickle.dumps(case.layer)


def test_to_packs_again_or_refuses(device):
    dense = sparse(20, 12)
    case = Case(copy.deepcopy(dense).to(device, torch.float16))
    pack_linears(dense)
    case.layer = dense.to(device, torch.float16)
    for target in [torch.float32, "meta"]:
        with pytest.raises(InvalidArgument, match="call unpack_linears first"):
            case.layer.to(target)
    case.check(case.input(3).requires_grad_())
    assert torch.equal(case.layer.cpu().weight.double(), case.weight.cpu())

"""FSDP2 and transformers' tensor-parallel plan, with two processes over gloo. One pair runs every case."""

import contextlib
import os
from collections import defaultdict
from datetime import timedelta
from unittest import mock

import pytest
import torch
import transformers
from small_models import build, tokens
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import emmy
from emmy.testing import compare
from emmy.torch import accelerate, report, restore

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]
IDS, NEW = tokens(2, 12), 3
PROMPTS = [IDS[0].tolist(), IDS[1, :3].tolist()]
NOT_FUSED = "fused kernels, as its weights are spread over processes"
LINEARS = 2 * 7 + 1


def stock_model(dtype=torch.bfloat16):
    return build("llama", torch.bfloat16, attention_bias=True).to(dtype)


@contextlib.contextmanager
def noting():
    """The shape of the second argument, which is the weight or the keys, in each call of the library."""
    calls = defaultdict(list)
    with contextlib.ExitStack() as stack:
        for name in ("linear", "matmul", "attention", "attention_backward"):

            def noted(*args, name=name, real=getattr(emmy.ops, name), **keywords):  # noqa: B008
                calls[name].append(tuple(args[1].shape))
                return real(*args, **keywords)

            stack.enter_context(mock.patch.object(emmy.ops, name, noted))
        yield calls


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gradients_of(model, ids):
    model.train()(ids, labels=ids, use_cache=False).loss.backward()
    return {name: whole(weight.grad) for name, weight in model.named_parameters()}


def trained(model, ids):
    with noting() as calls:
        return dict(gradients=gradients_of(model, ids), calls=dict(calls), left=report(model).left)


def sharded(model, mesh):
    for part in (*model.model.layers, model.lm_head, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return model


def tensor_parallel(folder):
    plan = transformers.distributed.DistributedConfig(tp_size=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", distributed_config=plan)
    results = {"tensor-parallel training": trained(accelerate(accelerate(model), device="cpu"), IDS)}
    with noting() as calls, torch.no_grad():
        results["inference"] = dict(logits=model.eval()(IDS).logits, calls=dict(calls))
    with noting() as calls:
        results["batch"] = dict(tokens=served(model), calls=dict(calls), report=report(model).replaced)
    with noting() as calls, torch.no_grad():
        results["restored"] = dict(logits=restore(model)(IDS).logits, calls=dict(calls))
    return results


def served(model):
    generation = transformers.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)
    engine = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    return [output.generated_tokens for output in model.generate_batch(PROMPTS, generation, engine).values()]


def placed_by_hand(mesh):
    """For each placement of a layer's input and weight: the result and the gradients, and whether Emmy ran it."""
    results = []
    for for_x, for_weight in [(Shard(0), Replicate()), (Replicate(), Shard(0)), (Shard(0), Shard(0))]:
        layer, x = uneven_layer()
        for name, placement in (("weight", for_weight), ("bias", for_weight)):
            setattr(layer, name, torch.nn.Parameter(distribute_tensor(getattr(layer, name), mesh, [placement])))
        x = distribute_tensor(x, mesh, [for_x])
        (out := whole(accelerate(layer, device="cpu")(x))).square().sum().backward()
        results.append(([out.detach(), *(whole(it.grad) for it in (x, layer.weight, layer.bias))], report(layer).left))
    return results


def uneven_layer():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 7), torch.randn(5, 8, requires_grad=True)


def one_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(minutes=5), 2, rank)
    mesh, ids = distributed.init_device_mesh("cpu", (2,)), IDS[rank, None]
    results = {
        "FSDP2 after": trained(sharded(accelerate(stock_model(torch.float32), device="cpu"), mesh), ids),
        "FSDP2 before": trained(accelerate(sharded(stock_model(), mesh), device="cpu"), ids),
        "by hand": placed_by_hand(mesh),
    }
    torch.save(results | tensor_parallel(folder), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pytest.importorskip("psutil")
    stock_model().save_pretrained((folder := tmp_path_factory.mktemp("ranks")) / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if torch.backends.mps.is_built() else "lo")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("EMMY_DEVICE", "cpu")
        torch.multiprocessing.spawn(one_rank, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", ["FSDP2 after", "FSDP2 before", "tensor-parallel training"])
def test_the_gradients_are_the_whole_models(ranks, case):
    stock, exact = (gradients_of(stock_model(dtype), IDS) for dtype in (torch.bfloat16, torch.float32))
    for result in (rank[case] for rank in ranks):
        for name, gradient in result["gradients"].items():
            assert compare(gradient, exact[name]).relative <= 2 * compare(stock[name], exact[name]).relative, name
        counts = {name: len(shapes) for name, shapes in result["calls"].items()}
        assert counts == dict(linear=LINEARS, matmul=2 * LINEARS, attention=2, attention_backward=2)
        loss = {"loss": "head and cross-entropy, as the model is sharded"}
        assert result["left"] == dict.fromkeys(["forward", "model.forward"], NOT_FUSED) | loss


def test_tensor_parallel_kernels_get_half_of_each_layer(ranks):
    with torch.no_grad():
        stock, exact = (stock_model(dtype)(IDS).logits for dtype in (torch.bfloat16, torch.float32))
    for rank in ranks:
        for case in ("inference", "tensor-parallel training"):
            assert rank[case]["calls"]["linear"][:7] == [(32, 64), (16, 64), (16, 64), (64, 32), *[(64, 64)] * 3]
            assert rank[case]["calls"]["attention"] == [(2, 1, 12, 16)] * 2
        for case in ("inference", "restored"):
            assert compare(rank[case]["logits"], exact).relative <= 2 * compare(stock, exact).relative
        assert not rank["restored"]["calls"]


def test_tensor_parallel_continuous_batching(ranks):
    assert ranks[0]["batch"]["tokens"] == served(stock_model())
    for rank in ranks:
        assert rank["batch"]["report"]["generate_batch"] == "paged attention"
        assert any(shape[1:] == (1, 256, 16) for shape in rank["batch"]["calls"]["attention"])  # pages of one head


def test_uneven_shards_and_a_placement_that_needs_a_collective(ranks):
    layer, x = uneven_layer()
    (out := layer(x)).square().sum().backward()
    for rank in ranks:
        for found, _ in rank["by hand"]:
            torch.testing.assert_close(found, [out, x.grad, layer.weight.grad, layer.bias.grad])
        by_rows, by_columns, by_both = (left for _, left in rank["by hand"])
        assert by_rows == by_columns == {} and "needs a collective" in by_both[""]

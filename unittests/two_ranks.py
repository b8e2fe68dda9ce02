"""One of two ranks. Each also runs both ranks' inputs through a whole layer, and compares."""

import faulthandler
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

from paddle_ops import nn
from paddle_ops._extension.library import grad_node_wanted

from .test_engram_table import inputs, small_layer


def assert_near(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-4, atol=1e-5)


def summed(tensor):
    dist.all_reduce(tensor)
    return tensor


def experts(group, bias, tokens):
    paddle.seed(0)
    whole, own = (nn.MoE(8, 4, 4, 2, choice_bias=True, expert_group=g) for g in (None, group))
    share = slice(2 * group.rank, 2 * group.rank + 2)
    own.router.weight.set_value(whole.router.weight)
    for name in ("gate_up_proj", "down_proj"):
        getattr(own, name).set_value(getattr(whole, name)[share])
    for layer in (whole, own):
        layer.choice_bias.set_value(np.float32(bias))
    values = np.random.default_rng(0).normal(size=(sum(tokens), 8)).astype("float32")
    mine = slice(tokens[0], None) if group.rank else slice(tokens[0])
    x, own_x = (paddle.to_tensor(v, stop_gradient=False) for v in (values, values[mine]))
    y, own_y = whole(x), own(own_x)
    for result in (y, own_y):
        for _ in range(2 if grad_node_wanted() else 1):
            result.backward(result.detach(), retain_graph=True)
    assert_near(own_y, y.numpy()[mine])
    assert_near(own_x.grad, x.grad.numpy()[mine])
    assert_near(summed(own.router.weight.grad), whole.router.weight.grad)
    for name in ("gate_up_proj", "down_proj"):
        assert_near(getattr(own, name).grad, getattr(whole, name).grad[share])


def experts_under_data_parallel(group):
    """The router is made the same on all ranks, and the experts are not."""
    paddle.seed(group.rank)
    layer = nn.MoE(8, 4, 4, 2, expert_group=group)
    before, x = layer.down_proj.numpy(), paddle.randn([7, 8])
    parallel = paddle.DataParallel(layer)
    np.testing.assert_array_equal(layer.down_proj.numpy(), before)
    with parallel.no_sync():
        parallel(x).square().sum().backward()
    router, down = summed(layer.router.weight.grad.clone()) / 2, layer.down_proj.grad.numpy()
    layer.clear_gradients()
    parallel(x).square().sum().backward()
    assert_near(layer.router.weight.grad, router)
    assert_near(layer.down_proj.grad, down)


def train(layer, batches, parameters):
    outputs = [layer(*batch) for batch in batches]
    sum(y.square().sum() for y in outputs).backward()
    paddle.optimizer.SGD(0.01, parameters).step()
    return outputs


def shared_table(group, sparse, folder):
    whole, own = small_layer(), small_layer(table_group=group, sparse=sparse)
    own.set_state_dict({k: v for k, v in whole.state_dict().items() if k != "table"})
    own.load_table(whole.table.numpy())
    batches = [inputs(0), inputs(1, (1, 3))]
    expected = train(whole, batches, [whole.table])[group.rank]
    assert_near(train(own, [batches[group.rank]], [own.table])[0], expected)
    own.save_table(folder / "table.npy")
    alone = small_layer()
    alone.load_table(folder / "table.npy")
    assert_near(alone.table, whole.table)
    dist.barrier()
    own.set_state_dict({**own.state_dict(), "table_first_row": np.int64([1])})
    with np.testing.assert_raises_regex(ValueError, "see load_table"):
        own(*batches[0])


def data_parallel(rank):
    whole = small_layer()
    own = small_layer(whole, sparse=True)
    parallel = paddle.DataParallel(own)
    (sum(whole(*inputs(seed)).square().sum() for seed in range(2)) / 2).backward()
    paddle.optimizer.SGD(0.01, whole.parameters()).step()
    train(parallel, [inputs(rank)], own.parameters())
    for actual, expected in zip(own.parameters(), whole.parameters()):
        assert_near(actual, expected)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(300, exit=True)  # if the other rank has failed
    everyone = dist.init_parallel_env()
    experts(everyone, [0, 0, 0, 0], (5, 9))
    experts(everyone, [9, 9, 0, 0], (5, 9))  # no token goes to rank 1
    experts(everyone, [0, 0, 0, 0], (6, 0))  # rank 1 has none of its own
    experts_under_data_parallel(everyone)
    for is_sparse in (False, True):
        shared_table(everyone, is_sparse, Path(sys.argv[1]))
    data_parallel(everyone.rank)
    print("all agree")

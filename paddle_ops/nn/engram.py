"""The Engram layer."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn.initializer import Constant
from paddle.nn.layer.common import Linear

from .._extension.versions import PADDLE_MAJOR, is_symbol
from ..functional.engram import engram_decode, engram_gate_conv, layer_hash
from ._engram_table import TrainedTable
from ._host_table import HostTable
from ._rules.checks import is_plain
from .engram_cache import EngramCache, EngramPool

# engram_decode reads the projections once for every 16 rows. Past this, matmul does better.
_LARGEST_DECODE_BATCH = 32
_STOCK_LINEAR_FORWARD = Linear.forward


def _distinct_primes(least_sizes: Sequence[int], count: int) -> list[list[int]]:
    """Return, for each size, the first `count` primes from it on that are not yet taken."""
    taken: set[int] = set()

    def is_free_prime(n: int) -> bool:
        return n > 1 and n not in taken and all(n % d for d in range(2, math.isqrt(n) + 1))

    rows = []
    for least in least_sizes:
        rows.append(list(itertools.islice(filter(is_free_prime, itertools.count(least)), count)))
        taken.update(rows[-1])
    return rows


def _expect_at_least(least: int, **sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, (int, np.integer)):
            raise TypeError(f"Engram: {name} must be an int, but is {type(size).__name__}")
        if size < least:
            raise ValueError(f"Engram: {name} must be at least {least}, but is {size}")


def _is_bare_product(layer: paddle.nn.Layer) -> bool:
    """Tell whether calling the layer does nothing but multiply by its weight."""
    return (
        type(layer) is Linear
        and Linear.forward is _STOCK_LINEAR_FORWARD
        and is_plain(layer, Linear)
        and layer.bias is None
    )


class Engram(paddle.nn.Layer):
    """DeepSeek's conditional memory. Add its result to the hidden state.

    Each n-gram order from 2 to `max_ngram` has `num_heads` tables, whose sizes are distinct primes
    from `table_size` on (one number, or one for each order). A token's rows from all the tables
    make up `memory_size` numbers. With `num_branches`, hidden is `[B, T, G, d]`. `dilation`
    defaults to `max_ngram`. `token_map` takes token ids to canonical ones, and `pad_id` is a
    canonical id. `seed` picks the hash: give each layer of a model its own. `weight_attr` is the
    table's, and `bias` gives the projections biases. With `stop_at_pad`, no n-gram reaches past an
    earlier `pad_id`.

    For a large table: `sparse` makes its gradient hold only the rows that were used, and with
    `table_group` each rank holds a share of the rows. `host_table`, "float" or "fp8", begins with
    it in host memory, as `table_to_host` would leave it, but zero.
    """

    def __init__(
        self,
        hidden_size: int,
        memory_size: int,
        table_size: int | Sequence[int],
        max_ngram: int = 3,
        num_heads: int = 8,
        *,
        num_branches: int | None = None,
        kernel_size: int = 4,
        dilation: int | None = None,
        gate: str = "sigmoid",
        epsilon: float = 1e-6,
        conv_epsilon: float | None = None,
        token_map: Sequence[int] | Tensor | None = None,
        pad_id: int = 0,
        seed: int = 0,
        bias: bool = False,
        weight_attr: Any = None,
        name: str | None = None,
        stop_at_pad: bool = False,
        sparse: bool = False,
        table_group: Any = None,
        host_table: str | None = None,
    ) -> None:
        super().__init__(name, paddle.get_default_dtype())
        branches = 1 if num_branches is None else num_branches
        dilation = max_ngram if dilation is None else dilation
        _expect_at_least(2, max_ngram=max_ngram)
        _expect_at_least(1, hidden_size=hidden_size, memory_size=memory_size, num_heads=num_heads)
        _expect_at_least(1, num_branches=branches, kernel_size=kernel_size, dilation=dilation)
        _expect_at_least(0, seed=seed)
        tables = (max_ngram - 1) * num_heads
        if memory_size % tables:
            raise ValueError(
                f"Engram: memory_size must be a multiple of (max_ngram - 1) * num_heads = "
                f"{tables}, but is {memory_size}"
            )
        if gate not in ("sigmoid", "signed_sqrt"):
            raise ValueError(f"Engram: gate must be 'sigmoid' or 'signed_sqrt', but is {gate!r}")
        if host_table not in (None, "float", "fp8"):
            raise ValueError(
                f"Engram: host_table must be None, 'float' or 'fp8', but is {host_table!r}"
            )

        self._row_shape = [hidden_size] if num_branches is None else [branches, hidden_size]
        self._pad_id, self._stop_at_pad = pad_id, stop_at_pad
        self._options: dict[str, Any] = {
            "epsilon": epsilon,
            "conv_epsilon": conv_epsilon,
            "gate": gate,
            "dilation": dilation,
        }
        rows = self._create_hash(table_size, max_ngram, num_heads, seed)
        self._create_token_map(token_map)

        def parameter(shape: list[int], initializer: Any) -> Tensor:
            return self.create_parameter(shape, default_initializer=initializer)

        self._storage: TrainedTable | HostTable = TrainedTable(rows, sparse, table_group)
        if host_table:
            self._expect_whole_table()
            self._use(HostTable([rows, memory_size // tables], self._dtype, host_table == "fp8"))
        else:
            self._storage.create(self, memory_size // tables, weight_attr)
        bias_attr = None if bias else False
        self.key = paddle.nn.Linear(memory_size, branches * hidden_size, bias_attr=bias_attr)
        self.value = paddle.nn.Linear(memory_size, hidden_size, bias_attr=bias_attr)
        self.rms_w_h = parameter(self._row_shape, Constant(1.0))
        self.rms_w_k = parameter(self._row_shape, Constant(1.0))
        self.rms_w_v = parameter(self._row_shape, Constant(1.0))
        self.conv_w = parameter([kernel_size, *self._row_shape], Constant(0.0))

    def _create_hash(
        self, table_size: int | Sequence[int], max_ngram: int, num_heads: int, seed: int
    ) -> int:
        """Register the hash's buffers, and return how many rows the stacked table needs."""
        orders = max_ngram - 1
        least_sizes = (
            list(table_size) if isinstance(table_size, Sequence) else [table_size] * orders
        )
        if len(least_sizes) != orders:
            raise ValueError(
                f"Engram: table_size must be one number or max_ngram - 1 = {orders} of them, but "
                f"is {table_size}"
            )
        for least in least_sizes:
            _expect_at_least(1, table_size=least)
        sizes = _distinct_primes(least_sizes, num_heads)
        odd = np.random.default_rng(seed).integers(0, 2**62, max_ngram, np.int64) * 2 + 1
        self.register_buffer("multipliers", paddle.to_tensor(odd))
        self.register_buffer("table_sizes", paddle.to_tensor(sizes, "int64"))
        return sum(map(sum, sizes))

    def _create_token_map(self, token_map: Sequence[int] | Tensor | None) -> None:
        if token_map is None:
            self.token_map = None
            return
        ids = np.asarray(token_map)
        if ids.ndim != 1 or ids.size == 0:
            raise ValueError(
                f"Engram: token_map must have one id a token, but has shape {list(ids.shape)}"
            )
        if ids.dtype.kind not in "iu":
            raise TypeError(f"Engram: token_map must hold integers, but holds {ids.dtype}")
        self.register_buffer("token_map", paddle.to_tensor(ids.astype(np.int64)))

    def forward(
        self,
        hidden: Tensor,
        token_ids: Tensor,
        seq_idx: Tensor | None = None,
        cache: EngramCache | EngramPool | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        """Return the memory's contribution, shaped like hidden, for `token_ids` `[B, T]`.

        With a cache, the tokens continue those of earlier calls, and the cache is updated. No
        gradient flows back through it. With a pool, `slots` `[B]` names each row's.
        """
        self._check(hidden, token_ids)
        history, state = self._recall(cache, slots)
        rows, history = self._hash(token_ids, seq_idx, history, cache is not None)
        memory = self._storage.look_up(self, rows)
        if cache is None:
            return self._gate_conv(hidden, memory, seq_idx=seq_idx)

        if state is not None and seq_idx is None and self._can_decode(hidden):
            y, state = self._decode(hidden, memory, state)
        else:
            y, state = self._gate_conv(
                hidden, memory, seq_idx=seq_idx, initial_state=state, return_state=True
            )
        if isinstance(cache, EngramPool):
            cache._write(slots, history, state)
        else:
            cache.history, cache.conv_state = history, state
        return y

    def new_pool(self, size: int, dtype: Any = None) -> EngramPool:
        """Return a pool of so many fresh slots. dtype is hidden's, by default the projections'."""
        _expect_at_least(1, size=size)
        reach = (self.conv_w.shape[0] - 1) * self._options["dilation"]
        history = np.full([size, self.table_sizes.shape[0]], self._pad_id, np.int64)
        state = paddle.zeros([size, reach, *self._row_shape], dtype or self.value.weight.dtype)
        return EngramPool(paddle.to_tensor(history), state, self._pad_id)

    def prefetch(
        self,
        token_ids: Tensor,
        seq_idx: Tensor | None = None,
        cache: EngramCache | EngramPool | None = None,
        slots: Tensor | None = None,
    ) -> None:
        """Start to read a host table's rows for the next call, on a stream of its own.

        If that call has other tokens after all, it reads the rows that differ.
        """
        if isinstance(self._storage, HostTable):
            history = self._recall(cache, slots)[0]
            self._storage.prefetch(self, self._hash(token_ids, seq_idx, history, False)[0])

    def table_to_host(self, quantize: bool = False) -> None:
        """Move the table to pinned host memory, for serving; with `quantize`, as fp8.

        It is then a buffer, with no gradient. If there is too little memory, nothing changes.
        """
        self._expect_whole_table()
        if isinstance(self._storage, HostTable) and quantize <= self._storage.is_fp8:
            return
        host = HostTable(self.table.shape, self.table.dtype, quantize)
        host.table.set_value(self.table)
        del self.table
        self._use(host)

    def save_table(self, path: str | os.PathLike[str]) -> None:
        """Write the whole table to a NumPy file. With `table_group`, all ranks must call it."""
        self._storage.save(self, path)

    def load_table(self, source: Any) -> None:
        """Read this rank's rows of a whole table, from a NumPy file or an array."""
        is_path = isinstance(source, (str, os.PathLike))
        self._storage.load(self, np.load(source, mmap_mode="r") if is_path else source)

    def _expect_whole_table(self) -> None:
        if getattr(self._storage, "group", None) is not None:
            raise ValueError(
                "Engram: a table that is shared out by table_group cannot be on the host"
            )

    def _use(self, host: HostTable) -> None:
        self._storage = host
        # Paddle 2.6's register_buffer takes no subclass of Tensor.
        self._buffers.update(table=host.table, table_scales=host.scales)

    def _recall(
        self, cache: EngramCache | EngramPool | None, slots: Tensor | None
    ) -> tuple[Any, Any]:
        """Return the history and the convolution's state."""
        if isinstance(cache, EngramPool) != (slots is not None):
            raise ValueError("Engram: slots must be given with an EngramPool, and only with one")
        if isinstance(cache, EngramCache):
            cache._expect_usable_here()
            return cache.history, cache.conv_state
        return (None, None) if cache is None else cache._read(slots)

    def _hash(
        self, token_ids: Tensor, seq_idx: Tensor | None, history: Tensor | None, remember: bool
    ) -> Any:
        return layer_hash(
            "Engram",
            token_ids=token_ids,
            multipliers=self.multipliers,
            table_sizes=self.table_sizes,
            pad_id=self._pad_id,
            stop_at_pad=self._stop_at_pad,
            seq_idx=seq_idx,
            history=history,
            token_map=self.token_map,
            return_history=remember,
        )

    def _check(self, hidden: Tensor, token_ids: Tensor) -> None:
        for name, given in (("hidden", hidden), ("token_ids", token_ids)):
            if not is_symbol(given):
                raise TypeError(f"Engram: {name} must be a Tensor, but is {type(given).__name__}")
        if token_ids.ndim != 2:
            raise ValueError(f"Engram: token_ids must have shape [B, T], but has {token_ids.shape}")
        expected = [*token_ids.shape, *self._row_shape]
        if paddle.in_dynamic_mode() and list(hidden.shape) != expected:
            raise ValueError(f"Engram: hidden must have shape {expected}, but has {hidden.shape}")

    def _can_decode(self, hidden: Tensor) -> bool:
        """engram_decode has no gradient, and multiplies by the projections' weights itself."""
        if not paddle.in_dynamic_mode() or paddle.is_grad_enabled():
            return False
        batch, length = hidden.shape[:2]
        is_step = length == 1 and 0 < batch <= _LARGEST_DECODE_BATCH
        return is_step and _is_bare_product(self.key) and _is_bare_product(self.value)

    def _decode(self, hidden: Tensor, memory: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        y, state = engram_decode(
            memory.squeeze(1),
            hidden.squeeze(1),
            state,
            self.key.weight,
            self.value.weight,
            self.rms_w_h,
            self.rms_w_v,
            self.conv_w,
            rms_w_k=self.rms_w_k,
            **self._options,
        )
        return y.unsqueeze(1), state

    def _gate_conv(self, hidden: Tensor, memory: Tensor, **options: Any) -> Any:
        k, v = self._project(hidden, memory)
        return engram_gate_conv(
            hidden,
            k,
            v,
            self.rms_w_h,
            self.rms_w_v,
            self.conv_w,
            rms_w_k=self.rms_w_k,
            **self._options,
            **options,
        )

    def _project(self, hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Return k and v."""
        if PADDLE_MAJOR < 3 and paddle.in_dynamic_mode() and 0 in hidden.shape:
            # Its Linear refuses an empty input.
            return hidden, paddle.empty([*hidden.shape[:2], hidden.shape[-1]], hidden.dtype)
        k = self.key(memory)
        if len(self._row_shape) > 1:
            # Zeros would not stand for B and T, if k is empty.
            sizes = k.shape if paddle.in_dynamic_mode() else paddle.shape(k)
            k = k.reshape([sizes[0], sizes[1], *self._row_shape])
        return k, self.value(memory)

    def _apply(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        # Paddle's `to` would cast the hash's integers as well, and any kind of table.
        def sparing(tensor: Tensor, device: Any, dtype: Any, blocking: Any) -> Tensor:
            if isinstance(self._storage, HostTable):
                if tensor is self.table or tensor is self.table_scales:
                    return tensor
            elif tensor is self.table and self._storage.sparse:
                dtype = None
            return func(tensor, device, None if tensor.dtype == paddle.int64 else dtype, blocking)

        super()._apply(sparing, *args, **kwargs)

    def extra_repr(self) -> str:
        """Describe the layer when a model is printed."""
        return f"table={self.table.shape}, conv_w={self.conv_w.shape}, " + ", ".join(
            f"{name}={value}" for name, value in self._options.items()
        )

"""The n-gram layer of transformers' `qwen4_exp` as an `Engram`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ._engram_table import converted
from ._table_rows import as_tensor, rows_of
from .engram import Engram


def engram_from_qwen4_exp(
    weights: Mapping[str, Any],
    eos_token_id: int,
    epsilon: float = 1e-6,
    *,
    prefix: str = "",
    **options: Any,
) -> Engram:
    """Return a layer with the weights of a `Qwen4ExpTextPLELayer`, given as arrays or tensors.

    `epsilon` is the config's `rms_norm_eps`, and `options` are `Engram`'s, such as `host_table`.
    The layer takes hidden states as `[B, T, hc_count, hidden_size]`.
    """

    def find(name: str) -> Any:
        if prefix + name not in weights:
            raise ValueError(f"engram_from_qwen4_exp: the weights have no {prefix + name}")
        return weights[prefix + name]

    def matrix(name: str) -> np.ndarray:
        whole = rows_of(find(name), slice(0, len(find(name))))
        return np.asarray(converted(as_tensor(whole.reshape(len(whole), -1)), "float32"))

    multipliers = np.asarray(find("ple_embedding.layer_multipliers"))
    sizes = np.asarray(find("ple_embedding.ngram_heads_vocab_sizes")).reshape(
        len(multipliers) - 1, -1
    )
    key, value, taps = (
        matrix("key_proj.weight"),
        matrix("value_proj.weight"),
        matrix("conv1d.weight"),
    )
    row = [len(key) // len(value), len(value)]
    layer = Engram(
        len(value),
        value.shape[1],
        sizes[:, 0].tolist(),
        len(multipliers),
        sizes.shape[1],
        num_branches=row[0],
        kernel_size=taps.shape[1],
        gate="signed_sqrt",
        epsilon=epsilon,
        pad_id=eos_token_id,
        stop_at_pad=True,
        **options,
    )
    if layer.table_sizes.tolist() != sizes.tolist():
        raise ValueError(
            "engram_from_qwen4_exp: the heads' sizes must be consecutive primes, but are "
            f"{sizes.tolist()}"
        )
    layer.multipliers.set_value(multipliers)
    layer.load_table(find("ple_embedding.ngram_embedding.weight")[: sizes.sum()])
    for parameter, values in (
        (layer.key.weight, key.T),
        (layer.value.weight, value.T),
        (layer.conv_w, taps.T),
        (layer.rms_w_h, 1 + matrix("norm_query.weight")),
        (layer.rms_w_k, 1 + matrix("norm_key.weight")),
        (layer.rms_w_v, 1 + matrix("norm_conv.weight")),
    ):
        rounded = converted(as_tensor(values), parameter.dtype).numpy()
        parameter.set_value(rounded.reshape(parameter.shape))
    return layer

"""A small byte-level language model on the fused layers, and the same on their references."""

from __future__ import annotations

from dataclasses import dataclass, field

import paddle
from paddle import Tensor

from paddle_ops import functional, nn, reference

VOCABULARY = 256
EXPERTS, EXPERTS_A_TOKEN = 4, 2
MAX_NGRAM = 3


@dataclass
class Cache:
    """What decoding remembers of the tokens so far."""

    engram: nn.EngramCache = field(default_factory=nn.EngramCache)
    conv_states: dict[int, Tensor] = field(default_factory=dict)


class Block(paddle.nn.Layer):
    """A gated causal convolution, then a routed mixture of experts."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.conv_norm = nn.RMSNorm(width)
        self.conv = nn.CausalConv1D(width, 4, dilation, activation="silu", data_format="NLC")
        self.conv_gate = paddle.nn.Linear(width, width)
        self.conv_out = paddle.nn.Linear(width, width)
        self.expert_norm = nn.RMSNorm(width)
        self.experts = nn.MoE(width, width, EXPERTS, EXPERTS_A_TOKEN, renormalize=False)

    def forward(self, hidden: Tensor, conv_state: Tensor | None) -> tuple[Tensor, Tensor]:
        x = self.conv_norm(hidden)
        if conv_state is None:
            mixed, conv_state = self.conv(x, return_final_states=True)
        else:
            mixed = self.conv.step(x, conv_state)
        update = self.conv_out(mixed * self.conv_gate(x))
        x, hidden = functional.fused_add_rms_norm(update, hidden, self.expert_norm.weight)
        return hidden + self.experts(x), conv_state


class ByteModel(paddle.nn.Layer):
    """Predicts each next byte. With a cache, the tokens continue those of earlier calls."""

    def __init__(self, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.embedding = paddle.nn.Embedding(VOCABULARY, width)
        self.engram = nn.Engram(width, width, table_size=2000, max_ngram=MAX_NGRAM, num_heads=2)
        self.blocks = paddle.nn.LayerList([Block(width, 2**level) for level in range(depth)])
        self.norm = nn.LayerNorm(width)
        self.head = paddle.nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        hidden = self.embedding(tokens)
        hidden = hidden + self.engram(hidden, tokens, cache=cache.engram if cache else None)
        states = cache.conv_states if cache else {}
        for number, block in enumerate(self.blocks):
            hidden, states[number] = block(hidden, states.get(number))
        return self.head(self.norm(hidden))


class ReferenceModel(ByteModel):
    """The same parameters and the same function, in stock Paddle operators."""

    def forward(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        if cache is not None:
            raise ValueError("the reference model only makes full passes")
        hidden = self.embedding(tokens)
        hidden = hidden + self._engram(hidden, tokens)
        for block in self.blocks:
            hidden = self._block(block, hidden)
        return self.head(reference.layer_norm(hidden, self.norm.weight, self.norm.bias))

    def _engram(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        layer = self.engram
        rows = reference.engram_hash(tokens, layer.multipliers, layer.table_sizes, pad_id=0)
        memory = paddle.nn.functional.embedding(rows, layer.table).flatten(2)
        k, v = layer.key(memory), layer.value(memory)
        weights = layer.rms_w_h, layer.rms_w_v, layer.conv_w
        return reference.engram_gate_conv(
            hidden, k, v, *weights, rms_w_k=layer.rms_w_k, dilation=MAX_NGRAM
        )

    @staticmethod
    def _block(block: Block, hidden: Tensor) -> Tensor:
        x = reference.rms_norm(hidden, block.conv_norm.weight)
        taps = block.conv.weight.squeeze(1)
        mixed = reference.causal_conv1d_fn(
            x, taps, block.conv.bias, activation="silu", dilation=block.dilation, data_format="NLC"
        )
        update = block.conv_out(mixed * block.conv_gate(x))
        x, hidden = reference.fused_add_rms_norm(update, hidden, block.expert_norm.weight)
        layer, tokens = block.experts, x.flatten(0, 1)
        weights, ids = reference.moe_route(tokens @ layer.router.weight, layer.k, **layer.routing)
        y = reference.moe_experts(tokens, layer.gate_up_proj, layer.down_proj, ids, weights)
        return hidden + y.reshape(x.shape)

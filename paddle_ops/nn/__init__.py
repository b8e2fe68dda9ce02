"""Layers over the fused operators."""

from .causal_conv import CausalConv1D
from .channel_norm import (
    BatchNorm1D,
    BatchNorm2D,
    BatchNorm3D,
    GroupNorm,
    InstanceNorm1D,
    InstanceNorm2D,
    InstanceNorm3D,
)
from .convert import convert, register_rule, revert
from .delta_net import GatedDeltaNet, GatedDeltaNetCache
from .engram import Engram
from .engram_cache import EngramCache, EngramPool
from .grouped_gemm import GroupedLinear
from .moe import MoE
from .qwen4_exp import engram_from_qwen4_exp
from .row_norm import AdaLayerNorm, AdaLayerNormZero, LayerNorm, RMSNorm
from .vocabulary import compress_vocabulary

__all__ = [
    "AdaLayerNorm",
    "AdaLayerNormZero",
    "BatchNorm1D",
    "BatchNorm2D",
    "BatchNorm3D",
    "CausalConv1D",
    "Engram",
    "EngramCache",
    "EngramPool",
    "GatedDeltaNet",
    "GatedDeltaNetCache",
    "GroupNorm",
    "GroupedLinear",
    "InstanceNorm1D",
    "InstanceNorm2D",
    "InstanceNorm3D",
    "LayerNorm",
    "MoE",
    "RMSNorm",
    "compress_vocabulary",
    "convert",
    "engram_from_qwen4_exp",
    "register_rule",
    "revert",
]

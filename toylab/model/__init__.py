"""The decoder that is trained from scratch. `decoder.py` is the whole model; the other modules serve it."""

from toylab.model.attention_rule import AttentionRule
from toylab.model.decoder import MLP, Attention, Block, Decoder, build_decoder
from toylab.model.hook import Hook
from toylab.model.settings import ModelSettings

__all__ = ["MLP", "Attention", "AttentionRule", "Block", "Decoder", "Hook", "ModelSettings", "build_decoder"]

"""Between toylab and Hugging Face transformers, which only this package imports."""

from pretrained_bridge.export import export_run
from pretrained_bridge.lens import to_transformer_lens
from pretrained_bridge.pretrained import Pretrained, load_pretrained

__all__ = ["Pretrained", "export_run", "load_pretrained", "to_transformer_lens"]

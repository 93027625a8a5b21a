"""Between toylab and Hugging Face transformers, which only this package imports."""

from pretrained_bridge.export import export_run

__all__ = ["export_run"]

"""The callback for the package `pytorch_lightning`, which finds it through an entry point."""

from pytorch_lightning import Callback

from etl.integrations.lightning_hooks import LoaderHooks

__all__ = ["ShardsCallback"]


class ShardsCallback(LoaderHooks, Callback):
    """Resumes an epoch with the rows that are left, and gives stand-ins no weight."""

"""Turning a kernel that stopped in checked mode into a Python exception."""

import torch

from tilekit import checked


def synchronize(device: int | None = None) -> None:
    """`torch.cuda.synchronize`, which raises `KernelFault` if a checked kernel stopped."""
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        checked.raise_if_stopped(error)
        raise

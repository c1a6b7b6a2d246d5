"""Dependent launch (PDL): a kernel launched with `use_pdl=True` starts before the last one ends."""

from tilekit import ptx, target, trace


def wait_for_previous_kernel() -> None:
    """Wait until the stream's earlier kernels have ended. PTX: `griddepcontrol.wait`.

    Under `use_pdl=True`, each thread calls it before it first touches global memory.
    """
    trace.require_kernel("wait_for_previous_kernel")
    target.SM_90.require("wait_for_previous_kernel")
    ptx.emit("griddepcontrol.wait")


def let_next_kernel_start() -> None:
    """Allow the next kernel's blocks to be scheduled. PTX: `griddepcontrol.launch_dependents`.

    It takes effect once every block has called it or ended, and publishes no memory.
    """
    trace.require_kernel("let_next_kernel_start")
    target.SM_90.require("let_next_kernel_start")
    ptx.emit("griddepcontrol.launch_dependents")

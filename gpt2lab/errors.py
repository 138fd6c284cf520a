"""The errors that a user can put right."""


class LabError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


class KernelError(LabError):
    """A kernel did not compile, could not be launched as asked, or faulted."""


class OutOfMemoryError(LabError):
    """The device or the host has no room for something. A smaller batch may fit."""


class NotEmulatedError(KernelError):
    """The kernel uses something that the emulator lacks. It may well be right on a GPU."""


class TooLargeError(LabError):
    """A launch would take too long to emulate. That says nothing about the kernel."""


class LaunchRefusedError(KernelError):
    """The driver will not start all the blocks of a cooperative launch at once. Other kernels may well run."""

    def __init__(self, message: str, kernel: str | None = None) -> None:
        super().__init__(message)
        self.kernel = kernel  # its name; None where the driver refused a whole graph

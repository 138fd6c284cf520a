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

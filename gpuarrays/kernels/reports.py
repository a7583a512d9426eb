"""What a driver says of a device, and of a kernel built for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DeviceReport:
    """A device that can run kernels.

    Attributes
    ----------
    platform
        "CUDA", or the name of the OpenCL platform.
    index
        The device's number on its platform.
    name, version
        As the driver gives them. CUDA's version is the compute capability.
    kind
        "gpu", "cpu" or "other".
    compute_units
        Multiprocessors or cores.
    memory_bytes, shared_bytes
        The device's memory, and the shared (in OpenCL, local) memory that a group may use.
    max_group
        The most threads in a group.
    float64
        Whether it computes in double precision.
    """

    platform: str
    index: int
    name: str
    version: str
    kind: str
    compute_units: int
    memory_bytes: int
    shared_bytes: int
    max_group: int
    float64: bool


@dataclass(frozen=True)
class KernelReport:
    """A kernel as it was built for one device.

    Attributes
    ----------
    name, device
        The kernel's name, and where it runs.
    max_group, group_multiple
        The most threads in a group of this kernel, and the multiple that wastes none.
    shared_bytes, private_bytes
        The memory that it takes for each group, and for each thread beyond registers.
    registers
        For each thread. OpenCL does not say, so there it is None.
    """

    name: str
    device: DeviceReport
    max_group: int
    group_multiple: int
    shared_bytes: int
    private_bytes: int
    registers: int | None

"""A made-up machine: two GPUs, and a third that is split into two MIG instances."""

from types import SimpleNamespace


class NVMLError(Exception):
    pass


def _device(uuid, gigabytes, parts=(), instance=None):
    return SimpleNamespace(uuid=uuid, memory=gigabytes << 30, parts=parts, instance=instance)


_PARTS = [_device("MIG-dddd", 1, instance=1), _device("MIG-eeee", 1, instance=2)]
_GPUS = [_device("GPU-aaaa", 4), _device("GPU-bbbb", 4), _device("GPU-cccc", 4, _PARTS)]


def _one(devices, **wanted):
    for number, device in enumerate(devices):
        if wanted in ({"index": number}, {"uuid": device.uuid}):
            return device
    raise NVMLError("Not Found")


nvmlInit = nvmlShutdown = int
nvmlDeviceGetCount = _GPUS.__len__


def nvmlDeviceGetHandleByIndex(index):
    return _one(_GPUS, index=index)


def nvmlDeviceGetHandleByUUID(uuid):
    return _one(_GPUS + _PARTS, uuid=uuid.decode())


def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    return _one(device.parts, index=index)


def nvmlDeviceGetMaxMigDeviceCount(device):
    return 7


def nvmlDeviceGetGpuInstanceId(device):
    return device.instance


def nvmlDeviceGetComputeInstanceId(device):
    return 0


def nvmlDeviceGetUUID(device):
    return device.uuid


def nvmlDeviceGetName(device):
    return "Stand-in"


def nvmlDeviceGetMemoryInfo(device):
    return SimpleNamespace(total=device.memory, used=device.memory // 4)


def nvmlDeviceGetUtilizationRates(device):
    return SimpleNamespace(gpu=50)

"""The temporary TLS key of a `gpuarrays.cluster`, and how its owner's other programs find it.

While the cluster runs, the key and its certificate lie in ``MACHINE_IP_PORT.pem``, in a private
folder. That is in the home folder if it can be, since other machines often see that too.
"""

import fcntl
import ipaddress
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from gpuarrays._util.private import is_private, make_private, own_folder_in
from gpuarrays.errors import ClusterError


def leave_key(security: Any, address: str, cleanup: ExitStack) -> None:
    """The file is locked until `cleanup` removes it. One that is not was left by a killed owner."""
    from distributed.comm import get_address_host_port

    ip, port = get_address_host_port(address)
    for folder in _folders():
        with suppress(OSError), ExitStack() as stack:
            if not make_private(folder):
                continue
            for stale in filter(_is_stale, folder.glob("*_*_*.pem")):
                stale.unlink(missing_ok=True)
            descriptor, draft = tempfile.mkstemp(dir=folder)
            stack.callback(Path(draft).unlink, missing_ok=True)
            stack.callback(os.close, descriptor)
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            Path(draft).write_text(security.tls_client_key + security.tls_client_cert)
            file = Path(draft).replace(folder / f"{os.uname().nodename}_{ip}_{port}.pem")
            stack.callback(file.unlink, missing_ok=True)
            cleanup.push(stack.pop_all())
            return


def find_key(address: str) -> tuple[str, Any] | None:
    """The ``tls://`` address and the `Security` of this user's cluster there, if there is one."""
    from distributed import Security
    from distributed.comm import parse_address, parse_host_port

    try:
        scheme, place = parse_address(address)
        host, port = parse_host_port(place)
    except ValueError:
        return None
    if scheme in ("tcp", "tls"):
        for file in _files_for(host, port):
            names = ("tls_ca_file", "tls_client_cert", "tls_worker_cert")
            keys = dict.fromkeys(names, str(file)) | {
                "tls_client_key": None,
                "tls_worker_key": None,
            }
            return f"tls://{place}", Security(require_encryption=True, **keys)
    return None


def load_security(connection: Mapping[str, str]) -> Any:
    """dask's ``security-loader``, which a `distributed.Client` asks when it is given no keys."""
    if not (found := find_key(connection["address"])):
        return None
    address, security = found
    if address != connection["address"]:  # A loader cannot change the address.
        raise ClusterError(f"the ga.cluster() there takes only TLS; connect to {address!r}")
    return security


def _folders() -> list[Path]:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
    homes = [Path(state, "gpuarrays", "clusters")] if Path(state).is_absolute() else []
    return [*homes, own_folder_in(tempfile.gettempdir())]


def _files_for(host: str, port: int) -> Iterator[Path]:
    for folder in filter(is_private, _folders()):
        for file in folder.glob(f"*_*_{port}.pem"):
            machine, ip, _ = file.name.rsplit("_", 2)
            if _leads_to(host, machine, ip) and not _is_stale(file):
                yield file


def _leads_to(host: str, machine: str, ip: str) -> bool:
    """Every machine that shares the home folder has a loopback of its own."""
    with suppress(OSError):
        ips = {found[4][0] for found in socket.getaddrinfo(host, None)}
        if any(ipaddress.ip_address(each).is_loopback for each in ips):
            return machine == os.uname().nodename
        return ip in ips
    return False


def _is_stale(file: Path) -> bool:
    """Another machine's locks may not show here, so its files are left to it."""
    if file.name.rsplit("_", 2)[0] == os.uname().nodename:
        with suppress(OSError), file.open("rb") as opened:
            fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
    return False

"""RDMA ports and Slurm jobs for a simulated node, and the values in the monitor's text."""

import re

from nodes import add_pci_device, write_tree

_LINK = {"link_downed": 0, "link_error_recovery": 0, "symbol_error": 3, "port_rcv_errors": 0, "port_xmit_discards": 0}
_DATA = {"port_rcv_data": 1000, "port_xmit_data": 500}
_TRANSPORT = {"local_ack_timeout_err": 2, "packet_seq_err": 0, "rp_cnp_handled": 0}


def values(text, name, **labels):
    lines = re.findall(rf"^{name}\{{(.*)\}} (\S+)$", text, re.MULTILINE)
    return [float(value) for its, value in lines if all(f'{key}="{each}"' in its for key, each in labels.items())]


def add_port(node, adapter, board_id="MT_0000000838", **files):
    """Add an adapter with a name such as mlx5_3, at the address 0000:03:00.0, with one active port."""
    address = f"0000:{int(adapter.rpartition('_')[2]):02x}:00.0"
    device = add_pci_device(node.root, f"pci0000:00/{address}", {f"infiniband/{adapter}/board_id": board_id})
    (folder := device / "infiniband" / adapter).joinpath("device").symlink_to(device)
    (adapters := node.root / "sys/class/infiniband").mkdir(parents=True, exist_ok=True)
    (adapters / adapter).symlink_to(folder)
    port = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)", "link_layer": "InfiniBand"}
    port |= {f"counters/{name}": count for name, count in (_LINK | _DATA).items()}
    port |= {f"hw_counters/{name}": count for name, count in _TRANSPORT.items()}
    set_port(node, adapter, **port | files)


def set_port(node, adapter, **files):
    write_tree(node.root / "sys/class/infiniband" / adapter / "ports/1", files)


def in_job(node, pid, job):
    node.write({f"proc/{pid}/cgroup": f"0::/system.slice/slurmstepd.scope/job_{job}/step_0/user/task_0"})

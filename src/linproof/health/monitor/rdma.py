"""The metrics of RDMA ports.

They have the names, units and labels of node_exporter's infiniband collector, with `linproof_rdma_` in place of
`node_infiniband_`. A site that scrapes both therefore counts nothing twice.
"""

from collections.abc import Iterator

from linproof.hardware.live import sysroot
from linproof.hardware.port_counters import read_port_numbers
from linproof.health.monitor.points import Metric, Point, host_labels
from linproof.health.rules.ports import expected_gigabits
from linproof.health.rules.views import NodeView

PREFIX = "linproof_rdma_"
BYTES_PER_GIGABIT = 125_000_000
# The longest wait for the adapters' firmware.
READING_SECONDS = 10


def _gauge(name: str, text: str) -> Metric:
    return Metric(PREFIX + name, "gauge", text)


def _counters(folder: str, table: dict[str, tuple[str, str]]) -> dict[str, Metric]:
    return {
        f"{folder}/{file}": Metric(f"{PREFIX}{name}_total", "counter", text) for file, (name, text) in table.items()
    }


_LINK_COUNTERS = {
    "link_downed": ("link_downed", "Times that the link went down."),
    "link_error_recovery": ("link_error_recovery", "Times that the link retrained after errors, and stayed up."),
    "symbol_error": ("symbol_error", "Bad symbols on the link's lanes."),
    "local_link_integrity_errors": ("local_link_integrity_errors", "Times that physical errors passed their limit."),
    "excessive_buffer_overrun_errors": ("excessive_buffer_overrun_errors", "Repeated overruns of the receive buffer."),
    "port_rcv_errors": ("port_errors_received", "Packets that arrived damaged."),
    "port_rcv_remote_physical_errors": ("port_receive_remote_physical_errors", "Packets damaged on an earlier link."),
    "port_rcv_constraint_errors": ("port_constraint_errors_received", "Arriving packets refused, as for their P_Key."),
    "port_xmit_constraint_errors": ("port_constraint_errors_transmitted", "Packets kept back, as for their P_Key."),
    "port_xmit_discards": ("port_discards_transmitted", "Packets dropped, since the port was down or congested."),
    "port_xmit_wait": ("port_transmit_wait", "Ticks in which data waited to be sent."),
    "VL15_dropped": ("vl15_dropped", "Subnet management packets dropped."),
    "port_rcv_data": ("port_data_received_bytes", "Data received."),
    "port_xmit_data": ("port_data_transmitted_bytes", "Data sent."),
}
# On RoCE, loss and congestion show in these.
_TRANSPORT_COUNTERS = {
    "local_ack_timeout_err": ("local_ack_timeout_errors", "Times that an acknowledgement did not come in time."),
    "packet_seq_err": ("packet_sequence_errors", "Times that a receiver reported a missing packet."),
    "out_of_sequence": ("out_of_sequence_packets_received", "Packets that arrived out of order."),
    "out_of_buffer": ("out_of_buffer_drops", "Packets dropped, since no receive was posted."),
    "rx_icrc_encapsulated": ("rx_icrc_encapsulated_errors", "RoCE packets that arrived with a wrong checksum."),
    "roce_adp_retrans": ("roce_adp_retransmits", "Adaptive retransmissions."),
    "np_cnp_sent": ("np_cnp_packets_sent", "Congestion notifications sent."),
    "rp_cnp_handled": ("rp_cnp_packets_handled", "Congestion notifications that slowed this sender."),
}
_FILES = {
    "state": _gauge("state_id", "1 down, 2 init, 3 armed, 4 active."),
    "phys_state": _gauge("physical_state_id", "2 polling, 3 disabled, 4 training, 5 link up, 6 error recovery."),
    **_counters("counters", _LINK_COUNTERS),
    **_counters("hw_counters", _TRANSPORT_COUNTERS),
}
# These count words of 4 bytes.
_IN_WORDS = ("counters/port_rcv_data", "counters/port_xmit_data")
_READABLE = _gauge("readable", "0 if an adapter does not answer; the ports are then left out.")
_INFO = _gauge("port_info", "Always 1; the label link_layer is InfiniBand, or Ethernet for RoCE.")
_UP = _gauge("port_up", "1 if the port is active, and 0 if it is not, or is gone.")
_EXPECTED = _gauge("port_expected", "1 if the policy names the port, or it has been active since the boot.")
_RATE = _gauge("rate_bytes_per_second", "The rate of the link, while there is one.")
_EXPECTED_RATE = _gauge("expected_rate_bytes_per_second", "The best rate since the boot, or the policy's if higher.")


def port_labels(name: str) -> dict[str, str]:
    """Return the labels of the port with a name such as `mlx5_0:1`."""
    device, _, number = name.rpartition(":")
    return {"device": device, "port": number}


def port_points(node: NodeView) -> Iterator[Point]:
    host = host_labels(node.machine.host or "")
    read = read_port_numbers(sysroot(), _FILES, READING_SECONDS)
    yield Point(_READABLE, host, read is not None)
    if read is None:
        return
    present = {each.port.name: each for each in read}
    expected = expected_gigabits(node, [each.port for each in read])
    for name in present | expected:
        labels = port_labels(name) | host
        yield Point(_EXPECTED, labels, name in expected)
        if gigabits := expected.get(name):
            yield Point(_EXPECTED_RATE, labels, gigabits * BYTES_PER_GIGABIT)
        if name not in present:
            yield Point(_UP, labels, 0)
            continue
        port, numbers = present[name]
        yield Point(_INFO, labels | {"link_layer": port.link_layer or ""}, 1)
        if port.state is not None:
            yield Point(_UP, labels, port.state == "ACTIVE")
        # Linux shows a rate even for a port without a link.
        if port.gigabits and port.state not in (None, "DOWN"):
            yield Point(_RATE, labels, port.gigabits * BYTES_PER_GIGABIT)
        for file, number in numbers.items():
            yield Point(_FILES[file], labels, 4 * number if file in _IN_WORDS else number)

"""Faults of the network between nodes."""

import re
from collections.abc import Iterator

from linproof.doctor.diagnosis import Diagnosis, Proof, advice, cause, guess
from linproof.doctor.facts import Facts
from linproof.doctor.fixes import in_brackets
from linproof.doctor.patterns import Quote

_LOCAL_ONLY = re.compile(r"lo$|docker|virbr|veth|br-|cni|flannel|cali|usb|idrac|bmc")
_NCCL_TCP_SETTING = re.compile(r"NCCL_IB_DISABLE=.?1|NCCL_NET=.?Socket")
_OPEN_MPI_TCP_SETTING = re.compile(r"btl[ =](?:\w+,)*tcp\b")
_MPI_TCP_SETTING = re.compile(
    r"UCX_TLS=(?!\S{0,99}(?:\^|\b(?:rc|dc|ud|ib)))\S{0,99}tcp"
    r"|(?:FI_PROVIDER|I_MPI_OFI_PROVIDER)=.?(?:tcp|sockets)|I_MPI_FABRICS=\S{0,5}tcp"
    r"|UCX_NET_DEVICES=.?(?:e(?:th|n)\w+|bond\d+|ib\d)(?![\w,:])"
)


def interface(facts: Facts) -> Iterator[Diagnosis]:
    seen = facts.seen("tcp-unreachable", "no-such-interface", "ucx-interface-absent")
    chosen = [each for each in facts.seen("socket-interface") if _LOCAL_ONLY.match(each.values["interface"])]
    stuck_on_local = chosen and facts.several_nodes and not facts.seen("init-complete")
    no_way = facts.seen("no-way-to-peer")
    if facts.finished or not (seen or stuck_on_local or no_way):
        return
    known = {each.values["address"]: each.values["interface"] for each in facts.seen("interface", "socket-interface")}
    tried = facts.values("address", "tcp-unreachable")
    wrong = [known[address] for address in tried if address in known] + [each.values["interface"] for each in chosen]
    offered = re.findall(r"'([\w.-]+)'\(tcp", " ".join(facts.values("offered", "ucx-interface-absent")))
    usable = (name for name in (*known.values(), *offered) if name not in wrong and not _LOCAL_ONLY.match(name))
    right = next(usable, "INTERFACE")
    named = ", ".join(dict.fromkeys((*wrong[:1], *tried[:1])))
    why = f"MPI or NCCL uses an interface{in_brackets(named)} that is missing, or that other nodes cannot reach."
    fix = (
        f"Name one that all nodes share (`ip -br addr`): --mca btl_tcp_if_include {right} for Open MPI, "
        f"NCCL_SOCKET_IFNAME={right} for NCCL, UCX_NET_DEVICES={right} for UCX, -iface {right} for Hydra. "
        "If that is the one in use, look for a firewall."
    )
    yield (cause if seen or stuck_on_local else guess)("wrong-network-interface", why, fix, seen or no_way, chosen)


def rdma(facts: Facts) -> Iterator[Diagnosis]:
    silent = facts.seen("rdma-no-answer", "rdma-bad-address")
    refused, acs = facts.seen("rdma-protection"), facts.seen("acs-on")
    offered = re.findall(r"'(\w+:\d)'\(ib", " ".join(facts.values("offered", "ucx-device-absent")))
    misnamed = facts.seen("ucx-device-absent") if offered and facts.several_nodes else []
    stalled = not facts.finished and facts.seen("peer-to-peer", "stalled")
    ran = facts.scripts or facts.died or facts.seen("peer-to-peer", "stalled", "host", "gpus-of-a-rank")
    if refused or (acs and (silent or (ran and not facts.finished))) or (facts.seen("iommu-fault") and stalled):
        why = "PCIe access control (ACS) or the IOMMU diverts direct transfers to and from GPU memory."
        fix = (
            "Turn ACS off on the PCIe switches (in the BIOS, or setpci -s BRIDGE ECAP_ACS+0x6.w=0000), and boot with "
            "iommu=pt. NCCL_NET_GDR_LEVEL=0 NCCL_P2P_DISABLE=1 confirms the cause, at a lower speed."
        )
        yield cause("pcie-acs", why, fix, refused or silent, acs, facts.seen("iommu-fault"))
    elif silent or misnamed:
        why = "RDMA gets no answer from the peer: it runs over the wrong adapter, port or GID."
        fix = "Name the ports that `ibstat` shows as active on one fabric: NCCL_IB_HCA and UCX_NET_DEVICES."
        if misnamed:
            why, fix = "RDMA is set to an adapter that the node does not have.", f"Set UCX_NET_DEVICES={offered[0]}"
        elif facts.seen("roce", "gid-entry"):
            index = facts.value("index", "gid-entry")
            usual = " to the RoCE v2 entry that show_gids lists with an IPv4 address, often 3"
            fix = f"Set NCCL_IB_GID_INDEX{f'={index}' if index else usual} (for UCX: UCX_IB_GID_INDEX). {fix}"
        yield cause("rdma-wrong-device-or-gid", why, fix, silent or misnamed, facts.seen("adapters-in-use"))
    elif acs:
        yield advice("pcie-acs", "ACS is on, which slows transfers between GPUs.", "Turn it off in the BIOS.", acs)


def _tcp_settings(facts: Facts) -> list[Quote]:
    # If NCCL is used, MPI only starts the job, and TCP is enough for that.
    has_nccl = re.search(r"(?i)nccl|_perf\b", facts.script_text)
    settings = [_NCCL_TCP_SETTING if has_nccl else _MPI_TCP_SETTING]
    if not has_nccl and not re.search(r"pml[ =]\W?ucx", facts.script_text):
        settings.append(_OPEN_MPI_TCP_SETTING)
    commands = ((script, command) for script in facts.scripts for command in script.commands)
    return [script.quote(each.line) for script, each in commands if any(one.search(each.raw) for one in settings)]


def sockets(facts: Facts) -> Iterator[Diagnosis]:
    if not facts.several_nodes:
        return
    disabled, unopened = facts.seen("rdma-disabled"), facts.seen("rdma-unopened", "no-verbs-library")
    absent, ordered = facts.seen("ucx-device-absent"), _tcp_settings(facts)
    unusable = absent or ([] if facts.seen("uses-rdma") else facts.seen("no-adapter-in-container"))
    over_tcp: Proof = facts.seen("uses-sockets") or (unusable if facts.finished else []) or ordered
    # NCCL uses sockets at start-up even with RDMA, so they count only if a node has no adapter.
    if facts.seen("uses-rdma") and not facts.seen("no-infiniband", "rdma-unopened"):
        over_tcp = []
    hardware = facts.seen("rdma-hardware", "rdma-unopened")
    if over_tcp and (hardware or disabled):
        why = "The nodes talk over TCP although they have RDMA adapters, which is many times slower."
        fix = "Make `ibv_devinfo` work in the job: install rdma-core, and check NCCL_IB_HCA and UCX_NET_DEVICES."
        if disabled:
            fix = "Unset NCCL_IB_DISABLE and NCCL_NET, also in /etc/nccl.conf."
        elif ordered:
            fix = f"Drop the setting that asks for TCP, on line {ordered[0].line} of the script."
        else:
            fix += " Containers need --device /dev/infiniband --cap-add IPC_LOCK."
        yield cause("tcp-fallback", why, fix, over_tcp, disabled or unopened, ordered, hardware)
    elif seen := over_tcp or facts.seen("no-infiniband") + absent:
        why = "The run spans several nodes and uses no RDMA adapter, so TCP limits its speed."
        yield advice("no-rdma", why, "If the nodes have InfiniBand or RoCE, make `ibv_devinfo` work in the job.", seen)


RULES = (interface, rdma, sockets)

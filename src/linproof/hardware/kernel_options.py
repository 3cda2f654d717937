"""The kernel's command line, in a form that can be stored, shown and compared between nodes.

Provisioning tools put addresses, names and credentials on it, under names of their own. So a value is kept only if
its option is known to tune the kernel, or if it is a plain word or a small number.
"""

import re

_MASK = "***"
_WORD = re.compile(r'(?:[^\s"]|"[^"]*"?)+')
# These say where a node boots from, or who it is.
_PER_NODE = re.compile(
    r"boot_image|bootif|bootdev|boot|initrd|root|resume(_offset)?|ostree|ip|ifname|nameserver|nfsaddrs|nfsroot|netroot"
    r"|ds|url|ks|cloud_config_url|(.*[._])?(host(name)?|node(name|_?id)?|machine_id|uuid|serial|mac|ipaddr)"
    r"|(rd[._](luks|lvm|md|dm|iscsi|route)|inst)\b.*"
)
_ADDRESS = re.compile(r"([0-9]{1,3}\.){3}[0-9]|([0-9a-f]{2}[:-]){5}[0-9a-f]{2}|[0-9a-f]{8}-[0-9a-f]{4}-", re.IGNORECASE)
_TUNING = re.compile(
    r"(amd_|intel_)?iommu(\..+)?|pci|pcie_\w+|acpi\w*|(amd|intel)_(pstate|idle)(\..+)?|processor\..+|cpu(freq|idle)\..+"
    r"|(default_)?hugepages(z)?|hugetlb\w+|transparent_hugepage\w*|numa\w*|mem|memmap|memhp_\w+|movable\w+|cma|swiotlb"
    r"|crashkernel|isolcpus|nohz\w*|rcu_nocbs|irqaffinity|mitigations|spec\w+|l1tf|mds|tsx\w*|retbleed|clocksource|tsc"
    r"|console|earlycon|cgroup\w+|lsm|(modprobe\.|module_|rd\.driver\.)(blacklist|pre)"
    r"|(nvidia\w*|nouveau|mlx\d\w*|ib_\w+|nvme\w*|vfio\w*|kvm\w*)\.\w+"
)
_PLAIN_VALUE = re.compile(r"[0-9]{1,5}[KMG]?|[YN]|[a-z]{1,12}([,_-][a-z]{1,12}){0,3}|")
_PLAIN_NAME = re.compile(r"[a-z][a-z0-9_.]{0,63}")
# Names of credentials that only boot loaders and installers use.
_BOOT_SECRET = re.compile(r"pw$|pin$|chap|psk|ssh")


def _is_plain(name: str, value: str) -> bool:
    # Imported only for an option that is not known, so that a check starts faster.
    from linproof.core.credentials.names import classify_name

    return bool(_PLAIN_VALUE.fullmatch(value)) and not (classify_name(name) or _BOOT_SECRET.search(name))


def _is_name(written: str, name: str) -> bool:
    """Return whether a word reads like an option's name, and not like a token that stands by itself."""
    changes = re.findall(r"[0-9][A-Za-z]|[a-z][A-Z]", written.partition(".")[0])
    return bool(_PLAIN_NAME.fullmatch(name)) and len(changes) < 3


def comparable_options(command_line: str, host: str) -> tuple[str, ...]:
    """Return the options in sorted order. Those of this one node are left out, and doubtful values are masked."""
    options, own_name = set(), re.compile(rf"\b{re.escape(host.partition('.')[0])}\b")
    for word in _WORD.findall(command_line):
        # What follows is for the init process.
        if word == "--":
            break
        written, equals, value = word.replace('"', "").partition("=")
        # The kernel takes a hyphen in a name for an underscore.
        written = written.replace("-", "_")
        name = written.lower()
        if _TUNING.fullmatch(name):
            options.add(written + equals + "_".join(value.split()))
        elif not (_PER_NODE.fullmatch(name) or _ADDRESS.search(value) or own_name.search(value)):
            shown = value if not value or _is_plain(name, value) else _MASK
            options.add(written + equals + shown if _is_name(written, name) else _MASK)
    return tuple(sorted(options))

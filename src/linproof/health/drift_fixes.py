"""What to do about each setting that differs, or that cannot be read."""

FIXES = {
    **dict.fromkeys(("bios", "bmc", "vbios", "nic-firmware"), "Flash one version on all like nodes."),
    **dict.fromkeys(("driver", "ofed", "kernel"), "Install one version on all like nodes, and reboot."),
    **dict.fromkeys(("gpu-model", "server", "board", "cpu"), "Check it against the order."),
    **dict.fromkeys(
        ("power-limit", "ecc", "mig", "persistence", "compute-mode"),
        "Write the intended value in the policy, and run linproof config.",
    ),
    **dict.fromkeys(("memory", "dimms"), "Look in the BMC's event log for a DIMM that is missing or switched off."),
    "gpu-count": "Find the missing GPU with `lspci -d 10de:` and the BMC.",
    "cpu-count": "Compare SMT and the number of enabled cores in the BIOS.",
    "nics": "Compare `lspci` and `ibstat` with a like node's.",
    "ports": "Compare `ibstat` with a like node's, and check the cables.",
    "microcode": "Install one BIOS and one microcode package on all like nodes, and reboot.",
    "kernel-options": "Correct the boot loader's options, and reboot.",
    "governor": "Set one on all like nodes, as with: cpupower frequency-set -g performance",
}
TO_READ = {
    "bmc": "Load the kernel's module ipmi_si or ipmi_ssif, and check again",
    "dimms": "Load the kernel's EDAC module for this CPU, and check again",
}

"""Small machine files, a kernel log and an INI file, as their tools write them."""

from nodes import xid

MATRIX = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV4\tSYS\tPXB\t0-1,4-5\t0\t\tN/A
GPU1\tNV4\t X \tSYS\tNODE\t0-1,4-5\t0\t\tN/A
GPU2\tSYS\tSYS\t X \tSYS\t2-3,6-7\t1\t\tN/A
NIC0\tPXB\tNODE\tSYS\t X

NIC Legend:

  NIC0: mlx5_7
"""
HWLOC = """<?xml version="1.0"?><topology version="2.0"><object type="Machine" cpuset="0x1,0x0000000f">
<object type="Package" cpuset="0x0000000f"><object type="NUMANode" os_index="3" cpuset="0xf" local_memory="1000"/>
<object type="Core" cpuset="0x5"/><object type="Core" cpuset="0xa"/>
<object type="Bridge" bridge_pci="0000:[00-05]"><object type="Bridge" bridge_pci="0000:[01-05]">
<object type="PCIDev" pci_busid="0000:02:00.0" pci_type="0302 [10de:2330]"/>
<object type="PCIDev" pci_busid="0000:03:00.0" pci_type="0680 [10de:22a3]"/>
<object type="PCIDev" pci_busid="0000:04:00.0" pci_type="0207 [15b3:1021]">
<object type="OSDev" name="ib0" osdev_type="2"/>
<object type="OSDev" name="mlx5_0" osdev_type="3"/></object></object></object></object></object></topology>"""
SMI = """<nvidia_smi_log><cuda_version>12.4</cuda_version><gpu id="00000000:3B:00.0"><serial>N/A</serial>
<product_name>NVIDIA A30</product_name><fb_memory_usage><total>24576 MiB</total><free>N/A</free></fb_memory_usage>
<processes><process_info><pid>5</pid><type>G</type></process_info><process_info><pid>6</pid><type>C</type></process_info>
</processes></gpu></nvidia_smi_log>"""
KERNEL_LOG = f"NVRM: GPU at PCI:0000:e0:00: GPU-12ab\nNVRM: GPU Board Serial Number: 77\n{xid(0, 48)}\n"
INI = "[global]\ndevices.tesla.count = 4\ndrivers.blacklist = nouveau\n; site\n[Tesla K20m]\nbandwidth.warn = 5000\n"

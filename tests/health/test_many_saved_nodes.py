"""`check` and `inventory` of the saved files of many nodes."""

import json
import random
from pathlib import Path

import pytest
from nodes import policy, write_tree
from saved_checks import changed
from saved_files import lspci, matrix, query
from support import in_process, strict_json

import linproof
from linproof.hardware.saved import load_machine
from linproof.hardware.saved_names import machine_files
from linproof.hardware.saved_nodes import read_nodes
from linproof.launch.hosts import expand_hosts, fold_hosts


def smi(node):
    """Return `nvidia-smi -q` of two boards that no other node has."""
    return query().replace("aaaa", f"{node:04x}")


def sick(node):
    return changed(smi(node), "HW Thermal Slowdown", "Active")


def stored(host, node):
    Path("one").write_text(smi(node))
    document = json.loads(linproof.inventory(machine="one").to_json())
    return json.dumps(document | {"machine": document["machine"] | {"host": host}})


def nodes_of(files):
    write_tree("saved", files)
    found = read_nodes(machine_files(["saved"])).nodes
    return {node.name: sorted(file.removeprefix("saved/") for file in node.files) for node in found}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("{}/smi.xml", "{}/lspci.txt"),
        ("{}/gpus.txt", "{}/bus.txt"),
        ("{}-nvidia-smi-q.txt", "lspci_{}.log"),
        ("smi/{}.txt", "lspci/{}.txt"),
        ("smi.txt.{}", "lspci.txt.{}"),
        ("{}", "{}.lspci"),
    ],
)
def test_files_are_sorted_by_node_however_they_are_named(first, second):
    hosts = "gpu-a-01", "gpu-a-02", "spare"
    files = {first.format(host): smi(number) for number, host in enumerate(hosts)}
    files |= {second.format(host): lspci() for host in hosts[1:]}
    names = {host: sorted(name for name in files if host in name) for host in hosts}
    assert nodes_of(files) == names


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ({"node01.txt": lspci(), "node02.txt": lspci()}, ["node01", "node02"]),
        ({"alpha.txt": matrix(2), "beta.txt": matrix(2)}, ["alpha", "beta"]),
        ({"node01.txt": smi(1), "node02.txt": lspci()}, ["node01", "node02"]),
        ({"smi1.txt": smi(1), "smi2.txt": smi(2)}, ["smi1", "smi2"]),
        (
            {"r1/n1.txt": smi(1), "r1/n2.txt": smi(2), "n1.txt": smi(3)},
            ["n1 [saved/n1.txt]", "n1 [saved/r1/n1.txt]", "n2"],
        ),
        ({"smi.txt": smi(1), "topo.txt": matrix(2), "lspci.txt": lspci()}, ["saved"]),
        ({"n7-before.txt": smi(1), "n7-after.txt": sick(1)}, ["n7"]),
    ],
    ids=range(7),
)
def test_a_node_without_a_host_name_goes_by_its_files(files, names):
    assert list(nodes_of(files)) == names


def test_a_host_name_in_a_file_comes_before_the_files_name():
    files = {"a.json": stored("n1", 1), "b.json": stored("n2", 1), "n2-lspci.txt": lspci()}
    files |= {"c.json": stored("localhost", 3), "d.json": stored("n4", 4), "e.json": stored("n4", 5)}
    assert nodes_of(files) == {
        "n1": ["a.json"],
        "n2": ["b.json", "n2-lspci.txt"],
        "c": ["c.json"],
        "n4 [saved/d.json]": ["d.json"],
        "n4 [saved/e.json]": ["e.json"],
    }
    warnings = {each.id: each.subject for each in linproof.check(machine="saved").findings if each.severity == "warn"}
    assert warnings == {"same-machine": "n[1-2]", "same-host-name": "n4"}


def test_one_file_twice_is_one_node_that_the_policy_knows_by_that_name():
    Path("gpu07.txt").write_text(smi(7))
    policy('[host."gpu0*"]\ngpus = 8')
    found = linproof.check(machine=["gpu07.txt", "./gpu07.txt", "gpu*"], policy="policy.toml")
    assert (found.machine.host, found.verdict) == ("gpu07", "failed")


def test_a_fleet_is_folded_and_its_json_can_be_given_back(capfd):
    files = {f"node{each:02}.txt": smi(each) for each in range(1, 71)}
    files |= {"node65.txt": sick(65), "node66.txt": sick(66), "node67.txt": smi(67).replace("570.86.15", "550.54.14")}
    files |= {"node68.txt": "ssh: No route to host", "node69-lspci.txt": "", "node70-lspci.txt": lspci([2, 3])}
    write_tree("saved", files)
    Path("saved/node71").mkdir()
    assert in_process("check", "--machine", *sorted(Path("saved").iterdir()), "--json=out.json") == (1, "")
    text, found = capfd.readouterr().out, strict_json(Path("out.json").read_text())
    assert text.startswith(
        "node[01-64] passed\nnode67 passed (differs in driver)\nnode[68-71] could not be read\n"
        "node[65-66] failed (gpu-throttled)\n"
    ), text
    assert text.count("error: node[65-66], 2 GPUs") == 1 and "550.54.14" in text and "570.86.15" in text
    assert text.endswith("Failed: 65 of 71 nodes passed, 2 failed, 4 could not be read.\n")
    [unread] = [each["subjects"] for each in found["requirements"] if each["name"] == "saved-files"]
    assert unread == expand_hosts("node[68-71]")

    again = linproof.check(machine="out.json")
    assert [(node.host, node.verdict) for node in again.nodes] == [
        (each["host"], each["verdict"]) for each in found["nodes"]
    ]
    assert in_process("inventory", "--machine=out.json")[0] == 1
    text = capfd.readouterr().out
    assert "node67 (1 node): the same, except\n  driver  550.54.14  (most: 570.86.15)\n" in text


def test_the_status_of_many_saved_nodes(capfd):
    write_tree(".", {"a.txt": smi(1), "b.txt": smi(2).replace("570.86.15", "550.54.14"), "c.txt": lspci(), "d.txt": ""})
    both = "--machine=a.txt", "--machine=b.txt"
    for arguments, status, words in [
        ([], 0, "Passed: 2 of 2 nodes passed."),
        (["--nagios"], 1, "GPU WARNING: 2 of 2 nodes passed | passed=2;;;0;2"),
        (["--nagios", "d.txt"], 3, "GPU UNKNOWN: 2 of 3"),
        (["c.txt"], 0, "too little to prove"),
        (["c.txt", "d.txt"], 1, "d could not be read"),
        (["--gpus=5"], 1, "a,b could not be checked"),
        (["--level=quick"], 1, "Active tests cannot run on a saved machine"),
        ([policy('[cluster]\nsame = ["driver"]', "same.toml")], 1, "a,b failed (differs in driver)"),
        ([policy("[cluster]\nnodes = 3", "three.toml")], 1, "not shown: cluster-nodes: 2 of 3"),
        (["--verbose"], 0, "saved-files"),
    ]:
        assert in_process("check", *both, *arguments) == (status, ""), arguments
        assert words in capfd.readouterr().out, arguments
    assert in_process("check", *both, "--kernel-log=log")[0] == 2


def test_the_json_of_one_node_and_of_many_replace_each_other_and_never_an_input():
    write_tree("saved", {"a.txt": smi(1), "b.txt": smi(2)})
    for machine in ("saved", "saved/a.txt", "saved", "saved"):
        linproof.check(machine=machine, json="out.json")
    for json_file in ("out.json", "saved/b.txt"):
        with pytest.raises(linproof.UsageError, match="overwrit"):
            linproof.inventory(machine="saved", json=json_file)


def test_a_command_for_one_node_refuses_the_files_of_two():
    write_tree("saved", {"node01.txt": lspci(), "node02.txt": lspci()})
    linproof.inventory(machine="saved", json="both.json")
    for path in ("saved", "both.json"):
        with pytest.raises(linproof.UsageError, match=r"2 nodes \(node01, node02\)"):
            load_machine(path)


def test_many_different_faults_still_fit_on_a_screen(capfd):
    faults = [("HW Thermal Slowdown", "Active"), ("Remapping Failure Occurred", "Yes"), ("GPU Current Temp", "99 C")]
    faults += [("Product Name", "1"), ("Driver Version", "1"), ("DRAM Uncorrectable", "5")]
    chance = random.Random(1)
    for node in range(40):
        text = smi(node)
        for label, value in chance.sample(faults, 2):
            text = changed(text, label, value if value != "1" else f"{node}.\x1b[2J")
        write_tree("saved", {f"n{node}.txt": text})
    in_process("check", "--machine=saved")
    text = capfd.readouterr().out
    named = [host for line in text.partition("\n\n")[0].splitlines() for host in expand_hosts(line.split()[0])]
    assert sorted(named) == sorted(f"n{node}" for node in range(40))
    assert len(text.splitlines()) < 40 and "\x1b" not in text


def test_a_folded_list_expands_to_its_hosts():
    chance = random.Random(2)
    forms = "n{}", "n{:02}", "n{:03}-ib0", "r1n{}", "r{}n1", "10.0.0.{}", "login"
    for _ in range(200):
        hosts = {chance.choice(forms).format(chance.choice((0, 90)) + chance.randrange(15)) for _ in range(40)}
        assert sorted(expand_hosts(fold_hosts(hosts))) == sorted(hosts)
    assert fold_hosts(expand_hosts("node[01-61,63],login")) == "login,node[01-61,63]"

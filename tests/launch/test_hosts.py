"""Lists of hosts with ranges, on the command line and in a host file."""

import random
from pathlib import Path

import pytest
from support import command

from linproof import UsageError
from linproof.launch.hosts import expand_hosts, parse_hosts, read_hostfile


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("node[01-03]", "node01 node02 node03"),
        ("z,n[9-10,12].ib,a,z", "z n9.ib n10.ib n12.ib a"),
        ("n[098-099,0999-1000]", "n098 n099 n0999 n1000"),
        ("r[1-2]n[08-09]", "r1n08 r1n09 r2n08 r2n09"),
        ("n[1-5/2],10.0.0.[1-2]", "n1 n3 n5 10.0.0.1 10.0.0.2"),
    ],
)
def test_ranges_are_written_out(text, hosts):
    Path("hosts").write_text(f"{text} slots=8  # a comment\n")
    assert parse_hosts("--hosts", text) == read_hostfile("hosts") == tuple(hosts.split())


@pytest.mark.parametrize(
    "text", ["", "n[3-1]", "n[1-", "n[]", "n[1,,2]", "-oProxyCommand=x", "@all", "n*", "a!b", "a b", "a,", "$(x)"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(UsageError, match="is not a list of hosts"):
        parse_hosts("--hosts", text)


@pytest.mark.parametrize("text", ["n[1-999999999999]", "a[1-9999]b[1-9999]c[1-9999]", "a[1-9000],b[1-9000]"])
def test_a_huge_range_is_refused_before_it_is_written_out(text):
    Path("hosts").write_text(text)
    for read in (lambda: parse_hosts("--hosts", text), lambda: read_hostfile("hosts")):
        with pytest.raises(UsageError, match="over 16,384 hosts"):
            read()


def test_numbers_may_outgrow_their_padding_as_in_slurm(cluster):
    names = [f"n{number:02}" for number in range(1, 102)]
    folded = command("scontrol", "show", "hostlist", ",".join(names), env={"SLURM_CONF": cluster}).stdout.strip()
    assert (folded, expand_hosts(folded)) == ("n[01-101]", names)


def test_slurms_own_lists_give_its_own_hosts(cluster):
    chance = random.Random(1)
    for _ in range(20):
        names = {
            f"{chance.choice(('n', 'gpu-a', 'r2n'))}{chance.randint(0, 120):0{chance.choice((1, 3))}}"
            for _ in range(40)
        }
        folded = command(
            "scontrol", "show", "hostlistsorted", ",".join(names), env={"SLURM_CONF": cluster}
        ).stdout.strip()
        assert ("[" in folded, sorted(expand_hosts(folded))) == (True, sorted(names))

from pathlib import Path

import pytest

from psrt import SetupError
from psrt.launch.hostfile import Host, read_hostfile

TEXT = "# café\n\ngpu-1.lab\n  gpu_2:2222\tSlots = 4 max_slots=8 # big\nme@10.0.0.3\n2001:db8::1\n[::1]:22\ngpu-1.lab"
HOSTS = [
    Host("gpu-1.lab"), Host("gpu_2", 2222, slots=4), Host("10.0.0.3", user="me"), Host("2001:db8::1"), Host("::1", 22),
    Host("gpu-1.lab"),
]  # fmt: skip


def read(folder, data):
    (folder / "hosts").write_bytes(data)
    return read_hostfile(str(folder / "hosts"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_a_hostfile_reads_alike_however_it_was_saved(tmp_path, newline, encoding):
    assert read(tmp_path, TEXT.replace("\n", newline).encode(encoding)) == HOSTS


@pytest.mark.parametrize(
    "line, words",
    [
        ("gpu 4", "gpu:4 or slots=4"), ("2001:db8::1:22", "[2001:db8::1]:22"), ("a b", "one host"), ("a,b", "one host"),
        ("gpu[01-04]", "one host"), ("gpu:ssh", "ssh port"), ("gpu:70000", "ssh port"), ("gpu:", "ssh port"),
        ("gpu slots=0", "slots is '0'"), ("gpu slots=2 slots=3", "twice"), ("gpu port=22", "cannot read"),
        ("-v", "one host"), ("$HOST", "one host"), ("gpu;", "one host"), ("-v@gpu", "user name"), ("[-v]", "one host"),
        ("node0:4", "MPICH's count of processes or an ssh port: write `node0 slots=4`, or `[node0]:4`"),
        ("[workers]", "Ansible"), ("[all:vars]", "Ansible"),
    ],
)  # fmt: skip
def test_a_doubtful_line_is_refused_by_number(tmp_path, line, words):
    with pytest.raises(SetupError, match="hosts, line 3: ") as caught:
        read(tmp_path, f"first\r\n\r\n{line}\r\n".encode())
    assert words in str(caught.value)


def test_a_low_ssh_port_is_written_with_brackets(tmp_path):
    assert read(tmp_path, b"me@[node0]:4\nnode1:22") == [Host("node0", 4, "me"), Host("node1", 22)]


def test_a_worker_that_is_listed_for_each_slot_is_refused(tmp_path):
    (path := tmp_path / "hosts").write_text("a\na\nb\nb\n")
    with pytest.raises(SetupError, match="as PBS lists a host for each slot: write `a slots=2` once"):
        read_hostfile(path, of_workers=True)
    path.write_text("a slots=1\na slots=1\n")
    assert len(read_hostfile(path, of_workers=True)) == 2


def test_a_file_without_hosts_is_refused(tmp_path):
    with pytest.raises(SetupError, match="names no host"):
        read(tmp_path, b"# later\n")


def test_the_example_reads():
    assert [host.slots for host in read_hostfile(Path(__file__).parents[2] / "launcher/hostfile")] == [None, 4, None, 2]

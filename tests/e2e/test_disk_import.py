"""Raw and qcow2 disks as `dsec image import` takes them. QEMU's own tools write the qcow2s."""

import gzip
import struct

import pytest
from harness import disks
from harness.node import run
from harness.stores import noise

MIB = 1 << 20


@pytest.fixture
def raw(tmp_path):
    """With one partition, and with holes, zeros, noise and text. It ends inside a cluster."""
    size = 6 * MIB + 512
    table = struct.pack("<B3xB3xII", 0x80, 0x83, 2048, size // 512 - 2048)
    with open(path := tmp_path / "disk.raw", "wb") as disk:
        disk.write(bytes(446) + table.ljust(64, b"\0") + disks.BOOT_SIGNATURE)
        disk.seek(3 * MIB - 5000)
        disk.write(noise(1, MIB) + bytes(MIB) + b"text " * 100_000)
        disk.seek(size - 4)
        disk.write(b"last")
    return path


@pytest.fixture
def digest_of(tmp_path):
    def digest_of(source):
        disks.import_disk(tmp_path / "store", source, "disk")
        [layer] = disks.layers(tmp_path / "store", "disk")
        return layer["digest"], layer["disk_bytes"]

    return digest_of


@pytest.fixture
def refusal(tmp_path):
    def refusal(source):
        refused = disks.import_disk(tmp_path / "store", source, "disk", expect=1)
        assert not [*tmp_path.glob("store/layers/*"), *tmp_path.glob("store/tmp/*")]
        return refused.stderr

    return refusal


def convert(raw, *options, format="qcow2"):
    run(["qemu-img", "convert", "-O", format, *options, raw, path := raw.with_suffix(".converted")])
    return path


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["-c"],
        ["-c", "-o", "compression_type=zstd"],
        ["-o", "compat=0.10"],
        ["-o", "cluster_size=512"],
        ["-c", "-o", "cluster_size=2M"],
        ["-o", "preallocation=metadata"],
    ],
    ids=" ".join,
)
def test_a_qcow2_gives_the_layer_that_its_raw_disk_does(raw, digest_of, options):
    assert digest_of(convert(raw, *options)) == digest_of(raw)


def test_a_qcow2_is_read_as_it_is_now_and_not_as_its_snapshot(raw, digest_of):
    qcow2 = convert(raw)
    run(["qemu-img", "snapshot", "-c", "earlier", qcow2])
    run(["qemu-io", "-c", "write -z 3M 128k", "-c", "write -P 7 1M 4k", qcow2])
    before = digest_of(raw)
    run(["qemu-img", "convert", "-O", "raw", qcow2, raw])
    assert digest_of(qcow2) == digest_of(raw) != before


@pytest.mark.parametrize("is_qcow2", [False, True])
def test_a_disk_may_be_compressed(raw, digest_of, is_qcow2):
    packed = raw.with_suffix(".gz")
    packed.write_bytes(gzip.compress((convert(raw) if is_qcow2 else raw).read_bytes(), 1))
    assert digest_of(packed) == digest_of(raw)


def test_a_qcow2_that_names_another_file_is_refused(raw, refusal):
    over, beside = raw.with_name("over"), raw.with_name("beside")
    run(["qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", raw, over])
    assert "names a backing file" in refusal(over)
    assert "names a data file" in refusal(convert(raw, "-o", f"data_file={beside}"))


@pytest.mark.parametrize("options", [None, [], ["-c"]], ids=str)
@pytest.mark.parametrize("lost_bytes", [100_000, 1 << 20])
def test_a_download_that_broke_off_is_refused(raw, refusal, options, lost_bytes):
    disk = raw if options is None else convert(raw, *options)
    disk.write_bytes(disk.read_bytes()[:-lost_bytes])
    assert "truncated" in refusal(disk)


@pytest.mark.parametrize(
    ("format", "options", "cause"),
    [
        ("vmdk", [], "VMDK"),
        ("vdi", [], "VDI"),
        ("vhdx", [], "VHD"),
        ("qcow2", ["-o", "extended_l2=on"], "subclusters"),
    ],
)
def test_another_format_is_named_with_the_way_to_convert_it(raw, refusal, format, options, cause):
    said = refusal(convert(raw, *options, format=format))
    assert cause in said and "qemu-img convert" in said

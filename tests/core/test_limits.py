import pytest
from hypothesis import given
from hypothesis import strategies as st

from safefit._core.memory.cgroups import cgroup_headroom
from safefit._core.memory.sizes import GIB, MIB, format_bytes, parse_limit
from tests.support.tools import python

UNLIMITED = "9223372036854771712"


@pytest.mark.parametrize(
    ("value", "allowed"),
    [
        ("512MiB", 512 * MIB),
        ("4 GB", 4 * 10**9),
        (" 1.5gib ", 1.5 * GIB),
        ("4G", 4 * GIB),
        ("512m", 512 * MIB),
        ("512Mi", 512 * MIB),
        ("64k", 64 * 1024),
        ("512MB", 512 * 10**6),
        ("50%", 4 * GIB),
        ("12.5 %", GIB),
        (12345, 12345),
        (2e9, 2 * 10**9),
        (0.25, 2 * GIB),
        (1.0, 8 * GIB),
        ("1TB", 8 * GIB),
        (None, int(6.4 * GIB)),
    ],
)
def test_what_a_limit_allows_when_8_gib_is_free(value, allowed):
    assert parse_limit(value).resolve(8 * GIB) == allowed


@pytest.mark.parametrize(
    "value", ["lots", "", "512", "-1GB", "0MB", "0%", "101%", "4i", 0, -5, 0.0, 1.5, float("nan"), True, [1]]
)
def test_a_malformed_limit_is_refused(value):
    with pytest.raises(ValueError, match="512MiB"):
        parse_limit(value)


@given(st.integers(1, 2**45))
def test_a_printed_size_can_be_given_back(size):
    assert parse_limit(format_bytes(size)).size == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/memory.max": "1000",
                "job/memory.current": "700",
                "job/memory.stat": "anon 1\ninactive_file 50",
            },
            [350],
        ),
        (
            "4:cpu:/\n3:memory:/docker/abc",
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.usage_in_bytes": "100",
                "memory/memory.stat": "total_inactive_file 5",
            },
            [805],
        ),
        ("3:memory:/", {"memory/memory.limit_in_bytes": UNLIMITED, "memory/memory.usage_in_bytes": "100"}, []),
        (
            "0::/",
            {
                "memory.max": "8000",
                "memory.current": "7800",
                "memory.stat": "anon 300\nshmem 100\nfile 7500\nactive_file 7300\ninactive_file 100\nfile_dirty 50",
            },
            [7550],
        ),
        ("0::/", {"memory.max": "max", "memory.high": "500", "memory.current": "100", "memory.stat": ""}, [400]),
        ("0::/", {"memory.max": "300", "memory.high": "500", "memory.current": "100"}, [200]),
        (
            "3:memory:/pod/container",
            {
                "memory/memory.limit_in_bytes": UNLIMITED,
                "memory/memory.usage_in_bytes": "600",
                "memory/memory.stat": "hierarchical_memory_limit 1000\ntotal_active_file 200",
            },
            [600],
        ),
        (
            "3:memory:/job/step",
            {
                "memory/job/step/memory.limit_in_bytes": UNLIMITED,
                "memory/job/step/memory.usage_in_bytes": "100",
                "memory/job/step/memory.stat": "hierarchical_memory_limit 1000",
                "memory/job/memory.limit_in_bytes": "1000",
                "memory/job/memory.usage_in_bytes": "700",
            },
            [900, 300],
        ),
    ],
    ids=[
        "v2, on an ancestor",
        "v1, in a container",
        "v1, unlimited",
        "v2, active page cache",
        "v2, memory.high",
        "v2, no statistics",
        "v1, a limit out of sight",
        "v1, siblings under a limit",
    ],
)
def test_control_groups(membership, files, expected, tmp_path):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_headroom(tmp_path)) == expected


def test_an_address_space_limit_bounds_what_is_free():
    code = """
        import resource, psutil
        from safefit._core.memory.host import HOST
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 100 * 2**20, -1))
        print(HOST.free())
    """
    assert 90 * MIB < int(python(code)) <= 100 * MIB

"""Input above a limit raises before allocating, in a process whose address space is capped."""

import json
import sys

import pytest
from support import run_python

SCRIPT = """
import json, os, resource, subprocess, sys, zipfile
import numpy as np
import keras_mcvsvm as km

km.fit_linear([[0.0], [1.0]], [0, 1], l2=1)
with open("/proc/self/statm") as file:
    memory_limit = int(file.read().split()[0]) * resource.getpagesize() + 2**30
resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))

def write_npz_header(name, descr, shape, declared_size):
    with zipfile.ZipFile(name, "w") as archive:
        with archive.open("x.npy", "w") as file:
            header = {"descr": descr, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        archive.filelist[0].file_size = declared_size
    return name

nested = "nested/" + "a/" * 1100
subprocess.run(["mkdir", "-p", nested], check=True)
cases = {
    "image size": lambda: km.load_data("nested", image_size=100_000),
    "width": lambda: km.Settings(width=1000),
    "shift": lambda: km.Settings(shift=100_000),
    "shift above image side": lambda: km.train(None, "run", km.Settings(shift=1000)),
    "bool": lambda: km.load_data(write_npz_header("a.npz", "|b1", (10**6, 90, 90), 10**10)),
    "header": lambda: km.load_data(write_npz_header("b.npz", "|u1", (10**6, 90, 90), 128)),
    "depth": lambda: km.load_data("nested"),
    "labels": lambda: km.fit_linear(np.eye(2000), [100_001, 200_002] * 1000),
}
messages = {}
for name, case in cases.items():
    try:
        case()
    except ValueError as error:
        messages[name] = str(error)
subprocess.run(["rm", "-r", "nested"], check=True)
print(json.dumps(messages))
"""
LIMITS = {
    "image size": "at most 2,048",
    "width": "at most 16",
    "shift": "at most 1,024",
    "shift above image side": "below the images' side of 8",
    "bool": "at most 16 GiB",
    "header": "too short for its shape",
    "depth": "more than 64 deep",
    "labels": "at most 1,000 unused",
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_each_error_reports_its_limit(tmp_path):
    messages = json.loads(run_python("-c", SCRIPT, cwd=tmp_path).stdout)
    assert {name for name, limit in LIMITS.items() if limit in messages.get(name, "")} == set(
        LIMITS
    )

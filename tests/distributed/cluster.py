"""Runs Python commands concurrently: `cluster.py JSON`, with a list of [arguments, environment].

TensorFlow's workers listen on every interface. So where the system permits it, the tests start
this script in a network namespace that has only the loopback interface.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys

SET_INTERFACE_FLAGS, UP_LOOPBACK_RUNNING = 0x8914, 0x49

if os.environ["NETWORK_NAMESPACE"]:  # In a new namespace, the loopback interface is down.
    with socket.socket() as control_socket:
        fcntl.ioctl(
            control_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP_LOOPBACK_RUNNING)
        )

processes = [
    subprocess.Popen([sys.executable, *arguments], env={**os.environ, **env})
    for arguments, env in json.loads(sys.argv[1])
]
try:
    sys.exit(any(process.wait(timeout=600) for process in processes))
finally:
    for process in processes:
        process.kill()

"""Notices when a test starts a program that pip did not install, or looks for another machine."""

import ipaddress
import os
import re
from pathlib import Path

SERVER_FIXTURES = {"api_server", "postgres", "seaweed", "valkey"}

# Python and the sandbox, and what Python's own libraries run to learn about the machine.
_ALLOWED_PROGRAMS = re.compile(r"python[\d.]*|nsjail|ldconfig|ldd|uname|lscpu")


class UnitGuard:
    """`check` is an audit hook. It sees what Python does in this process, and not what C code or a child does."""

    def __init__(self):
        self.active, self.violations = False, []

    def check(self, event, arguments):
        if self.active and (needed := _forbidden(event, arguments)):
            self.violations.append(needed)
            raise PermissionError(f"A unit test may not use {needed}")


def _forbidden(event, arguments):
    if event in ("subprocess.Popen", "os.posix_spawn", "os.system"):
        program = Path(os.fsdecode(arguments[0])).name
        return None if _ALLOWED_PROGRAMS.fullmatch(program) else f"the program {program}"
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return None
    return None if not host or _is_this_machine(os.fsdecode(host)) else f"the host {os.fsdecode(host)}"


def _is_this_machine(host):
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified

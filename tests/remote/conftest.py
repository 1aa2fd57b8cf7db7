"""An OpenSSH server of our own on loopback, with throwaway keys, and machines behind it that pose as boards."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from dla_toolkit.remote.client import PYTHON_VARIABLE
from tests.conformance import impostor
from tests.cuda.plugin import double_path
from tests.system.fake_root import ORIN, fake_root
from tests.tensorrt_backend import fake
from tests.waiting import until

SSH, SSHD = shutil.which("ssh"), shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")

# Each machine is a folder, which a client names in MACHINE. Its script `login` stands for the login shell.
_SERVER = """
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
KexAlgorithms curve25519-sha256
AcceptEnv MACHINE
SetEnv HOME={folder}
ForceCommand exec sh "$MACHINE/login"
"""
_CLIENT = """
Host *
  HostName 127.0.0.1
  Port {port}
  User {user}
  IdentityFile {folder}/user
  IdentitiesOnly yes
  IdentityAgent none
  UserKnownHostsFile {folder}/known_hosts
  GlobalKnownHostsFile /dev/null
  StrictHostKeyChecking yes
  UpdateHostKeys no
"""


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    """Gives the client's configuration for it."""
    if not (SSH and SSHD):
        (pytest.fail if os.environ.get("DLA_TOOLKIT_NEEDS_SSHD") else pytest.skip)("needs: apt install openssh-server")
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # As root, sshd confines itself to this empty folder.
    folder = tmp_path_factory.mktemp("sshd")
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(_SERVER.format(port=port, folder=folder))
    log = folder / "log"
    log.touch()
    with subprocess.Popen([SSHD, "-D", "-f", folder / "config", "-E", log]) as server:
        try:
            until(lambda: "Server listening" in log.read_text() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield _CLIENT.format(port=port, folder=folder, user=getpass.getuser())
        finally:
            server.terminate()


class FarMachine:
    """It takes the place of `monkeypatch` for the helpers that fake a Jetson, so that only its logins see the fakes."""

    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home of $(it's)"
        self.home.mkdir(parents=True)
        self.cache = self.home / ".cache/dla_toolkit/remote"
        self.environment = {"HOME": str(self.home)}
        self.start_up("")

    def setenv(self, name, value, prepend=None):
        earlier = [self.environment[name]] if prepend and name in self.environment else []
        self.environment[name] = os.pathsep.join([value, *earlier])
        self.start_up(self._start_up, self._shell)

    def syspath_prepend(self, folder):
        self.setenv("PYTHONPATH", str(folder), os.pathsep)

    def start_up(self, commands, shell="bash"):
        self._start_up, self._shell = commands, shell
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in self.environment.items())
        (self.folder / "login").write_text(
            f'{exports}export PATH={shlex.quote(str(Path(sys.base_prefix) / "bin"))}:$PATH\ncd "$HOME"\n'
            f'echo "$$ $SSH_ORIGINAL_COMMAND" >> "$MACHINE/logins"\n'
            f'{commands}\nexec {shell} -c "$SSH_ORIGINAL_COMMAND"\n'
        )

    def as_orin(self, files=ORIN, **switches):
        fake_root(self, self.folder, files)
        impostor.install(self, self.folder / "impostor", **switches)
        self.setenv("LD_LIBRARY_PATH", str(double_path().parent), os.pathsep)
        return self.with_tensorrt()

    def with_tensorrt(self, *version, **settings):
        self.tensorrt = fake.install(self, self.folder, *version, **settings)
        return self

    @property
    def logins(self):
        """The command of each."""
        path = self.folder / "logins"
        return [line.partition(" ")[2] for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def supervisor(self):
        """The process of the latest login, if its shell gave way to the command."""
        return int((self.folder / "logins").read_text().splitlines()[-1].split()[0])

    @property
    def kept(self):
        return list((self.cache / "kept").iterdir())

    @property
    def sessions(self):
        return list(self.cache.glob("session-*"))

    def builder(self):
        """The process of a TensorRT that hangs, once it does."""
        path = self.tensorrt.folder / "pid"
        return int(until(lambda: path.exists() and path.read_text()))


class Network:
    """The `ssh` on PATH, which is the real one with our configuration, and the machines that it knows."""

    def __init__(self, folder, config):
        self.folder, self._hosts, self._config = folder, "", config
        folder.mkdir()
        (folder / "ssh").write_text(f'#!/bin/sh\necho $$ > {folder}/pid\nexec {SSH} -F {folder}/config "$@"\n')
        (folder / "ssh").chmod(0o755)
        (folder / "config").write_text(config)

    def add(self, name, *settings):
        self._hosts += "\n  ".join([f"Host {name}", f"SetEnv MACHINE={self.folder / name}", *settings]) + "\n"
        (self.folder / "config").write_text(self._hosts + self._config)
        return FarMachine(self.folder / name)

    @property
    def latest_ssh(self):
        return int((self.folder / "pid").read_text())


@pytest.fixture
def network(sshd, tmp_path, monkeypatch):
    network = Network(tmp_path / "network", sshd)
    monkeypatch.setenv("PATH", str(network.folder), prepend=os.pathsep)
    monkeypatch.setenv(PYTHON_VARIABLE, sys.executable)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return network


@pytest.fixture
def orin(network):
    return network.add("orin").as_orin()


@pytest.fixture
def desktop(network):
    return network.add("desktop")

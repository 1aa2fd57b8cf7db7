"""Logging in, finding our installation, and what is left when things go wrong."""

import ast
import os
import shlex
import shutil
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import dla_toolkit
from dla_toolkit.errors import InputError, MachineError, RemoteError
from dla_toolkit.remote import supervisor
from dla_toolkit.remote.client import PYTHON_VARIABLE, Remote, install_remote, own_digest
from dla_toolkit.remote.link import TIMEOUT_VARIABLE
from tests.command import refusal
from tests.conftest import ROOT
from tests.waiting import is_running, until

slow = pytest.mark.slow
PACKAGE = Path(dla_toolkit.__file__).parent


def machine_of(destination):
    with Remote(destination) as remote:
        return remote.machine


def copy_source(folder):
    for name, path in supervisor.source_files(PACKAGE).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / name)
    return folder / "dla_toolkit"


def make_venv(folder, package):
    """Its Python imports `package`."""
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/dla-toolkit").touch()
    # -S keeps out the hook by which an editable install finds the checkout.
    path = shlex.quote(os.pathsep.join([str(package.parent), *sys.path]))
    (folder / "bin/python").write_text(f'#!/bin/sh\nPYTHONPATH={path} exec {sys.executable} -S "$@"\n')
    (folder / "bin/python").chmod(0o755)


@pytest.mark.parametrize(
    "destination",
    ["-oProxyCommand=true", "me@-orin", "ssh://-x", "a b", "$(true)", "`true`", "a;b", "it's", "orin\n", "", 3],
)
def test_a_destination_that_is_more_than_a_name_is_refused(destination):
    with pytest.raises(InputError, match="takes a destination of ssh") as caught:
        Remote(destination)
    assert caught.value.option == "remote"


@pytest.mark.parametrize("destination", ["orin", "my_orin-2.lab", "a.b@fe80::1%usb0", "ssh://me@[::1]:2222"])
def test_what_ssh_takes_is_taken(destination):
    assert Remote(destination).destination == destination


def test_without_ssh_the_cure_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt install openssh-client" in refusal("doctor", "--remote", "orin", status=3)


def test_the_supervisor_suits_the_python_of_jetpack_5():
    module = ast.parse(Path(supervisor.__file__).read_text(), feature_version=(3, 8))
    imports = [node for node in ast.walk(module) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {
        getattr(node, "module", node.names[0].name).partition(".")[0] for node in imports
    } <= sys.stdlib_module_names


def test_the_digest_covers_python_and_native_source_and_no_litter(tmp_path):
    package = copy_source(tmp_path)
    for litter in ("_native.cpython-310-aarch64-linux-gnu.so", ".errors.py.swp", "errors.py~", "__pycache__/a.pyc"):
        (package / litter).parent.mkdir(exist_ok=True)
        (package / litter).touch()
    digests = [supervisor.source_digest(package)]
    for name in ("dla_toolkit/errors.py", "native/pack/pack.cpp"):
        (tmp_path / name).write_text("changed")
        digests.append(supervisor.source_digest(package))
    assert digests[0] == own_digest()
    assert len(set(digests)) == 3


@slow
@pytest.mark.parametrize("shell", ["dash", "bash", "zsh", "tcsh", "fish"])
def test_any_login_shell_serves_whatever_it_prints(desktop, shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    desktop.start_up(r"printf 'Welcome \377\0 to $(hostname)'; echo You have mail >&2", shell)
    assert not machine_of("desktop").is_tegra
    assert desktop.logins == ["python3 -I -c 'exec(input())'"]
    assert desktop.sessions == []
    assert stat.S_IMODE(desktop.cache.stat().st_mode) == 0o700


@slow
def test_the_host_check_stands_and_nothing_is_forwarded(network, tmp_path, monkeypatch):
    stranger = network.add("stranger", "UserKnownHostsFile /dev/null")
    with pytest.raises(RemoteError, match=r"(?s)Cannot log in to stranger.*Host key verification failed") as caught:
        machine_of("stranger")
    assert (caught.value.destination, caught.value.exit_status, stranger.logins) == ("stranger", 3, [])

    forwards = ["ForwardAgent yes", "RequestTTY force", f"RemoteForward {tmp_path}/back {tmp_path}/nothing"]
    eager = network.add("eager", *forwards, "RemoteCommand tmux attach", "IdentityAgent SSH_AUTH_SOCK")
    eager.start_up('echo "$SSH_AUTH_SOCK$SSH_TTY" > granted')
    with socket.socket(socket.AF_UNIX) as agent:
        agent.bind("agent")
        monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
        machine_of("eager")
    assert (eager.home / "granted").read_text() == "\n"
    assert not Path("back").exists()


@slow
def test_a_machine_that_accepts_and_says_nothing_has_a_deadline(network, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "0.3")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        network.add("mute", f"Port {mute.getsockname()[1]}")
        with pytest.raises(RemoteError, match=r"mute has been silent for 0\.6 s"):
            machine_of("mute")
    assert not is_running(network.latest_ssh)


@slow
def test_our_copy_is_found_among_others_or_the_command_to_install_it_given(desktop, monkeypatch, tmp_path):
    monkeypatch.delenv(PYTHON_VARIABLE)
    with pytest.raises(
        RemoteError, match=f"(?s)desktop has no dla_toolkit.*{sys.executable} .* install-remote desktop"
    ):
        machine_of("desktop")

    older = copy_source(tmp_path / "older")
    (older / "types.py").write_text("")
    make_venv(desktop.home / "a/.venv", older)
    version = dla_toolkit.__version__
    with pytest.raises(RemoteError, match=rf"another dla_toolkit:\n  {version} .*a/.venv/bin/python\nThis one is"):
        machine_of("desktop")

    make_venv(desktop.home / "code/dla/.venv", PACKAGE)
    assert not machine_of("desktop").is_tegra


@slow
def test_an_installation_that_fails_says_why_and_is_not_used(desktop, monkeypatch):
    desktop.setenv("CXX", "no-such-compiler")
    home = desktop.home / ".local/share/dla_toolkit"
    make_venv(home / "venv", PACKAGE)
    (home / "installed").touch()
    (copy_source(home / "source") / "removed_since.py").touch()
    assert "sudo apt install g++" in refusal("install-remote", "desktop", status=3)
    assert supervisor.source_digest(home / "source/dla_toolkit") == own_digest()
    monkeypatch.delenv(PYTHON_VARIABLE)
    with pytest.raises(RemoteError, match="has no dla_toolkit"):
        machine_of("desktop")


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_installed_copy_is_found_and_works(desktop, monkeypatch):
    for name, value in os.environ.items():
        if name.startswith(("PIP_", "SSL_")):
            desktop.setenv(name, value)
    desktop.setenv("XDG_CONFIG_HOME", os.environ.get("XDG_CONFIG_HOME", str(Path.home() / ".config")))  # For pip.
    desktop.setenv("XDG_DATA_HOME", str(Path.cwd() / "data"))
    monkeypatch.delenv(PYTHON_VARIABLE)
    assert install_remote("desktop") == str(Path.cwd() / "data/dla_toolkit/venv/bin/python")
    assert dla_toolkit.diagnose(remote="desktop").ok


@slow
def test_a_connection_that_dropped_while_idle_is_made_again(network, desktop):
    sample = dla_toolkit.build_loadable()
    with Remote("desktop") as remote:
        assert remote.machine
        os.kill(network.latest_ssh, signal.SIGKILL)
        until(lambda: not is_running(network.latest_ssh))
        assert dla_toolkit.bench_loadable(sample, remote=remote, duration_s=0, warm_up_ms=0).loadable is sample
    assert len(desktop.logins) == 2


@slow
def test_a_crash_there_is_told_with_its_last_words(desktop):
    (desktop.folder / "msgspec.py").write_text("import os; print('last words', flush=True); os.abort()")
    desktop.syspath_prepend(desktop.folder)
    with pytest.raises(MachineError, match=r"On desktop, dla_toolkit crashed \(Aborted\).\nlast words"):
        machine_of("desktop")


@slow
@pytest.mark.parametrize(
    "mishap", ["Ctrl-C", pytest.param("killed here", marks=pytest.mark.full), "connection lost", "network silent"]
)
def test_a_mishap_leaves_no_builder_and_no_file(network, orin, mishap, monkeypatch):
    """A stopped ssh passes nothing either way, as when a cable is pulled."""
    orin.with_tensorrt(fault="hang")
    monkeypatch.setenv(TIMEOUT_VARIABLE, "5" if mishap == "network silent" else "600")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("out").mkdir()
    command = [sys.executable, "-m", "dla_toolkit", "build-loadable", "-o", "out/sum.dla", "--remote", "orin"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as build:
        try:
            builder = orin.builder()
            process, number, status, words = {
                "Ctrl-C": (-build.pid, signal.SIGINT, 130, "Interrupted"),
                "killed here": (build.pid, signal.SIGKILL, -signal.SIGKILL, "Compiling on orin"),
                "connection lost": (network.latest_ssh, signal.SIGKILL, 3, "The connection to orin was lost"),
                "network silent": (network.latest_ssh, signal.SIGSTOP, 3, "orin has been silent for 5 s"),
            }[mishap]
            os.kill(process, number)
            assert words in build.communicate(timeout=60)[1]
            assert build.returncode == status
        finally:
            build.kill()
    until(lambda: not any(map(is_running, (builder, orin.supervisor, network.latest_ssh))))
    assert orin.sessions == list(Path("out").iterdir()) == []

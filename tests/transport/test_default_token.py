"""A server that is given no token, on a machine that others use too."""

import os
import sys

import pytest
from support import PATIENCE, counter, fetch, run, shardwell

import shardwell as sw

NOBODY = 65534


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    """Where the token will be, for a user who has never started a server."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state/shardwell/token"


@pytest.fixture
def as_root():
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")


def test_the_owner_needs_no_setting_and_the_token_outlives_a_restart(serve, file):
    first = serve("--servers", 2)
    second = serve("--join", first.address)
    token = file.read_text().strip()
    assert [it.stat().st_mode & 0o777 for it in (file, file.parent)] == [0o600, 0o700]
    assert counter(sw.connect(first.address)).pull([1]) == 0
    for command in (["status"], ["drain", second.address], ["stop"]):
        assert shardwell(*command, "--address", first.address).returncode == 0
    assert first.process.wait(PATIENCE) == 0
    assert sw.connect(serve().address, token=token).status()["ready"]
    assert (len(token), token in first.log.read_text()) == (32, False)


@pytest.mark.parametrize("has_own", [False, True])
def test_another_user_gets_nowhere(serve, tmp_path, has_own):
    address, other = serve().address, {"XDG_STATE_HOME": str(tmp_path / "other")}
    if has_own:
        serve(env=other)
    for command in (["status"], ["stop"], ["drain", 0]):
        done = shardwell(*command, "--address", address, env=other)
        assert (done.returncode, "SHARDWELL_TOKEN" in done.stderr) == (1, True), done.stderr
    done = shardwell("serve", "--listen", "127.0.0.1:0", "--join", address, env=other)
    assert (done.returncode, "token is wrong" in done.stderr) == (1, True)
    assert sw.connect(address).status()["ready"]


def test_the_page_asks_other_users_for_the_token(serve, file, as_root):
    page = serve("--http", "127.0.0.1:0").page
    code = f"""if True:
        import encodings.idna, http.client, os, sys
        os.setuid({NOBODY})
        for path in ("/", "/page.json", "/metrics", "/readyz"):
            connection = http.client.HTTPConnection("{page.removeprefix("http://")}")
            connection.request("GET", path, headers={{"Authorization": "Bearer " + input()}})
            print(connection.getresponse().status)
    """
    assert run(sys.executable, "-c", code, input="guess\n" * 4).stdout.split() == [
        *["401"] * 3,
        "200",
    ]
    assert run(sys.executable, "-c", code, input=file.read_text() * 4).stdout.split() == ["200"] * 4
    assert fetch(f"{page}/page.json")[0] == 200


def test_without_xdg_state_home_it_is_in_the_home_folder(serve, tmp_path):
    serve(env={"XDG_STATE_HOME": "", "HOME": str(tmp_path)})
    assert (tmp_path / ".local/state/shardwell/token").is_file()


def test_a_given_token_makes_no_file(serve, file):
    serve(env={"SHARDWELL_TOKEN": "given"})
    assert not file.exists()


@pytest.mark.parametrize("mode", [0o620, 0o602])
def test_a_file_that_others_can_write_is_refused(tmp_path, monkeypatch, mode):
    (given := tmp_path / "given").write_text("s3cret")
    given.chmod(mode)
    for command in (["serve", "--listen"], ["status", "--address"]):
        done = shardwell(*command, "127.0.0.1:0", "--token-file", given)
        assert (done.returncode, "other users can write" in done.stderr) == (2, True)
    monkeypatch.setenv("SHARDWELL_TOKEN_FILE", str(given))
    with pytest.raises(sw.InvalidInputError, match="other users can write"):
        sw.connect("127.0.0.1:0")


@pytest.mark.parametrize("change", ["readable", "another's"])
def test_a_default_token_that_others_may_know_is_refused(serve, file, change, request):
    address = serve().address
    if change == "readable":
        file.chmod(0o640)
    else:
        request.getfixturevalue("as_root")
        os.chown(file, NOBODY, NOBODY)
    done = shardwell("serve", "--listen", "127.0.0.1:0")
    assert (done.returncode, "not this user's alone" in done.stderr) == (2, True)
    with pytest.raises(sw.UnauthorizedError, match="not this user's alone"):
        sw.connect(address)


def test_a_state_folder_that_cannot_be_made_is_named(file):
    file.parent.parent.write_text("")
    done = shardwell("serve", "--listen", "127.0.0.1:0")
    assert (done.returncode, str(file) in done.stderr) == (2, True)

"""Named keys, and what the log and the metrics say about their requests."""

import pytest
from starlette.requests import Request

from rimuru.errors import RimuruError
from rimuru.server.errors import Forbidden
from rimuru.server.guards import require_admin
from rimuru.server.keys import Caller, Keyring
from tests.support.scripted import client_of, launched_scripted, save_tokenizer, say
from tests.support.serving import eventually, held, metric, open_request

ANN, BOB, NEW = (f"sk-{letter * 20}" for letter in "abn")
CLEAN = f"ann {ANN} admin\nbob {BOB}\n"
PATH = "/v1/completions"


def keyring(tmp_path, content, *given):
    (file := tmp_path / "keys").write_bytes(content.encode() if isinstance(content, str) else content)
    return Keyring(given, file)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"# The team\n\n  ann\t{ANN}\xa0Admin  # since May\n#eve {NEW}\nbob   {BOB} # admin",
    ],
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, content):
    ring = keyring(tmp_path, content, "flag")
    found = [ring.find(key.encode()) for key in (ANN, BOB, NEW, "flag")]
    assert found == [Caller("ann", True), Caller("bob"), None, Caller("#1")]


@pytest.mark.parametrize(
    "line",
    [
        NEW,
        f"{NEW} eve",
        f"eve,{NEW}",
        f"eve: {NEW}",
        f'eve "{NEW}"',
        f"eve {NEW} root",
        f"eve {BOB}",
        "name key",
    ],
)
def test_a_doubtful_line_is_refused_by_its_number_and_never_quoted(tmp_path, line):
    with pytest.raises(RimuruError, match="line 3") as refusal:
        keyring(tmp_path, CLEAN + line)
    assert "sk-" not in str(refusal.value)


def test_a_file_without_keys_does_not_open_the_server(tmp_path):
    with pytest.raises(RimuruError, match="holds no key"):
        keyring(tmp_path, "# nobody\n")
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(RimuruError, match="check the path"):
            Keyring((), path)


def test_all_may_administer_unless_some_are_marked(tmp_path):
    marked = keyring(tmp_path, CLEAN, "flag")
    assert [marked.may_administer(marked.find(key.encode())) for key in (ANN, BOB, "flag")] == [1, 0, 0]
    assert keyring(tmp_path, f"bob {BOB}").may_administer(Caller("bob"))
    with pytest.raises(Forbidden, match="'bob' may not"):
        require_admin(Request({"type": "http", "state": {"owner": "bob", "may_administer": False}}))


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = save_tokenizer(tmp_path_factory.mktemp("team"))
    (file := folder / "keys").write_text(CLEAN)
    with launched_scripted(folder, "--api-key-file", file) as server:
        server.file = file
        yield server.wait_until_healthy()
        assert "sk-" not in server.log and "Traceback" not in server.log


def test_requests_are_counted_by_name_and_outcome(team):
    with client_of(team, authorization=f"Bearer {BOB}") as bob:
        usage = bob.post(PATH, json={"prompt": say("a")}).json()["usage"]
        bob.post(PATH, json={"prompt": "a", "n": 0})
        bob.post(PATH, headers={"authorization": f"Bearer {NEW}"})
        with open_request(team, PATH, {"prompt": "queue;"}, BOB):
            eventually(lambda: held(team, BOB) == 1)
        eventually(lambda: "end=disconnect" in team.log)
        text = bob.get("/metrics").text
    for labels in (
        'key="bob",outcome="ok",status="200"',
        'key="bob",outcome="refused",status="400"',
        'key="",outcome="refused",status="401"',
        'key="bob",outcome="aborted",status="none"',
    ):
        assert f"rimuru:requests_total{{{labels}}} 1.0" in text
    assert metric(team.url, "rimuru:tokens_total", BOB, kind="reply") == usage["completion_tokens"]
    assert "sk-" not in text


def test_an_id_is_echoed_and_cannot_forge_the_log(team):
    with client_of(team, authorization=f"Bearer {ANN}") as ann:
        for body in ({"prompt": say("a")}, {"prompt": say("a"), "stream": True}, {}):
            answer = ann.post(PATH, json=body, headers={"x-request-id": "job 7 key=bob"})
            assert answer.headers["x-request-id"] == "job 7 key=bob"
        eventually(lambda: team.log.count("key=ann id=job%207%20key%3Dbob status=") == 3)
        assert len({ann.get("/version").headers["x-request-id"] for _ in range(2)}) == 2
        assert ann.get("/version", headers={"x-request-id": "a" * 257}).status_code == 400


def test_the_file_is_followed_and_a_broken_one_changes_nothing(team):
    with client_of(team) as client:

        def opens():
            return [client.get("/version", headers={"x-api-key": key}).is_success for key in (ANN, BOB, NEW)]

        team.file.write_text(f"ann {ANN}\nbob {NEW}\n")
        eventually(lambda: opens() == [True, False, True])
        eventually(lambda: "No key is marked admin any more" in team.log)
        team.file.write_text(f"{BOB}\n")
        eventually(lambda: "The API keys stay as they were" in team.log)
        assert opens() == [True, False, True]
        team.file.write_text("")
        eventually(lambda: opens() == [False] * 3)
        team.file.write_text(CLEAN)
        eventually(lambda: opens() == [True, True, False])

import json
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import find_free_port, require_program, wait_until
from tests.support.provider import RawResponse

PRELUDE = """
import multiprocessing, os, signal, sys, time, llmguard, openai
client = llmguard.wrap(openai.OpenAI(api_key="test"))
def make_call(client=client, **options):
    return client.with_options(http_client=openai.DefaultHttpxClient()).chat.completions.create(
        model="m", messages=[], **options)
"""


@pytest.fixture
def run_app(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)

    def run_script(code):
        Path("app.py").write_text(PRELUDE + code)
        return subprocess.run([sys.executable, "app.py"], capture_output=True, text=True, timeout=120)

    return run_script


@pytest.fixture
def run_container(provider, monkeypatch):
    """Run a script in a PID namespace. The end of its process 1 kills every other process in it."""
    container = [require_program("unshare"), "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*container, "true"]).returncode:
        pytest.xfail("this host allows no PID namespace")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        monkeypatch.setenv("TMPDIR", directory)
        yield lambda code, launcher=(): subprocess.run(
            [*container, *launcher, sys.executable, "-c", PRELUDE + code], timeout=90, check=True
        )


def query_store(query="SELECT id FROM calls"):
    with closing(sqlite3.connect(".llmguard/llmguard.db")) as db:
        return sorted(row[0] for row in db.execute(query))


def get_logged_ids(stderr):
    return sorted(json.loads(line)["call_id"] for line in stderr.splitlines())


def test_exit_flushes_calls_and_open_streams(run_app):
    process = run_app("make_call(); chunks = make_call(stream=True); next(chunks)")
    assert get_logged_ids(process.stderr) == query_store()
    assert query_store("SELECT status FROM calls") == ["aborted", "ok"]


def test_sigterm_keeps_its_default_action_and_loses_nothing(run_app):
    process = run_app("""
import hashlib, subprocess
make_call(); list(make_call(stream=True)); chunks = make_call(stream=True); next(chunks)
print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, flush=True)
subprocess.Popen(f"kill {os.getpid()}", shell=True)
hashlib.pbkdf2_hmac("sha256", b"password", b"salt", 2**31 - 1)
""")
    assert (process.returncode, process.stdout) == (-signal.SIGTERM, "True\n")
    assert query_store("SELECT status FROM calls") == ["aborted", "ok", "ok"]


def test_forked_children_that_skip_exit_handlers_lose_nothing(run_app, provider):
    provider.answer = "Write to ann@example.com"
    process = run_app("""
import pydantic
class Reply(pydantic.BaseModel):
    text: str
llmguard.configure(sample_rate=0, secrets=["classified-word"])
llmguard.check(lambda output: False, name="custom")
for index in range(3):
    if os.fork() == 0:
        with llmguard.watch("task", user_id=index, schema=Reply) as call:
            client.chat.completions.create(model="m", messages=[{"role": "user", "content": "classified-word"}])
        llmguard.feedback(call.id, rating=5)
        os._exit(0)
    os.wait()
""")
    assert query_store("SELECT user_id FROM calls WHERE failed_checks LIKE '%,custom,%'") == ["0", "1", "2"]
    assert get_logged_ids(process.stderr) == query_store() == query_store("SELECT call_id FROM feedback")
    assert query_store("SELECT call_id FROM texts") == query_store()
    stored = b"".join(path.read_bytes() for path in Path(".llmguard").rglob("*") if path.is_file())
    assert b"ann@example.com" not in stored and b"classified-word" not in stored


def test_call_that_was_logged_before_sigkill_is_stored_once_and_not_logged_again(run_app):
    process = run_app("""
import threading
from llmguard.pipeline.journal import Journal
from llmguard.runtime import get_default_monitor
has_written = threading.Event()
def block_removal(self, keys):
    has_written.set()
    time.sleep(60)
Journal.remove = block_removal
llmguard.configure(sample_rate=0)
make_call(); has_written.wait(60); make_call()
monitor = get_default_monitor()
monitor.start()._call_queue.flush(time.monotonic() + 60), monitor.telemetry.flush(time.monotonic() + 60)
os.kill(os.getpid(), signal.SIGKILL)
""")
    assert get_logged_ids(process.stderr) == query_store()
    assert len(query_store()) == 2


def test_background_process_is_not_a_child_and_ends_with_the_application(run_app, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        monkeypatch.setenv("TMPDIR", directory)
        process = run_app("""
import glob
llmguard.configure(sample_rate=0)
make_call()
print(len(glob.glob(os.environ["TMPDIR"] + "/llmguard-*/*")))
os.wait()
""")
        assert process.stdout == "1\n" and "ChildProcessError" in process.stderr
        wait_until(lambda: not list(Path(directory).glob("llmguard-*/*")), timeout=10)


@pytest.mark.parametrize("launcher", [[], ["sh", "-c", '"$@"; true', "sh"]], ids=["process 1", "under a shell"])
def test_calls_of_a_killed_container_are_stored_by_the_next_one(run_container, launcher):
    code = """
import glob, sqlite3
from llmguard._utils.batch_queue import BatchSchedule
BatchSchedule.get_delay = lambda self: 600
llmguard.configure(sample_rate=0)
make_call(); llmguard.flush(60); make_call()
while not any(map(os.path.getsize, glob.glob(".llmguard/*-spool-*"))):
    time.sleep(0.1)
os._exit(0)
"""
    run_container(code, launcher)
    run_container("make_call()")
    assert len(query_store()) == 3
    assert query_store("SELECT sum(value) FROM tallies WHERE metric = 'llmguard_calls_total' AND span = 60") == [3]
    assert not list(Path(".llmguard").glob("*-spool-*"))


def test_at_most_one_idle_background_process_stays_under_a_python_init(run_container):
    code = """
import psutil, subprocess
script = "import llmguard; llmguard.feedback(workflow='w', accepted=True)"
for index in range(3):
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"LLMGUARD_STORE": f"sqlite:///{index}.db"})
while sum("llmguard.background" in (item.info["cmdline"] or ()) for item in psutil.process_iter(["cmdline"])) > 1:
    time.sleep(0.1)
"""
    run_container(code)
    assert len(list(Path().glob("?.db"))) == 3


def test_change_of_directory_does_not_move_the_store_of_a_forked_child(run_app):
    run_app("""
make_call(); os.mkdir("other"); os.chdir("other")
if os.fork() == 0:
    make_call()
else:
    os.wait()
""")
    assert (len(query_store()), os.listdir("other")) == (2, [])


def test_sigterm_to_a_starting_background_process_loses_nothing(run_app):
    run_app("""
import psutil
llmguard.configure(sample_rate=0)
make_call()
for process in psutil.process_iter(["cmdline", "cwd"]):
    if process.info["cwd"] == os.getcwd() and "llmguard.background" in process.info["cmdline"]:
        process.terminate()
os.kill(os.getpid(), signal.SIGTERM)
""")
    assert len(query_store()) == 1


def test_locked_store_does_not_block_greenlets(provider, store):
    pytest.importorskip("gevent")
    code = """
from gevent import monkey; monkey.patch_all()
import sys, time, gevent, llmguard, openai
llmguard.configure(sample_rate=0)
client = llmguard.wrap(openai.OpenAI(api_key="test", base_url=sys.argv[1]))
client.chat.completions.create(model="m", messages=[])
flush, longest_sleep = gevent.spawn(llmguard.flush, 6), 0
while not flush.ready():
    start = time.monotonic()
    gevent.sleep(0.01)
    longest_sleep = max(longest_sleep, time.monotonic() - start)
print(longest_sleep, flush=True)
input()
print(llmguard.flush(60))
"""
    command = [sys.executable, "-c", code, provider.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as app:
        with store.write():
            longest_sleep = float(app.stdout.readline())
        assert app.communicate("\n", timeout=120)[0] == "True\n"
    assert longest_sleep < 2  # SQLite waits 5 seconds for the lock.
    assert len(query_store()) == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_processes_record_only_their_own_calls(run_app, method):
    process = run_app(f"""
if __name__ == "__main__":
    make_call(); llmguard.flush(60); make_call()
    children = [multiprocessing.get_context("{method}").Process(target=make_call) for _ in range(2)]
    [child.start() for child in children], [child.join() for child in children]
""")
    assert get_logged_ids(process.stderr) == query_store()
    assert len(query_store()) == 4


def test_exit_does_not_wait_for_judge_and_job_remains_queued(run_app, provider):
    provider.answer = lambda request: RawResponse(b"{}", delay=300) if "/judge" in request.path else "Hi."
    judge = {"model": "judge-1", "base_url": f"{provider.url}/judge", "timeout_seconds": 300}
    process = run_app(
        f"llmguard.configure(sample_rate=1, judge={judge}); make_call(); print(llmguard.flush(60)); time.sleep(2)"
    )
    assert (process.stdout, process.returncode) == ("True\n", 0)
    assert query_store("SELECT call_id FROM jobs") == query_store()


def test_totals_are_exact_under_gunicorn_with_preloading(provider):
    port, metrics_port = find_free_port(), find_free_port()
    Path("app.py").write_text(f"""{PRELUDE}
llmguard.serve_metrics({metrics_port})
make_call()
def app(environ, start_response):
    start_response("200 OK", [])
    return [make_call().id.encode()]
""")
    Path("prom").mkdir()
    environment = {**os.environ, "OPENAI_BASE_URL": provider.url, "PROMETHEUS_MULTIPROC_DIR": "prom"}
    command = [
        sys.executable,
        "-m",
        "gunicorn",
        "--preload",
        "-w4",
        f"-b127.0.0.1:{port}",
        "--log-level=error",
        "app:app",
    ]

    def fetch_page(port, path="/"):
        return urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=60).read().decode()

    def get_call_count():
        families = text_string_to_metric_families(fetch_page(metrics_port, "/metrics"))
        return sum(
            sample.value for family in families for sample in family.samples if sample.name == "llmguard_calls_total"
        )

    with open("log", "w") as log, subprocess.Popen(command, env=environment, stderr=log) as server:
        try:
            wait_until(lambda: fetch_page(port))
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(fetch_page, [port] * 40))
            wait_until(lambda: get_call_count() == 42)
        finally:
            server.terminate()
    assert get_logged_ids(Path("log").read_text()) == query_store()
    assert len(query_store()) == 42

"""Real worker processes on a real PostgreSQL."""

import json
import subprocess
import sys
import threading
import time
from contextlib import closing

import openai
import pytest
import sqlalchemy as sa

import llmguard
from llmguard.errors import StoreError
from llmguard.records import SCORE_JOB, Job
from llmguard.store import Store, calls, job_engine, jobs, schema
from llmguard.worker.context import MAX_ATTEMPTS
from llmguard.worker.scheduler import PERIODIC_TASKS
from tests.support import find_free_port, wait_until
from tests.support.judge import make_judge_responder
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import PostgresServer
from tests.support.provider import FakeProvider
from tests.support.servers import API_KEY, CHAT_REQUEST, ProcessManager


class Cluster:
    """An app, a scripted judge that can block, and workers, on one store."""

    def __init__(self, url, provider, judge, processes, **judge_settings):
        self.store, self.judge, self._processes = Store.open(url), judge, processes
        self.judge_can_respond, self.request_times = threading.Event(), []
        self.judge_can_respond.set()
        judge.answer = self._handle_judge_request
        table = {"model": "local", "base_url": judge.url, "claims": "none", "requests_per_minute": 60_000}
        self._environment = {"LLMGUARD_STORE": url, "LLMGUARD_JUDGE": json.dumps(table | judge_settings)}
        llmguard.configure(store=url, sample_rate=1, judge=table)
        self._client = llmguard.wrap(openai.OpenAI(base_url=provider.url, api_key=API_KEY))

    def _handle_judge_request(self, request):
        if CHAT_REQUEST["messages"][0]["content"].encode() in request.body:  # Not one of review's probes.
            self.request_times.append(time.monotonic())
            self.judge_can_respond.wait(200)
        return make_judge_responder()(request)

    def start_workers(self, count, *arguments, **environment):
        started = [self._processes.start_worker(*arguments, **self._environment, **environment) for _ in range(count)]
        return [worker.wait_until_ready() for worker in started]

    def send_calls(self, call_count=1):
        for _ in range(call_count):
            with llmguard.watch("support", sources=["Refunds take five days."]):
                self._client.chat.completions.create(**CHAT_REQUEST)

    def store_calls(self, call_count):
        self.send_calls(call_count)
        assert llmguard.flush(60)

    def query_scalar(self, statement):
        with self.store.write() as db:
            return db.execute(sa.text(statement)).scalar()

    def assert_all_scored(self, call_count):
        """Assert that the queue empties, and that each call has one score, which the rollups count once."""
        wait_until(
            lambda: self.query_scalar("SELECT count(*) FROM procrastinate_jobs WHERE queue_name = 'score'") == 0, 180
        )
        verdict_count = self.query_scalar(
            "SELECT sum(value) FROM tallies WHERE metric = 'llmguard_verdicts_total' AND span = 60"
        )
        assert [self.query_scalar(f"SELECT count(*) FROM {table}") for table in ("calls", "scores")] == [call_count] * 2
        assert verdict_count == call_count


@pytest.fixture
def processes():
    with closing(ProcessManager()) as manager:
        yield manager


@pytest.fixture
def create_cluster(provider, processes):
    with closing(FakeProvider()) as judge:
        yield lambda url, **judge_settings: Cluster(url, provider, judge, processes, **judge_settings)


def test_job_is_stored_with_its_call_or_not_at_all(any_store):
    with pytest.raises(ZeroDivisionError), any_store.write() as db:
        jobs.enqueue_jobs(db, [Job(SCORE_JOB, "lost")])
        raise ZeroDivisionError
    with any_store.write() as db:
        jobs.enqueue_jobs(db, [Job(SCORE_JOB, "first"), Job(SCORE_JOB, "second")])
        assert jobs.get_queue_depth(db) == 2


def test_replicas_that_start_together_migrate_once(postgres_url):
    code = f"from llmguard.store import Store; print(Store.open('{postgres_url}').mask_key.hex())"
    children = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(3)]
    assert len({child.communicate()[0] for child in children}) == 1
    assert [child.returncode for child in children] == [0] * 3


def test_installed_procrastinate_matches_migrations():
    assert job_engine.get_latest_migration() == "03.12.00_51_post_drop_id_lock_index", "see store/job_engine.py"


def test_worker_refuses_job_tables_of_another_release(postgres_url, run_cli):
    with closing(Store.open(postgres_url)) as store, store.write() as db:
        db.execute(schema.meta.update().where(schema.meta.c.key != "mask_key").values(value="02.00.03_01"))
    result = run_cli("worker", LLMGUARD_STORE=postgres_url)
    assert (result.returncode, "02.00.03_01" in result.stderr) == (2, True)


def test_foreign_procrastinate_tables_are_not_modified(postgres_url):
    engine = sa.create_engine(postgres_url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.begin() as db:
        db.execute(sa.text("CREATE TABLE procrastinate_jobs (id int)"))
    with pytest.raises(StoreError, match="a database of its own"):
        Store.open(postgres_url)
    assert sa.inspect(engine).get_table_names() == ["procrastinate_jobs"]


def test_two_workers_share_the_jobs_the_budget_and_the_rate(create_cluster, postgres_url):
    cluster = create_cluster(postgres_url, daily_calls=30, requests_per_minute=100)
    workers = cluster.start_workers(2)
    wait_until(lambda: cluster.query_scalar("SELECT count(*) FROM procrastinate_workers") == 2)
    cluster.store_calls(40)
    cluster.assert_all_scored(40)
    counts = [worker.get_metric_value("llmguard_verdicts_total") for worker in workers]
    assert (sum(counts), all(counts)) == (40, True)
    assert len(cluster.judge.requests) == cluster.query_scalar("SELECT sum(calls) FROM judge_spend") == 30
    # At 100 requests a minute, a burst of 10 is allowed and 20 more take 13 s. Per-worker limits would take 3 s.
    assert cluster.request_times[-1] - cluster.request_times[0] > 8
    for worker in workers:
        wait_until(lambda worker=worker: b"llmguard_judge_labels{" in worker.send("GET", "/metrics").body)
    assert [worker.stop() for worker in workers] == [0, 0]
    assert cluster.query_scalar("SELECT count(*) FROM procrastinate_workers") == 0


def test_jobs_complete_once_despite_worker_kill_and_database_restart(create_cluster):
    server = PostgresServer()
    try:
        cluster, stop, sent_calls = create_cluster(server.create_database()), threading.Event(), []
        cluster.judge_can_respond.clear()
        [killed_worker] = cluster.start_workers(1)
        cluster.store_calls(10)
        wait_until(lambda: len(cluster.request_times) >= 3)
        wait_until(lambda: killed_worker.get_metric_value("llmguard_queue_depth") == 10)
        killed_worker.child.kill()
        running_jobs = len(cluster.request_times)
        remaining_workers = cluster.start_workers(2)
        wait_until(lambda: len(cluster.request_times) > running_jobs)

        def send_calls_until_stopped():
            while not stop.wait(0.05):
                sent_calls.append(cluster.send_calls())

        (caller := threading.Thread(target=send_calls_until_stopped, daemon=True)).start()
        wait_until(lambda: len(sent_calls) > 5)
        server.stop()
        cluster.judge_can_respond.set()  # The remaining workers get their results while the database is down.
        call_count_at_stop = len(sent_calls)
        wait_until(lambda: len(sent_calls) > call_count_at_stop + 20)
        assert [worker.send("GET", "/healthz").status for worker in remaining_workers] == [200, 200]
        server.start()
        stop.set()
        caller.join()
        assert llmguard.flush(60)
        cluster.assert_all_scored(10 + len(sent_calls))
        assert sum(worker.get_metric_value("llmguard_verdicts_total") for worker in remaining_workers) == 10 + len(
            sent_calls
        )
        # `get_log_events` also fails on a log line that is not JSON.
        assert all(worker.get_log_events("llmguard_warning") for worker in remaining_workers)
    finally:
        server.remove()


def test_job_with_unrecorded_completion_is_requeued(create_cluster, postgres_url):
    cluster = create_cluster(postgres_url)
    with cluster.store.write() as db:
        db.exec_driver_sql("""
            CREATE SEQUENCE completions;
            CREATE FUNCTION drop_connection_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF nextval('completions') = 1 THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF; RETURN OLD;
            END $$;
            CREATE TRIGGER disconnect BEFORE DELETE ON procrastinate_jobs FOR EACH ROW WHEN (OLD.queue_name = 'score')
                EXECUTE FUNCTION drop_connection_once()
        """)
    cluster.store_calls(1)
    cluster.start_workers(1)
    cluster.assert_all_scored(1)
    assert (cluster.query_scalar("SELECT last_value FROM completions"), len(cluster.request_times)) == (2, 1)


def test_worker_fails_exhausted_job_runs_periodic_tasks_and_drains_on_sigterm(create_cluster, postgres_url):
    cluster = create_cluster(postgres_url)
    cluster.store_calls(1)
    exhausted_call_id = cluster.query_scalar(
        f"UPDATE procrastinate_jobs SET attempts = {MAX_ATTEMPTS} RETURNING args ->> 'call_id'"
    )
    [worker] = cluster.start_workers(1)
    cluster.assert_all_scored(1)
    with cluster.store.read() as db:
        assert (calls.get_score(db, exhausted_call_id).verdict, cluster.request_times) == ("unscored", [])
    assert worker.get_metric_value("llmguard_dropped_total", reason="job_failed") == 1
    shared = {task.name for task in PERIODIC_TASKS if not task.runs_in_every_process}
    wait_until(lambda: shared <= set(cluster.query_scalar("SELECT array_agg(name) FROM turns") or ()))

    cluster.judge_can_respond.clear()
    cluster.store_calls(1)
    wait_until(lambda: cluster.request_times)
    worker.child.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        worker.child.wait(0.5)
    cluster.judge_can_respond.set()
    assert worker.child.wait(60) == 0
    assert cluster.query_scalar("SELECT count(*) FROM scores") == 2
    assert ["job_failed" in event["message"] for event in worker.get_log_events("llmguard_warning")] == [True]


def test_worker_runs_behind_pgbouncer_in_transaction_mode(create_cluster, postgres, postgres_url):
    with closing(PgBouncer(postgres)) as pooler:
        cluster = create_cluster(pooler.get_url(postgres_url))
        [worker] = cluster.start_workers(1)
        for _ in range(3):
            cluster.store_calls(10)
        cluster.assert_all_scored(30)
        assert worker.stop() == 0
        llmguard.testing.reset()
    assert worker.get_log_events("llmguard_warning") == []


def test_worker_connects_with_multi_host_url(create_cluster, postgres, postgres_url):
    hosts = f"host=127.0.0.1:{find_free_port()}&host=127.0.0.1:{postgres.port}"
    cluster = create_cluster(f"postgresql://postgres@/{postgres_url.rpartition('/')[2]}?{hosts}")
    cluster.store_calls(2)
    cluster.start_workers(1)
    cluster.assert_all_scored(2)


def test_worker_skips_jobs_of_nearly_full_queue(create_cluster, postgres_url):
    cluster = create_cluster(postgres_url)
    cluster.store_calls(8)
    [worker] = cluster.start_workers(1, LLMGUARD_LIMITS__QUEUED_JOBS="10")
    cluster.assert_all_scored(8)
    skipped_count = worker.get_metric_value("llmguard_unscored_total", reason="cpu_limit")
    assert skipped_count > 0
    wait_until(lambda: worker.get_metric_value("llmguard_scoring_share") == pytest.approx(1 - skipped_count / 8))


def test_worker_on_embedded_store_warns_and_runs_jobs(store, processes):
    with store.write() as db:
        jobs.enqueue_jobs(db, [Job(SCORE_JOB, "a call that has expired")])
    worker = processes.start_worker().wait_until_ready()

    def is_done():
        with store.read() as db:
            return jobs.get_queue_depth(db) == 0

    wait_until(is_done)
    assert worker.stop() == 0
    assert "needs no worker" in worker.get_log_events("llmguard_warning")[0]["message"]

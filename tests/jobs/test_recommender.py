"""docs/examples/recommender: ten nights of a Prefect deployment, on Delta tables and PostgreSQL."""

import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
import torch
from deltalake import DeltaTable

import etl
from tests.flows.conftest import Server
from tests.flows.services import eventually, service
from tests.postgres import connect, fresh_database

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(example, postgres_port, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("prefect"))
    prefect = {name: value for name, value in server.environment.items() if name.startswith("PREFECT_")}
    job = example("recommender", SHOP_DB=fresh_database(postgres_port), PREFECT_RUNNER_POLL_FREQUENCY="1", **prefect)
    job.run("generate.py", 0, 6)
    job.etl("build", "recommender.yaml")
    job.run("train.py", "--folder", "unbroken")
    job.run("train.py", "--folder", "broken", "--stop", 15, status=1)
    spec = job.folder / "recommender.yaml"
    schedule = [job.python.with_name("etl"), "schedule", spec, "--name", "recommender", "--cron", "0 2 29 2 *"]
    try:
        server.start()
        with service(schedule, server.home / "runner", job.environment):
            eventually(lambda: server.api.get("/deployments/name/etl-build/recommender").is_success)
            (job.folder / "nights.log").write_text(job.run("nights.py"))
    finally:
        server.kill()
        server.api.close()
    return job


@pytest.fixture(scope="module")
def data(job):
    return etl.Dataset(job.folder / "datasets" / "recommender")


@pytest.fixture(scope="module")
def tables(job):
    found = {name: pa.table(DeltaTable(job.folder / "lake" / name).scan()) for name in ("impressions", "events")}
    with connect(job.environment["SHOP_DB"]) as connection, connection.cursor() as cursor:
        for name in ("users", "prices"):
            cursor.execute(f"select * from {name}")
            found[name] = cursor.fetch_arrow_table()
    return found


def decoded(data):
    """By id: the split and the raw values of each row. An item without an id is None."""
    rows = {}
    for split in data.splits:
        [batch] = data.batches(split, batch_size=100_000)
        values = {name: data.decode(name, batch[name]) for name in ("item", "history", "country", "clicked", "numbers")}
        values["history"] = [own[:n] for own, n in zip(values["history"], batch["history_length"], strict=True)]
        values["numbers"] = [[round(number, 2) for number in own] for own in values["numbers"].tolist()]
        rows |= {int(key): (split, *own) for key, *own in zip(batch["id"], *values.values(), strict=True)}
    assert len(rows) == sum(map(data.rows, data.splits))
    return rows


def test_the_last_night_has_the_rows_of_a_nested_loop(data, tables):
    impressions, events, users, prices = (table.to_pylist() for table in tables.values())
    countries, newest = {user["user_id"]: user["country"] for user in users}, max(row["at"] for row in impressions)
    events.sort(key=lambda event: event["id"])
    events_of = {user: [event for event in events if event["user_id"] == user] for user in countries}
    expected, known, cut = {}, set(data.vocabulary("item")), newest - timedelta(days=1)
    for row in impressions:
        at = row["at"]
        if at < newest - timedelta(days=7) or cut - timedelta(hours=1) < at <= cut:
            continue
        ages = [(at - event["at"] - timedelta(minutes=10), event) for event in events_of[row["user_id"]]]
        seen = [event for age, event in ages if timedelta(0) < age <= timedelta(days=3)]
        amounts = [event["amount"] for event in seen if event["kind"] == "buy"]
        offers = [own for own in prices if own["item_id"] == row["item_id"] and own["valid_from"] <= at]
        price = float(max(offers, key=lambda offer: offer["valid_from"])["price"])
        split, items = "validation" if at > cut else "train", [str(own["item_id"]) for own in (row, *seen[-10:])]
        item, *history = [name if split == "train" or name in known else None for name in items]
        numbers = [price, len(amounts), round(sum(amounts), 2)]
        expected[row["id"]] = split, item, history, countries[row["user_id"]], row["clicked"], numbers
    assert decoded(data) == expected


def test_ten_nights_equal_a_fresh_build_and_read_less(job, data):
    job.etl("build", "recommender.yaml", "--output", "fresh")
    assert (data.version, decoded(data)) == (11, decoded(etl.Dataset(job.folder / "fresh")))
    assert len(set(data.shards("train")) & set(etl.Dataset(data.uri, 10).shards("train"))) >= 3


def test_the_model_learns_from_histories_while_ids_change_hands(job, data):
    losses = re.findall(r"loss ([\d.]+), baseline ([\d.]+)", (job.folder / "nights.log").read_text())
    assert len(losses) == 10
    assert all(float(loss) < 0.85 * float(baseline) for loss, baseline in losses[2:]), losses
    first, last = etl.Dataset(data.uri, 5).vocabulary("item"), data.vocabulary("item")
    changed = {n: item for n, item in enumerate(first) if last[n] != item}
    assert changed
    assert data.retired("item", since=5) == changed


def test_training_that_resumes_ten_versions_later_equals_unbroken_training(job):
    assert job.run("train.py", "--folder", "broken").startswith("Version 1:")
    resumed, unbroken = (torch.load(job.folder / name / "checkpoint.pt")["model"] for name in ("broken", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_served_rows_equal_stored_ones(job, data, tables):
    fitted, rows = etl.Preprocessor(job.folder / "models" / "fitted-11"), tables["impressions"]
    places = {key: place for place, key in enumerate(rows["id"].to_pylist())}
    others = {name: tables[name] for name in ("events", "users", "prices")}
    for split in data.splits:
        [batch] = data.batches(split, batch_size=100_000)
        np.testing.assert_equal(
            fitted.transform(rows.take([places[n] for n in batch["id"]]), tables=others), dict(batch)
        )


def test_the_server_recommends_the_user_s_genre(job):
    ranked = job.run("serve.py", 42, datetime(2026, 1, 17, 12, tzinfo=UTC).isoformat())
    assert [int(item) % 4 for item in re.findall(r"item (\d+)", ranked)[:3]] == [42 % 4] * 3

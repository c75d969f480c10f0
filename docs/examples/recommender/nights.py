"""Ten nights of a recommender. Install `shard-etl[delta,sql,prefect,torch]`, copy this folder, and in three terminals:

    export SHOP_DB=postgresql://user:password@127.0.0.1/shop    # in each: an empty database
    export PREFECT_API_URL=http://127.0.0.1:4200/api

    prefect server start --host 127.0.0.1

    python generate.py 0 6
    etl schedule recommender.yaml --name recommender --cron "0 2 * * *" --keep 3

    python nights.py
    python serve.py 42 2026-01-17T12:00Z

In place of waiting for two o'clock, this script adds a day, runs the deployment at once, and trains on what it built.
"""

from generate import add_day, correct_day
from prefect.deployments import run_deployment
from train import train

for day in range(7, 17):
    add_day(day)
    if day == 13:
        correct_day(10)
    run = run_deployment("etl-build/recommender", poll_interval=0.5)
    if not run.state.is_completed():
        raise SystemExit(run.state.message)
    train()

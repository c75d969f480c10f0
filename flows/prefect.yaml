# A nightly build. docs/deployment.md shows how to deploy it and how to point it at your own spec.
name: shard-etl

deployments:
  - name: nightly
    description: Build a new version of the dataset if its source has changed.
    entrypoint: etl.flows.build.build_dataset
    parameters:
      spec: docs/examples/flights/flights.yaml
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    # One run at a time. A run that is due while the last still goes on is cancelled: the next one catches up.
    concurrency_limit:
      limit: 1
      collision_strategy: CANCEL_NEW
    work_pool:
      name: etl

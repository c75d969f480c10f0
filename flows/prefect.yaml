# A nightly build and a daily clean-up. docs/deployment.md shows how to deploy them for your own spec.
# Set no concurrency_limit: the runs take turns by themselves, and Prefect loses a slot when its server restarts.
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
    work_pool:
      name: etl

  - name: daily
    description: Remove old versions and abandoned staging.
    entrypoint: etl.flows.clean.clean_dataset
    parameters:
      spec: docs/examples/flights/flights.yaml
      keep: 3
      grace: 7d
    schedules:
      - cron: "0 14 * * *"
        timezone: UTC
    work_pool:
      name: etl

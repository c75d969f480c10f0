# One image for the Prefect worker, the Dask scheduler and its workers, which must all run the same releases.
#   docker build -f infra/Dockerfile -t shard-etl .
FROM python:3.11-slim

ARG EXTRAS=text,audio,image,s3,gcs,prefect
COPY pyproject.toml README.md infra/constraints.txt /source/
COPY etl /source/etl
COPY flows /source/flows
RUN pip install --no-cache-dir -c /source/constraints.txt "/source[${EXTRAS}]" \
    && rm -rf /source \
    && useradd --create-home --uid 1000 etl

USER 1000
WORKDIR /home/etl
# The first four keep freed memory for reuse, as the workers of a local build do.
ENV ARROW_DEFAULT_MEMORY_POOL=system \
    MALLOC_ARENA_MAX=1 \
    MALLOC_MMAP_MAX_=0 \
    MALLOC_TRIM_THRESHOLD_=1099511627776 \
    DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE=False \
    POLARS_MAX_THREADS=1 \
    NUMBA_CACHE_DIR=/tmp/numba \
    PREFECT_UI_STATIC_DIRECTORY=/tmp/prefect-ui \
    DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false
CMD ["etl", "--help"]

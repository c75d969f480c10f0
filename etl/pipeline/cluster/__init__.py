"""Running a build's tasks, in this process or on Dask."""

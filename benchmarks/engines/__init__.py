"""Each engine's version of the workloads. A `*_job` module runs in that engine's own interpreter."""

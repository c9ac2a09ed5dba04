"""The cases. Those marked `full` run only under `tests/run --full`."""

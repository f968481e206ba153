"""Long statistical and speed runs. Each is one command: `python -m benchmarks.NAME`."""

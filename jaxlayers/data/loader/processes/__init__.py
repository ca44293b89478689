"""Worker processes: `pool.py` runs in the training process, and `worker.py` in each worker."""

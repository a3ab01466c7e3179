"""Each `with_*` module does the benchmark's jobs with one tool, in a process of its own.

It has `BATCHES`, the batch sizes to try, and `run(job, batch)`, which returns a number for each row or item.
"""

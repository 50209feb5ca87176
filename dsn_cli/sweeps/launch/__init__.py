"""Launchers that run a sweep's pending jobs, as selected by `hydra/launcher`.

Only the config schemas of Hydra's launcher plugins are used. Their `launch` method aborts all jobs
when one crashes, does not expose Slurm job IDs, and imports any `_target_` in a stored sweep.
"""

"""Run and sweep directories, checkpoints, and the job that writes them."""

"""Planning, launching and resuming of sweeps and searches."""

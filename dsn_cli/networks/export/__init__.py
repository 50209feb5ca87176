"""Export of a trained network to formats that run without dsn."""

"""The subcommands of `dsn`. Each is a module with `add_arguments(parser)` and `main(args)`."""

# The help text of each command. Its module imports nothing heavy until `main` runs.
COMMANDS = {
    "train": "train a network, or a sweep of them with -m",
    "ui": "compare this directory's runs in the MLflow UI",
    "resume": "continue an interrupted run or sweep, or add epochs",
    "report": "compare runs and sweeps in tables and figures",
    "inspect": "show a network layer by layer and neuron by neuron",
    "certify": "prove Lipschitz bounds and certified accuracy",
    "predict": "apply a trained network to a file",
    "export": "write a trained network as JSON, ONNX, torch.export or an MLflow model",
    "sync": "upload an existing run or sweep to MLflow",
}

"""Image denoising with a nonexpansive network: patches, loss, bounds, plots and files."""

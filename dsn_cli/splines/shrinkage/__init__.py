"""Image denoisers that are nonexpansive at every image size. docs/denoiser.md has the proof."""

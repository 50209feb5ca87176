"""LipSDP for convolutional networks, per spatial frequency. `docs/bounds.md` has the proof."""

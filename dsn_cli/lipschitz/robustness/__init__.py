"""Certified radii of classifiers, and an adversarial attack that cross-checks them."""

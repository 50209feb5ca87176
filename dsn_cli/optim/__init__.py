"""The penalty, the proximal optimizer and the knot moves that minimize eq. 17."""

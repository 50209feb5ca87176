"""Upper and lower bounds on a network's Lipschitz constant."""

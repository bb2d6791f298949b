"""System identification: state-space models with a GP term, trained for free runs."""

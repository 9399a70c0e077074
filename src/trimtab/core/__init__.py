"""Records, protocols, errors and units that every layer shares. No torch."""

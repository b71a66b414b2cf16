"""What works on a clone of any net."""

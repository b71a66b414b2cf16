"""Small tools that know nothing of nets."""

"""The checks that keep a fit from giving a wrong model, and the dry run that they share."""

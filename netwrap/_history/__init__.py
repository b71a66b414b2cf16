"""The record of a fit, and how it is shown."""

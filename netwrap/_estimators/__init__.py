"""The public estimators, and how a fit is put together from the layers below."""
